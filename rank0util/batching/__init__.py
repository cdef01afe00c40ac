"""Recognise out-of-memory errors, and run work in batches that fit."""

from rank0util.batching.adaptive import adaptive_batch_size
from rank0util.batching.classify import OomMatch, classify_oom, is_oom
from rank0util.batching.executor import BatchExecutor
from rank0util.batching.rule import OomRule
from rank0util.batching.rules import register_oom_rule

__all__ = [
    "BatchExecutor",
    "OomMatch",
    "OomRule",
    "adaptive_batch_size",
    "classify_oom",
    "is_oom",
    "register_oom_rule",
]
