"""`array-stats` on float32 netCDF against xarray with dask, each in a new process on one thread."""

import json
import os
import sys
from pathlib import Path

import netCDF4
import numpy as np
from measure import report, run_process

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
    array_stats(np.ones((1 << 14, 1), np.float32))  # compiles the kernel, once for a machine
    peaks = []
    for steps in (240, 960, 1920):
        path = _write(folder / "t.nc", steps)
        command = ["array-stats", path, "--keep", "level", "--threads", "1", "--json"]
        ours = run_process(
            sys.executable, "-m", "rank0util", *command, "--cache-dir", folder, env=environment
        )
        peer = run_process(sys.executable, "-c", _PEER, path, env=environment)
        (found,) = json.loads(ours.output)["arrays"]
        figures = [found[name] for name in ("mean", "std", "min", "max")]
        np.testing.assert_allclose(figures, json.loads(peer.output), rtol=1e-3)  # dask sums in float32.
        size = f"{path.stat().st_size / 2**30:.1f} GiB"
        detail = f"{ours.seconds:.1f} s against {peer.seconds:.1f}"
        report(f"speed on {size}", peer.seconds / ours.seconds, detail, least=5)
        peaks.append(ours.mebibytes)
    report("peak memory, large file over small", peaks[-1] / peaks[0], f"{peaks[-1]:.0f} MiB", most=1.2)


def _write(path: Path, steps: int) -> Path:
    field = np.random.default_rng(0).normal(250, 10, _SHAPE).astype(np.float32)
    with netCDF4.Dataset(path, "w") as file:
        file.set_fill_off()
        for dim, size in zip(("time", "level", "lat", "lon"), (steps, *_SHAPE), strict=True):
            file.createDimension(dim, size)
        variable = file.createVariable("t", "f4", ("time", "level", "lat", "lon"))
        for step in range(steps):
            variable[step] = field + np.float32(step % 7)
    return path
