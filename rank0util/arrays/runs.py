"""The moments of a long run of values, by the compiled kernel."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rank0util.scan.machine_code import Kernel

_measure = Kernel("moments kernel", "rank0util.arrays.kernel:measure")


def measure_run(values: NDArray[Any]) -> tuple[float, float, float, float] | None:
    """The mean, the sum of squares about it, the minimum and the maximum. None if a value is not finite."""
    floats = np.require(values, np.float32 if values.dtype == np.float32 else np.float64, ["C", "A"])
    signed, unsigned = (floats.view(f"{kind}{floats.itemsize}") for kind in "iu")
    sums, ends = np.empty(2), np.empty(3, signed.dtype)
    _measure(floats, signed, unsigned, sums, ends)
    (mean, squares), candidates = sums.tolist(), ends.view(floats.dtype).tolist()
    return (mean, squares, min(candidates), max(candidates)) if math.isfinite(mean) else None
