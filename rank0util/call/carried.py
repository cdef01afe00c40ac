"""What one shard reads and keeps for the next, in a memo, a lazy global or an import.

The later shards of that process use it without reading it, so their records must be told.
"""

import builtins
import collections
import functools
import gc
import operator
import sys
import types
from collections.abc import Iterable
from typing import Any

from rank0util.codec import SCRIPT_NAMES
from rank0util.state import LRU_CACHE, Record, is_installed, is_library_class

_MOST_OBJECTS = 20_000
_LONG = 1000
"""Of a longer container, only the length is watched."""
_MOST_INPUTS = 200
"""Every later shard's entry holds all that is carried."""
_CONTAINERS = (dict, list, set, tuple, collections.deque)
_HOLDERS = (*_CONTAINERS, types.CellType, types.MethodType, types.SimpleNamespace, functools.partial)
_TOO_MANY = (
    f"the shards read over {_MOST_INPUTS} files while they changed globals, attributes or memos. If one "
    "keeps what it read for later shards, an edit of that file may not make those run again."
)


class Carried:
    """It is made before the work is sent to the workers, and so each process has its own."""

    def __init__(self) -> None:
        self._reads = Record()
        self._state: _State | None = None
        self.note: str | None = None

    def before(self, roots: Iterable[Any]) -> None:
        if self._state is None and self.note is None:
            self._state = _State(roots)

    def after(self, record: Record) -> None:
        """Add to a shard's `record` what the earlier shards may have kept."""
        own, kept = record.reads(), self._reads
        record.include(kept)
        is_new = not (own.stamps.items() <= kept.stamps.items() and own.rows <= kept.rows)
        if is_new and self._state is not None and self._state.has_changed():
            self._state = None
            if len(kept.stamps) + len(kept.rows) > _MOST_INPUTS:
                self.note = _TOO_MANY
            kept.include(own)


class _State:
    """What the user's objects refer to, from `roots` and from the user's modules, nearest first."""

    def __init__(self, roots: Iterable[Any]) -> None:
        self._modules, self._module_count = _users_modules(), len(sys.modules)
        self._short: list[Any] = []
        self._long: list[Any] = []
        self._namespaces: list[dict[str, Any]] = []
        pending, seen = collections.deque([*roots, *self._modules]), {id(vars(builtins))}
        while pending and len(seen) < _MOST_OBJECTS:
            if id(value := pending.popleft()) in seen or not _is_users(value):
                continue
            seen.add(id(value))
            if _is_namespace(value):
                self._namespaces.append(value)
                pending += _variables([value])
            elif issubclass(type(value), _CONTAINERS) and len(value) > _LONG:
                self._long.append(value)
            else:
                self._short.append(value)
                pending += gc.get_referents(value)
        self._before, self._lengths = self._referents(), list(map(len, self._long))

    def has_changed(self) -> bool:
        now = self._referents()
        return (
            len(now) != len(self._before)
            or not all(map(operator.is_, now, self._before))
            or list(map(len, self._long)) != self._lengths
            or (len(sys.modules) != self._module_count and _users_modules() != self._modules)
        )

    def _referents(self) -> list[Any]:
        return gc.get_referents(*self._short) + _variables(self._namespaces)


def _is_namespace(value: Any) -> bool:
    return type(value) is dict and "__builtins__" in value


def _variables(namespaces: list[dict[str, Any]]) -> list[Any]:
    """Without Python's own, such as its note of the warnings that were shown."""
    return [value for each in namespaces for name, value in list(each.items()) if str(name)[-2:] != "__"]


def _users_modules() -> list[Any]:
    return [module for module in list(sys.modules.values()) if _is_users(module)]


def _is_users(value: Any) -> bool:
    cls = type(value)
    if issubclass(cls, types.ModuleType):
        return _is_users_namespace(object.__getattribute__(value, "__dict__"))
    if cls is types.FunctionType:  # A library's decorator holds the user's function.
        return _is_users_namespace(value.__globals__) or _is_users(vars(value).get("__wrapped__"))
    if cls is LRU_CACHE:
        return _is_users(value.__wrapped__)
    if _is_namespace(value):
        return _is_users_namespace(value)
    if cls.__module__ == "argparse" and cls.__name__ == "Namespace":
        return True
    return issubclass(cls, _HOLDERS) or not is_library_class(value if issubclass(cls, type) else cls)


def _is_users_namespace(namespace: dict[str, Any]) -> bool:
    name, file = str(namespace.get("__name__")), namespace.get("__file__")
    if type(file) is not str:
        return name in SCRIPT_NAMES
    return not is_installed(file) and name.partition(".")[0] != "rank0util"
