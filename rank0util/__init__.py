"""Run a training job's data scan once: on rank 0, cached, shared and safe from out-of-memory errors.

The public names are those in `__all__` here, in `rank0util.atoms` and in `rank0util.arrays`. Every other
module is internal.
"""

import typing

from rank0util.base.errors import (
    BatchTooLargeError,
    CacheKeyError,
    ComputeError,
    CoordinationError,
    DatasetError,
    InexactSplitError,
    Rank0Error,
)
from rank0util.batching import BalancedBatchSampler, BatchExecutor, adaptive_batch_size
from rank0util.call import on_rank0, on_shards, unsharded
from rank0util.observe import depends_on
from rank0util.oom import OomMatch, OomRule, classify_oom, is_oom, register_oom_rule
from rank0util.processes import pinned_device
from rank0util.ranks import world
from rank0util.state import by_content, register_key

if typing.TYPE_CHECKING:
    from rank0util.dataset.shared import SharedDataset

__version__ = "0.2.0"

__all__ = [
    "BalancedBatchSampler",
    "BatchExecutor",
    "BatchTooLargeError",
    "CacheKeyError",
    "ComputeError",
    "CoordinationError",
    "DatasetError",
    "InexactSplitError",
    "OomMatch",
    "OomRule",
    "Rank0Error",
    "SharedDataset",
    "adaptive_batch_size",
    "by_content",
    "classify_oom",
    "depends_on",
    "is_oom",
    "on_rank0",
    "on_shards",
    "pinned_device",
    "register_key",
    "register_oom_rule",
    "unsharded",
    "world",
]

if not typing.TYPE_CHECKING:  # Or a type checker would take any name for one of ours.

    def __getattr__(name):
        """A `SharedDataset` is a torch `Dataset`, and torch is loaded only when it is needed."""
        if name != "SharedDataset":
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from rank0util.dataset.shared import SharedDataset

        return SharedDataset
