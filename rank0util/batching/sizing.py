"""How large the next batch may be, judged by which sizes have worked and which have failed.

Each failure halves either the size or its distance from a size that has worked, so finding a limit takes a
logarithmic number of failures. The limit may rise later, as when the long items are over, so twice the size
is tried again after a run of successes.
"""

import math
import operator
import os
from dataclasses import dataclass, replace
from typing import Any

FIXED_SIZE = "RANK0UTIL_BATCH_SIZE"

_PROBE_INTERVAL = 64
"""Full batches that must succeed, for each that failed, before a size that has failed is tried again."""
_LONGEST_WAIT = 4 * _PROBE_INTERVAL


@dataclass(frozen=True)
class Sizing:
    """Sizes are in items, or in the units of the caller's `cost`."""

    size: float
    max_size: float = math.inf
    worked: float = 0
    failed: float = math.inf
    wait: int = 0
    """Full batches until the next probe above `failed`."""

    def after_failure(self, cost: float) -> "Sizing":
        """A batch of this cost ran out of memory."""
        worked = self.worked if self.worked < cost else 0
        size = min(max(worked, cost // 2 or cost / 2), self.size)
        return replace(self, size=size, worked=worked, failed=min(cost, self.failed))

    def after_success(self, cost: float) -> "Sizing":
        """A batch of this cost was completed."""
        if not self.worked < cost <= self.size:
            return self
        if cost >= self.failed:
            return replace(self, worked=cost, failed=math.inf)
        return replace(self, worked=cost)

    def after_retries(self) -> "Sizing":
        """A batch was completed, but not at the first try."""
        return replace(self, wait=min(self.wait + _PROBE_INTERVAL, _LONGEST_WAIT))

    def grown(self, most: float, *, bisect: bool) -> "Sizing":
        """After a full batch: twice the size, up to `most`, unless a failure is too recent.

        Meanwhile `bisect` goes half-way to the smallest failure. A gain too small to risk a batch is not
        taken.
        """
        if self.failed == math.inf or not self.wait:
            size = 2 * self.size
        else:
            size = self.size + bisect * min(self.size, (self.failed - self.size) // 2)
        size = min(size, most, self.max_size)
        worthwhile = size >= self.size * 9 / 8 or size == self.max_size
        return replace(self, size=size if worthwhile else self.size, wait=max(0, self.wait - 1))


def checked_size(name: str, size: Any) -> int:
    """`size` as a positive int, or an error that names the argument."""
    if isinstance(size, bool) or not hasattr(size, "__index__"):
        raise TypeError(f"{name} must be an integer, not {size!r}")
    if operator.index(size) < 1:
        raise ValueError(f"{name} must be at least 1, not {size}")
    return operator.index(size)


def fixed_size() -> int | None:
    """The size that the environment imposes, if any."""
    text = os.environ.get(FIXED_SIZE, "").strip()
    if text and not (text.isdecimal() and int(text) > 0):
        raise ValueError(f"{FIXED_SIZE} must be a positive integer, not {text!r}")
    return int(text) if text else None
