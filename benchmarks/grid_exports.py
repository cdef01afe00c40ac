"""`array-stats --export` against each trainer's own pass, in new processes that may use every CPU.

The trainers are in the environments of `make test-integration`. Run as a script, this is one of their passes.
"""

import os
import sys
import tempfile
from pathlib import Path

import numpy as np

ROOT = Path(__file__).parents[1]
MLLAM = Path(os.environ.get("RANK0UTIL_TEST_MLLAM", Path(sys.prefix, "mllam")))
PACKAGES = Path(os.environ.get("RANK0UTIL_TEST_GRIDS", ROOT / ".venv-packages"))
NAMES = tuple(f"v{number}" for number in range(15))


def well(folder: Path) -> None:
    import yaml

    _compare(folder, "well", PACKAGES, "dummy", "--export", "well", "--output", "ours.yaml")
    ours, theirs = (yaml.safe_load((folder / name).read_text()) for name in ("ours.yaml", "theirs.yaml"))
    for statistic, fields in theirs.items():
        np.testing.assert_allclose(ours[statistic]["field"], fields["field"], rtol=1e-9, atol=1e-12)


def anemoi(folder: Path) -> None:
    import zarr

    _compare(folder, "anemoi", PACKAGES, "whole.zarr", "--export", "anemoi", "--output", "ours.zarr")
    for name in ("stdev", "statistics_tendencies_6h_stdev"):
        ours, theirs = (zarr.open_array(folder / store / name)[:] for store in ("ours.zarr", "whole.zarr"))
        np.testing.assert_allclose(ours, theirs, rtol=1e-6)


def neural_lam(folder: Path) -> None:
    import torch

    _compare(folder, "meps", MLLAM, "meps/config.yaml", "--export", "neural-lam", "--output", "ours")
    for name in ("parameter_std.pt", "diff_std.pt"):
        ours, theirs = (torch.load(folder / place / name) for place in ("ours", "meps/static"))
        torch.testing.assert_close(ours, theirs, rtol=1e-2, atol=0)  # It sums squares in float32.


def mllam(folder: Path) -> None:
    import zarr

    _compare(folder, "mllam", MLLAM, "mdp.zarr", "--export", "neural-lam", "--output", "mdp.zarr")
    ours = zarr.open_array(folder / "mdp.zarr/state__train__diff_std")[:]
    np.testing.assert_allclose(ours, np.load(folder / "theirs.npy"), rtol=1e-4)


def _compare(folder: Path, name: str, environment: Path, *flags: str) -> None:
    from measure import in_page_cache, report, run_process

    from rank0util.arrays import array_stats

    array_stats(np.arange(1 << 14, dtype=np.float32))  # compiles the kernel, once for a machine
    peer, home = (environment / "bin/python", Path(__file__).resolve()), os.getcwd()
    os.chdir(folder)
    try:
        run_process(*peer, f"_write_{name}")
        in_page_cache(folder)
        command = sys.executable, "-m", "rank0util", "array-stats", *flags, "--cache-dir"
        rounds = [
            (run_process(*command, tempfile.mkdtemp(dir=folder)), run_process(*peer, f"_their_{name}"))
            for _ in range(3)
        ]
        ours, theirs = (sorted(side, key=lambda run: run.seconds)[1] for side in zip(*rounds, strict=True))
    finally:
        os.chdir(home)
    print(f"array-stats --export against {name}'s own pass")
    report(
        "speed", theirs.seconds / ours.seconds, f"{ours.seconds:.1f} s against {theirs.seconds:.1f}", least=3
    )
    report("peak memory, MiB", ours.mebibytes, f"against {theirs.mebibytes:.0f}", most=300)


def _write_well() -> None:
    """Its generator's files, with four trajectories of 100 steps of 256 by 256 vectors: 0.8 GiB in all."""
    import h5py

    peers.write_well("abcd")
    for path in Path("dummy/data/train").iterdir():
        with h5py.File(path, "a") as file:
            attributes = dict(file["t1_fields/field"].attrs)
            del file["t1_fields/field"]
            file["t1_fields/field"] = peers.RANDOM.random((4, 100, 256, 256, 2), "f4")
            file["t1_fields/field"].attrs.update(attributes)


def _their_well() -> None:
    """Its script is not in its package. Like that, this takes each whole field in float64, with torch."""
    import h5py
    import torch
    import yaml
    from the_well.data.datasets import WellDataset

    found: dict[str, list[tuple[torch.Tensor, torch.Tensor]]] = {"std": [], "std_delta": []}
    for path in WellDataset("dummy/data/train", use_normalization=False).files_paths:
        with h5py.File(path) as file:
            field = torch.as_tensor(file["t1_fields/field"][:], dtype=torch.float64)
        for name, values in ("std", field), ("std_delta", field.diff(dim=1)):
            found[name].append(torch.var_mean(values, (0, 1, 2, 3), correction=0))
    pooled = {}
    for name, parts in found.items():
        variances, means = map(torch.stack, zip(*parts, strict=True))
        pooled[name] = {"field": (variances.mean(0) + means.var(0, correction=0)).sqrt().tolist()}
    Path("theirs.yaml").write_text(yaml.dump(pooled))


def _write_anemoi() -> None:
    """Its own dataset, with as many more dates as make 0.9 GiB."""
    import zarr

    peers.weather("weather.nc", 4, (200, 200), NAMES)
    peers.create_anemoi(
        "whole",
        "2020-01-01T00:00:00",
        "2020-01-01T18:00:00",
        {"tendencies": ["6h"], "end": "2030-01-01T00:00:00"},
        NAMES,
    )
    store = zarr.open("whole.zarr", mode="r+")
    first = store["data"][:]
    for step in range(1, 100):
        store["data"].append(first + np.float32(step % 7))
        store["dates"].append(store["dates"][:4] + np.timedelta64(step, "D"))
    last = str(store["dates"][-1])
    store.attrs.update(end_date=last, statistics_end_date=last)


def _their_anemoi() -> None:
    """The loop of its `statistics` step."""
    import zarr
    from anemoi.datasets.buffering import ReadAheadBuffer
    from anemoi.datasets.create.recipe.statistics import StatisticsFilter
    from anemoi.datasets.create.statistics import StatisticsCollector

    store = zarr.open("whole.zarr", mode="r+")
    data, dates = ReadAheadBuffer(store["data"], start=0), store["dates"][:]
    collector = StatisticsCollector(
        variables_names=store.attrs["variables"],
        filter=StatisticsFilter(dates[0], dates[-1]),
        tendencies={"6h": 1},
    )
    for step in range(len(dates)):
        collector.collect(data[step : step + 1], dates[step : step + 1])
    for name, values in collector.statistics().items():
        store[name][:] = values


def _write_meps() -> None:
    peers.write_meps(days=2, side=200, features=18)


def _their_meps() -> None:
    peers.meps_statistics()


def _write_mllam() -> None:
    peers.write_mllam(300, (200, 200), ("t", *NAMES))


def _their_mllam() -> None:
    np.save("theirs.npy", peers.mllam_statistics().state_diff_std)


if __name__ == "__main__":
    sys.path.insert(0, str(ROOT / "tests/integration"))
    sys.path.remove(str(ROOT / "benchmarks"))  # Its `datasets` and `files` would hide the trainers' own.
    import grid_peers as peers

    globals()[sys.argv[1]]()
