"""Values of single frames, checked and gathered into the arrays of a block."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

VOIGT = [0, 5, 4, 5, 1, 3, 4, 3, 2]
"""Where each component of a symmetric 3 by 3 matrix is among xx, yy, zz, yz, xz and xy."""
_FLOAT64 = np.dtype(np.float64)


def real_numbers(key: str, value: Any, shape: tuple[int, ...]) -> NDArray[np.float64]:
    """A float64 copy of `value`, which has that shape or the same numbers in a row. Raises ValueError."""
    array = np.array(value)
    if array.dtype is _FLOAT64 and array.shape == shape:
        return array
    if array.dtype.kind not in "fiu":
        raise ValueError(f"{key} should be numbers, not {str(value)[:40]!r}")
    if array.shape != shape and array.shape != (size := math.prod(shape),):
        found, wanted = ([length for length in lengths if length != 1] for lengths in (array.shape, shape))
        if found != wanted and (len(found) > 1 or array.size != size):
            raise ValueError(
                f"{key} has shape {array.shape}, but should {f'have {shape}' if shape else 'be one number'}"
            )
    return array.astype(np.float64, copy=False).reshape(shape)


def tensor(value: Any) -> NDArray[np.float64] | None:
    """The nine components of a stress or virial; None for a value that is something else."""
    try:
        array = np.asarray(value)
    except ValueError:
        return None
    if array.dtype.kind not in "fiu" or array.size not in (6, 9):
        return None
    return array.take(VOIGT).astype(np.float64) if array.size == 6 else array.astype(np.float64).ravel()


def gathered(values: Sequence[Any], blank: Any) -> tuple[NDArray[np.float64] | None, NDArray[np.bool_]]:
    """The frames' values with `blank` for each None, or None if all are; and which frames have one."""
    present = np.array([value is not None for value in values])
    if not present.any():
        return None, present
    return np.array([blank if value is None else value for value in values], np.float64), present
