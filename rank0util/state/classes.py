"""What the user wrote in a class, as against what Python added, which differs between its releases."""

import dataclasses
import enum
import inspect
import re
import sys
import types
import typing
from collections.abc import Mapping
from typing import Any, NamedTuple

from rank0util.base.patches import unpatched
from rank0util.state.introspection import defaults
from rank0util.state.walk import COPIED_BY_WRAPS

# What the interpreter and the standard library note on a class, some of it only once the class is used.
_NOTES = COPIED_BY_WRAPS | {
    *("__dict__", "__weakref__", "__firstlineno__", "__static_attributes__", "__slotnames__"),
    *("__classdictcell__", "__annotate_func__", "__annotations_cache__", "__orig_bases__", "__parameters__"),
    *("__dataclass_fields__", "__dataclass_params__", "_abc_impl", "_value2member_map_"),
    *("__mutable_keys__", "__readonly_keys__", "__protocol_attrs__", "__non_callable_proto_members__"),
    # pydantic derives these from a model's fields and methods, and puts addresses in them.
    *("__pydantic_core_schema__", "__pydantic_decorators__", "__pydantic_validator__"),
    *("__pydantic_serializer__", "__pydantic_parent_namespace__", "__pydantic_setattr_handlers__"),
}
_CLASS_BUILDERS = re.compile(r"collections|dataclasses|enum|typing|namedtuple_\w+")
_RESERVED = re.compile("_.*_|_make|_replace|_asdict")
_REPR_GUARDS = ("dataclasses", "reprlib")
_PLACE = re.compile(r"0x[0-9a-f]+|(?<![\w<>])[\w<>]+\.(?=[A-Za-z_<])")
"""Addresses and modules' names in the text of a type."""


class Definition(NamedTuple):
    members: dict[str, Any]
    is_assignable: bool
    """Whether the members are the class's own attributes."""
    settings: dict[tuple[str, str], Any]
    """By a field's name and "default", "default_factory" or "metadata"."""
    declarations: list[str]
    """The fields' types, by which a config converts its values, and their options."""
    constructor: Any
    """If Python has generated it."""


def definition_of(cls: type) -> Definition:
    own = vars(cls)
    members = {
        name: unpatched(own[name]) for name in own if name not in _NOTES and not _is_added(name, own[name])
    }
    is_enum, is_compiled = isinstance(cls, enum.EnumMeta), type(cls).__module__.startswith("numba.")
    if is_enum:
        members = _of_enum(cls, members)
    elif is_compiled:  # A jitclass derives from the class that it compiles.
        members = {"fields": str(members["class_type"].struct)}
    made = (_function(own[name]) for name in ("__init__", "__new__") if _is_added(name, own.get(name)))
    constructor = next((function for function in made if function.__code__.co_filename == "<string>"), None)
    settings = {
        (name, "default"): item for name, item in (defaults(constructor) if constructor else {}).items()
    }
    declarations = [f"{name}: {_type_text(kind)}" for name, kind in _annotations(cls).items()]
    if options := own.get("__dataclass_params__"):
        declarations.append(_options(options, "init repr eq order unsafe_hash frozen"))
    for name, field in getattr(cls, "__dataclass_fields__", {}).items():
        declarations.append(f"{name} {_options(field, 'init repr compare hash kw_only')}")
        for kind in ("default", "default_factory", "metadata"):
            if (setting := getattr(field, kind)) is not dataclasses.MISSING and (
                kind != "metadata" or setting
            ):
                settings[name, kind] = setting
    return Definition(members, not (is_enum or is_compiled), settings, declarations, constructor)


def _function(member: Any) -> Any:
    function = member.__func__ if type(member) in (staticmethod, classmethod) else member
    is_repr = type(function) is types.FunctionType and function.__globals__.get("__name__") in _REPR_GUARDS
    return getattr(function, "__wrapped__", function) if is_repr else function


def _is_added(name: str, member: Any) -> bool:
    if type(member).__name__ == "_tuplegetter":
        return True
    if not _RESERVED.fullmatch(name) or type(function := _function(member)) is not types.FunctionType:
        return False
    code = function.__code__
    # `dataclasses` compiles its methods inside a function. Before Python 3.11 they show that by their line.
    in_builder = code.co_firstlineno == 2 and code.co_flags & inspect.CO_NESTED and code.co_name == name
    in_builder = code.co_qualname.startswith("__create_fn__") if sys.version_info >= (3, 11) else in_builder
    is_generated = code.co_filename == "<string>" and bool(in_builder)
    return is_generated or _CLASS_BUILDERS.fullmatch(str(function.__globals__.get("__name__"))) is not None


def _of_enum(cls: Any, members: dict[str, Any]) -> dict[str, Any]:
    """Without its tables, and the methods that it has copied from the type of its values."""
    copied = {"__format__", *["__str__"] * issubclass(cls, enum.IntEnum | enum.IntFlag)}
    kept = {
        name: member
        for name, member in members.items()
        if inspect.isfunction(_function(member))
        or not (name in copied or name in cls._member_map_ or re.fullmatch("_[^_].*_", name))
    }
    return kept | {name: member._value_ for name, member in cls._member_map_.items()}


def _options(holder: Any, names: str) -> str:
    return " ".join(str(getattr(holder, name) is True) for name in names.split())


def _annotations(cls: type) -> Mapping[str, Any]:
    """From Python 3.14 they are made when asked for, and may name what is not defined."""
    if sys.version_info < (3, 14):
        return vars(cls).get("__annotations__", {})  # type: ignore[no-any-return]
    import annotationlib

    return annotationlib.get_annotations(cls, format=annotationlib.Format.FORWARDREF)


def _type_text(kind: Any) -> str:
    if isinstance(kind, list):
        return f"[{', '.join(map(_type_text, kind))}]"
    if (origin := typing.get_origin(kind)) is not None:
        name = "Union" if origin in (typing.Union, types.UnionType) else _type_text(origin)
        arguments = list(typing.get_args(kind))
        return name + (ascii(arguments) if origin is typing.Literal else _type_text(arguments))
    if isinstance(kind, typing.ForwardRef):
        kind = kind.__forward_arg__
    return kind.__qualname__ if isinstance(kind, type) else _PLACE.sub("", repr(kind))
