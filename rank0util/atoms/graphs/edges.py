"""Run the neighbor-list kernel over frames, a run of them on each thread."""

import collections
import functools
import itertools
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from rank0util.atoms.frames import FrameError, Frames
from rank0util.atoms.graphs.records import (
    DONE,
    FARTHEST_IMAGE,
    NEEDS_EDGES,
    NEEDS_POINTS,
    Edges,
    Scratch,
    Structures,
)
from rank0util.atoms.neighbors.lattice import prepare
from rank0util.scan.machine_code import Call, Kernel

_RUN_ATOMS = 2000
"""A run's edges then stay in the CPU's cache until they are written."""
_USUAL_EDGES_AN_ATOM = 100


class NeighborLists(NamedTuple):
    """The edges of a run of frames, by frame and then by centre, in the narrowest types that hold them."""

    frames: range
    ends: NDArray[np.int64]
    """[F] where each frame's edges end."""
    counts: NDArray[Any]
    """[N] the edges of each centre."""
    rows: NDArray[Any]
    """[E, 4] each edge's neighbor and shift, in a type that is chosen for the shifts."""
    neighbors: NDArray[Any]
    """[E] the neighbors, if that type is too narrow for them, and else empty."""


def neighbor_lists(frames: Frames, cutoff: float, threads: int = 1) -> Iterator[NeighborLists]:
    """Of frames that have no padding, in order. Raises `FrameError` for a faulty one."""
    run = functools.partial(_run, _list_edges, frames, prepare(frames, cutoff), cutoff)
    cuts = np.searchsorted(frames.offsets, np.arange(_RUN_ATOMS, frames.offsets[-1], _RUN_ATOMS))
    runs = list(itertools.starmap(range, itertools.pairwise(sorted({0, *cuts.tolist(), len(frames)}))))
    if threads == 1 or len(runs) == 1:
        yield from map(run, runs)
        return
    ahead: collections.deque[Future[NeighborLists]] = collections.deque()
    with ThreadPoolExecutor(threads, thread_name_prefix="rank0util") as pool:
        for chosen in runs:
            ahead.append(pool.submit(run, chosen))
            if len(ahead) > threads:
                yield ahead.popleft().result()
        for future in ahead:
            yield future.result()


def _run(
    list_edges: Call, frames: Frames, lattices: NDArray[np.void], cutoff: float, chosen: range
) -> NeighborLists:
    offsets = frames.offsets[chosen.start : chosen.stop + 1]
    structures = Structures(frames.positions, offsets, lattices[chosen.start : chosen.stop])
    atoms, largest = int(offsets[-1] - offsets[0]), int(np.diff(offsets).max())
    for is_narrow in (True, False) if largest <= 2**7 else (False,):
        out = Edges.of(len(chosen), atoms, _USUAL_EDGES_AN_ATOM * atoms, narrow=is_narrow)
        out = _filled(list_edges, structures, cutoff, Scratch.of(2 * largest + 4096), out, chosen)
        if (largest_shift := 2 * int(out.farthest.max())) < 2**7:
            break
    rows = (out.narrow_rows if is_narrow else out.rows)[: out.ends[-1]]
    narrow, wide = _narrowest(largest_shift), _narrowest(max(largest - 1, largest_shift))
    return NeighborLists(
        chosen,
        out.ends,
        out.counts.astype(_narrowest(out.counts.max(initial=0))),
        rows.astype(narrow, copy=False),
        rows[: 0 if wide is narrow else None, 0].astype(wide),
    )


def _filled(
    list_edges: Call, structures: Structures, cutoff: float, scratch: Scratch, out: Edges, chosen: range
) -> Edges:
    while (status := list_edges(structures, cutoff, scratch, out)) != DONE:
        if status == NEEDS_POINTS:
            scratch = Scratch.of(2 * len(scratch.points))
        elif status == NEEDS_EDGES:
            out = out._replace(rows=_doubled(out.rows), narrow_rows=_doubled(out.narrow_rows))
        else:
            fault = f"an atom lies more than {FARTHEST_IMAGE:,} cells from the origin"
            raise FrameError(chosen[out.frames[0]], fault)
    return out


def _doubled(array: NDArray[Any]) -> NDArray[Any]:
    return np.concatenate([array, np.empty_like(array)])


def _narrowest(largest: int) -> type:
    return np.int8 if largest < 2**7 else np.int16 if largest < 2**15 else np.int32


def _lists_a_lattice(list_edges: Call) -> bool:
    """A simple cubic one, in which an atom has six neighbors within 1.2."""
    frames = Frames(np.zeros((1, 3)), [0], [0, 1], [np.eye(3)], None, ["X"])
    rows = _run(list_edges, frames, prepare(frames, 1.2), 1.2, range(1)).rows
    return sorted(rows.tolist()) == sorted([0, *(sign * axis)] for sign in (1, -1) for axis in np.eye(3))


_list_edges = Kernel(
    "neighbor-list kernel",
    "rank0util.atoms.graphs.kernel:list_edges",
    ("records", "vectors"),
    check=_lists_a_lattice,
)
