"""The numba kernel that `runs` calls: the moments of a run of values in one pass through memory."""

from typing import Any

from rank0util.scan.jit import reordering_step, step

_SEGMENT = 4096
"""Values that stay in the first-level cache while they are summed, compared and squared."""


@reordering_step
def _sum(values: Any) -> float:
    total = 0.0
    for index in range(len(values)):
        total += values[index]
    return total


@reordering_step
def _squares(values: Any, about: float) -> float:
    total = 0.0
    for index in range(len(values)):
        total += (values[index] - about) ** 2
    return total


@step
def _extremes(signed: Any, unsigned: Any, low: Any, high: Any, top: Any) -> tuple[Any, Any, Any]:
    for index in range(len(signed)):
        low, high, top = min(low, signed[index]), max(high, signed[index]), max(top, unsigned[index])
    return low, high, top


@step
def measure(floats: Any, signed: Any, unsigned: Any, sums: Any, ends: Any) -> int:
    """`sums` gets the mean and the sum of squares about it.

    Comparing floats is not vectorised. So `ends` gets the extremes of their bits as integers, among which are
    the floats' own.
    """
    mean, squares, low, high, top = 0.0, 0.0, signed[0], signed[0], unsigned[0]
    for start in range(0, len(floats), _SEGMENT):
        stop = min(start + _SEGMENT, len(floats))
        own, share = _sum(floats[start:stop]) / (stop - start), (stop - start) / stop
        squares += _squares(floats[start:stop], own) + start * share * (own - mean) ** 2
        mean += share * (own - mean)
        low, high, top = _extremes(signed[start:stop], unsigned[start:stop], low, high, top)
    sums[0], sums[1], ends[0], ends[1], ends[2] = mean, squares, low, high, top
    return 0
