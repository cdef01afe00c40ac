"""Replacing functions while the work runs, under every name that they have, and putting them back.

An audit hook would see some of the same calls, but it cannot be removed, and would slow the training that
follows. The garbage collector finds the other names: `from h5py import File`, a closure, a default.
"""

import contextlib
import functools
import gc
import importlib.machinery
import pkgutil
import sys
import threading
import types
from collections.abc import Callable, Iterator, Mapping, Sequence, Sized
from typing import Any

from rank0util.base.context import after_fork

Handler = Callable[..., Any]
"""Is called with the original and then its arguments, and calls it."""
_Swap = Callable[[Mapping[int, Any]], None]
"""Replaces what one place holds, given the replacements by the id of what they replace."""


class Spy:
    """Stands in for a function, a method or an extension's class, and compares equal to it."""

    def __init__(self, target: str, original: Any, handler: Handler, listeners: Sized) -> None:
        functools.update_wrapper(self, original, updated=())
        self.__wrapped__, self._target, self._handled = original, target, types.MethodType(handler, original)
        self._listeners = listeners

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if self._listeners:
            return self._handled(*args, **kwargs)
        return self.__wrapped__(*args, **kwargs)

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        binds = instance is not None and hasattr(type(self.__wrapped__), "__get__")
        return types.MethodType(self, instance) if binds else self

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """For `isinstance`, with which libraries sort what they find in a module."""
        return type(self.__wrapped__)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__wrapped__, name)

    def __eq__(self, other: object) -> bool:
        return self.__wrapped__ is unspied(other)

    def __hash__(self) -> int:
        return hash(self.__wrapped__)

    def __reduce__(self) -> tuple[Any, ...]:
        return pkgutil.resolve_name, (self._target,)

    def __instancecheck__(self, instance: object) -> bool:
        return isinstance(instance, self.__wrapped__)

    def __subclasscheck__(self, cls: Any) -> bool:
        return issubclass(unspied(cls), self.__wrapped__)

    def __mro_entries__(self, bases: object) -> tuple[type]:
        return (self.__wrapped__,)

    def __or__(self, other: Any) -> Any:
        return self.__wrapped__ | unspied(other)

    def __ror__(self, other: Any) -> Any:
        return other | self.__wrapped__


def unspied(value: Any) -> Any:
    return value.__wrapped__ if type(value) is Spy else value


class Spies:
    """`handlers` are by module and then by name. No module is imported: a later import is noticed.

    No handler is called while `listeners` is empty.
    """

    def __init__(self, handlers: Mapping[str, Mapping[str, Handler]], listeners: Sized) -> None:
        self._listeners = listeners
        self._waiting = dict(handlers)
        self._importing: set[str] = set()
        self._spies: dict[int, Spy] = {}
        self._originals: dict[int, Any] = {}
        """Like `_spies`, by the id of what each replaces."""
        self._holders: dict[object, _Swap] = {}
        self._counts: dict[int, int] = {}
        self._users = 0
        self._new_lock()
        after_fork(self._new_lock)

    def install(self) -> None:
        with self._lock:
            self._users += 1
            if self._users == 1:
                self._adopt()
                self._swap(self._spies)
                sys.meta_path = [self, *sys.meta_path]  # Another thread may be going through the list.

    def remove(self) -> None:
        with self._lock:
            self._users -= 1
            if not self._users:
                sys.meta_path = [finder for finder in sys.meta_path if finder is not self]
                self._swap(self._originals)

    def find_spec(self, name: str, path: Sequence[str] | None, target: Any = None) -> Any:
        """As a finder in `sys.meta_path`: the usual spec, whose loader then installs that module's spies."""
        if name not in self._waiting:
            return None
        finders = [finder for finder in sys.meta_path if finder is not self and hasattr(finder, "find_spec")]
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in finders)), None)
        loader: Any = getattr(spec, "loader", None)
        if isinstance(loader, importlib.machinery.SourceFileLoader):
            vars(loader)["exec_module"] = functools.partial(self._load, loader)
        return spec

    def _load(self, loader: Any, module: types.ModuleType) -> None:
        del loader.exec_module
        self._importing.add(module.__name__)
        try:
            loader.exec_module(module)
        finally:
            self._importing.discard(module.__name__)
        with self._lock:
            if self._users and self._adopt():
                self._swap(self._spies)

    def _new_lock(self) -> None:
        self._lock = threading.RLock()

    def _adopt(self) -> bool:
        """Make the spies of the modules that have been imported since. Whether there are any."""
        ready = [name for name in self._waiting if sys.modules.get(name) and name not in self._importing]
        for module in ready:
            for name, handler in self._waiting.pop(module).items():
                with contextlib.suppress(AttributeError):  # Another version, or another system.
                    original = unspied(functools.reduce(getattr, name.split("."), sys.modules[module]))
                    if id(original) not in self._spies:
                        spy = self._spies[id(original)] = Spy(
                            f"{module}:{name}", original, handler, self._listeners
                        )
                        self._originals[id(spy)] = original
        return bool(ready)

    def _swap(self, replacements: Mapping[int, Any]) -> None:
        """A search of the heap is slow, so it is repeated only for what has gained or lost a reference."""
        outgoing = self._originals if replacements is self._spies else self._spies
        counts = _reference_counts(outgoing)
        moved = [item for item in outgoing.values() if counts[id(item)] != self._counts.get(id(item))]
        self._holders.update(_holders(moved, spared=(self._spies, self._originals)) if moved else ())
        for swap in self._holders.values():
            swap(replacements)
        self._counts = _reference_counts(replacements)


def _reference_counts(items: Mapping[int, Any]) -> dict[int, int]:
    return {id(item): sys.getrefcount(item) for item in items.values()}


def _holders(targets: Sequence[Any], spared: Sequence[object]) -> Iterator[tuple[object, _Swap]]:
    """For each place that holds one of `targets`, an identity and a function that replaces what is there."""
    wanted = set(map(id, targets))
    found = gc.get_referrers(*targets)
    if gc.get_freeze_count():  # Frozen objects are not searched.
        found += [getattr(module, "__dict__", None) for module in list(sys.modules.values())]
    indirect = [holder for holder in found if type(holder) is tuple or _is_class_namespace(holder)]
    for holder in [*found, *(gc.get_referrers(*indirect) if indirect else ())]:
        cls = type(holder)
        if cls in _ATTRIBUTES:
            yield id(holder), functools.partial(_ATTRIBUTES[cls], holder)
        elif cls is not Spy and id(holder) not in map(id, spared):
            for name, value in list(_namespace(holder).items()):
                if id(value) in wanted and name != "__wrapped__":
                    yield (id(holder), name), functools.partial(_swap_item, holder, name)


def _is_class_namespace(holder: Any) -> bool:
    return type(holder) is dict and "__module__" in holder and "__name__" not in holder


def _namespace(holder: Any) -> Mapping[Any, Any]:
    """Empty for an extension module, where C code and pickle must find the real thing."""
    if type(holder) is not dict:
        with contextlib.suppress(Exception):
            return dict(vars(holder))
        return {}
    spec = holder.get("__spec__") if holder is not sys.modules["builtins"].__dict__ else None
    origin = str(getattr(spec, "origin", ""))
    compiled = origin == "built-in" or origin.endswith(tuple(importlib.machinery.EXTENSION_SUFFIXES))
    return {} if compiled or _is_class_namespace(holder) else holder


def _swap_item(holder: Any, name: Any, replacements: Mapping[int, Any]) -> None:
    namespace = holder if type(holder) is dict else vars(holder)
    if (new := replacements.get(id(namespace.get(name)))) is not None:
        if type(namespace) is dict:
            namespace[name] = new
        else:
            type.__setattr__(holder, name, new)


def _swap_cell(cell: types.CellType, replacements: Mapping[int, Any]) -> None:
    with contextlib.suppress(KeyError, ValueError):
        cell.cell_contents = replacements[id(cell.cell_contents)]


def _swap_defaults(function: types.FunctionType, replacements: Mapping[int, Any]) -> None:
    if function.__defaults__:
        function.__defaults__ = tuple(replacements.get(id(value), value) for value in function.__defaults__)


def _swap_method(method: Any, replacements: Mapping[int, Any]) -> None:
    method.__init__(replacements.get(id(method.__func__), method.__func__))


def _swap_partial(partial: Any, replacements: Mapping[int, Any]) -> None:
    function = replacements.get(id(partial.func), partial.func)
    partial.__setstate__((function, partial.args, partial.keywords, vars(partial)))


_ATTRIBUTES: dict[type, Callable[[Any, Mapping[int, Any]], None]] = {
    types.CellType: _swap_cell,
    types.FunctionType: _swap_defaults,
    staticmethod: _swap_method,
    classmethod: _swap_method,
    functools.partial: _swap_partial,
}
