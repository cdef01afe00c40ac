"""Per-channel statistics of arrays, streamed from files or from any iterable such as a DataLoader."""

from rank0util.arrays.moments import Moments
from rank0util.arrays.stats import array_stats

__all__ = ["Moments", "array_stats"]
