"""What an object holds: its attributes, its items, and what only its class can read.

A value's class is `type(value)`. `isinstance` would ask the value, and a proxy may lie or raise.
"""

import collections
import contextlib
import contextvars
import enum
import functools
import pathlib
import struct
import sys
import threading
import types
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from rank0util.base.origins import class_names, is_library_class, per_class
from rank0util.codec import slots_of
from rank0util.state.identities import hidden_attributes, known_identity, no_effect
from rank0util.state.tokens import SCALARS
from rank0util.state.workers import workers_of


class Shape(enum.Enum):
    VALUE = enum.auto()
    """It cannot change, and has no identity worth keeping."""
    PLUMBING = enum.auto()
    """A logger, a lock, a pool: what happens inside it is no effect of the work."""
    OPEN = enum.auto()
    """All that it holds is in its attributes and items."""
    ARRAY = enum.auto()
    SEALED = enum.auto()
    """It is compared by its token, and changed as a whole."""


def _held_by(variable: contextvars.ContextVar[Any]) -> dict[str, Any]:
    with contextlib.suppress(LookupError):
        return {"value": variable.get()}
    return {}


def _read(*names: str) -> Callable[[Any], dict[str, Any]]:
    return lambda value: {name: getattr(value, name) for name in names}


HOLDERS: dict[type, Callable[[Any], dict[str, Any]]] = {
    types.MethodType: _read("__func__", "__self__"),
    types.MethodWrapperType: _read("__name__", "__self__"),
    types.BuiltinMethodType: _read("__name__", "__self__"),
    types.MappingProxyType: lambda proxy: {"items": dict(proxy)},
    functools.partial: _read("func", "args", "keywords"),
    functools.cached_property: _read("func"),
    property: _read("fget", "fset", "fdel"),
    staticmethod: _read("__func__"),
    classmethod: _read("__func__"),
    weakref.ref: lambda reference: {"referent": reference()},
    contextvars.ContextVar: _held_by,
    threading.local: vars,
    struct.Struct: lambda layout: {"format": layout.format.encode()},
    **dict.fromkeys(map(type, ({}.keys(), {}.values(), {}.items())), lambda view: {"items": list(view)}),
}
"""Python's own objects that only hold others."""
SEQUENCES = (list, tuple, collections.deque)
SETS = (set, frozenset)
DEFINITIONS = (type, types.FunctionType, types.ModuleType)
_VALUES = (*SCALARS, str, pathlib.PurePath, enum.Enum, slice, *DEFINITIONS)
_OPEN_BASES = (
    object,
    dict,
    *SEQUENCES,
    *SETS,
    types.SimpleNamespace,
    collections.defaultdict,
    collections.OrderedDict,
)
_VALUE_NAMES = {
    "numpy generic",
    "numpy dtype",
    "torch dtype",
    "torch device",
    "torch Size",
    "builtins ellipsis",
}
_PLUMBING = (
    *("_thread", "threading", "_queue", "multiprocessing", "concurrent", "asyncio", "_abc", "tqdm", "fsspec"),
    *(
        "torch.distributed.distributed_c10d",
        "torch._C._distributed",
        "rank0util.batching",
        "rank0util.dataset",
    ),
)
# These have a row among the identities, and yet a change of one of their fields can be repeated alone.
_OPEN_NAMES = {
    *("omegaconf Node", "torch_geometric Data", "xarray Dataset", "xarray DataArray", "xarray Variable"),
    "torch Module",
}
_NOT_ENTERED = {
    "builtins cell",
    "xarray CachingFileManager",
    "xarray AbstractDataStore",
    "xarray BackendArray",
}


@per_class
def shape_of(cls: type) -> Shape:
    names, identity = set(class_names(cls)), known_identity(cls)
    if names & {"numpy ndarray", "torch Tensor"}:
        return Shape.ARRAY
    if issubclass(cls, _VALUES) or names & _VALUE_NAMES:
        return Shape.VALUE
    if cls in HOLDERS or names & _OPEN_NAMES:
        return Shape.OPEN
    if is_plumbing(cls) or identity is no_effect or names & _NOT_ENTERED or _is_trainer(cls):
        return Shape.PLUMBING
    return Shape.SEALED if identity or not is_made_in_python(cls) else Shape.OPEN


def is_plumbing(cls: type) -> bool:
    """Whether its objects hold no data."""
    module = f"{cls.__module__}."
    is_shared_memory = module.startswith(("multiprocessing.shared", "multiprocessing.managers"))
    return module.startswith(tuple(f"{name}." for name in _PLUMBING)) and not is_shared_memory


def _is_trainer(cls: type) -> bool:
    return any(name.endswith("lightning Trainer") for name in class_names(cls))


@per_class
def is_made_in_python(cls: type) -> bool:
    """Whether none of its state is in C, but for the items of a standard container."""
    if cls in _OPEN_BASES:
        return True
    if type(vars(cls).get("__new__")) is types.BuiltinFunctionType or cls.__base__ is None:
        return False
    # A class in C need not have a `__new__`, but then takes more room than its slots and its dict explain.
    slots = sum(type(member) is types.MemberDescriptorType for member in vars(cls).values())
    room = struct.calcsize("P") * (2 + slots * ("__slots__" in vars(cls)))
    is_mutable = not cls.__flags__ & 1 << 8
    return (
        is_mutable
        and cls.__basicsize__ <= cls.__base__.__basicsize__ + room
        and is_made_in_python(cls.__base__)
    )


def attributes_of(value: Any) -> dict[str, Any]:
    """A copy, by name, without those that a library keeps for its own use."""
    cls = type(value)
    if cls in HOLDERS:
        return dict(HOLDERS[cls](value))
    hidden, slots, extra = _layout(cls)
    attributes = dict(object.__getattribute__(value, "__dict__")) if cls.__dictoffset__ else {}
    for name, slot in slots.items():
        with contextlib.suppress(AttributeError):
            attributes[name] = slot.__get__(value)
    for name in hidden:
        attributes.pop(name, None)
    return attributes | extra(value) if extra else attributes


@per_class
def _layout(cls: type) -> tuple[frozenset[str], dict[str, Any], Callable[[Any], dict[str, Any]] | None]:
    names, slots = class_names(cls), slots_of(cls)
    if "torch Tensor" in names:
        return frozenset(), {}, _autograd_of
    if "torch RecursiveScriptModule" in names:
        hidden = frozenset({"_c", "_parameters", "_buffers", "_modules", "forward"})
        return (
            hidden,
            {},
            lambda it: {**it._parameters, **it._buffers, **it._modules, "training": it.training},
        )
    extra = workers_of if "torch DataLoader" in names else None
    return hidden_attributes(cls), slots if is_made_in_python(cls) else {}, extra


def _autograd_of(tensor: Any) -> dict[str, Any]:
    grad = tensor.grad if tensor.is_leaf else None
    return {"requires_grad": tensor.requires_grad, "grad": grad, "_backward_hooks": tensor._backward_hooks}


def items_of(value: Any) -> Any:
    """A copy of a container's items, as a dict or a list. None for any other object."""
    cls = type(value)
    if cls is tuple or cls is list:
        return list(value)
    if issubclass(cls, dict):
        return dict(
            collections.OrderedDict.items(value)
            if issubclass(cls, collections.OrderedDict)
            else dict.items(value)
        )
    base = next((base for base in (*SEQUENCES, *SETS) if issubclass(cls, base)), None)
    if base is not None:
        return list(base.__iter__(value))
    if "pandas NDFrame" in class_names(cls):  # The objects in its cells.
        columns = [value] if value.ndim == 1 else [value.iloc[:, at] for at in range(value.shape[1])]
        return [cell for column in columns if column.dtype == object for cell in column]
    is_array = shape_of(cls) is Shape.ARRAY and getattr(value.dtype, "kind", "") == "O"
    return list(value.flat) if is_array else None


def elements_of(value: Any) -> Any:
    """A plain view of an array or tensor."""
    np = sys.modules["numpy"]
    if isinstance(value, np.ndarray):
        return np.ndarray.view(value, np.ndarray)
    tensor = sys.modules["torch"].Tensor
    return plain if type(plain := value.detach()) is tensor else plain.as_subclass(tensor)


def without_cached_properties(cls: type, attributes: Mapping[str, Any]) -> dict[str, Any]:
    cached = cached_properties(cls)
    return {name: item for name, item in attributes.items() if name not in cached}


@per_class
def cached_properties(cls: type) -> frozenset[str]:
    members = {name: member for base in reversed(cls.__mro__) for name, member in vars(base).items()}
    return frozenset(name for name in members if issubclass(type(members[name]), functools.cached_property))


@per_class
def holds_settings(cls: type) -> bool:
    """Whether a bare word in it may name a folder. In a library's object, "data" is only a word."""
    is_container = issubclass(cls, Mapping | Sequence) or hasattr(cls, "__dataclass_fields__")
    return is_container or not is_library_class(cls)
