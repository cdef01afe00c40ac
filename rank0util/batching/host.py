"""Keep batches within host memory, where Linux kills a process instead of raising an error.

A batch's cost in bytes is the rise of the process's peak resident size while it is read and processed.
"""

import math
import time
from contextlib import suppress
from pathlib import Path

from rank0util.base.limits import memory_headroom, process_memory
from rank0util.batching.pending import Portion
from rank0util.ranks import ranks_on_node

_SHARE = 0.5
"""The part of the head-room that a batch may take. The rest is for batches that cost more than the last."""
_GROWTH = 4
"""No batch is more than this many times the largest that has been measured."""
_DRIFT = 0.005
"""How much more than the one before it each item may take, as in a dataset that is sorted by size."""
_HEADROOM_SECONDS = 0.1


class HostMeter:
    """Call `begin` before each batch is read, and `end` once it has succeeded."""

    def __init__(self) -> None:
        self._batches = 0
        self._largest = 0.0
        self._bytes_per_unit = 0.0
        self._items = 0
        self._latest: tuple[int, int] | None = None
        """The number of items in the latest full batch, and its peak."""
        self._held_back = False
        self._resident = 0
        self._allowance = 0.0
        self._ceiling = 0
        self._ceiling_read_at = -math.inf

    def begin(self, *, probe: bool) -> float:
        """The largest batch that should fit now. With nothing measured yet: one item if `probe`, else any."""
        figures = process_memory()
        if "VmHWM" not in figures:
            return math.inf
        self._note_allowance(figures["VmRSS"])
        if (
            figures["VmHWM"] - self._resident > self._allowance / _GROWTH
            or self._bytes_per_unit > self._allowance
            or self._held_back
        ):
            # A lower old peak only overstates a cost that is small anyway. This one would hold batches back.
            _forget_peak()
            self._ceiling_read_at = -math.inf
            self._note_allowance(process_memory()["VmRSS"])
        if not self._batches:
            return 0 if probe else math.inf
        fits = self._allowance / self._bytes_per_unit
        # Beyond what has been measured, allow for memory that grows with the square of the size.
        return min(fits, math.sqrt(fits * self._largest), _GROWTH * self._largest)

    def allow_for_drift(self, wanted: float) -> float:
        """`wanted` items, or as many as fit if they keep growing from those of the latest batch."""
        if self._latest is None:
            return wanted
        count, peak = self._latest
        # The first item took a byte at least, so items that are still small after many cannot be growing
        # fast.
        rate = min(_DRIFT, math.log(2 + peak / count) / self._items)
        fits = math.log1p(-math.expm1(-rate * count) * self._allowance / peak) / rate
        self._held_back = fits < wanted
        return min(wanted, fits)

    def end(self, portion: Portion) -> None:
        peak = max(1, process_memory().get("VmHWM", 0) - self._resident)
        # The first batch also pays for imports and caches, and a much smaller one for its fixed costs.
        if portion.cost >= 2 * self._largest or (self._batches == 1 and portion.full):
            self._bytes_per_unit = peak / portion.cost
        elif portion.full and peak > self._allowance / _GROWTH:
            self._bytes_per_unit = max(self._bytes_per_unit, peak / portion.cost)
        self._largest = max(self._largest, portion.cost)
        self._batches += 1
        self._items += portion.count
        if portion.full and self._resident:
            self._latest = portion.count, peak

    def _note_allowance(self, resident: int) -> None:
        # Reading every limit takes most of a millisecond, which would slow small batches.
        if time.monotonic() - self._ceiling_read_at > _HEADROOM_SECONDS:
            self._ceiling = resident + memory_headroom()
            self._ceiling_read_at = time.monotonic()
        self._resident = resident
        self._allowance = _SHARE * max(0, self._ceiling - resident) / ranks_on_node()


def _forget_peak() -> None:
    import ctypes

    # Memory that malloc has kept for reuse would hide what the next batch takes.
    with suppress(AttributeError, OSError):
        ctypes.CDLL(None).malloc_trim(0)
    with suppress(OSError):
        Path("/proc/self/clear_refs").write_text("5")
