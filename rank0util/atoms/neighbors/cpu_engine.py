"""Run the CPU kernel on threads: many frames in runs, a huge frame in slabs."""

import functools
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from rank0util.atoms.frames import Frames
from rank0util.atoms.neighbors import records
from rank0util.atoms.neighbors.counts import MAX_NEIGHBORS, Counts, crowded, earlier
from rank0util.atoms.neighbors.lattice import prepare
from rank0util.base.threads import ThreadPool
from rank0util.scan.machine_code import Call, Kernel


def _counts_a_lattice(count_frames: Call) -> bool:
    """A simple cubic one, as a cell of one atom and of 1,000. Each atom has 18 neighbors within 1.5."""
    sites = np.indices((10, 10, 10)).reshape(3, -1).T
    cells = [np.eye(3), 10 * np.eye(3)]
    frames = Frames(np.vstack([sites[:1], sites]), np.zeros(1001, int), [0, 1, 1001], cells, None, ["X"])
    overlaps = np.zeros(1001, records.OVERLAP_RECORD)
    out = _run(count_frames, frames, prepare(frames, 1.5), 1.5, True, overlaps, _Task(0, 2))
    return bool(out.totals[18] == 1001 and out.per_frame.tolist() == [(18, 1.0), (18_000, 1.0)])


_count_frames = Kernel(
    "neighbor kernel",
    "rank0util.atoms.neighbors.kernel:count_frames",
    ("box", "counts", "exact", "grid", "lanes", "records"),
    check=_counts_a_lattice,
)

_SMALLEST_TASK = 2_000
"""Atoms. Less work than this is not worth a thread."""
_LARGEST_RUN = 150_000
"""Atoms. Between runs, Ctrl-C takes effect and a thread that is ahead takes more of the work."""
_MOST_SLABS = 16
"""Each slab reads all the frame's atoms once to find its own, so more slabs gain little."""


class _Task(NamedTuple):
    first: int
    last: int
    slab: int = 0
    slabs: int = 1


def count(
    frames: Frames, lattices: NDArray[np.void], cutoff: float, threads: int, frame_minima: bool = True
) -> Counts:
    overlaps = np.zeros(len(frames.types), records.OVERLAP_RECORD)
    run = functools.partial(_run, _count_frames, frames, lattices, cutoff, frame_minima, overlaps)
    tasks = _tasks(frames.offsets, threads)
    return _joined(_on_threads(run, tasks, min(threads, len(tasks))), len(frames))


def _on_threads(
    run: Callable[[_Task], records.Output], tasks: list[_Task], threads: int
) -> dict[_Task, records.Output]:
    """This thread works too, or a new one would often start on its CPU."""
    if threads == 1:
        return {task: run(task) for task in tasks}
    # A pool for each call, because one that is kept would not survive a fork.
    pool = ThreadPool(threads - 1)
    try:
        futures = {task: pool.submit(run, task) for task in tasks[1:]}
        own = {task: run(task) for task in tasks if task not in futures or futures[task].cancel()}
        return {task: own[task] if task in own else futures[task].result() for task in tasks}
    finally:
        pool.shutdown(cancel_futures=True)


def _tasks(offsets: NDArray[np.int64], threads: int) -> list[_Task]:
    atoms, frames = int(offsets[-1]), len(offsets) - 1
    share = max(-(-atoms // threads), _SMALLEST_TASK)
    run = -(-share // -(-share // _LARGEST_RUN))
    sizes = np.diff(offsets)
    huge = np.flatnonzero(sizes > max(share // 2, 2 * _SMALLEST_TASK)) if threads > 1 else sizes[:0]
    cuts = {0, frames, *np.searchsorted(offsets, np.arange(run, atoms, run)).tolist()}
    cuts.update(huge.tolist(), (huge + 1).tolist())
    tasks: list[_Task] = []
    for first, last in itertools.pairwise(sorted(cuts)):
        slabs = min(threads, _MOST_SLABS, int(sizes[first]) // _SMALLEST_TASK) if first in huge else 1
        tasks += (_Task(first, last, slab, slabs) for slab in range(slabs))
    return tasks or [_Task(0, 0)]


def _run(
    count_frames: Call,
    frames: Frames,
    lattices: NDArray[np.void],
    cutoff: float,
    frame_minima: bool,
    overlaps: NDArray[np.void],
    task: _Task,
) -> records.Output:
    offsets, lattices = frames.offsets[task.first : task.last + 1], lattices[task.first : task.last]
    rows, kinds = 512, len(frames.type_names)
    arrays = frames.positions, frames.types, offsets
    scratch = _scratch(kinds, int(np.diff(offsets).max(initial=0)))
    while True:
        out = _output(kinds, rows, overlaps, offsets)
        wanted = count_frames(
            *arrays, lattices, float(cutoff), (task.slab, task.slabs), int(frame_minima), scratch, out
        )
        if not wanted:
            return out
        overlaps["partner"][_overlapping(out)] = 0
        frame = int(out.per_type["last_frame"].max())
        if wanted > MAX_NEIGHBORS + 1 and offsets[frame + 1] - offsets[frame] > MAX_NEIGHBORS:
            raise crowded(task.first + frame)
        rows = 2 * wanted if wanted > MAX_NEIGHBORS + 1 else min(2 * wanted, MAX_NEIGHBORS + 1)


def _overlapping(out: records.Output) -> NDArray[np.int64]:
    return out.overlapping[1 : 1 + out.overlapping[0]]


def _scratch(kinds: int, atoms: int) -> records.Scratch:
    bins = records.BINS_PER_ATOM * atoms + 2
    length = (atoms // records.LANES + 2) * records.LANES
    rows = _on_cache_line(12 * length, np.dtype(np.uint32)).reshape(3, 4, length)
    points, centres, candidates = (records.Points(*each) for each in rows)
    return records.Scratch(
        box=np.empty(1, records.BOX),
        present=np.empty(kinds, np.uint32),
        atoms=np.empty(atoms, records.ATOM),
        keys=np.empty(atoms, np.uint32),
        starts=np.empty(bins, np.uint32),
        points=points,
        centres=centres,
        block=_on_cache_line(1, records.BLOCK),
        ranges=np.empty(bins, records.BIN_RANGE),
        candidates=candidates,
        nearest=_on_cache_line(atoms, records.NEAREST),
        recheck=np.empty(atoms, records.RECHECK),
    )


def _on_cache_line(length: int, dtype: np.dtype[Any]) -> NDArray[Any]:
    """An array that starts at a multiple of 64 bytes. A vector that straddles two lines is slow to update."""
    raw = np.empty(length * dtype.itemsize + 64, np.uint8)
    return np.frombuffer(raw, dtype, length, -raw.ctypes.data % 64)


def _output(kinds: int, rows: int, overlaps: NDArray[np.void], offsets: NDArray[np.int64]) -> records.Output:
    per_type = np.zeros(kinds, records.TYPE_TOTALS)
    per_type["last_frame"] = -1
    closest = np.empty((kinds, kinds), records.PAIR)
    closest[...] = (np.inf, -1, -1, 0.0)
    overlapping = np.empty(1 + offsets[-1] - offsets[0], np.int64)
    overlapping[0] = 0
    histograms = np.zeros(rows, np.int64), np.zeros((rows, kinds), np.int64)
    per_frame = np.zeros(len(offsets) - 1, records.FRAME_TOTALS)
    per_frame["d2"] = np.inf
    return records.Output(per_type, per_frame, *histograms, closest, overlaps, overlapping)


def _joined(results: dict[_Task, records.Output], frames: int) -> Counts:
    outputs = list(results.values())
    frame_edges, frame_d2 = np.zeros(frames, np.int64), np.full(frames, np.inf)
    for (first, last, _, _), out in results.items():
        frame_edges[first:last] += out.per_frame["edges"]
        frame_d2[first:last] = np.minimum(frame_d2[first:last], out.per_frame["d2"])
    tallest = max(outputs, key=lambda out: len(out.totals))
    closest = tallest.closest
    for out in outputs:
        if out is not tallest:
            tallest.totals[: len(out.totals)] += out.totals
            tallest.by_type[: len(out.totals)] += out.by_type
            better = earlier(
                *(tuple(pairs[k] for k in ("d2", "centre", "neighbor")) for pairs in (out.closest, closest))
            )
            closest[better] = out.closest[better]
    overlapping = np.sort(np.concatenate([_overlapping(out) for out in outputs]))
    overlaps = tallest.overlaps[overlapping]
    return Counts(
        atoms=np.sum([out.per_type["atoms"] for out in outputs], axis=0),
        pairs=np.sum([out.per_type["pairs"] for out in outputs], axis=0),
        totals=tallest.totals,
        by_type=tallest.by_type,
        closest=closest["d2"],
        closest_atoms=np.stack([closest["centre"], closest["neighbor"]], axis=2),
        overlaps=np.stack([overlapping, overlaps["partner"] - 1], axis=1),
        overlap_d2=overlaps["d2"],
        frame_edges=frame_edges,
        frame_d2=frame_d2,
    )
