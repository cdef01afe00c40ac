"""What counts as an outlier. The measures are quantiles, which the outliers themselves cannot inflate."""

import numpy as np
from numpy.typing import NDArray

SPREADS = 10
"""An outlier lies more than this many spreads from the median."""
FEWEST_FRAMES = 8
"""Fewer say too little about what is usual."""


def spread_of(deviations: NDArray[np.float64]) -> float:
    """Of deviations from the median. It estimates the standard deviation of a normal distribution."""
    return float(np.quantile(np.abs(deviations), 0.8, method="lower")) / 1.28


def force_outliers(largest: NDArray[np.float32]) -> tuple[NDArray[np.int64], NDArray[np.float64]]:
    """The frames whose largest force is far above the usual, and those forces. 0 and NaN are not judged."""
    judged = np.flatnonzero(largest > 0)
    forces = largest[judged].astype(np.float64)
    if len(judged) < FEWEST_FRAMES:
        return judged[:0], forces[:0]
    with np.errstate(invalid="ignore"):
        usual = float(np.median(forces))
        far = forces - usual > SPREADS * max(spread_of(forces - usual), 0.2 * usual)
    return judged[far], forces[far]
