"""netCDF, zarr and xarray objects, held against what xarray and netCDF4 compute."""

import itertools
import json
import logging

import h5py
import netCDF4
import numpy as np
import pytest
import xarray
from hypothesis import given, settings
from hypothesis import strategies as st
from packaging.version import Version

from rank0util import DatasetError
from rank0util.arrays import Moments, array_stats, blocks, plan, scan
from rank0util.cli import main
from tests.arrays.stores import IS_OLD, add_array, needs_zarr_3, new_group
from tests.launch import fork_ranks, values

pytestmark = pytest.mark.filterwarnings("ignore:Consolidated metadata")


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def weather(days=8):
    random = np.random.default_rng(0)
    time = np.datetime64("2000-12-29", "ns") + np.arange(days) * np.timedelta64(1, "D")
    data = xarray.Dataset(
        {
            "t": (("time", "level", "lat", "lon"), random.normal(250, 10, (days, 3, 4, 4))),
            "sp": (("time", "lat", "lon"), random.normal(1e5, 50, (days, 4, 4))),
        },
        coords={
            "time": time,
            "level": [500, 850, 1000],
            "lat": [80.1, 50.1, 20.1, -10.1],
            "lon": np.arange(4.0),
        },
    )
    data["t"][1, 0, 2, 2] = np.nan
    return data


def assert_describes(moments, array, keep=("level",), weights=None):
    array = array.transpose(*keep, ...)
    over = [dim for dim in array.dims if dim not in keep]
    weighted = array if weights is None else array.weighted(weights)
    expected = [weighted.mean(over), weighted.std(over), array.min(over), array.count(over)]
    found = [moments.mean, moments.std, moments.min, moments.count]
    np.testing.assert_allclose(np.ravel(found), np.ravel(expected), rtol=1e-11, atol=1e-11)


def command(capsys, *words):
    assert main(["array-stats", *words, "--json"]) == 0
    return {array["name"]: array for array in json.loads(capsys.readouterr().out)["arrays"]}


WRITERS = {
    "netcdf3": lambda data, path: data.to_netcdf(path, format="NETCDF3_64BIT"),
    "netcdf4": lambda data, path: data.to_netcdf(
        path, encoding={"t": {"zlib": True, "chunksizes": (1, 2, 3, 3)}}
    ),
    "zarr2": lambda data, path: data.to_zarr(path, zarr_format=2, encoding={"t": {"chunks": (3, 1, 4, 2)}}),
    "zarr3": lambda data, path: data.to_zarr(path, zarr_format=3, encoding={"t": {"chunks": (2, 2, 2, 4)}}),
}


@pytest.mark.parametrize("kind", ["netcdf3", "netcdf4", "zarr2", needs_zarr_3("zarr3")])
def test_every_format_in_small_pieces(kind, monkeypatch):
    monkeypatch.setattr(blocks, "BLOCK_BYTES", 8 * 50)
    monkeypatch.setattr(plan, "PIECE_VALUES", 200)
    WRITERS[kind](data := weather(), "data")
    found = array_stats("data", key=["t", "sp"], keep="level", diff="time", weights="coslat", cache=True)
    assert_describes(found["t"], data.t.diff("time"), weights=np.cos(np.radians(data.lat)))
    assert_describes(found["sp"], data.sp.diff("time"), (), np.cos(np.radians(data.lat)))
    assert (found["t"].coords, found["sp"].dims) == ({"level": [500, 850, 1000]}, ())


@settings(max_examples=25)
@given(
    st.data(),
    st.sampled_from([(), ("level",), ("lon", "level")]),
    st.booleans(),
    st.sampled_from([7, 40, 999]),
)
def test_any_split_order_and_layout_gives_xarrays_result(monkeypatch, draw, keep, diff, size):
    monkeypatch.setattr(blocks, "BLOCK_BYTES", 8 * size)
    monkeypatch.setattr(plan, "PIECE_VALUES", 2 * size)
    whole = weather().t
    weights = (1 + whole.lat**2 * (whole.time.dt.day + whole.lon)).isel(lat=[2, 0, 3, 1])
    cuts = [0, *sorted(draw.draw(st.sets(st.integers(1, 7), max_size=3))), 8]
    parts = []
    for start, stop in itertools.pairwise(cuts):
        part = whole.isel(time=start if diff and stop == start + 1 else slice(start, stop))
        order = {dim: draw.draw(st.permutations(range(whole.sizes[dim]))) for dim in ("level", "lat")}
        parts.append(part.isel(order).transpose(*draw.draw(st.permutations(part.dims))))
    select = {"time": slice("2000-12-30", "2001-01-04"), "lat": (0, 80.1)}
    found = array_stats(
        draw.draw(st.permutations(parts)),
        keep=keep,
        select=select,
        diff="time" if diff else None,
        weights=weights,
    )
    expected = whole.isel(time=slice(1, 7), lat=slice(0, 3))
    assert_describes(found, (expected.diff("time") if diff else expected).sel(found.coords), keep, weights)


@pytest.mark.parametrize("layout", ["NETCDF3_CLASSIC", "NETCDF4"])
@pytest.mark.parametrize(
    ("dtype", "attributes"),
    [
        ("f4", {}),
        ("f8", {"missing_value": 3.0}),
        ("i2", {"scale_factor": np.float32(0.5), "add_offset": np.float32(280)}),
        ("i2", {"_Unsigned": "true", "scale_factor": 0.01}),
        ("i4", {"_FillValue": 3}),
        ("i1", {}),
    ],
)
def test_values_are_decoded_as_netcdf4_does(layout, dtype, attributes):
    if Version(netCDF4.__version__) < Version("1.7.6") and (dtype == "i1" or "_Unsigned" in attributes):
        pytest.skip(
            "this netCDF4 takes the default fill value of bytes for a gap, and an unsigned one for data"
        )
    with netCDF4.Dataset("a.nc", "w", format=layout) as file:
        file.createDimension("time", 5)
        variable = file.createVariable("t", dtype, ("time",), fill_value=attributes.get("_FillValue"))
        variable[:4] = [-100, 3, 7, 100]
        variable.setncatts({name: value for name, value in attributes.items() if name != "_FillValue"})
    with netCDF4.Dataset("a.nc") as file, xarray.open_dataset("a.nc") as opened:
        expected = file["t"][:].astype(float)
        for found in (array_stats("a.nc"), array_stats(opened)):
            np.testing.assert_allclose(
                [found.mean[0], found.count[0]], [expected.mean(), expected.count()], 1e-6
            )


def test_only_data_is_reported_in_every_group_and_no_channels_are_guessed(capsys):
    data = weather().assign(crs=0, edges=(("lat", "side"), np.ones((4, 2))), names=("lon", list("abcd")))
    data.lat.attrs["bounds"], data.t.attrs["grid_mapping"] = "edges", "crs"
    data.to_netcdf("a.nc")
    data[["t"]].drop_vars("level").to_netcdf("a.nc", mode="a", group="inner")
    assert main(["array-stats", "a.nc"]) == 1
    assert "sp: its second dimension, 'lat', does not look like channels" in capsys.readouterr().err
    found = command(capsys, "a.nc", "--axis", "1")
    assert {name: array["coords"].keys() for name, array in found.items()} == {
        "t": {"level"}, "sp": {"lat"}, "inner/t": {"level"}
    }  # fmt: skip
    assert command(capsys, "a.nc", "--key", "lat")["lat"]["max"] == [80.1]
    assert main(["array-stats", "a.nc", "--key", "t", "--keep", "level"]) == 0
    assert [line.split()[0] for line in capsys.readouterr().out.splitlines()] == [
        "t",
        "level",
        "500",
        "850",
        "1000",
    ]


def test_files_are_aligned_or_refused_by_name():
    data = weather()
    data.isel(time=slice(4)).to_netcdf("old.nc")
    new = data.isel(time=slice(4, None), level=[2, 1, 0], lat=slice(None, None, -1))
    new.assign_coords(lat=new.lat.astype("f4")).to_netcdf("new.nc")
    new.assign_coords(level=[1000, 700, 500]).to_netcdf("other.nc")
    new.isel(time=slice(2, None)).to_netcdf("late.nc")
    assert_describes(array_stats(["old.nc", "new.nc"], key="t"), data.t)
    assert_describes(array_stats(["old.nc", "new.nc"], key="t", diff="time"), data.t.diff("time"))
    for files, options, words in [
        (["old.nc", "other.nc"], {}, r"other.nc: t: its coordinate 'level' is \[1000, 700, 500\]"),
        (["old.nc", "late.nc"], {"diff": "time"}, "uneven steps, the first from 2001-01-01.*--lag 1d"),
        (["new.nc", "late.nc"], {"diff": "time"}, "late.nc: its coordinate 'time' overlaps that of new.nc"),
        (["old.nc", "new.nc"], {"weights": np.arange(4.0)[:, None]}, "new.nc: t: 'lat' is not in the order"),
    ]:
        with pytest.raises(DatasetError, match=words):
            array_stats(files, key="t", **options)


@pytest.mark.parametrize("calendar", ["standard", "360_day"])
@pytest.mark.parametrize(
    ("text", "count"),
    [("2001", 4), (":2000", 4), ("2000-12-30T06:00:2001-01-01T06:00", 3), ("2001-01-01T12:00:", 2)],
)
def test_times_are_selected_as_people_write_them(calendar, text, count):
    first = "2000-12-29" if calendar == "360_day" else "2000-12-30"
    time = xarray.date_range(first, periods=8, freq="12h", calendar=calendar)
    text = text if calendar == "360_day" else text.replace("12-30", "12-31")
    xarray.DataArray(np.arange(8.0), {"time": time}).to_netcdf("a.nc")
    assert array_stats("a.nc", select={"time": text}).count == [count + ("12:00:" in text) - ("T06" in text)]


def test_dask_arrays_and_a_stream_of_them():
    t = weather().t
    assert_describes(array_stats(t.chunk(time=3, lat=2), keep="level", diff="time"), t.diff("time"))
    assert_describes(array_stats(iter([t[:3], t[3:, ::-1]]), select={"time": "2001"}), t.sel(time="2001"))
    assert_describes(
        array_stats(iter([t[:4], t[4:, ::-1]]), weights=lambda part: part.lon), t[..., 1:], weights=t.lon
    )


def test_labelled_weights_on_a_square_grid(capsys):
    t = weather().t
    weights = np.cos(np.radians(t.lat)).rename("area")
    assert_describes(Moments().update(t, weights), t, weights=weights)
    t.to_netcdf("t.nc"), weights.isel(lat=[3, 2, 1, 0]).to_netcdf("w.nc")
    found = command(capsys, "t.nc", "--keep", "level", "--weights", "w.nc")
    np.testing.assert_allclose(found["t"]["mean"], t.weighted(weights).mean(["time", "lat", "lon"]))
    for data in t, t.values:
        with pytest.raises(DatasetError, match="fit either of the last two axes"):
            array_stats(data, weights=weights.values)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"key": None}, "it holds 't', 'sp'; choose one with key="),
        ({"keep": "lvl"}, "no variable has the dimension 'lvl'; there are 'time', 'level'"),
        ({"keep": "level", "axis": 1}, "not both"),
        ({"select": {"time": "1990"}}, "none selected"),
        ({"select": {"level": "low"}}, "does not select from 'level'"),
        ({"diff": "step"}, "no dimension 'step'"),
        ({"diff": "level"}, "both the channels and differenced"),
        ({"weights": xarray.DataArray([1.0], {"lat": [3.0]})}, "do not cover its coordinate 'lat'"),
        ({"weights": xarray.DataArray([1.0], dims="latitude")}, "have the dimension 'latitude'"),
        ({"cache": True}, "for files"),
    ],
)
def test_a_mistake_is_named(options, words):
    with pytest.raises(DatasetError, match=words):
        array_stats(weather(), **{"key": "t"} | options)


@pytest.mark.parametrize("version", [2, needs_zarr_3(3)])
def test_zarr_without_dimension_names(version):
    u = weather().sp.values
    add_array(new_group("a.zarr", version).create_group("run"), "u", data=u)
    for path, key in (("a.zarr", "run/u"), ("a.zarr/run/u", None)):
        np.testing.assert_allclose(array_stats(path, key=key, cache=True).std, u.std((0, 2)))


def test_a_truncated_netcdf3_file_is_refused(tmp_path):
    WRITERS["netcdf3"](weather(40), "a.nc")
    (tmp_path / "cut.nc").write_bytes((tmp_path / "a.nc").read_bytes()[:-2000])
    with pytest.raises(DatasetError, match=r"cut.nc: .*truncated"):
        array_stats("cut.nc", key="t")


@pytest.fixture
def measured(monkeypatch):
    """The parts that have been read."""
    parts, measure = [], scan.measure
    monkeypatch.setattr(scan, "measure", lambda piece, *how: parts.append(piece.part) or measure(piece, *how))
    return parts


def test_the_job_finds_the_commands_entry_and_a_new_file_costs_only_itself(capsys, caplog, measured):
    caplog.set_level(logging.INFO)
    data = weather()
    for name, days in {"a.nc": slice(3), "b.nc": slice(3, 6), "c.nc": slice(6, 8)}.items():
        data.isel(time=days).to_netcdf(name)
    flags = ["--keep", "level", "--diff", "time", "--select", "level=500:1000"]
    options = {"keep": "level", "diff": "time", "select": {"level": slice(500.0, 1000)}, "cache": True}
    command(capsys, "a.nc", "b.nc", *flags)
    measured.clear()
    assert_describes(array_stats(["a.nc", "b.nc"], key="t", **options), data.t[:6].diff("time"))
    assert not measured
    command(capsys, "a.nc", "b.nc", "c.nc", *flags)
    assert {part.source for part in measured} == {2}
    data["t"][5] += 1  # The last step of b.nc is also in the first difference of c.nc.
    data.isel(time=slice(3, 6)).to_netcdf("b.nc")
    found = command(capsys, "a.nc", "b.nc", "c.nc", *flags)
    np.testing.assert_allclose(found["t"]["std"], data.t.diff("time").std(["time", "lat", "lon"]))


@pytest.mark.parametrize("kind", ["zarr2", needs_zarr_3("zarr3")])
def test_a_store_is_scanned_again_only_where_it_has_changed(kind, measured, monkeypatch):
    monkeypatch.setattr(plan, "PIECE_VALUES", 6 * 48)
    data = weather(18)[["t"]]
    WRITERS[kind](data.isel(time=slice(12)), "a.zarr")
    array_stats("a.zarr", cache=True)
    measured.clear()
    data.isel(time=slice(12, None)).to_zarr("a.zarr", append_dim="time")
    assert_describes(array_stats("a.zarr", cache=True), data.t)
    data["t"][7] += 1
    data.isel(time=[7]).drop_vars(["level", "lat", "lon"]).to_zarr("a.zarr", region={"time": slice(7, 8)})
    assert_describes(array_stats("a.zarr", cache=True), data.t)
    assert [part.index[0] for part in measured] == [range(12, 18), range(6, 12)]


def test_a_virtual_dataset_is_never_stale():
    layout = h5py.VirtualLayout((2,), "f8")
    layout[:] = h5py.VirtualSource("source.h5", "x", (2,))
    with h5py.File("virtual.h5", "w") as file:
        file.create_virtual_dataset("x", layout)
    for value in (1.0, 2.0):
        with h5py.File("source.h5", "w") as file:
            file["x"] = [value, 3 * value]
        assert array_stats("virtual.h5", cache=True).mean == [2 * value]


def scan_on_rank(rank, paths):
    scan._VALUES_WORTH_A_WORKER = 1
    return array_stats(paths, key="t", keep="level", diff="time", distributed=True, threads=1 + rank)


def test_ranks_and_workers_share_a_scan(tmp_path):
    data, paths = weather(), [tmp_path / f"{day}.nc" for day in range(8)]
    for day, path in enumerate(paths):
        data.isel(time=day).to_netcdf(path)
    for found in values(fork_ranks(scan_on_rank, 2, paths)):
        assert_describes(found, data.t.diff("time"))


def test_outputs_normalise_the_data(capsys):
    (data := weather()).to_netcdf("a.nc")
    for name in ("out.json", "out.npz", "out.nc"):
        found = command(capsys, "a.nc", "--keep", "level", "--output", name)
    with open("out.json") as file, np.load("out.npz") as packed, xarray.open_dataset("out.nc") as saved:
        assert json.load(file)["arrays"][0]["std"] == packed["t_std"].tolist() == found["t"]["std"]
        assert packed["level"].tolist() == [500, 850, 1000]
        for name in ("t", "sp"):
            assert ((data[name] - saved[f"{name}_mean"]) / saved[f"{name}_std"]).std() == pytest.approx(1)
    for name, words in [("a.nc", "one of the inputs"), ("out.txt", "end it in"), ("no/out.nc", "missing")]:
        assert main(["array-stats", "a.nc", "--output", name]) == 1
        assert words in capsys.readouterr().err


def test_public_files(real_data, capsys):
    rows = json.loads((real_data / "formats/expected.json").read_text())
    for row in (row for row in rows if row["command"] == "array-stats"):
        if IS_OLD and ".zarr" in row["path"]:  # The codecs that go with zarr 2 cannot read it.
            continue
        expected = dict(row["expect"])
        found = command(capsys, str(real_data / "formats" / row["path"]), *row["flags"])[
            expected.pop("variable")
        ]
        assert {name: found[name][0] for name in expected} == pytest.approx(expected, rel=1e-6)
