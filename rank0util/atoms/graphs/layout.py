"""One frame's graph as bytes, and as the arrays that a model takes.

After `_HEAD` come the float64 arrays, the types, the arrays of the `NeighborLists`, and the fixed atoms. No
centre is stored with an edge, and an integer has 1, 2 or 4 bytes, so an edge of a small crystal takes 4. Any
change here needs a new `build.VERSION`.
"""

import itertools
import struct
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rank0util.atoms.frames import Frames
from rank0util.atoms.graphs.edges import NeighborLists

_HEAD = struct.Struct("<2Q4B4x")
"""Atoms, edges, what the frame has, and the bytes of a number in each array of the `NeighborLists`."""
_INTEGERS = {size: np.dtype(f"<i{size}") for size in (1, 2, 4)}
_FLOAT, _TYPE, _FLAG = np.dtype("<f8"), np.dtype("<i4"), np.dtype("?")
_ENERGY, _FORCES, _STRESS, _VIRIAL, _FIXED = 8, 16, 32, 64, 128
"""Bits that say what a frame has. The lowest three are its periodic axes."""


def encoded(frames: Frames, types: NDArray[np.int32], runs: Iterable[NeighborLists]) -> Iterator[bytes]:
    """Each frame's bytes, with `types` in place of the frames' own."""
    # The vector of an open axis may be anything, and a NaN would spoil `shifts @ cell`.
    cells = np.nan_to_num(frames.cells, posinf=0, neginf=0)
    arrays = frames.positions, cells, frames.energies, frames.stress, frames.virial, frames.forces, types
    positions, cell, energy, stress, virial, forces, kinds, fixed = map(_bytes, (*arrays, frames.fixed))
    flags, offsets = _flags(frames).tolist(), frames.offsets.tolist()
    for run in runs:
        counts, rows, neighbors = map(_bytes, (run.counts, run.rows, run.neighbors))
        sizes = count, number, neighbor = run.counts.itemsize, run.rows.itemsize, run.neighbors.itemsize
        base, spans = offsets[run.frames.start], itertools.pairwise([0, *run.ends.tolist()])
        for frame, (start, stop) in zip(run.frames, spans, strict=True):
            has, first, last = flags[frame], offsets[frame], offsets[frame + 1]
            vectors, matrix = slice(24 * first, 24 * last), slice(72 * frame, 72 * frame + 72)
            yield b"".join(
                (
                    _HEAD.pack(last - first, stop - start, has, *sizes),
                    positions[vectors],
                    cell[matrix],
                    energy[8 * frame : 8 * frame + 8] if has & _ENERGY else b"",
                    stress[matrix] if has & _STRESS else b"",
                    virial[matrix] if has & _VIRIAL else b"",
                    forces[vectors] if has & _FORCES else b"",
                    kinds[4 * first : 4 * last],
                    counts[count * (first - base) : count * (last - base)],
                    rows[4 * number * start : 4 * number * stop],
                    neighbors[neighbor * start : neighbor * stop],
                    fixed[first:last],
                )
            )


def _flags(frames: Frames) -> NDArray[np.int64]:
    labels = frames.has_energy, frames.has_forces, frames.has_stress, frames.has_virial
    bits = np.column_stack([frames.pbc, *labels, np.full(len(frames), frames.fixed is not None)])
    flags: NDArray[np.int64] = bits @ [1, 2, 4, _ENERGY, _FORCES, _STRESS, _VIRIAL, _FIXED]
    return flags


def _bytes(array: NDArray[Any] | None) -> memoryview:
    """A slice of these costs a fraction of an array's."""
    return memoryview(b"") if array is None else array.reshape(-1).view(np.uint8).data


def decoded(data: bytes, types: NDArray[np.int64], dtype: Any, with_fixed: bool) -> dict[str, NDArray[Any]]:
    """New arrays. `types` gives the dataset's number for each of the part's. `dtype` is that of floats."""
    atoms, edges, has, *sizes = _HEAD.unpack_from(data)
    offset = _HEAD.size

    def take(kind: np.dtype[Any], *shape: int) -> NDArray[Any]:
        nonlocal offset
        array: NDArray[Any] = np.ndarray(shape, kind, data, offset)
        offset += array.nbytes
        return array

    floats = {"positions": take(_FLOAT, atoms, 3), "cell": take(_FLOAT, 3, 3)}
    for name, bit, shape in (
        ("energy", _ENERGY, ()),
        ("stress", _STRESS, (3, 3)),
        ("virial", _VIRIAL, (3, 3)),
        ("forces", _FORCES, (atoms, 3)),
    ):
        if has & bit:
            floats[name] = take(_FLOAT, *shape)
    graph = {name: array.astype(dtype) for name, array in floats.items()}
    graph["types"] = types[take(_TYPE, atoms)]
    graph["pbc"] = np.array([has & 1, has & 2, has & 4], bool)
    graph["edge_index"] = index = np.empty((2, edges), np.int64)
    index[0] = np.arange(atoms).repeat(take(_INTEGERS[sizes[0]], atoms))
    rows = take(_INTEGERS[sizes[1]], edges, 4)
    index[1] = rows[:, 0] if sizes[1] == sizes[2] else take(_INTEGERS[sizes[2]], edges)
    graph["shifts"] = rows[:, 1:].astype(dtype)
    if with_fixed:
        graph["fixed"] = take(_FLAG, atoms).copy() if has & _FIXED else np.zeros(atoms, bool)
    return graph
