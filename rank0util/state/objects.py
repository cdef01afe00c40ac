"""Tokens for everything that is not plain data: paths, objects, and callables that wrap other callables."""

import contextvars
import copyreg
import dataclasses
import enum
import functools
import gc
import marshal
import os
import pathlib
import struct
import sys
import threading
import types
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Protocol

from rank0util.state.fields import ClassOnly, without_cached_properties
from rank0util.state.files import MANY_FILES
from rank0util.state.identities import Attributes, Text, declared_identity, known_identity, no_effect
from rank0util.state.observed.spies import Spy
from rank0util.state.origins import is_library_class
from rank0util.state.paths import Content, Named, Prober, absolute, could_be_path
from rank0util.state.values import Hasher, combine, text_token

COPIED_BY_WRAPS = frozenset(
    {
        "__module__",
        "__doc__",
        "__annotations__",
        "__annotate__",
        "__signature__",
        "__type_params__",
        "__rank0__",
    }
)

_PARTS: dict[type, Callable[[Any], Any]] = {
    types.MethodType: lambda method: (method.__func__, method.__self__),
    types.MethodWrapperType: lambda method: (method.__name__, method.__self__),
    types.MappingProxyType: dict,
    functools.partial: lambda partial: (partial.func, partial.args, partial.keywords),
    functools.cached_property: lambda member: member.func,
    property: lambda member: (member.fget, member.fset, member.fdel),
    staticmethod: lambda member: member.__func__,
    classmethod: lambda member: member.__func__,
    memoryview: lambda view: (view.format, view.shape, view.tobytes()),
    weakref.ref: lambda reference: reference(),
    contextvars.ContextVar: lambda variable: _held_by(variable),
    threading.local: vars,
    struct.Struct: lambda layout: layout.format.encode(),
    type({}.keys()): list,
    type({}.values()): list,
    type({}.items()): list,
}
_DESCRIPTORS = (
    types.MemberDescriptorType,
    types.GetSetDescriptorType,
    types.WrapperDescriptorType,
    types.MethodDescriptorType,
    types.ClassMethodDescriptorType,
)
LRU_CACHE: Any = type(functools.cache(len))
# Where functools, numba, numpy and TorchScript keep the function that they wrap.
_WRAPPED = ("__wrapped__", "py_func", "pyfunc", "_torchdynamo_inline")
_WRAPPER_SETTINGS = ("__self__", "targetoptions", "otypes", "refresh")


class _Strings(enum.Enum):
    """Which strings may be paths."""

    ANY = enum.auto()
    NOT_WORDS = enum.auto()
    """Inside a library's object, "data" is no folder, but "data/train" and a file's name are paths."""
    NONE = enum.auto()


class Unhashable(Exception):
    """Holds the object whose state cannot be read."""


class Definitions(Protocol):
    """Gives tokens for functions, classes and modules."""

    first_release: bool

    def token(self, definition: Any) -> bytes: ...
    def class_token(self, cls: type) -> bytes: ...
    def add_memo(self, name: str, value: Any) -> None: ...
    def is_users(self, module: object) -> bool: ...


class ObjectHasher(Hasher):
    """Hashes one part of a key, and collects the paths in it.

    An object whose state cannot be read raises `Unhashable`, or goes to `on_unhashable` if that is given.
    Unless `strings_locate`, a string that names a file is collected, but its token is only its text.
    """

    def __init__(
        self,
        definitions: Definitions,
        prober: Prober,
        on_unhashable: Callable[[Any], Any] | None = None,
        *,
        strings_locate: bool = True,
    ) -> None:
        super().__init__()
        self.paths = Named()
        self._definitions = definitions
        self._prober = prober
        self._on_unhashable = on_unhashable
        self._strings_locate = strings_locate
        self._strings = _Strings.ANY
        self._ways: dict[type, Callable[[Any], bytes]] = {}
        self._class_tokens: dict[type, bytes] = {}

    def string(self, value: str) -> bytes:
        if self._strings is not _Strings.NONE and could_be_path(value):
            if not self._prober.exists(value):
                if self._strings is _Strings.ANY:
                    self.paths.absent.add(value)
            elif self._strings is _Strings.ANY or os.path.dirname(value) or not os.path.isdir(value):
                location = self._location(value)
                if self._strings_locate:
                    return combine("existing", [text_token(value), location])
        return text_token(value)

    def key(self, name: str) -> bytes:
        return self.string(name) if self._definitions.first_release else text_token(name)

    def compound(self, value: Any) -> bytes:
        cls = type(value)
        if cls is list or cls is tuple:
            return (len(value) > MANY_FILES and self._many_paths(value)) or super().compound(value)
        if cls not in self._ways:
            self._ways[cls] = self._way(cls)
        return self._ways[cls](value)

    def _way(self, cls: type) -> Callable[[Any], bytes]:
        """How to hash the instances of a class."""
        if cls is Text:
            return lambda text: self._with(_Strings.NONE, self.token, text.value)
        if cls is ClassOnly:
            return lambda only: combine("fields of", [self._class_token(only.cls)])
        if cls is Attributes:
            return lambda state: self._state(dict(state))
        if cls is Spy:
            return lambda spy: self.token(spy.__wrapped__)
        if identity := not issubclass(cls, type) and declared_identity(cls):
            return lambda value: self._instance(
                value, [self._with(_Strings.ANY, self.token, identity(value))]
            )
        known, way = known_identity(cls), super().compound
        if known is no_effect:
            return lambda value: combine("no effect", [])
        if known is not None:
            way = functools.partial(self._known, known)
        package = str(cls.__module__).partition(".")[0]
        if package in (*sys.stdlib_module_names, "numpy") or cls is getattr(
            sys.modules.get("torch"), "Tensor", None
        ):
            return way
        holds_settings = (
            not is_library_class(cls) or issubclass(cls, Mapping | Sequence) or dataclasses.is_dataclass(cls)
        )
        return functools.partial(self._with, _Strings.ANY if holds_settings else _Strings.NOT_WORDS, way)

    def _with(self, strings: _Strings, way: Callable[[Any], bytes], value: Any) -> bytes:
        before = self._strings
        if before is not _Strings.NONE:
            self._strings = strings
        try:
            return way(value)
        finally:
            self._strings = before

    def _known(self, identity: Callable[[Any], Any], value: Any) -> bytes:
        try:
            state = identity(value)
        except (AttributeError, KeyError, NotImplementedError):  # Another version of the library.
            state = NotImplemented
        if state is NotImplemented:
            return self.other(value)
        tokens = [self.token(state)]
        if type(state) is not Attributes and not is_library_class(type(value)):  # What a subclass adds.
            own = getattr(value, "__dict__", {})
            tokens.append(self._state({name: own[name] for name in own if not name.startswith("_")}))
        return self._instance(value, tokens)

    def _many_paths(self, items: Sequence[Any]) -> bytes | None:
        cls = type(items[0])
        if (
            self._definitions.first_release
            or self._strings is _Strings.NONE
            or len(set(map(type, items))) > 1
        ):
            return None
        if not (issubclass(cls, pathlib.Path) or (cls is str and os.path.isfile(items[0]))):
            return None
        texts = tuple(map(str, items))
        self.paths.lists.append(texts)
        return combine(f"{type(items).__name__} of {cls.__name__}", [self.token(marshal.dumps(texts, 2))])

    def other(self, value: Any) -> bytes:
        cls = type(value)
        if issubclass(cls, type) or cls is types.FunctionType or issubclass(cls, types.ModuleType):
            return self._definitions.token(value)
        if cls is Content:
            self.paths.contents.append(absolute(value.path))
            return b"content%d;" % len(self.paths.contents)
        if cls.__module__.startswith("pathlib") and issubclass(cls, pathlib.PurePath):
            return combine("path", [self._location(str(value))])
        return self._callable(value) or self._subclass(value) or self._reduced(value)

    def _location(self, path: str) -> bytes:
        path = absolute(path)
        self.paths.located[path] = self._prober.resolve(path)
        return text_token(self.paths.located[path])

    def _class_token(self, cls: type) -> bytes:
        if cls not in self._class_tokens:
            self._class_tokens[cls] = self._definitions.class_token(cls)
        return self._class_tokens[cls]

    def _instance(self, value: Any, tokens: Iterable[bytes]) -> bytes:
        return combine("instance", [self._class_token(type(value)), *tokens])

    def _state(self, state: Any) -> bytes:
        if type(state) is dict and all(type(name) is str for name in state):
            return self.attributes({name: state[name] for name in state if name not in COPIED_BY_WRAPS})
        if type(state) is tuple and len(state) == 2:  # Attributes and slots.
            return combine("pair", map(self._state, state))
        return self.token(state)

    def _callable(self, value: Any) -> bytes | None:
        cls = type(value)
        if name := self._exported_name(value):
            return combine("library", [text_token(name)])
        if cls in _PARTS:
            return combine(cls.__name__, [self.token(_PARTS[cls](value))])
        if issubclass(cls, _DESCRIPTORS):
            return combine("descriptor", [text_token(f"{value.__objclass__.__name__}.{value.__name__}")])
        if not callable(value) or self._definitions.is_users(cls.__module__):
            return None
        own = getattr(value, "__dict__", {})
        wrapped = [own[name] for name in _WRAPPED if name in own]
        if not wrapped:
            return None
        is_users = self._definitions.is_users(own.get("__module__"))
        if cls is LRU_CACHE and is_users and value.cache_info().currsize:
            self._definitions.add_memo(own["__qualname__"], _kept_by(value))
        settings = {name: own[name] for name in _WRAPPER_SETTINGS if name in own}
        if "py_func" in own and not (self._definitions.first_release or getattr(value, "_can_compile", True)):
            # numba was given the types.
            settings["signatures"] = sorted(str(each).encode() for each in value.nopython_signatures)
        return self._instance(value, [self.token(wrapped[0]), self.attributes(settings)])

    def _exported_name(self, value: Any) -> str | None:
        """The name of an object that a library offers as a function: `random.random`, `scipy.stats.norm`."""
        if not callable(value):
            return None
        is_method = type(value) in (types.MethodType, types.BuiltinMethodType)
        module = type(value.__self__ if is_method else value).__module__
        if self._definitions.is_users(module):
            return None
        exports = list(getattr(sys.modules.get(module), "__dict__", {}).items())
        return next((f"{module}.{name}" for name, export in exports if export is value), None)

    def _subclass(self, value: Any) -> bytes | None:
        """Objects whose pickled form would differ between equal values, or leave out what they hold."""
        cls, np, torch = type(value), sys.modules.get("numpy"), sys.modules.get("torch")
        if issubclass(cls, set | frozenset):
            content: Any = set(value)
        elif np and issubclass(cls, np.ndarray):
            content = np.asarray(value)
        elif np and cls is np.ufunc and value.__name__.endswith("(vectorized)"):
            # Only the garbage collector is told which function `frompyfunc` was given.
            return self._instance(value, [self.token(list(filter(callable, gc.get_referents(value))))])
        elif torch and issubclass(cls, torch.Tensor):
            content = _tensor_content(value)
        else:
            return None
        return self._instance(value, [self.token(content), self._state(getattr(value, "__dict__", None))])

    def _reduced(self, value: Any) -> bytes:
        """Class and state, as `copy` and `pickle` would see them."""
        cls = type(value)
        reducer: Any = copyreg.dispatch_table.get(cls)
        try:
            reduced = reducer(value) if reducer else value.__reduce_ex__(4)
        except Exception as error:
            if isinstance(error, RecursionError | MemoryError):
                raise
            torch = sys.modules.get("torch")
            if torch and issubclass(cls, torch.nn.Module):  # One with parametrizations refuses to pickle.
                return self._instance(value, [self._state(vars(value))])
            return self._unreadable(value)
        if isinstance(reduced, str):  # A module's own object, which is pickled by name.
            where = str(getattr(value, "__module__", None))
            if self._definitions.is_users(where):
                return self._instance(
                    value, [text_token(reduced), self._state(getattr(value, "__dict__", None))]
                )
            return combine("library", [text_token(f"{where}.{reduced}")])
        make, arguments, *rest = reduced
        state, items, pairs = [*rest, None, None, None][:3]
        if type(state) is dict:
            own = without_cached_properties(cls, state)
            for name in state.keys() - own.keys() if len(own) < len(state) else ():
                self._definitions.add_memo(f"{cls.__name__}.{name}", state[name])
            state = own or (None if state else state)
        if getattr(make, "__module__", None) == "copyreg" or make is cls:
            make, arguments = None, tuple(item for item in arguments if item is not cls)
        tokens = [self.token(make), self.token(arguments), self._state(state)]
        tokens += [self.token(list(items or ())), self.token(dict(pairs or ()))]
        if issubclass(cls, os.PathLike):
            tokens.append(self._location(os.fsdecode(value)))
        return self._instance(value, tokens)

    def _unreadable(self, value: Any) -> bytes:
        if issubclass(type(value), os.PathLike):
            return self._instance(value, [self._location(os.fsdecode(value))])
        if self._on_unhashable is None:
            raise Unhashable(value)
        return self._instance(value, [self.token(self._on_unhashable(value))])


def _kept_by(function: Any) -> list[Any]:
    """The arguments and results in an `lru_cache`, which only the garbage collector is told."""
    held = [
        item for item in gc.get_referents(function) if item is not vars(function) and type(item) is not object
    ]
    if function.cache_info().maxsize is None:
        return [item for item in held if type(item) is dict]
    # The table's values are links, whose contents are listed before it.
    size = function.cache_info().currsize
    return [item for item in held if not isinstance(item, type) and item is not function.__wrapped__][
        : 2 * size
    ]


def _held_by(variable: contextvars.ContextVar[Any]) -> list[Any]:
    try:
        return [variable.get()]
    except LookupError:
        return []


def _tensor_content(tensor: Any) -> Any:
    import torch

    if tensor.is_meta or torch.nn.parameter.is_lazy(tensor):
        return tensor.dtype, tuple(tensor.size())
    if tensor.is_quantized:
        return tensor.dtype, tensor.int_repr(), tensor.dequantize()
    if tensor.is_nested:
        return tensor.unbind()
    if tensor.is_mkldnn:
        return tensor.to_dense()
    if type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:  # A DTensor, say.
        raise Unhashable(tensor)
    return tensor.as_subclass(torch.Tensor)
