"""`device="local"`: each rank's own accelerator."""

import contextlib
import socket

from rank0util.base.context import precomputing
from rank0util.processes.names import DeviceError, split_device
from rank0util.ranks import world

LOCAL = "local"
_BACKENDS = ("cuda", "xpu", "npu", "mps")


def local_device() -> str:
    """The accelerator of this process's local rank. A launcher may show each rank only its own."""
    if precomputing():
        return "cpu"
    import torch

    for kind in _BACKENDS:
        if count := getattr(getattr(torch, kind, None), "device_count", int)():
            return kind if kind == "mps" else f"{kind}:{world().local_rank % count}"
    raise DeviceError(
        f'device "local" is each rank\'s own accelerator, and torch {torch.__version__} sees none on '
        f'{socket.gethostname()}. Run on a node that has one, or use "cpu".'
    )


def accelerator_identity(device: str) -> str | None:
    """Equal for the processes of one node that mean the same accelerator, however they number it."""
    if device in ("cpu", "meta"):
        return None
    import torch

    kind, index = split_device(device)
    with contextlib.suppress(AssertionError, AttributeError, RuntimeError, TypeError):
        backend = getattr(torch, kind)
        if hasattr(properties := backend.get_device_properties(index), "uuid"):
            return str(properties.uuid)
        # torch 2.4 has it only through NVML, which numbers the devices its own way.
        return str(backend._raw_device_uuid_nvml()[backend._get_nvml_device_index(index)])
    return device
