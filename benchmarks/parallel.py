"""The scan on several CPUs and ranks, how much of it one process must do, and its memory for many frames.

Run as a script, this is one timed call in a process of its own: `parallel.py DATA CACHE THREADS`.
"""

import json
import os
import resource
import shutil
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import workloads
from datasets import as_atoms, write_extxyz
from measure import in_page_cache, median_times, report, require_equal, run_process
from workloads import CUTOFF

from rank0util import world
from rank0util.atoms import Frames, dataset_stats


def two_cpus(folder: Path) -> None:
    print("The whole stats command on a 400 MB extxyz file, with an empty cache")
    water = _water_xyz(folder / "water.xyz", 400e6)
    _share_of_the_gain(water)
    workers, ranks = (
        statistics.median(_call(water, *how)["seconds"] for _ in range(3)) for how in ((1, 2), (2, 1))
    )
    detail = f"{ranks:.1f} against {workers:.1f} s"
    report("two ranks: share of two workers' speed", workers / ranks, detail, least=0.9)
    _share_of_the_gain(_repeated_xyz(folder / "crystals.xyz", workloads.crystals(1000), 400e6))
    print("And on a file of 2 GB, where the fixed time to start weighs less")
    _share_of_the_gain(_water_xyz(water, 2e9))


def _share_of_the_gain(path: Path) -> None:
    """Of two CPUs, against that of two separate one-thread runs at once."""
    command = sys.executable, "-m", "rank0util", "stats", path, "--cutoff", CUTOFF, "--json"
    reports = []

    def stats(threads: int) -> None:
        flags = "--threads", threads, "--cache-dir", tempfile.mkdtemp(dir=path.parent)
        reports.append(run_process(*command, *flags, env={**os.environ, "RANK0UTIL_LOG": "error"}).output)

    def side_by_side() -> None:
        with ThreadPoolExecutor(2) as pool:
            list(pool.map(stats, [1, 1]))

    one, two, pair = median_times(lambda: stats(1), lambda: stats(2), side_by_side, rounds=7)
    require_equal("the report", reports)
    detail = f"{one:.1f} s to {two:.1f} s; two separate runs at once take {pair:.1f} s"
    report(f"two CPUs, {path.stem}: share of their gain", pair / 2 / two, detail, least=0.9)


def serial_share(folder: Path) -> None:
    print("The share of a scan's CPU time that its main process takes, with two workers and an empty cache")
    cases = {
        "extxyz, one file of 400 MB": (_water_xyz(folder / "one.xyz", 400e6), 0.15),
        "extxyz, 100 files of 4 MB": (_copies(_water_xyz(folder / "small.xyz", 4e6), 100), None),
        "extxyz, 100 files of 40 MB": (_copies(_water_xyz(folder / "part.xyz", 40e6), 100), 0.05),
        "aselmdb, one file of 320 MB": (_crystals_lmdb(folder / "one.aselmdb", 100_000), 0.15),
        "aselmdb, 100 files of 8 MB": (_copies(_crystals_lmdb(folder / "part.aselmdb", 2500), 100), 0.05),
    }
    _call(cases["extxyz, one file of 400 MB"][0], 1, 1)  # compiles the kernels, once for a machine
    for name, (path, most) in cases.items():
        times = _call(in_page_cache(path), 1, 2)
        total = times["own"] + times["workers"]
        report(name, times["own"] / total, f"{times['own']:.2f} of {total:.1f} s", most=most)


def one_more_file(folder: Path) -> None:
    print("Adding one extxyz file of 8 MB to 100, as a share of the full scan (one thread)")
    data = _copies(_water_xyz(folder / "part.xyz", 8e6), 103)
    spare = [path.rename(folder / path.name) for path in sorted(data.iterdir())[100:]]
    reports = []

    def scan() -> None:
        reports.append(dataset_stats(data, CUTOFF, threads=1, cache=folder / "cache"))

    dataset_stats(spare[0], CUTOFF, cache=False)  # loads the kernel
    (full,) = median_times(scan, rounds=1)
    (added,) = median_times(lambda: (shutil.move(spare.pop(), data), scan()), rounds=3)
    require_equal("frames", [reports[0].frames * 103, reports[-1].frames * 100])
    report("one more file", added / full, f"{added:.2f} against {full:.1f} s", most=0.05)


def memory_a_frame(folder: Path) -> None:
    print("Peak memory of the stats command for each further frame, from 1 to 4 million frames (one thread)")
    for name, elements in ("one composition", 1), ("4 of 80 elements", 80):
        small, large = (
            run_process(
                *(
                    sys.executable,
                    "-m",
                    "rank0util",
                    "stats",
                    _mixed_system(folder / f"{name} {frames}", frames, elements),
                ),
                *("--cutoff", 3, "--threads", 1, "--cache-dir", folder / "cache"),
            )
            for frames in (1_000_000, 4_000_000)
        )
        detail = f"{small.mebibytes:.0f} to {large.mebibytes:.0f} MiB; {large.seconds:.0f} s"
        report(f"{name}: bytes", (large.mebibytes - small.mebibytes) * 2**20 / 3e6, detail, most=20)


def _water_xyz(path: Path, size: float) -> Path:
    return _repeated_xyz(path, workloads.water(200), size)


def _repeated_xyz(path: Path, frames: Frames, size: float) -> Path:
    text = write_extxyz(path, frames).read_bytes()
    with path.open("wb") as file:
        file.writelines([text] * round(size / len(text)))
    return in_page_cache(path)


def _crystals_lmdb(path: Path, frames: int) -> Path:
    """ASE writes the first records, which are then repeated."""
    import zlib

    import ase.db
    import lmdb

    with ase.db.connect(path) as database:
        for atoms in as_atoms(workloads.crystals(2500)):
            database.write(atoms)
    with lmdb.open(str(path), subdir=False, map_size=1 << 32) as opened, opened.begin(write=True) as rows:
        for number in range(2500, frames):
            rows.put(b"%d" % (number + 1), rows.get(b"%d" % (number % 2500 + 1)))
        rows.put(b"nextid", zlib.compress(b"%d" % (frames + 1)))
    return path


def _copies(path: Path, count: int) -> Path:
    """Each differs in its trailing newlines, or one stored shard would serve them all."""
    (folder := path.with_name(f"{path.name}s")).mkdir()
    for number in range(count):
        (folder / f"{number:03}{path.suffix}").write_bytes(path.read_bytes() + b"\n" * number)
    return in_page_cache(folder)


def _mixed_system(folder: Path, frames: int, elements: int) -> Path:
    """A mixed-type DeePMD system of four atoms a frame."""
    rng = np.random.default_rng(0)
    types = rng.integers(0, elements, (frames, 4), np.int32)
    (folder / "set.000").mkdir(parents=True)
    (folder / "type.raw").write_text("0\n" * 4)
    (folder / "type_map.raw").write_text("".join(f"E{number}\n" for number in range(elements)))
    (folder / "nopbc").touch()
    arrays = {
        "real_atom_types": types,
        "coord": rng.random((frames, 12), np.float32) + np.repeat(np.arange(4, dtype=np.float32), 3),
        "energy": rng.normal(-types.sum(axis=1), 0.1),
        "force": rng.standard_normal((frames, 12), np.float32),
    }
    for name, array in arrays.items():
        np.save(folder / "set.000" / f"{name}.npy", array)
    return folder


def _call(path: Path, ranks: int, threads: int) -> dict[str, float]:
    """Rank 0's figures for one call."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        job = {
            "WORLD_SIZE": str(ranks),
            "MASTER_ADDR": "127.0.0.1",
            "MASTER_PORT": str(server.getsockname()[1]),
        }
    job |= {"RANK0UTIL_LOG": "error", "GLOO_SOCKET_IFNAME": "lo"}
    words = [sys.executable, __file__, path, tempfile.mkdtemp(dir=path.parent), str(threads)]
    processes = [
        subprocess.Popen(words, env={**os.environ, **job, "RANK": str(rank)}, stdout=subprocess.PIPE)
        for rank in range(ranks)
    ]
    return json.loads(next(iter([process.communicate(timeout=600)[0] for process in processes])))


if __name__ == "__main__":
    if world().size > 1:  # As in a training job, torch is loaded and the ranks are up before the call.
        import torch.distributed as dist

        dist.init_process_group("gloo")
        dist.barrier()
    time.sleep(0.3)  # OpenBLAS's threads spin for a while after numpy's import.
    start, before = time.perf_counter(), time.process_time()
    dataset_stats(sys.argv[1], CUTOFF, cache=sys.argv[2], threads=int(sys.argv[3]), distributed=True)
    workers = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    print(
        json.dumps(
            {"seconds": time.perf_counter() - start, "own": time.process_time() - before, "workers": workers}
        )
    )
