"""`array-stats` on float32 netCDF against xarray with dask, each in a new process on one thread."""

import json
import os
import sys
import tempfile
from pathlib import Path

import netCDF4
import numpy as np
from measure import in_page_cache, report, run_process

from rank0util.arrays import array_stats

_SHAPE = (4, 360, 720)
_PEER = """
import json, sys, dask, xarray
t = xarray.open_dataset(sys.argv[1], chunks={"time": "auto"})["t"]
over = ["time", "lat", "lon"]
found = dask.compute(t.mean(over), t.std(over), t.min(over), t.max(over), scheduler="synchronous")
print(json.dumps([each.values.tolist() for each in found]))
"""


def against_dask(folder: Path) -> None:
    print("array-stats on float32 netCDF, against xarray with dask; new processes, one thread each")
    environment = os.environ | {"OMP_NUM_THREADS": "1", "RANK0UTIL_LOG": "error"}
    array_stats(np.arange(1 << 14, dtype=np.float32))  # compiles the kernel, once for a machine
    small = _compare(_write(folder / "t.nc", 240), environment)  # Half of our time here is xarray's import.
    large = _compare(_write(folder / "t.nc", 960), environment, least=5)
    report("peak memory, large file over small", large / small, f"{large:.0f} MiB", most=1.2)


def _compare(path: Path, environment: dict[str, str], least: float | None = None) -> float:
    """Returns our peak memory."""
    command = ["-m", "rank0util", "array-stats", path, "--keep", "level", "--threads", "1", "--json"]
    runs = [
        [
            run_process(sys.executable, *words, env=environment)
            for words in ([*command, "--cache-dir", tempfile.mkdtemp(dir=path.parent)], ["-c", _PEER, path])
        ]
        for _ in range(3)
    ]
    (found,) = json.loads(runs[0][0].output)["arrays"]
    figures = [found[name] for name in ("mean", "std", "min", "max")]
    np.testing.assert_allclose(figures, json.loads(runs[0][1].output), rtol=1e-3)  # dask sums in float32.
    ours, peer = np.median([[run.seconds for run in pair] for pair in runs], axis=0)
    size = f"{path.stat().st_size / 2**30:.1f} GiB"
    report(f"speed on {size}", peer / ours, f"{ours:.1f} s against {peer:.1f}", least=least)
    return runs[0][0].mebibytes


def _write(path: Path, steps: int) -> Path:
    field = np.random.default_rng(0).normal(250, 10, _SHAPE).astype(np.float32)
    with netCDF4.Dataset(path, "w") as file:
        file.set_fill_off()
        for dim, size in zip(("time", "level", "lat", "lon"), (steps, *_SHAPE), strict=True):
            file.createDimension(dim, size)
        variable = file.createVariable("t", "f4", ("time", "level", "lat", "lon"))
        for step in range(steps):
            variable[step] = field + np.float32(step % 7)
    return in_page_cache(path)
