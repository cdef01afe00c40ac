"""What the program has set in its own modules since their import.

A child imports those modules afresh, while the key describes them as the parent has them. So the variables
that the work reaches go along, and replace the child's where they differ.
"""

import contextlib
import functools
import importlib
import io
import os
import pickle
import re
import sys
import time
import types
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from cloudpickle.cloudpickle import list_registry_pickle_by_value

from rank0util.codec import SCRIPT_NAMES
from rank0util.devices.relocation import RelocatingPickler
from rank0util.errors import ComputeError
from rank0util.keys import Reach, has_matching_source, is_device
from rank0util.log import logger

_MOST_BYTES = 64 << 20
_OF_THE_JOB = re.compile(r"_*((local_|global_|node_)?(rank|world_size)|(is_)?(distributed|ddp))", re.I)
"""An isolated child is no rank of the job."""
_ABSENT = object()
_IMPORTED_AT = time.time()


class Setting(NamedTuple):
    module: str
    cls: str
    name: str
    digest: str
    pickled: bytes | None


def settings_of(home: Any, sent: Iterable[Any], device: str | None, sender: str) -> list[Setting]:
    """`sent` are the functions, classes and modules that were pickled along with the function `home`."""
    reach = Reach(home, [home, *sent])
    for function in reach.functions:
        if _is_imported(function.__module__) and _was_edited(function):
            raise ComputeError(
                f"{sender} starts a process that imports {function.__code__.co_filename}, in which "
                f"{function.__qualname__} was edited after this process imported it. Restart, or reload it."
            )
    return list(_settings(reach, device))


def restore(home: Any, settings: list[Setting]) -> None:
    digest = Reach(home, ()).shallow_digest
    for module, cls, name, wanted, pickled in settings:
        try:
            owner = _owner(importlib.import_module(module), cls)
        except Exception:  # The work will meet this too, if it needs the module.
            continue
        with contextlib.suppress(Exception):
            if digest(vars(owner).get(name, _ABSENT)) == wanted:
                continue
            if pickled is not None:
                setattr(owner, name, pickle.loads(pickled))
                continue
        logger.warning(
            "%s is too large to send to a new process, or cannot be pickled. That process has the value "
            "that the import gives it, which differs from this one's.",
            ".".join(filter(None, (module, cls, name))),
        )


def _settings(reach: Reach, device: str | None) -> Iterator[Setting]:
    for module, cls, name in list(reach.variables):
        if _is_imported(module) and not (device and _OF_THE_JOB.fullmatch(name)):
            with contextlib.suppress(AttributeError, KeyError, RecursionError):  # A local class goes whole.
                value = vars(_owner(sys.modules[module], cls))[name]
                if not is_device(name, value):  # The child sees other devices.
                    yield Setting(module, cls, name, reach.shallow_digest(value), _pickled(value, device))


def _owner(module: types.ModuleType, cls: str) -> Any:
    return functools.reduce(getattr, filter(None, cls.split(".")), module)


def _is_imported(module: str) -> bool:
    """By the child, as against copied to it."""
    return module in sys.modules and module not in (*SCRIPT_NAMES, *list_registry_pickle_by_value())


def _was_edited(function: types.FunctionType) -> bool:
    code = function.__code__
    with contextlib.suppress(OSError):
        is_new = code.co_name != "<lambda>" and os.path.getmtime(code.co_filename) > _IMPORTED_AT
        return is_new and not has_matching_source(code)
    return False


def _pickled(value: Any, device: str | None) -> bytes | None:
    file = io.BytesIO()

    def check_size(part: Any) -> None:
        """Before a memory map is read."""
        if file.tell() + (part.nbytes if hasattr(type(part), "nbytes") else 0) > _MOST_BYTES:
            raise OverflowError

    try:
        RelocatingPickler(file, device, check_size).dump(value)
    except Exception:
        return None
    return file.getvalue() if file.tell() <= _MOST_BYTES else None
