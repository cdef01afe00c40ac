"""Files and requests that could mean two things: each is read rightly, or refused until it is settled."""

import netCDF4
import numpy as np
import pytest
import xarray

from rank0util import DatasetError
from rank0util.arrays import array_stats
from rank0util.arrays.units import require_same_units
from tests.arrays.stores import add_array, new_group
from tests.arrays.test_labelled import assert_describes, weather


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


UNITS = [
    ["K", "kelvin", "degK", "Kelvin", "degrees_K", "deg K"],
    ["degC", "Celsius", "°C", "degrees Celsius"],
    ["m s-1", "m/s", "m s**-1", "meters per second", "m.s-1", "m s^-1", "m s⁻¹"],
    ["kg m-2 s-1", "kg/m2/s", "kg/(m^2 s)", "kg s**-1 m**-2"],
    ["1", "(0 - 1)", "dimensionless", "kg kg-1", "kg/kg"],
    ["hPa", "mb", "millibars"],
    *([unit] for unit in ("Pa", "mPa", "MPa", "g/kg", "%", "m", "mm", "ms", "m s-2", "1e-3", "0.01")),
]


def test_spellings_of_one_unit_agree_and_no_others():
    for spellings in UNITS:
        for unit in spellings:
            require_same_units("t", (spellings[0], "a"), (unit, "b"))
            for other, *_ in (each for each in UNITS if each is not spellings):
                with pytest.raises(DatasetError):
                    require_same_units("t", (other, "a"), (unit, "b"))


def test_units_that_differ_are_not_pooled():
    arrays = [
        xarray.DataArray([1.0], name="t", attrs=attrs) for attrs in ({}, {"units": "K"}, {"units": "degC"})
    ]
    paths = ["a.nc", "b.nc", "c.nc"]
    for array, path in zip(arrays, paths, strict=True):
        array.to_netcdf(path)
    for data in arrays, paths:
        with pytest.raises(DatasetError, match=r"'K'.*'degC'.*--same-units"):
            array_stats(data)
        assert array_stats(data, same_units=True).count == [3]


@pytest.mark.parametrize(
    ("old", "new"), [("time", "valid_time"), ("level", "pressure_level"), ("level", "n")]
)
def test_a_dimension_under_another_name(old, new):
    data = weather()
    data.isel(time=slice(4)).to_netcdf("a.nc")
    data.isel(time=slice(4, None)).rename({old: new}).to_netcdf("b.nc")
    options = {"key": "t", "keep": "level", "select": {"time": ":2001-01-03"}, "diff": "time", "cache": True}
    with pytest.raises(DatasetError, match=f"--rename .*={old}"):
        array_stats(["a.nc", "b.nc"], **options)
    assert_describes(array_stats(["a.nc", "b.nc"], rename={new: old}, **options), data.t[:6].diff("time"))


def test_a_selection_must_mean_the_same_in_every_file():
    data = weather().t
    in_pascal = data.assign_coords(level=("level", 100 * data.level.values, {"units": "Pa"}))
    data.level.attrs["units"] = "hPa"
    in_pascal.to_netcdf("a.nc"), data.to_netcdf("b.nc")
    with pytest.raises(DatasetError, match="level is in 'Pa'"):
        array_stats(["a.nc", "b.nc"], axis=None, select={"level": 500})
    with pytest.raises(DatasetError, match="no coordinate, and so no dates"):
        array_stats(data.drop_vars("time"), select={"time": "1979:2015"})
    with pytest.raises(DatasetError, match="'valid_time' is a coordinate along"):
        array_stats(data.assign_coords(valid_time=data.time), key="t", select={"valid_time": "2001"})


@pytest.mark.parametrize("first", [0, -180])
def test_longitudes_wrap(first):
    lon = np.arange(first, first + 360, 10.0)
    data = xarray.DataArray(np.sin(np.radians(lon)), {"lon": lon})
    assert [array_stats(data, select={"lon": each}).count for each in ("-30:30", "170:200", "0:360")] == [
        7,
        4,
        36,
    ]
    with pytest.raises(DatasetError, match="either way round"):
        array_stats(data, select={"lon": "350:10"})


@pytest.mark.parametrize("shape", [(4, 16, 16, 3), (4, 16, 16)])
def test_the_default_axis_is_not_a_height(shape):
    with pytest.raises(DatasetError, match="--axis"):
        array_stats(np.zeros(shape))
    assert array_stats(np.zeros(shape), axis=1).count.shape == (16,)


def test_coslat_only_where_it_is_an_area():
    gaussian = np.degrees(np.arcsin(np.polynomial.legendre.leggauss(16)[0]))
    grid = xarray.DataArray(np.tile(gaussian**2, (4, 1)), {"lon": [340, 350, 0, 10], "lat": gaussian})
    expected = grid.weighted(np.cos(np.radians(grid.lat))).mean().item()
    cells = grid.stack(cell=[...]).reset_index("cell")
    for data in grid, cells:
        assert array_stats(data, None, weights="coslat").mean == pytest.approx([expected])
    tilted = grid.rename(lat="y", lon="x").pipe(lambda data: data.assign_coords(lat=data.y + data.x / 999))
    for data in grid.drop_isel(lat=3), cells[1:], tilted:
        with pytest.raises(DatasetError, match=r"not regular.*--weights FILE"):
            array_stats(data, None, weights="coslat")


@pytest.mark.parametrize(
    ("attributes", "expected"),
    [
        ({"valid_range": np.int16([20, 40])}, [20, 30, 40]),
        ({"valid_min": np.int16(30), "scale_factor": 0.1, "add_offset": 1.0}, [4, 5, 26]),
        ({"valid_max": np.int16(30), "scale_factor": np.float32(0.1)}, [-0.2, 2, 3]),
        ({"valid_range": np.float32([1.5, 3.5]), "scale_factor": 0.1}, [2, 3]),
        ({"valid_range": np.int16([30, -3]), "_Unsigned": "true"}, [30, 40, 250]),
    ],
)
def test_values_outside_the_valid_range_are_gaps(attributes, expected):
    with netCDF4.Dataset("a.nc", "w") as file:
        file.createDimension("x", 5)
        file.createVariable("t", "i2", "x")[:] = [-2, 20, 30, 40, 250]
        file["t"].setncatts(attributes)
    with xarray.open_dataset("a.nc") as opened:
        for found in map(array_stats, ("a.nc", opened)):
            assert [found.count[0], found.mean[0]] == pytest.approx([len(expected), np.mean(expected)])


def test_zeros_under_zarrs_default_fill_value():
    group = new_group("a.zarr")
    for name, values in {"rain": [0.0, 0, 6], "t": [1.0, 2, 3], "x": [0.0, 1, 2]}.items():
        add_array(group, name, data=np.array(values)).attrs["_ARRAY_DIMENSIONS"] = ["x"]
    assert array_stats("a.zarr", key="t", select={"x": "0:1"}).mean == [1.5]
    for path, key in ("a.zarr", "rain"), ("a.zarr/rain", None):
        with pytest.raises(DatasetError, match="--zeros data or --zeros missing"):
            array_stats(path, key=key)
        assert [array_stats(path, key=key, zeros=each, cache=True).mean for each in ("data", "missing")] == [
            2,
            6,
        ]


@pytest.mark.parametrize(
    "layout", ["NETCDF3_CLASSIC", "NETCDF3_64BIT_OFFSET", "NETCDF3_64BIT_DATA", "NETCDF4"]
)
@pytest.mark.parametrize("variables", [["t"], ["u", "t"]])
def test_a_netcdf_file_is_held_against_its_length(tmp_path, layout, variables):
    with netCDF4.Dataset("a.nc", "w", format=layout) as file:
        file.title = "odd"
        file.createDimension("time", None), file.createDimension("c", 3)
        for name in variables:
            file.createVariable(name, "i2", ("time", "c"))[:] = np.ones((5, 3))
    data = (tmp_path / "a.nc").read_bytes()
    assert array_stats("a.nc", key="t").count.tolist() == [5] * 3
    for changed, words in (data[:-4], "truncated"), (data * 2, "end to end"):
        (tmp_path / "b.nc").write_bytes(changed)
        with pytest.raises(DatasetError, match=words):
            array_stats("b.nc", key="t")


def test_netcdf_without_fill_values_that_was_written_in_part():
    with netCDF4.Dataset("a.nc", "w") as file:
        file.createDimension("time", 4)
        file.createVariable("t", "f4", "time", fill_value=False, chunksizes=[1])[:2] = 280
    with pytest.raises(DatasetError, match="written only in part"):
        array_stats("a.nc")
