"""An array of any size as a stream of small float64 blocks."""

import itertools
import math
import sys
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rank0util.errors import DatasetError

BLOCK_VALUES = 1 << 18
REAL_KINDS = "biuf"

Region = tuple[slice, ...]
Block = tuple[Region, NDArray[np.float64]]


@dataclass(frozen=True)
class Blocks:
    shape: tuple[int, ...]
    blocks: Iterable[Block]
    """They cover the array once, and can be iterated once."""


def regions(shape: Sequence[int], unit: Sequence[int] | None = None) -> Iterator[Region]:
    """Cut `shape` into whole multiples of `unit`. Without one, each region follows the last in C order."""
    if 0 in shape:
        return
    steps = list(unit or [1] * len(shape))
    for axis in reversed(range(len(shape))):
        steps[axis] = min(shape[axis], steps[axis] * max(1, BLOCK_VALUES // math.prod(steps)))
    starts = (range(0, size, step) for size, step in zip(shape, steps, strict=True))
    for corner in itertools.product(*starts):
        yield tuple(
            slice(at, min(at + step, size)) for at, step, size in zip(corner, steps, shape, strict=True)
        )


def in_blocks(array: Any) -> Blocks:
    """Takes a tensor on any device, an array (masked, mapped or in an HDF5 file), or nested lists."""
    if isinstance(array, Blocks):
        return array
    if not _is_tensor(array):
        try:
            sliceable = hasattr(array, "chunks") and isinstance(array.dtype, np.dtype)
            array = array if sliceable or np.ma.isMaskedArray(array) else np.asarray(array)
        except (TypeError, ValueError, RuntimeError) as error:
            raise DatasetError(f"a {type(array).__name__} is not an array of real numbers: {error}") from None
    if array.is_complex() if _is_tensor(array) else array.dtype.kind not in REAL_KINDS:
        raise DatasetError(f"statistics need real numbers, not {array.dtype}")
    shape = tuple(array.shape)
    return Blocks(shape, ((region, as_float64(array[region])) for region in regions(shape)))


def as_float64(values: Any) -> NDArray[np.float64]:
    """Masked values become NaN."""
    if _is_tensor(values):
        values = values.detach().cpu().double().numpy()
    if np.ma.isMaskedArray(values):
        values = np.ma.filled(values.astype(np.float64), np.nan)
    return np.asarray(values, dtype=np.float64)


def _is_tensor(value: Any) -> bool:
    return "torch" in sys.modules and isinstance(value, sys.modules["torch"].Tensor)
