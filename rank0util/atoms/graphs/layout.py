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
    """Each frame's bytes, with `types` in place of the frames' own. No loop over frames runs in Python."""
    # The vector of an open axis may be anything, and a NaN would spoil `shifts @ cell`.
    cells = np.nan_to_num(frames.cells, posinf=0, neginf=0)
    flags = _flags(frames)
    for run in runs:
        chosen, ends = slice(run.frames.start, run.frames.stop), np.append(0, run.ends)
        offsets, numbers = (
            frames.offsets[chosen.start : chosen.stop + 1],
            np.arange(chosen.start, chosen.stop + 1),
        )
        sizes = map(itertools.repeat, (run.counts.itemsize, run.rows.itemsize, run.neighbors.itemsize))
        columns = [
            map(
                _HEAD.pack, np.diff(offsets).tolist(), np.diff(ends).tolist(), flags[chosen].tolist(), *sizes
            ),
            _rows(frames.positions, offsets),
            _rows(cells, numbers),
            _rows(frames.energies, numbers, frames.has_energy[chosen]),
            _rows(frames.stress, numbers, frames.has_stress[chosen]),
            _rows(frames.virial, numbers, frames.has_virial[chosen]),
            _rows(frames.forces, offsets, frames.has_forces[chosen]),
            _rows(types, offsets),
            _rows(run.counts, offsets - offsets[0]),
            _rows(run.rows, ends),
            _rows(run.neighbors, ends),
            _rows(frames.fixed, offsets),
        ]
        yield from map(b"".join, zip(*filter(None, columns), strict=True))


def _rows(
    array: NDArray[Any] | None, cuts: NDArray[np.int64], has: Any = True
) -> Iterator[memoryview] | None:
    """The bytes between consecutive `cuts`, for the frames that have them."""
    if array is None or not array.size:
        return None
    starts = cuts * (array.nbytes // len(array))
    stops = np.where(has, starts[1:], 0)
    return map(array.reshape(-1).view(np.uint8).data.__getitem__, map(slice, starts.tolist(), stops.tolist()))


def _flags(frames: Frames) -> NDArray[np.int64]:
    labels = frames.has_energy, frames.has_forces, frames.has_stress, frames.has_virial
    bits = np.column_stack([frames.pbc, *labels, np.full(len(frames), frames.fixed is not None)])
    flags: NDArray[np.int64] = bits @ [1, 2, 4, _ENERGY, _FORCES, _STRESS, _VIRIAL, _FIXED]
    return flags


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
