"""What counts as an outlier. The measures are quantiles, which the outliers themselves cannot inflate."""

import numpy as np
from numpy.typing import NDArray

SPREADS = 10
"""An outlier lies more than this many spreads from the median."""
FEWEST_FRAMES = 8
"""Fewer say too little about what is usual."""


def far_from_the_rest(deviations: NDArray[np.float64], resolution: float) -> NDArray[np.bool_]:
    """Which deviations from the median are outliers. The spread is taken to be at least `resolution`."""
    if len(deviations) < FEWEST_FRAMES:
        return np.zeros(len(deviations), np.bool_)
    distances = np.abs(deviations)
    # Four fifths of a normal distribution lie within 1.28 standard deviations.
    spread = max(float(np.quantile(distances, 0.8, method="lower")) / 1.28, resolution)
    return distances > SPREADS * spread


def force_outliers(largest: NDArray[np.float32]) -> tuple[NDArray[np.int64], NDArray[np.float64]]:
    """The frames whose largest force is far above the usual, and those forces. 0 and NaN are not judged."""
    judged = np.flatnonzero(largest > 0)
    forces = largest[judged].astype(np.float64)
    if not len(judged):
        return judged, forces
    with np.errstate(invalid="ignore"):
        usual = float(np.median(forces))
        far = far_from_the_rest(forces - usual, 0.2 * usual)
    return judged[far], forces[far]
