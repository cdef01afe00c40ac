"""Every kind of plain data: how a value becomes fields, and how the fields become the value again.

The names and fields here are part of format 1. Add kinds; change none.
"""

import collections
import dataclasses
import enum
import itertools
import pathlib
import struct
import sys
import types
from collections.abc import Callable, Iterable, Mapping, Sequence
from importlib import import_module
from typing import Any, NamedTuple

from rank0util.codec import tensors
from rank0util.codec.classes import Names, StandIn, slots_of
from rank0util.codec.views import view_of

Description = tuple[str, Iterable[Any]]


class NotData(Exception):
    """The value can only be pickled."""


class Bytes(NamedTuple):
    """A field that is stored outside the tree, and comes back as a memoryview."""

    view: memoryview


class ClassName(NamedTuple):
    """A field that comes back as the class that it names."""

    module: str
    qualname: str


def describe(value: Any, names: Names) -> Description:
    cls = type(value)
    if cls in _STANDARD:
        return cls.__name__, _STANDARD[cls](value)
    described = _describe_numpy(value) or _describe_torch(value) or _describe_instance(value, names)
    if described is None:
        raise NotData
    return described


def _flat(mapping: Mapping[Any, Any]) -> Iterable[Any]:
    return itertools.chain.from_iterable(mapping.items())


def _paired(*fields: Any) -> dict[Any, Any]:
    return dict(zip(fields[::2], fields[1::2], strict=True))


_FACTORIES = {cls.__name__: cls for cls in (int, float, list, set, dict)}


def _describe_defaultdict(value: collections.defaultdict[Any, Any]) -> Iterable[Any]:
    for name, factory in _FACTORIES.items():
        if value.default_factory is factory:
            return name, *_flat(value)
    raise NotData


def _ordered_dict(attributes: dict[str, Any], *fields: Any) -> collections.OrderedDict[Any, Any]:
    value = collections.OrderedDict(_paired(*fields))
    vars(value).update(attributes)  # A state_dict has `_metadata`.
    return value


_STANDARD: dict[type, Callable[[Any], Iterable[Any]]] = {
    int: lambda value: [hex(value)],
    float: lambda value: [struct.pack(">d", value).hex()],
    complex: lambda value: [value.real, value.imag],
    bytes: lambda value: [Bytes(memoryview(value))],
    bytearray: lambda value: [Bytes(memoryview(bytes(value)))],
    list: iter,
    tuple: iter,
    set: iter,
    frozenset: iter,
    dict: _flat,
    range: lambda value: [value.start, value.stop, value.step],
    slice: lambda value: [value.start, value.stop, value.step],
    collections.OrderedDict: lambda value: [dict(vars(value)), *_flat(value)],
    collections.Counter: _flat,
    collections.defaultdict: _describe_defaultdict,
    collections.deque: lambda value: [value.maxlen, *value],
    types.SimpleNamespace: lambda value: _flat(vars(value)),
    pathlib.PosixPath: lambda value: [str(value)],
    pathlib.PurePosixPath: lambda value: [str(value)],
}


def _describe_numpy(value: Any) -> Description | None:
    np = sys.modules.get("numpy")
    if np is None:
        return None
    if isinstance(value, np.dtype):
        return "numpy.dtype", [_describe_dtype(value)]
    if type(value) is np.str_:  # As an array it would lose trailing NULs.
        return "numpy.str", [str.__str__(value)]
    if type(value) is np.bytes_:
        return "numpy.bytes", [value.tobytes()[: len(value)]]
    if isinstance(value, np.generic) and type(value) is value.dtype.type:
        return "numpy.scalar", [np.asarray(value)]
    if type(value) is not np.ndarray:
        return None
    dtype = _describe_dtype(value.dtype)
    order = "F" if value.flags.f_contiguous and not value.flags.c_contiguous else "C"
    raw = np.ravel(value, order).view(np.uint8) if value.nbytes else b""
    return "numpy.array", [dtype, order, Bytes(memoryview(raw)), *value.shape]


def _describe_dtype(dtype: Any) -> Any:
    from numpy.lib import format as npy

    is_record = dtype.type.__name__ == "record"
    if dtype.hasobject or dtype.metadata or dtype.isalignedstruct or dtype.isbuiltin == 2 or is_record:
        raise NotData
    if dtype.char in "qQ":  # `long long` is a type of its own, with the description of `long`.
        return dtype.byteorder + dtype.char
    try:
        description = dtype.descr if dtype.names else dtype.str
        if npy.descr_to_dtype(description) == dtype:
            return description
    except (TypeError, ValueError):  # Fields that overlap or are out of order have no description.
        pass
    raise NotData


def _dtype(description: Any) -> Any:
    from numpy.lib import format as npy

    dtype = npy.descr_to_dtype(description)
    if dtype.hasobject:
        raise ValueError("an array of objects cannot be made from bytes")
    return dtype


def _array(description: Any, order: Any, buffer: memoryview, *shape: int) -> Any:
    import numpy as np

    return np.ndarray(shape, _dtype(description), buffer if buffer.nbytes else bytearray(), order=order)


def _describe_torch(value: Any) -> Description | None:
    torch = sys.modules.get("torch")
    if torch is None:
        return None
    if isinstance(value, torch.Tensor):
        fields = None if vars(value) else tensors.take_apart(value)
        return None if fields is None else ("torch.tensor", fields)
    if type(value) is torch.Size:
        return "torch.Size", value
    if type(value) is torch.dtype:
        return "torch.dtype", [tensors.short_name(value)]
    if type(value) is torch.device:
        return "torch.device", [str(value)]
    return None


def _describe_instance(value: Any, names: Names) -> Description | None:
    cls = type(value)
    if isinstance(value, enum.Enum):
        kind, fields = "enum", [value.value]
    elif _is_named_tuple(cls) and not getattr(value, "__dict__", None):
        kind, fields = "namedtuple", [list(cls._fields), *value]
    elif _is_plain_dataclass(cls):
        kind, fields = "dataclass", [_field_names(cls), *_flat(attributes_of(value))]
    else:
        return None
    name = names.name(cls)
    return (kind, [ClassName(*name), *fields]) if names.find(*name) is cls else None


def _is_named_tuple(cls: Any) -> bool:
    return (
        isinstance(cls, type) and issubclass(cls, tuple) and hasattr(cls, "_fields") and hasattr(cls, "_make")
    )


def _is_plain_dataclass(cls: Any) -> bool:
    """Whether setting its attributes is all that it takes to restore an instance."""
    if not (isinstance(cls, type) and dataclasses.is_dataclass(cls)):
        return False
    hooks = ("__new__", "__reduce__", "__reduce_ex__", "__getstate__", "__setstate__", "__del__")
    return all(
        getattr(cls, hook, None) is getattr(object, hook, None)
        or getattr(getattr(cls, hook), "__module__", None) == "dataclasses"
        for hook in hooks
    )


def _field_names(cls: Any) -> list[str]:
    return [field.name for field in dataclasses.fields(cls)]


def attributes_of(value: Any) -> dict[str, Any]:
    slots = {name: getattr(value, name) for name in slots_of(type(value)) if hasattr(value, name)}
    return {**getattr(value, "__dict__", {}), **slots}


def _dataclass(cls: Any, field_names: list[str], *fields: Any) -> Any:
    if not issubclass(cls, StandIn) and (not _is_plain_dataclass(cls) or _field_names(cls) != field_names):
        raise TypeError(f"{cls!r} is no longer a dataclass with the fields {field_names}")
    return _maker(cls, fields[::2])(fields[1::2])


def maker_like(model: Any) -> Callable[[Iterable[Any]], Any]:
    """What makes dataclasses of the class of `model` from values for its attributes."""
    if not (_is_plain_dataclass(type(model)) or isinstance(model, StandIn)):
        raise TypeError(f"{type(model)!r} is not a dataclass")
    return _maker(type(model), list(attributes_of(model)))


def _maker(cls: type, names: Sequence[str]) -> Callable[[Iterable[Any]], Any]:
    slots, new = slots_of(cls), object.__new__

    def make_with_slots(attributes: Iterable[Any]) -> Any:
        value: Any = new(cls)
        for name, attribute in zip(names, attributes, strict=True):
            if name in slots:
                slots[name].__set__(value, attribute)
            else:
                vars(value)[name] = attribute
        return value

    def make(attributes: Iterable[Any]) -> Any:
        value: Any = new(cls)
        value.__dict__.update(zip(names, attributes))  # noqa: B905 (a keyword doubles the cost)
        return value

    return make_with_slots if slots else make


def _named_tuple(cls: Any, field_names: list[str], *items: Any) -> Any:
    if issubclass(cls, StandIn):
        return _maker(cls, field_names)(items)
    if not _is_named_tuple(cls) or list(cls._fields) != field_names:
        raise TypeError(f"{cls!r} is no longer a named tuple with the fields {field_names}")
    return tuple.__new__(cls, items)


def _enum(cls: Any, value: Any) -> Any:
    if not issubclass(cls, enum.Enum | StandIn):
        raise TypeError(f"{cls!r} is no longer an enumeration")
    return cls(value)


BUILDERS: dict[str, Callable[..., Any]] = {
    "int": lambda digits: int(digits, 16),
    "float": lambda digits: struct.unpack(">d", bytes.fromhex(digits))[0],
    "complex": complex,
    "bytes": memoryview.tobytes,
    "bytearray": lambda buffer: bytearray(memoryview(buffer)),
    "list": lambda *items: list(items),
    "tuple": lambda *items: items,
    "set": lambda *items: set(items),
    "frozenset": lambda *items: frozenset(items),
    "dict": _paired,
    "range": range,
    "slice": slice,
    "OrderedDict": _ordered_dict,
    "Counter": lambda *fields: collections.Counter(_paired(*fields)),
    "defaultdict": lambda factory, *fields: collections.defaultdict(_FACTORIES[factory], _paired(*fields)),
    "deque": lambda maxlen, *items: collections.deque(items, maxlen),
    "SimpleNamespace": lambda *fields: types.SimpleNamespace(**_paired(*fields)),
    "PosixPath": pathlib.Path,
    "PurePosixPath": pathlib.PurePosixPath,
    "numpy.dtype": _dtype,
    "numpy.str": lambda text: import_module("numpy").str_(text),
    "numpy.bytes": lambda raw: import_module("numpy").bytes_(bytes(memoryview(raw))),
    "numpy.scalar": lambda array: array[()],
    "numpy.array": _array,
    "torch.tensor": tensors.assemble,
    "torch.Size": lambda *sizes: import_module("torch").Size(sizes),
    "torch.dtype": tensors.dtype_named,
    "torch.device": lambda name: import_module("torch").device(name),
    "view": view_of,
    "enum": _enum,
    "namedtuple": _named_tuple,
    "dataclass": _dataclass,
}
