"""Fill values and parts that were never written, which must not count as data."""

import os

import h5py
import netCDF4
import numpy as np
import pytest
import xarray
import zarr

from rank0util import DatasetError
from rank0util.arrays import array_stats
from tests.arrays.stores import add_array, needs_zarr_3

pytestmark = pytest.mark.filterwarnings("ignore:Consolidated metadata")


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def count_and_mean(path, **options):
    moments = array_stats(path, cache=False, **options)
    moments = moments["t"] if isinstance(moments, dict) else moments
    return int(np.sum(moments.count)), pytest.approx(float(np.mean(moments.mean)))


@pytest.mark.parametrize("version", [2, needs_zarr_3(3)])
@pytest.mark.parametrize(
    "encoding",
    [
        {"dtype": "i2", "scale_factor": 0.01, "add_offset": 250.0, "_FillValue": -32767},
        {"dtype": "f4", "_FillValue": -999.9},
        {},
    ],
)
def test_a_zarr_array_keeps_its_fill_value_outside_xarray(version, encoding):
    data = xarray.Dataset({"t": ("x", [279.0, 281, np.nan, np.nan])})
    data.to_zarr("a.zarr", zarr_format=version, encoding={"t": encoding})
    assert count_and_mean("a.zarr/t") == (2, 280)
    add_array(zarr.open_group("a.zarr"), "unnamed", shape=(2,), dtype="f4")
    assert count_and_mean("a.zarr", key="t") == (2, 280)


def test_zeros_in_a_plain_zarr_array_are_data():
    zarr.save_array("a.zarr", np.array([0.0, 2.0]), zarr_format=2)
    assert count_and_mean("a.zarr") == (2, 1)


@pytest.mark.filterwarnings("ignore:.*missing_value")
@pytest.mark.parametrize("fill", [1e20, -999.9])
def test_a_double_marks_the_gaps_of_float32(fill):
    values = np.float32([279, 281, fill])
    with h5py.File("a.h5", "w") as file:
        file.create_dataset("t", data=values).attrs["_FillValue"] = fill
    with netCDF4.Dataset("a.nc", "w") as file:
        file.createDimension("x", 3)
        file.createVariable("t", "f4", "x")[:] = values
        file["t"].setncattr("missing_value", fill)
    assert count_and_mean("a.h5") == count_and_mean("a.nc") == (2, 280)


def test_unwritten_chunks_are_refused_unless_they_read_as_missing():
    for name, fill in ("zero", 0), ("nan", np.nan), ("declared", -999):
        with h5py.File(f"{name}.h5", "w") as file:
            file.create_dataset("t", (10,), "f8", chunks=(2,), fillvalue=fill)[:4] = 280
            file["t"].attrs["_FillValue"] = -999.0
    assert count_and_mean("nan.h5") == count_and_mean("declared.h5") == (4, 280)
    with pytest.raises(DatasetError, match="3 of its 5 chunks would read as 0"):
        count_and_mean("zero.h5")


def test_a_virtual_dataset_needs_all_its_sources():
    layout = h5py.VirtualLayout((2,), "f8")
    for number in 0, 1:
        with h5py.File(f"{number}.h5", "w") as file:
            layout[number : number + 1] = h5py.VirtualSource(file.create_dataset("t", data=[280.0]))
    with h5py.File("all.h5", "w") as file:
        file.create_virtual_dataset("t", layout)
    assert count_and_mean("all.h5") == (2, 280)
    os.remove("1.h5")
    with pytest.raises(DatasetError, match=r"source 1\.h5 is missing"):
        count_and_mean("all.h5")


def series(units, times, steps, dtype="f8", calendar="standard"):
    with netCDF4.Dataset("a.nc", "w") as file:
        file.createDimension("time", None)
        file.createVariable("time", dtype, "time").setncatts({"units": units, "calendar": calendar})
        file["time"][:times] = np.arange(times)
        file.createVariable("t", "f4", "time")[:steps] = np.arange(steps)
    return "a.nc"


@pytest.mark.parametrize("dtype", ["f8", "i4"])
def test_a_step_whose_time_is_not_written_yet(dtype):
    path = series("days since 2000-01-01", 3000, 3001, dtype)
    assert count_and_mean(path, select={"time": slice("2001", "2002")}) == (730, 730.5)


def test_years_are_not_compared_with_counts_of_months():
    path = series("months since 1850-01-01", 2040, 2040)
    with pytest.raises(DatasetError, match="cannot be read as dates"):
        count_and_mean(path, select={"time": slice("1979", "2015")})
    assert count_and_mean(path, select={"time": "+1548:+1991"}) == (444, 1769.5)
