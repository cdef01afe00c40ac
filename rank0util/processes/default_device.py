"""torch's default device during the work. A DataLoader still loads on the CPU, as it does outside a call."""

import contextlib
import os
import sys
from collections.abc import Iterator
from types import FrameType
from typing import Any

import torch
import torch.utils._device

# torch has no public way to read the default device without starting it, or to make exceptions to it.
_modes: Any = torch.overrides
_devices: Any = torch.utils._device


@contextlib.contextmanager
def default_device(device: str) -> Iterator[None]:
    """Make `device` the default, and then restore the earlier one, even if the block has set another."""
    modes, current = _modes._get_current_function_mode_stack(), _devices.CURRENT_DEVICE
    set_by_user = dict(vars(torch._GLOBAL_DEVICE_CONTEXT))
    defaults = [str(mode.device) for mode in modes if isinstance(mode, _devices.DeviceContext)]
    try:
        # A mode slows every operation, so the CPU gets one only if it is not the default already.
        if {device, torch._C._get_default_device(), *defaults} != {"cpu"}:
            others = [mode for mode in modes if not isinstance(mode, _devices.DeviceContext)]
            _set_modes([_PinnedDevice(device), *others], torch.device(device), {})
        yield
    finally:
        _set_modes(modes, current, set_by_user)


def _set_modes(modes: list[Any], current: torch.device | None, set_by_user: dict[str, Any]) -> None:
    for _ in _modes._get_current_function_mode_stack():
        _modes._pop_mode()
    for mode in modes:
        _modes._push_mode(mode)
    _devices.CURRENT_DEVICE = current
    vars(torch._GLOBAL_DEVICE_CONTEXT).clear()
    vars(torch._GLOBAL_DEVICE_CONTEXT).update(set_by_user)


class _PinnedDevice(_devices.DeviceContext):  # type: ignore[misc]
    def __init__(self, device: str) -> None:
        super().__init__(device)
        self._pid = os.getpid()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        generator = kwargs.get("generator")
        if func in _devices._device_constructors() and kwargs.get("device") is None:
            device = self.device if torch.compiler.is_compiling() or not self._needs_the_cpu() else "cpu"
            if generator is not None and generator.device.type != torch.device(device).type:
                return func(*args, **{**kwargs, "device": generator.device}).to(device)
            kwargs["device"] = device
        elif func is torch.Tensor.random_ and generator is not None and generator.device != args[0].device:
            # How a DataLoader draws its seed, if it was given a generator on the GPU.
            return args[0].copy_(func(args[0].to(generator.device), *args[1:], **kwargs))
        return func(*args, **kwargs)

    def _needs_the_cpu(self) -> bool:
        """True in a forked child, which cannot start CUDA, and in a sampler, dataset or collate function."""
        frame: FrameType | None = sys._getframe()
        while frame and not (module := str(frame.f_globals.get("__name__"))).startswith("rank0util.call."):
            if module.startswith("torch.utils.data."):
                return True
            frame = frame.f_back
        return os.getpid() != self._pid
