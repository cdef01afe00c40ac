"""What the program has set in its own modules since their import.

A child imports those modules afresh, while the key describes them as the parent has them. So the numbers and
texts that the work reaches are set in the child too. Other objects are only compared: a copy in place of one
would break its aliases and sentinels. What the work assigns itself is left alone, since a flag that says
"loaded" is not true there.
"""

import contextlib
import dis
import functools
import importlib
import itertools
import os
import pathlib
import re
import sys
import time
import types
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from cloudpickle.cloudpickle import list_registry_pickle_by_value

from rank0util.base.errors import ComputeError
from rank0util.codec import SCRIPT_NAMES
from rank0util.state import Reach, has_matching_source, is_device, is_library_class, nested_code

_PLAIN = (type(None), bool, int, float, complex, str, bytes, pathlib.PosixPath, pathlib.WindowsPath)
_DEPTH, _MOST_FIELDS = 4, 1000
_OF_THE_JOB = re.compile(r"_*((local_|global_|node_)?(rank|world_size)|(is_)?(distributed|ddp))", re.I)
"""An isolated child is no rank of the job."""
_IMPORTED_AT = time.time()
_differing: list[str] = []
"""In a child, the variables that are still not as the parent has them."""


class Setting(NamedTuple):
    module: str
    cls: str
    name: str
    digest: str
    plain: dict[tuple[str, ...], Any] | None
    """The numbers and texts in it, each by the names that lead to it. None if the work assigns it."""


class Settings(NamedTuple):
    variables: Sequence[Setting] = ()
    imported_later: Sequence[str] = ()
    """The modules that the work imports only while it runs."""


def settings_of(home: Any, sent: Iterable[Any], sender: str, *, isolated: bool) -> Settings:
    """`sent` are the functions, classes and modules that were pickled along with the function `home`."""
    reach = Reach(home, [home, *sent])
    for function in reach.functions:
        if _is_imported(function.__module__) and _was_edited(function):
            raise ComputeError(
                f"{sender} starts a process that imports {function.__code__.co_filename}, in which "
                f"{function.__qualname__} was edited after this process imported it. Restart, or reload it."
            )
    assigned = {name for function in reach.functions for name in _assigned_by(function)}
    settings = []
    for module, cls, name in list(reach.variables):
        if _is_imported(module) and not (isolated and _OF_THE_JOB.fullmatch(name)):
            with contextlib.suppress(AttributeError, KeyError, RecursionError):  # A local class goes whole.
                if not is_device(name, value := vars(_owner(sys.modules[module], cls))[name]):
                    plain = None if name in assigned else dict(_plain_values((name,), value, assigned))
                    settings.append(Setting(module, cls, name, reach.shallow_digest(value), plain))
    return Settings(settings, list(reach.imported))


def restore(home: Any, settings: Settings) -> None:
    for module in settings.imported_later:
        with contextlib.suppress(Exception):  # The work will meet this too, if it needs the module.
            importlib.import_module(module)
    owners = []
    for setting in settings.variables:
        # A module is not loaded if all that the work needs of it was copied.
        with contextlib.suppress(KeyError, AttributeError):
            owners.append((setting, owner := _owner(sys.modules[setting.module], setting.cls)))
            for path, value in (setting.plain or {}).items():
                _set(owner, path, value)
    digest = Reach(home, ()).shallow_digest
    for (module, cls, name, wanted, plain), owner in owners:
        value = vars(owner).get(name)
        is_yet_to_be_filled = plain is None and _is_plain(value) and not value
        if not is_yet_to_be_filled and digest(value) != wanted:
            _differing.append(".".join(filter(None, (module, cls, name))))


def settings_note() -> str | None:
    if not _differing:
        return None
    return (
        f"the work ran in a new process, which had {', '.join(_differing[:3])} as the import makes it, and "
        "not as this program had it. If that changes the result, pass the value as an argument."
    )


def _plain_values(path: tuple[str, ...], value: Any, assigned: Collection[str]) -> Iterator[tuple[Any, Any]]:
    if _is_plain(value):
        yield path, value
    elif len(path) < _DEPTH and len(fields := _fields(value)) <= _MOST_FIELDS:
        for name, item in list(fields.items()):
            if type(name) is str and name not in assigned and not is_device(name, item):
                yield from _plain_values((*path, name), item, assigned)


def _set(owner: Any, path: tuple[str, ...], value: Any) -> None:
    """In place, and only where the import has put a plain value too: a new key may be a memo's."""
    fields = vars(owner)
    for name in path[:-1]:
        fields = _fields(fields.get(name))
    if path[-1] in fields and _is_plain(fields[path[-1]]):
        if len(path) > 1:
            fields[path[-1]] = value
        elif repr(fields[path[0]]) != repr(value):
            setattr(owner, path[0], value)


def _is_plain(value: Any) -> bool:
    return type(value) in _PLAIN or (type(value) is tuple and all(map(_is_plain, value)))


def _fields(value: Any) -> dict[Any, Any]:
    """Of a dict, a namespace, or a function or an object of the user's."""
    cls = type(value)
    if issubclass(cls, dict):
        return value  # type: ignore[no-any-return]
    is_open = cls in (types.SimpleNamespace, types.FunctionType) or cls.__module__ == "argparse"
    if is_open or not (is_library_class(cls) or issubclass(cls, type | types.ModuleType)):
        return getattr(value, "__dict__", {})
    return {}


def _assigned_by(function: types.FunctionType) -> Iterator[str]:
    """The globals, attributes and literal keys. A constructor's attributes are those of a new object."""
    for code in nested_code(function.__code__):
        steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
        for before, step in itertools.pairwise(steps):
            is_attribute = step.opname == "STORE_ATTR" and code.co_name not in ("__init__", "__post_init__")
            if is_attribute or step.opname == "STORE_GLOBAL":
                yield step.argval
            elif (before.opname, step.opname) == ("LOAD_CONST", "STORE_SUBSCR"):
                yield str(before.argval)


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
