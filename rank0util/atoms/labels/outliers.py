"""What counts as an outlier. The measures are quantiles, which the outliers themselves cannot inflate."""

from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from rank0util.atoms.labels.table import FrameTable
from rank0util.atoms.spool import Spool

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


def median(values: NDArray[np.float64]) -> float:
    """`values` is reordered. `np.median` is slower, and imports numpy.ma."""
    values.partition(half := len(values) // 2)
    return float(values[half] if len(values) % 2 else (values[:half].max() + values[half]) / 2)


def median_and_spread(values: NDArray[np.float64]) -> tuple[float, float]:
    """The spread estimates the standard deviation of a normal distribution.

    `values` is overwritten with the distances from the median, in no order.
    """
    middle = median(values)
    np.abs(np.subtract(values, middle, out=values), out=values)
    values.partition(rank := int(0.8 * (len(values) - 1)))
    return middle, float(values[rank]) / 1.28


def force_limit(tables: Spool[FrameTable], frames: int) -> float:
    """A frame whose largest force is above this is an outlier. 0 and NaN say nothing about what is usual."""
    forces = gathered(tables.map(lambda table: table.rows["force"][table.rows["force"] > 0]), frames)
    if len(forces) < FEWEST_FRAMES:
        return np.inf
    usual, spread = median_and_spread(forces)
    return usual + SPREADS * max(spread, 0.2 * usual)
