"""`dataset_stats` from files, with an empty cache: reading, hashing, counting and storing are all timed."""

import sys
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import ase.io
import numpy as np
import workloads
from ase.data import atomic_numbers
from datasets import write_deepmd, write_extxyz
from measure import median_times, report, require_equal, run_process
from peer import Answer, vesin_answer
from workloads import CUTOFF, WORKLOADS

from rank0util.atoms import DatasetStats, dataset_stats, neighbor_stats


def extxyz(folder: Path) -> None:
    print("Times as fast as ase.io.iread and vesin on an extxyz file, one thread each")
    for name in ("water", "crystals", "molecules"):
        frames = WORKLOADS[name]()
        path = write_extxyz(folder / f"{name}.xyz", frames)
        ours, peer = (
            partial(cold_stats, path, folder),
            partial(with_vesin, read_with_ase, path, frames.type_names),
        )
        require_equal(name, [Answer.of(ours().neighbors[0]), peer()])
        mine, theirs = (1e6 * seconds / len(frames.types) for seconds in median_times(ours, peer))
        report(name, theirs / mine, f"{mine:.2f} against {theirs:.1f} µs an atom", least=6)


def many_systems(folder: Path) -> None:
    print("10,000 DeePMD systems of one frame, as a multiple of the time of np.load over their npy files")
    data = write_deepmd(folder / "many", workloads.water(10_000), systems=10_000)
    files = [str(path) for path in sorted(data.rglob("*.npy"))]

    def load_all() -> int:
        return sum(np.load(file).size for file in files)

    cached = partial(dataset_stats, data, CUTOFF, cache=folder / "cache")
    require_equal("frames", [cached().frames, load_all() // (2 * 3 * 192 + 9 + 1)])
    cold, hit, bare = median_times(partial(cold_stats, data, folder), cached, load_all, rounds=3)
    report("empty cache, one thread", cold / bare, f"{cold:.2f} against {bare:.2f} s", most=2)
    report("cache hit", hit / bare, f"{hit:.2f} s")
    opened = []
    sys.addaudithook(
        lambda event, args: event == "open" and str(data) in str(args[0]) and opened.append(args)
    )
    require_equal("a hit", [cached().cached, True])
    print(f"  the hit opened {len(opened)} of the data's files")


def growth(folder: Path) -> None:
    print("Ten times the input, as a multiple of the smaller run (one thread)")
    cases = {
        "frames": (workloads.water(4_000), workloads.water(40_000), 1.3),
        "atoms in a frame": (workloads.water(1, repeat=7), workloads.water(1, repeat=15), 10),
    }
    for name, (*both, memory_limit) in cases.items():
        paths = [write_deepmd(folder / f"{name} {index}", frames) for index, frames in enumerate(both)]
        require_equal(
            name, [cold_stats(paths[0], folder).atoms, sum(neighbor_stats(both[0], CUTOFF).histogram)]
        )
        scale = 10 * len(both[0].types) / len(both[1].types)  # 15 ** 3 is not quite ten times 7 ** 3
        small, large = median_times(*(partial(cold_stats, path, folder) for path in paths))
        report(f"{name}: time", scale * large / small, f"{large:.3f} against {small:.3f} s", most=11)
        command = [sys.executable, "-m", "rank0util", "stats", "--no-cache", "--threads=1"]
        small, large = (run_process(*command, path, "--cutoff", CUTOFF).mebibytes for path in paths)
        report(
            f"{name}: peak memory", large / small, f"{large:.0f} against {small:.0f} MiB", most=memory_limit
        )


def cold_stats(path: Path, folder: Path) -> DatasetStats:
    return dataset_stats(path, CUTOFF, threads=1, cache=tempfile.mkdtemp(dir=folder))


def read_with_ase(path: Path) -> Iterator[tuple[Any, ...]]:
    for atoms in ase.io.iread(path):
        yield atoms.positions, atoms.numbers, atoms.cell.array, atoms.pbc


def with_vesin(
    read: Callable[[Path], Iterator[tuple[Any, ...]]], path: Path, names: tuple[str, ...]
) -> Answer:
    """`read` yields (positions, atomic numbers, cell, pbc) for each frame."""
    type_of = np.zeros(119, int)
    type_of[[atomic_numbers[name] for name in names]] = range(len(names))
    typed = ((positions, type_of[numbers], cell, pbc) for positions, numbers, cell, pbc in read(path))
    return vesin_answer(typed, names, CUTOFF)
