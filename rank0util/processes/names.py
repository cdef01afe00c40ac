"""Device names: which are allowed, and which exist. The CPU needs no torch for either."""

import re
import socket

from rank0util.base.context import precomputing
from rank0util.base.errors import Rank0Error

_NAME = re.compile(r"([a-z][a-z_]*)(?::([0-9]{1,3}))?")
# A machine has at most one of these, so they need no index.
_SINGLE = ("cpu", "meta", "mps")


class DeviceError(Rank0Error, ValueError):
    """A device is badly named, or is not there."""


def parse_device(device: object) -> str:
    """The normal form of a name or a `torch.device`: "cpu", or a type and an index such as "cuda:0"."""
    match = _NAME.fullmatch(str(device))
    if match is None:
        raise DeviceError(f'{device!r} is not a device. Use "cpu", or a type and an index such as "cuda:0".')
    kind, index = match.groups()
    if kind in _SINGLE and not int(index or 0):
        return str(kind)
    if index is None:
        raise DeviceError(
            f"device {kind!r} has no index, which is how every rank lands on the same GPU. "
            'Use "cpu", or a type and an index such as "cuda:0".'
        )
    return "cpu" if precomputing() else f"{kind}:{int(index)}"


def split_device(device: str) -> tuple[str, int]:
    kind, _, index = device.partition(":")
    return kind, int(index or 0)


def require_device(device: object) -> str:
    """Like `parse_device`, for a device that this process can see. Counting devices opens none of them."""
    name = parse_device(device)
    if name in ("cpu", "meta"):
        return name
    import torch

    kind, index = split_device(name)
    counter = getattr(getattr(torch, kind, None), "device_count", None)
    if counter is None:
        reason = f"torch {torch.__version__} has no {kind!r} backend loaded"
    elif index >= (count := counter()):
        reason = f"torch {torch.__version__} sees {count} {kind} device{'' if count == 1 else 's'}"
    else:
        return name
    raise DeviceError(
        f"device {name!r} does not exist on {socket.gethostname()}: {reason}. "
        'Choose a device that this process can see, or "cpu".'
    )
