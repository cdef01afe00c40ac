"""Our statistics against those with which mllam-data-prep normalises a weather model's data."""

import json
import os
import sys
from pathlib import Path

import numpy as np

from rank0util.arrays import array_stats
from tests.arrays.test_labelled import weather
from tests.launch import run_commands

ENVIRONMENT = Path(os.environ.get("RANK0UTIL_TEST_MLLAM", Path(sys.prefix, "mllam")))

# One operation a call: given two of differences, calc_stats takes the second from differences of differences.
THEIRS = """
import json, sys, xarray
from mllam_data_prep.config import Statistics
from mllam_data_prep.ops.statistics import calc_stats

data = xarray.open_zarr("weather.zarr").sel(time=slice("2001", "2001"))
found = {
    op: calc_stats(data, Statistics(ops=[op], dims=["time", "lat", "lon"]), "time")[op]
    for op in ("mean", "std", "diff_mean", "diff_std")
}
with open("theirs.json", "w") as file:
    json.dump({op: {name: each[name].values.tolist() for name in each} for op, each in found.items()}, file)
"""


def test_means_deviations_and_those_of_time_differences(tmp_path):
    data = weather(40)
    data["t"][9, 1, 0, 0] = np.nan
    data.to_zarr(tmp_path / "weather.zarr", zarr_format=2, encoding={"t": {"chunks": (7, 1, 4, 4)}})
    run_commands([([ENVIRONMENT / "bin/python", "-c", THEIRS], {})], cwd=tmp_path)
    theirs = json.loads((tmp_path / "theirs.json").read_text())
    options = {"key": ["t", "sp"], "keep": "level", "select": {"time": "2001"}}
    for prefix, diff in (("", None), ("diff_", "time")):
        for name, ours in array_stats(tmp_path / "weather.zarr", diff=diff, **options).items():
            np.testing.assert_allclose(ours.mean, theirs[f"{prefix}mean"][name], rtol=1e-12, atol=1e-12)
            np.testing.assert_allclose(ours.std, theirs[f"{prefix}std"][name], rtol=1e-12)
