"""Keeping work on the one device that it was given: by pinning in this process, or in a process apart."""

from rank0util.base.context import current_device
from rank0util.processes.isolation import run_isolated
from rank0util.processes.local import LOCAL, accelerator_identity, local_device
from rank0util.processes.names import DeviceError, parse_device, require_device
from rank0util.processes.pinning import pinned, pinned_device
from rank0util.processes.settings import settings_note
from rank0util.processes.worker import Worker, WorkerOptions

__all__ = [
    "LOCAL",
    "DeviceError",
    "Worker",
    "WorkerOptions",
    "accelerator_identity",
    "current_device",
    "local_device",
    "parse_device",
    "pinned",
    "pinned_device",
    "require_device",
    "run_isolated",
    "settings_note",
]
