"""What counts as an outlier. The measures are quantiles, which the outliers themselves cannot inflate."""

from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from rank0util.atoms.labels.table import FrameTable

SPREADS = 10
"""An outlier lies more than this many spreads from the median."""
FEWEST_FRAMES = 8
"""Fewer say too little about what is usual."""


def gathered(pieces: Iterable[NDArray[np.float64]], most: int) -> NDArray[np.float64]:
    """The pieces end to end. Unlike `np.concatenate`, this never holds them twice."""
    values, end = np.empty(most), 0
    for piece in pieces:
        values[end : end + len(piece)] = piece
        end += len(piece)
    return values[:end]


def median_and_spread(values: NDArray[np.float64]) -> tuple[float, float]:
    """The spread estimates the standard deviation of a normal distribution.

    `values` is overwritten with the distances from the median, in no order.
    """
    median = float(np.median(values, overwrite_input=True))
    np.abs(np.subtract(values, median, out=values), out=values)
    return median, float(np.quantile(values, 0.8, method="lower", overwrite_input=True)) / 1.28


def force_limit(tables: Iterable[FrameTable], frames: int) -> float:
    """A frame whose largest force is above this is an outlier. 0 and NaN say nothing about what is usual."""
    forces = gathered((table.rows["force"][table.rows["force"] > 0] for table in tables), frames)
    if len(forces) < FEWEST_FRAMES:
        return np.inf
    usual, spread = median_and_spread(forces)
    return usual + SPREADS * max(spread, 0.2 * usual)
