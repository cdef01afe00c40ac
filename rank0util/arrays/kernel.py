"""The numba kernel that `moments` calls: every channel's moments of a block, in one pass through memory."""

import math
from typing import Any

import numpy as np

from rank0util.scan.jit import finite_step, reordering_step, step

COUNT, NANS, INFS, WEIGHT, MEAN, SQUARES, MIN, MAX = range(8)
"""The rows of the state, as in `moments`."""


@step
def measure(values: Any, earlier: Any, shape: tuple[int, int, int], state: Any, scratch: Any) -> int:
    """Add flat `values` of shape [outer, channels, inner] to `state`, less `earlier` unless it is empty.

    As many as `scratch` holds are gathered at a time. They stay in the first-level cache while they are
    summed, squared and compared.
    """
    outer, channels, inner = shape
    rows = max(1, len(scratch) // inner)
    for first in range(0, outer, rows):
        for channel in range(channels):
            for start in range(0, inner, len(scratch)):
                at, length = (first * channels + channel) * inner + start, min(len(scratch), inner - start)
                segment = scratch[: min(rows, outer - first) * length]
                _gather(values[at:], earlier[at:], channels * inner, length, segment)
                _add(segment, state, channel)
    return 0


@step
def _gather(values: Any, earlier: Any, stride: int, length: int, out: Any) -> None:
    """Runs of `length` values, which lie `stride` apart."""
    if length == 1:
        for index in range(len(out)):
            at = np.uint64(index * stride)
            out[index] = np.float64(values[at]) - earlier[at] if len(earlier) else values[at]
        return
    for row in range(len(out) // length):
        run, before, into = values[row * stride :], earlier[row * stride :], out[row * length :]
        if len(earlier):
            for index in range(length):
                into[index] = np.float64(run[index]) - before[index]
        else:
            for index in range(length):
                into[index] = run[index]


@step
def _add(segment: Any, state: Any, channel: int) -> None:
    total = _sum(segment)
    if not math.isfinite(total):
        segment = segment[: _keep_finite(segment, state, channel)]
        total = _sum(segment)
    if len(segment):
        before, mean = state[COUNT, channel], total / len(segment)
        squares, low, high = _spread(segment, mean)
        share, shift = len(segment) / (before + len(segment)), mean - state[MEAN, channel]
        state[SQUARES, channel] += squares + before * share * shift * shift
        state[MEAN, channel] += share * shift
        state[COUNT, channel] = state[WEIGHT, channel] = before + len(segment)
        state[MIN, channel], state[MAX, channel] = (
            min(state[MIN, channel], low),
            max(state[MAX, channel], high),
        )


@step
def _keep_finite(segment: Any, state: Any, channel: int) -> int:
    """Move the finite values to the front, and count the others. Returns how many are left."""
    kept = nans = 0
    for index in range(len(segment)):
        value = segment[np.uint64(kept)] = segment[index]
        kept += math.isfinite(value)
        nans += math.isnan(value)
    state[NANS, channel] += nans
    state[INFS, channel] += len(segment) - kept - nans
    return kept


@reordering_step
def _sum(values: Any) -> float:
    total = 0.0
    for index in range(len(values)):
        total += values[index]
    return total


@finite_step
def _spread(values: Any, mean: float) -> tuple[float, float, float]:
    """The sum of squares about the mean, the minimum and the maximum."""
    squares, low, high = 0.0, values[0], values[0]
    for index in range(len(values)):
        value = values[index]
        squares += (value - mean) ** 2
        low = value if value < low else low
        high = value if value > high else high
    return squares, low, high
