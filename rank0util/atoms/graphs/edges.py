"""Run the neighbor-list kernel over frames, a run of them on each thread."""

import functools
import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from rank0util.atoms.frames import FrameError, Frames
from rank0util.atoms.graphs.records import (
    CROWDED,
    DONE,
    FARTHEST_IMAGE,
    NEEDS_EDGES,
    NEEDS_POINTS,
    NEEDS_WIDE_CODES,
    Edges,
    Scratch,
    Structures,
)
from rank0util.atoms.neighbors.counts import crowded
from rank0util.atoms.neighbors.lattice import prepare
from rank0util.base.threads import map_ahead
from rank0util.scan.machine_code import Call, Kernel

_RUN_ATOMS = 4000
"""A run's edges then stay in the CPU's cache until they are written."""
_USUAL_EDGES_AN_ATOM = 60


class NeighborLists(NamedTuple):
    """The `edges` of a run of frames, with counts and `codes` of the narrowest types that hold them."""

    frames: range
    edges: Edges


def neighbor_lists(frames: Frames, cutoff: float, threads: int = 1) -> Iterator[NeighborLists]:
    """Of frames that have no padding, in order. Raises `FrameError` for a faulty one."""
    run = functools.partial(_run, _list_edges, frames, prepare(frames, cutoff), cutoff)
    cuts = np.searchsorted(frames.offsets, np.arange(_RUN_ATOMS, frames.offsets[-1], _RUN_ATOMS))
    runs = list(itertools.starmap(range, itertools.pairwise(sorted({0, *cuts.tolist(), len(frames)}))))
    if threads == 1 or len(runs) == 1:
        yield from map(run, runs)
        return
    yield from map_ahead(run, runs, threads)


def _run(
    list_edges: Call, frames: Frames, lattices: NDArray[np.void], cutoff: float, chosen: range
) -> NeighborLists:
    offsets = frames.offsets[chosen.start : chosen.stop + 1]
    structures = Structures(frames.positions, offsets, lattices[chosen.start : chosen.stop])
    atoms, largest = int(offsets[-1] - offsets[0]), int(np.diff(offsets).max())
    scratch, out = Scratch.of(2 * largest + 4096), Edges.of(len(chosen), atoms, _USUAL_EDGES_AN_ATOM * atoms)
    while (status := list_edges(structures, cutoff, scratch, out)) != DONE:
        if status == NEEDS_POINTS:
            scratch = Scratch.of(2 * len(scratch.points))
        elif status == NEEDS_EDGES:
            out = out._replace(codes=_doubled(out.codes), narrow_codes=_doubled(out.narrow_codes))
        elif status == NEEDS_WIDE_CODES:
            out = out._replace(codes=out.narrow_codes.astype(np.uint64), narrow_codes=out.narrow_codes[:0])
        elif status == CROWDED:
            raise crowded(chosen[out.frames[0]])
        else:
            fault = (
                f"an atom lies more than {FARTHEST_IMAGE:,} cells from the origin, or the cell is too skewed"
            )
            raise FrameError(chosen[out.frames[0]], fault)
    codes = (out.codes if len(out.codes) else out.narrow_codes)[: out.ends[-1]]
    return NeighborLists(chosen, out._replace(counts=_narrowest(out.counts), codes=_narrowest(codes)))


def _doubled(array: NDArray[Any]) -> NDArray[Any]:
    return np.concatenate([array, np.empty_like(array)])


def _narrowest(array: NDArray[Any]) -> NDArray[Any]:
    return array.astype(np.min_scalar_type(array.max(initial=0)), copy=False)


def _lists_a_lattice(list_edges: Call) -> bool:
    """A simple cubic one, in which an atom is in three pairs within 1.2."""
    frames = Frames(np.zeros((1, 3)), [0], [0, 1], [np.eye(3)], None, ["X"])
    lists = _run(list_edges, frames, prepare(frames, 1.2), 1.2, range(1)).edges
    shifts = np.transpose(np.unravel_index(lists.codes, 2 * lists.bounds[0] + 1)) - lists.bounds
    return sorted(shifts.tolist(), reverse=True) == np.eye(3).tolist()


_list_edges = Kernel(
    "neighbor-list kernel",
    "rank0util.atoms.graphs.kernel:list_edges",
    ("records", "vectors"),
    check=_lists_a_lattice,
)
