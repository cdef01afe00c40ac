"""Pickling for a new process. An isolated child's mask hides or renumbers the parent's GPUs."""

import functools
import io
import sys
from collections.abc import Callable, Mapping
from typing import IO, Any

import cloudpickle

from rank0util.base.origins import SCRIPT_NAMES
from rank0util.codec import faithful
from rank0util.state.walk import LRU_CACHE

_EVERYWHERE = ("cpu", "meta")


class RelocatingPickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Whatever is on an accelerator here is loaded onto `device`, if one is given. The rest stays put."""

    def __init__(
        self, file: IO[bytes], device: str | None, same: Mapping[int, Any], find: Callable[[Any], Any]
    ) -> None:
        """`same` has, by id, the objects that the child gets from `find`, each with the argument for that."""
        super().__init__(file, protocol=5)
        self._device, self._same, self._find = device, same, find

    def reducer_override(self, value: Any) -> Any:
        if id(value) in self._same:
            return self._find, (self._same[id(value)],)
        # cloudpickle copies the script's functions and classes, but not these two. They start empty.
        if type(value) is functools.cached_property:
            return functools.cached_property, (value.func,), {"attrname": value.attrname}
        if type(value) is LRU_CACHE and value.__module__ in SCRIPT_NAMES:
            return _lru_cached, (value.__wrapped__, value.cache_parameters())
        torch = sys.modules.get("torch") if self._device else None
        if torch and isinstance(value, torch.device) and value.type not in _EVERYWHERE:
            return torch.device, (self._device,)
        # At the level of storages, so that views, parameters and subclasses come out as they went in.
        if torch and isinstance(value, torch.TypedStorage | torch.UntypedStorage):
            _, (saved,) = value.__reduce__()
            return _load_storage, (saved, self._device)
        return faithful.reduce(value) or super().reducer_override(value)


def _lru_cached(function: Any, parameters: dict[str, Any]) -> Any:
    return functools.lru_cache(**parameters)(function)


def _load_storage(saved: bytes, device: str) -> Any:
    import torch

    restore: Any = torch.serialization.default_restore_location

    def place(storage: Any, location: str) -> Any:
        return restore(storage, location if location in _EVERYWHERE else device)

    return torch.load(io.BytesIO(saved), map_location=place, weights_only=False)
