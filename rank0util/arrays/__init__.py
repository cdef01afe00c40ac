"""Per-channel statistics of arrays, streamed from files, xarray objects or an iterable like a DataLoader."""

from rank0util.arrays.moments import Moments
from rank0util.arrays.stats import array_stats

__all__ = ["Moments", "array_stats"]
