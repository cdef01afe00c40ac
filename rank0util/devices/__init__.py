"""Keeping work on the one device that it was given: by pinning in this process, or in a process apart."""

from rank0util.devices.names import DeviceError, parse_device, require_device
from rank0util.devices.pinning import current_device, pinned, pinned_device

__all__ = ["DeviceError", "current_device", "parse_device", "pinned", "pinned_device", "require_device"]
