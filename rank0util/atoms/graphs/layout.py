"""One frame's graph as bytes, and as the arrays that a model takes.

After `_HEAD` come the float64 arrays, the types, each atom's number of edges, their codes, any homes, and the
fixed atoms. Only one edge of a pair is stored, as one integer for its neighbor and shift, which in a small
crystal takes two bytes. Any change here needs a new `build.VERSION`.
"""

import functools
import itertools
import struct
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rank0util.atoms.frames import Frames
from rank0util.atoms.graphs.edges import NeighborLists

_HEAD = struct.Struct("<2Q3I?3B")
"""Atoms, pairs, `bounds`, `is_unwrapped`, what the frame has, and the bytes of a count and of a code."""
_INTEGERS = {size: np.dtype(f"<u{size}") for size in (1, 2, 4)} | {8: np.dtype("<i8")}
_LARGEST_TABLE = 4096
_FLOAT, _TYPE, _FLAG = np.dtype("<f8"), np.dtype("<i4"), np.dtype("?")
_ENERGY, _FORCES, _STRESS, _VIRIAL, _FIXED = 8, 16, 32, 64, 128
"""Bits that say what a frame has. The lowest three are its periodic axes."""


def encoded(frames: Frames, types: NDArray[np.int32], runs: Iterable[NeighborLists]) -> Iterator[bytes]:
    """Each frame's bytes, with `types` in place of the frames' own. No loop over frames runs in Python."""
    # The vector of an open axis may be anything, and a NaN would spoil `shifts @ cell`.
    cells = np.nan_to_num(frames.cells, posinf=0, neginf=0)
    flags = _flags(frames)
    for numbered, run in runs:
        chosen, ends = slice(numbered.start, numbered.stop), np.append(0, run.ends)
        offsets, numbers = (
            frames.offsets[chosen.start : chosen.stop + 1],
            np.arange(chosen.start, chosen.stop + 1),
        )
        head = np.diff(offsets), np.diff(ends), *run.bounds.T, run.is_unwrapped, flags[chosen]
        sizes = map(itertools.repeat, (run.counts.itemsize, run.codes.itemsize))
        columns = [
            map(_HEAD.pack, *(column.tolist() for column in head), *sizes),
            _rows(frames.positions, offsets),
            _rows(cells, numbers),
            _rows(frames.energies, numbers, frames.has_energy[chosen]),
            _rows(frames.stress, numbers, frames.has_stress[chosen]),
            _rows(frames.virial, numbers, frames.has_virial[chosen]),
            _rows(frames.forces, offsets, frames.has_forces[chosen]),
            _rows(types, offsets),
            _rows(run.counts, offsets - offsets[0]),
            _rows(run.codes, ends),
            _rows(run.homes, offsets - offsets[0], run.is_unwrapped),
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
    atoms, pairs, *bounds, is_unwrapped, has, count_bytes, code_bytes = _HEAD.unpack_from(data)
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
    counts, codes = take(_INTEGERS[count_bytes], atoms), take(_INTEGERS[code_bytes], pairs)
    index, images = _both_ways(counts, codes, bounds)
    graph["edge_index"] = index
    table = _table(*bounds, dtype)
    shifts = _shifts(images, bounds) if table is None else table.take(images, axis=0)
    if is_unwrapped:
        homes = take(_TYPE, atoms, 3)
        shifts = homes[index[1]] - homes[index[0]] + shifts.astype(np.int64)
    graph["shifts"] = shifts.astype(dtype, copy=False)
    if with_fixed:
        graph["fixed"] = take(_FLAG, atoms).copy() if has & _FIXED else np.zeros(atoms, bool)
    return graph


def _both_ways(
    counts: NDArray[Any], codes: NDArray[Any], bounds: Sequence[int]
) -> tuple[NDArray[np.int64], NDArray[Any]]:
    """The stored edges and their opposites, in the order of their centres: the atoms, and the images."""
    atoms, pairs, last = len(counts), len(codes), _images(*bounds) - 1
    codes = codes.astype(np.int32 if atoms * (last + 1) < 2**31 else np.int64)
    images = codes // max(atoms, 1)
    # NumPy sorts the narrowest types in linear time.
    ends = np.empty(3 * pairs, np.min_scalar_type(atoms))
    ends[:pairs] = ends[2 * pairs :] = np.arange(atoms, dtype=ends.dtype).repeat(counts)
    ends[pairs : 2 * pairs] = codes - images * atoms
    order = ends[: 2 * pairs].argsort(kind="stable")
    index = np.empty((2, 2 * pairs), np.int64)
    index[0], index[1] = ends.take(order), ends[pairs:].take(order)
    return index, np.concatenate([images, last - images]).take(order)


def _images(a: int, b: int, c: int) -> int:
    return (2 * a + 1) * (2 * b + 1) * (2 * c + 1)


def _shifts(images: NDArray[Any], bounds: Sequence[int]) -> NDArray[Any]:
    indices = np.unravel_index(images, [2 * bound + 1 for bound in bounds])
    shifts: NDArray[Any] = np.stack(indices, axis=1) - bounds
    return shifts


@functools.lru_cache(maxsize=512)
def _table(a: int, b: int, c: int, dtype: Any) -> NDArray[Any] | None:
    """The shift of every image, if they are few."""
    images = _images(a, b, c)
    return _shifts(np.arange(images), (a, b, c)).astype(dtype) if images <= _LARGEST_TABLE else None
