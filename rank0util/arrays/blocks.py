"""An array of any size as a stream of small blocks."""

import itertools
import math
import sys
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rank0util.base.errors import DatasetError

BLOCK_BYTES = 4 << 20
REAL_KINDS = "biuf"

Region = tuple[slice, ...]
Index = tuple[Sequence[int], ...]
"""For each axis, the chosen positions in it."""


def everything(shape: Sequence[int]) -> Index:
    return tuple(map(range, shape))


def regions(
    index: Index, itemsize: int, chunks: Sequence[int] | None = None, innermost: int | None = None
) -> Iterator[Region]:
    """Cut the ascending positions of `index` along the edges of `chunks`, into blocks of about one size.

    The regions are slices of `index`. They come in C order, except that the axis `innermost` changes fastest.
    Without chunks, each region of a whole array follows the last in memory.
    """
    if not all(map(len, index)):
        return
    steps, values = list(chunks or [1] * len(index)), BLOCK_BYTES // max(4, itemsize)
    for axis in reversed(range(len(index))):
        steps[axis] = min(index[axis][-1] + 1, steps[axis] * max(1, values // math.prod(steps)))
    order = sorted(range(len(index)), key=lambda axis: axis == innermost)
    for parts in itertools.product(*(list(runs(index[axis], steps[axis])) for axis in order)):
        yield tuple(parts[order.index(axis)] for axis in range(len(index)))


def runs(positions: Sequence[int], step: int) -> Iterator[slice]:
    """Slices of ascending `positions` that end at the multiples of `step`."""
    start = 0
    while start < len(positions):
        stop = bisect_left(positions, (positions[start] // step + 1) * step)
        yield slice(start, stop)
        start = stop


def narrowed(index: Index, region: Region) -> Index:
    return tuple(positions[part] for positions, part in zip(index, region, strict=True))


def broadcast_part(values: NDArray[Any], region: Region) -> NDArray[Any]:
    """The part of `values` that broadcasts to `region` of an array with as many axes."""
    return values[
        tuple(part if size > 1 else slice(None) for part, size in zip(region, values.shape, strict=True))
    ]


def real_array(array: Any) -> Any:
    """A tensor on any device, an array (masked, mapped or in a file), or nested lists, ready to be sliced."""
    if not _is_tensor(array):
        try:
            sliceable = hasattr(array, "chunks") and isinstance(array.dtype, np.dtype)
            array = array if sliceable or np.ma.isMaskedArray(array) else np.asarray(array)
        except (TypeError, ValueError, RuntimeError) as error:
            raise DatasetError(f"a {type(array).__name__} is not an array of real numbers: {error}") from None
    if array.is_complex() if _is_tensor(array) else array.dtype.kind not in REAL_KINDS:
        raise DatasetError(f"statistics need real numbers, not {array.dtype}")
    return array


def as_numpy(values: Any) -> NDArray[Any]:
    """Masked values become NaN."""
    if _is_tensor(values):
        values = values.detach().cpu().double().numpy()
    if np.ma.isMaskedArray(values):
        values = np.ma.filled(values.astype(np.float64), np.nan)
    return np.asarray(values)


def _is_tensor(value: Any) -> bool:
    return "torch" in sys.modules and isinstance(value, sys.modules["torch"].Tensor)
