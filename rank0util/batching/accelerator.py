"""Keep a growing batch within an accelerator's free memory.

Growing until an allocation fails is not safe: a GPU that shares the host's memory freezes the machine first.
"""

import math
from contextlib import suppress
from typing import Any

from rank0util.batching.recovery import active_backends, devices_in_use

_SHARE = 0.8
"""The part of the free memory that a batch may grow into."""


class AcceleratorMeter:
    """Reads the allocator's statistics after a batch."""

    def __init__(self) -> None:
        self._own_peaks: dict[object, int | None] = {}
        """For each device whose peak was reset here, the first peak after that."""

    def growth(self, device: str | None) -> float:
        """How many times larger than the batch that has just ended the next may be."""
        ratios = [math.inf]
        for backend in active_backends(device):
            with suppress(Exception):  # Not every backend keeps these statistics.
                if backend.__name__ == "torch.mps":
                    ratios.append(_mps_ratio(backend))
                else:
                    ratios += [self._ratio(backend, each) for each in _devices(backend, device)]
        # The root allows for memory that grows with the square of the size.
        return math.sqrt(min(ratios))

    def _ratio(self, backend: Any, device: object) -> float:
        held, peak = backend.memory_allocated(device), backend.max_memory_allocated(device)
        free = backend.mem_get_info(device)[0] + max(0, backend.memory_reserved(device) - held)
        ratio: float = _SHARE * free / max(1, peak - held)
        if self._own_peaks.get(device, 0) is None:
            self._own_peaks[device] = peak
        elif ratio < 4 and self._own_peaks.get(device) != peak:
            # The peak holds growth back, and may be that of other work. The next batch will show its own.
            backend.reset_peak_memory_stats(device)
            self._own_peaks[device] = None
        return ratio


def _devices(backend: Any, device: str | None) -> list[Any]:
    return devices_in_use(backend) if device is None else [device]


def _mps_ratio(mps: Any) -> float:
    """MPS records no peak, but its cache keeps what the batch took."""
    held = mps.current_allocated_memory()
    free = max(0, mps.recommended_max_memory() - held)
    return float(_SHARE * free / max(1, mps.driver_allocated_memory() - held))
