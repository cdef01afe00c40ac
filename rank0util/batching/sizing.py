"""How large the next batch may be, judged by which sizes have worked and which have failed.

The smallest failure only ever falls, and each failure halves either the size or its distance from a size
that has worked. So the failures over a whole lifetime are logarithmic in the starting size.
"""

import math
import operator
import os
from dataclasses import dataclass, replace
from typing import Any

FIXED_SIZE = "RANK0UTIL_BATCH_SIZE"


@dataclass(frozen=True)
class Sizing:
    """Sizes are in items, or in the units of the caller's `cost`."""

    size: float
    max_size: float = math.inf
    worked: float = 0
    failed: float = math.inf

    def after_failure(self, cost: float) -> "Sizing":
        """A batch of this cost ran out of memory."""
        worked = self.worked if self.worked < cost else 0
        size = min(max(worked, cost // 2 or cost / 2), self.size)
        return replace(self, size=size, worked=worked, failed=min(cost, self.failed))

    def after_success(self, cost: float) -> "Sizing":
        """A batch of this cost was completed."""
        return replace(self, worked=cost) if self.worked < cost <= self.size else self

    def grown(self) -> "Sizing":
        """Twice the size, or half-way to the smallest failure while that gains enough to risk a batch."""
        gain = self.size if self.failed == math.inf else min(self.size, (self.failed - self.size) // 2)
        return replace(self, size=min(self.size + gain, self.max_size)) if gain >= self.size / 8 else self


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
