"""The moments of a long run of values in one pass through memory. Importing this module loads numba."""

import math
from pathlib import Path
from typing import Any

import numba
import numpy as np
from numpy.typing import NDArray

from rank0util.machine_code import compiled

_SEGMENT = 4096
"""Values that stay in the first-level cache while they are summed, compared and squared."""
_OPTIONS = {"_nrt": False, "error_model": "numpy"}


def measure_run(values: NDArray[Any]) -> tuple[float, float, float, float] | None:
    """The mean, the sum of squares about it, the minimum and the maximum. None if a value is not finite."""
    floats = np.require(values, np.float32 if values.dtype == np.float32 else np.float64, ["C", "A"]).view()
    floats.flags.writeable = False  # numba would compile once for arrays that are, and once for the others.
    signed, unsigned = (floats.view(f"{kind}{floats.itemsize}") for kind in "iu")
    mean, squares, *bits = _compiled_run(floats, signed, unsigned)
    # Comparing floats is not vectorised. The extremes are among those of their bits as integers.
    ends = np.array(bits[:2], signed.dtype), np.array(bits[2:], unsigned.dtype)
    candidates = [value for end in ends for value in end.view(floats.dtype).tolist()]
    return (mean, squares, min(candidates), max(candidates)) if math.isfinite(mean) else None


@numba.njit(fastmath={"reassoc"}, **_OPTIONS)
def _sum(values: Any) -> float:
    total = 0.0
    for index in range(len(values)):
        total += values[index]
    return total


@numba.njit(fastmath={"reassoc"}, **_OPTIONS)
def _squares(values: Any, about: float) -> float:
    total = 0.0
    for index in range(len(values)):
        total += (values[index] - about) ** 2
    return total


@numba.njit(**_OPTIONS)
def _extremes(signed: Any, unsigned: Any, low: Any, high: Any, top: Any) -> tuple[Any, Any, Any]:
    for index in range(len(signed)):
        low, high, top = min(low, signed[index]), max(high, signed[index]), max(top, unsigned[index])
    return low, high, top


def _run(floats: Any, signed: Any, unsigned: Any) -> tuple[float, float, Any, Any, Any]:
    mean, squares, low, high, top = 0.0, 0.0, signed[0], signed[0], unsigned[0]
    for start in range(0, len(floats), _SEGMENT):
        stop = min(start + _SEGMENT, len(floats))
        own, share = _sum(floats[start:stop]) / (stop - start), (stop - start) / stop
        squares += _squares(floats[start:stop], own) + start * share * (own - mean) ** 2
        mean += share * (own - mean)
        low, high, top = _extremes(signed[start:stop], unsigned[start:stop], low, high, top)
    return mean, squares, low, high, top


_compiled_run = compiled(_run, "moments kernel", [Path(__file__)], **_OPTIONS)
