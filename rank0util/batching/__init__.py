"""Run work in batches that fit in memory."""

from rank0util.batching.adaptive import adaptive_batch_size
from rank0util.batching.executor import BatchExecutor

__all__ = ["BatchExecutor", "adaptive_batch_size"]
