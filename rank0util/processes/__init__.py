"""Keeping work on the one device that it was given: by pinning in this process, or in a child process."""

from rank0util.base.context import current_device
from rank0util.processes.child import Child, WorkerOptions, wait
from rank0util.processes.job import Job
from rank0util.processes.local import LOCAL, accelerator_identity, local_device
from rank0util.processes.masks import mask_for
from rank0util.processes.names import DeviceError, parse_device, require_device
from rank0util.processes.pinning import pinned, pinned_device

__all__ = [
    "LOCAL",
    "Child",
    "DeviceError",
    "Job",
    "WorkerOptions",
    "accelerator_identity",
    "current_device",
    "local_device",
    "mask_for",
    "parse_device",
    "pinned",
    "pinned_device",
    "require_device",
    "wait",
]
