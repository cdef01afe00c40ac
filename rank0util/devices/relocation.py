"""Pickling for an isolated child, whose mask hides or renumbers the GPUs that the parent's tensors are on."""

import io
import sys
from typing import IO, Any

import cloudpickle

_EVERYWHERE = ("cpu", "meta")


class RelocatingPickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Whatever is on an accelerator here is loaded onto `device`. The rest stays where it is."""

    def __init__(self, file: IO[bytes], device: str) -> None:
        super().__init__(file, protocol=5)
        self._device = device

    def reducer_override(self, value: Any) -> Any:
        torch = sys.modules.get("torch")
        if torch and isinstance(value, torch.device) and value.type not in _EVERYWHERE:
            return torch.device, (self._device,)
        # At the level of storages, so that views, parameters and subclasses come out as they went in.
        if torch and isinstance(value, torch.TypedStorage | torch.UntypedStorage):
            _, (saved,) = value.__reduce__()
            return _load_storage, (saved, self._device)
        return super().reducer_override(value)


def _load_storage(saved: bytes, device: str) -> Any:
    import torch

    restore: Any = torch.serialization.default_restore_location

    def place(storage: Any, location: str) -> Any:
        return restore(storage, location if location in _EVERYWHERE else device)

    return torch.load(io.BytesIO(saved), map_location=place, weights_only=False)
