"""Keep a growing batch within an accelerator's free memory.

Growing until an allocation fails is not safe: a GPU that shares the host's memory freezes the machine first.
"""

import math
from typing import Any

from rank0util.batching.recovery import active_backends, devices_in_use

_SHARE = 0.8
"""The part of the free memory that a batch may grow into."""


class AcceleratorMeter:
    """Reads the allocator's statistics after a batch."""

    def __init__(self) -> None:
        self._own_peaks: dict[object, int | None] = {}
        """For each device whose peak was reset here, the first peak after that."""

    def growth(self, device: str | None) -> float | None:
        """How many times larger than the batch that has just ended the next may be, if that is known."""
        ratios = [math.inf]
        for backend in active_backends(device):
            try:
                if backend.__name__ == "torch.mps":
                    ratios.append(_mps_ratio(backend))
                else:
                    ratios += [self._ratio(backend, each) for each in _devices(backend, device)]
            except RuntimeError:  # A pluggable allocator, such as RMM, keeps no statistics.
                return None
            except (AssertionError, AttributeError):  # This build of the backend has no such functions.
                continue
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


def _devices(backend: Any, device: str | None) -> list[int]:
    """By number, since `mem_get_info` of torch 2.4 refuses a bare "cuda"."""
    if device is None:
        return devices_in_use(backend)
    index = device.partition(":")[2]
    return [int(index) if index else backend.current_device()]


def _mps_ratio(mps: Any) -> float:
    """MPS records no peak, but its cache keeps what the batch took."""
    held = mps.current_allocated_memory()
    free = max(0, mps.recommended_max_memory() - held)
    return float(_SHARE * free / max(1, mps.driver_allocated_memory() - held))
