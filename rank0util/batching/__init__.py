"""Run work in batches that fit in memory. Only the modules of a training step import torch."""

from rank0util.batching.adaptive import adaptive_batch_size
from rank0util.batching.executor import BatchExecutor
from rank0util.batching.sampler import BalancedBatchSampler

__all__ = ["BalancedBatchSampler", "BatchExecutor", "adaptive_batch_size"]
