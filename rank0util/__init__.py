"""Run a training job's data scan once: on rank 0, cached, shared and safe from out-of-memory errors.

The public names are those in `__all__` here, in `rank0util.atoms` and in `rank0util.arrays`. Every other
module is internal.
"""

from rank0util.errors import (
    BatchTooLargeError,
    CacheKeyError,
    ComputeError,
    CoordinationError,
    DatasetError,
    Rank0Error,
)

__version__ = "0.1.0"

__all__ = [
    "BatchTooLargeError",
    "CacheKeyError",
    "ComputeError",
    "CoordinationError",
    "DatasetError",
    "Rank0Error",
]
