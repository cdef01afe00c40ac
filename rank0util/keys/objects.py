"""Tokens for everything that is not plain data: paths, objects, and callables that wrap other callables."""

import contextvars
import copyreg
import functools
import gc
import logging
import os
import pathlib
import struct
import sys
import threading
import types
import weakref
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Protocol

from rank0util.keys.paths import Content, Named, Prober, absolute, could_be_path
from rank0util.keys.values import Hasher, combine, text_token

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
_WITHOUT_EFFECT = (logging.Logger, logging.LoggerAdapter, type(os.environ))
# Where functools, numba, numpy and TorchScript keep the function that they wrap.
_WRAPPED = ("__wrapped__", "py_func", "pyfunc", "_torchdynamo_inline")
_WRAPPER_SETTINGS = ("__self__", "targetoptions", "otypes", "refresh")
# How a DataLoader fetches does not change what it yields.
_LOADER_SETTINGS = (
    "num_workers",
    "prefetch_factor",
    "persistent_workers",
    "pin_memory",
    "pin_memory_device",
    "timeout",
    "_iterator",
    "_DataLoader__multiprocessing_context",
)


class Unhashable(Exception):
    """Holds the object whose state cannot be read."""


class Definitions(Protocol):
    """Gives tokens for functions, classes and modules."""

    def token(self, definition: Any) -> bytes: ...
    def class_token(self, cls: type) -> bytes: ...
    def is_users(self, module: object) -> bool: ...


class ObjectHasher(Hasher):
    """Hashes one part of a key, and collects the paths in it.

    An object whose state cannot be read raises `Unhashable`, or goes to `on_unhashable` if that is given.
    """

    def __init__(
        self, definitions: Definitions, prober: Prober, on_unhashable: Callable[[Any], Any] | None = None
    ) -> None:
        super().__init__()
        self.paths = Named()
        self._definitions = definitions
        self._prober = prober
        self._on_unhashable = on_unhashable

    def string(self, value: str) -> bytes:
        if could_be_path(value):
            if self._prober.exists(value):
                return combine("existing", [text_token(value), self._location(value)])
            self.paths.absent.add(value)
        return text_token(value)

    def other(self, value: Any) -> bytes:
        cls = type(value)
        if issubclass(cls, type) or cls is types.FunctionType or issubclass(cls, types.ModuleType):
            return self._definitions.token(value)
        if cls is Content:
            self.paths.contents.append(absolute(value.path))
            return b"content%d;" % len(self.paths.contents)
        if hasattr(cls, "__rank0_key__"):
            return self._instance(value, [self.token(value.__rank0_key__())])
        if cls.__module__.startswith("pathlib") and issubclass(cls, pathlib.PurePath):
            return combine("path", [self._location(str(value))])
        if issubclass(cls, _WITHOUT_EFFECT):
            return combine("no effect", [])
        return self._callable(value) or self._subclass(value) or self._reduced(value)

    def _location(self, path: str) -> bytes:
        path = absolute(path)
        self.paths.located[path] = self._prober.resolve(path)
        return text_token(self.paths.located[path])

    def _instance(self, value: Any, tokens: Iterable[bytes]) -> bytes:
        return combine("instance", [self._definitions.class_token(type(value)), *tokens])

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
        settings = {name: own[name] for name in _WRAPPER_SETTINGS if name in own}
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
        elif np and cls is np.lib.npyio.NpzFile and isinstance(getattr(value.zip, "filename", None), str):
            return self._instance(value, [self._location(value.zip.filename)])
        elif np and cls is np.ufunc and value.__name__.endswith("(vectorized)"):
            # Only the garbage collector is told which function `frompyfunc` was given.
            return self._instance(value, [self.token(list(filter(callable, gc.get_referents(value))))])
        elif torch and issubclass(cls, torch.Tensor):
            content = _tensor_content(value)
        elif torch and issubclass(cls, torch.Generator):
            content = value.get_state()
        elif torch and issubclass(cls, torch.jit.ScriptModule):
            content = str(value.inlined_graph), dict(value.state_dict()), value.training
            return self._instance(value, [self.token(content)])
        elif torch and issubclass(cls, torch.nn.Module) and "_orig_mod" in value._modules:  # torch.compile
            return self._instance(value, [self.token(value._orig_mod)])
        elif torch and issubclass(cls, torch.utils.data.DataLoader):
            return self._instance(value, [self._state(_without(vars(value), _LOADER_SETTINGS))])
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


def _held_by(variable: contextvars.ContextVar[Any]) -> list[Any]:
    try:
        return [variable.get()]
    except LookupError:
        return []


def _without(mapping: Mapping[str, Any], names: Iterable[str]) -> dict[str, Any]:
    return {name: mapping[name] for name in mapping if name not in names}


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
