"""The fields of an argument that count: those that the code reads, less those that `key` names.

If an object goes anywhere that is not followed here, all of it counts.
"""

import contextlib
import enum
import functools
import inspect
import os
import types
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any, NamedTuple

from rank0util.base.errors import CacheKeyError
from rank0util.base.origins import is_installed
from rank0util.state import shapes
from rank0util.state.field_uses import WHOLE, Chain, Step, field_uses
from rank0util.state.identities import declared_identity, known_identity

Identities = Mapping[str, Callable[[Any], Any] | None]
"""The decorator's `key` argument."""

_VALUES = (
    str,
    bytes,
    int,
    float,
    complex,
    list,
    set,
    frozenset,
    os.PathLike,
    enum.Enum,
    type,
    types.ModuleType,
)
# Lightning's properties that only fetch an attribute, and its methods that only report.
_FETCHING = ("hparams", "trainer", "device", "dtype")
_REPORTING = ("log", "log_dict", "print")
_FUNCTIONS = (types.FunctionType, types.MethodType, types.BuiltinFunctionType)
_NOWHERE = object()


class Absent(enum.Enum):
    FIELD = 0


class ClassOnly(NamedTuple):
    """Stands for an object whose fields are listed one by one."""

    value: Any
    assigned: Collection[str] = ()
    """The attributes that the code assigns."""
    escapes: bool = False
    """Whether the object itself goes somewhere that is not followed."""


class Memoised(NamedTuple):
    """The value of a `cached_property`. It is not in the key, and counts only for a result made with it."""

    value: Any


class _Whole(Exception):
    """The object is used in a way that may involve all of it."""


def parameter_uses(function: Callable[..., Any], parameter: str) -> Collection[Chain]:
    """The uses of a parameter by a decorated function. Wrappers of the user's might read anything."""
    inner = _plain_function(function.__func__ if inspect.ismethod(function) else function)
    if inner is None:
        return WHOLE
    code = inner.__code__
    if parameter not in code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]:
        return WHOLE
    # An argument that seems unused may be there to tell calls apart.
    return field_uses(code, parameter) or ([(Step("test"),)] if parameter == "self" else WHOLE)


def counted_fields(
    label: str, value: Any, uses: Collection[Chain], key: Identities, home: str
) -> Iterator[tuple[str, Any]]:
    """The values that count, by labels such as `cfg.data.path`. One that `key` names is left as it is.

    Methods are followed if they are the user's or in the package `home`.
    """
    fields, assigned, escapes = None, set[str](), False
    if label not in key and value is not None and declared_identity(type(value)) is None:
        named = {name[len(label) + 1 :].partition(".")[0] for name in key if name.startswith(f"{label}.")}
        if not issubclass(type(value), Mapping) and (
            unknown := [name for name in named if not hasattr(value, name)]
        ):
            raise CacheKeyError(
                f"key names {f'{label}.{unknown[0]}'!r}, but that {type(value).__name__} has no such field"
            )
        with contextlib.suppress(_Whole):
            fields = _read_fields(value, uses, named, home, assigned)
        if fields is None and named:
            if (every := all_fields(value)) is None:
                raise CacheKeyError(
                    f"key names a field of {label!r}, but a {type(value).__name__} cannot be taken apart. "
                    f"Pass key={{{label!r}: function}} with a function that returns what identifies it."
                )
            fields, escapes = {name: (item, WHOLE) for name, item in every.items()}, True
    if fields is None:
        yield label, value
        return
    yield label, ClassOnly(value, sorted(assigned), escapes)
    for name, (item, inner) in fields.items():
        yield from counted_fields(
            f"{label}.{name}" if "." not in name else f"{label}[{name!r}]", item, inner, key, home
        )


def all_fields(value: Any) -> dict[str, Any] | None:
    """Everything that an object holds, by name, or None if some of it has no name."""
    cls = type(value)
    if (identity := known_identity(cls)) is not None:
        state = identity(value) if issubclass(cls, Mapping) else None
        return state if isinstance(state, dict) and all(type(name) is str for name in state) else None
    if shapes.shape_of(cls) is not shapes.Shape.OPEN or cls in shapes.HOLDERS:
        return None
    cached = shapes.cached_properties(cls)
    own = {
        "hparams" if name == "_hparams" else name: Memoised(item) if name in cached else item
        for name, item in shapes.attributes_of(value).items()
    }
    if issubclass(cls, Mapping):
        if not all(type(name) is str for name in value):
            return None
        beside = own if issubclass(cls, dict) else {}  # Any other mapping keeps its items there.
        return {name: beside[name] for name in beside if name not in value} | dict(value)
    if issubclass(cls, tuple) and hasattr(value, "_fields"):
        return dict(zip(value._fields, value, strict=True)) | own
    return None if issubclass(cls, (*shapes.SEQUENCES, *shapes.SETS)) else own


def _read_fields(
    value: Any, uses: Collection[Chain], named: Collection[str], home: str, assigned: set[str]
) -> dict[str, tuple[Any, Collection[Chain]]]:
    """Each field that is read, with its own uses. Those that are `assigned` are added to that."""
    cls = type(value)
    if () in uses or issubclass(cls, _VALUES) or inspect.isfunction(cls.__getattribute__):
        raise _Whole
    if issubclass(cls, _FUNCTIONS) or (
        all(chain[0].how == "test" for chain in uses) and not hasattr(value, "__dict__")
    ):
        raise _Whole
    fields: dict[str, tuple[Any, set[Chain]]] = {}
    pending, seen = list(uses), set(uses)
    while pending:
        if not (chain := pending.pop()):
            raise _Whole
        step = chain[0]
        if step.how == "test":
            continue
        member = _class_member(cls, step.name) if step.how in ("attribute", "assign") else _NOWHERE
        if step.how == "assign" and type(member) is not property:
            assigned.add(step.name)
        if step.name not in named and (followed := _followed(value, step, member, home)) is not None:
            if type(member) is functools.cached_property and step.name in vars(value):
                fields[step.name] = Memoised(vars(value)[step.name]), {()}
            pending += [use for use in followed if use not in seen]
            seen.update(followed)
        elif step.how != "assign":
            item = _field(value, step, member, step.name in named)
            first, inner = fields.setdefault(step.name, (item, set()))
            if first is not item and any(
                use[0].name == step.name and use[0].how != step.how for use in seen if use
            ):
                raise _Whole
            inner.add(chain[1:])
    return {name: fields[name] for name in sorted(fields)}


def _class_member(cls: type, name: str) -> Any:
    return next((vars(base)[name] for base in cls.__mro__ if name in vars(base)), _NOWHERE)


def _followed(value: Any, step: Step, member: Any, home: str) -> Collection[Chain] | None:
    """What a method or property reads of its object. None if `member` is neither."""
    kind = type(member)
    if kind is property:
        function = member.fset if step.how == "assign" else member.fget
    elif step.how == "assign":
        return ()
    elif kind is functools.cached_property:
        function = member.func
    elif step.name in getattr(value, "__dict__", ()):
        return None
    elif kind in (staticmethod, classmethod) or step.name == "__class__":
        return ()
    elif callable(member) and hasattr(kind, "__get__"):
        function = member
    else:
        return None
    function = _plain_function(function)
    package = str(getattr(function, "__module__", "")).partition(".")[0]
    if "lightning" in package and step.name in _FETCHING + _REPORTING:
        return None if step.name in _FETCHING else ()
    if function is None or not function.__code__.co_argcount:
        raise _Whole
    if is_installed(function.__code__.co_filename) and (package != home or issubclass(type(value), Mapping)):
        raise _Whole
    return field_uses(function.__code__, function.__code__.co_varnames[0])


def _field(value: Any, step: Step, member: Any, is_named: bool) -> Any:
    if step.how != "attribute":
        cls = type(value)
        overridden = (_class_member(cls, name) for name in ("get", "__getitem__", "__contains__"))
        if not issubclass(type(value), Mapping) or any(_is_users_function(method) for method in overridden):
            raise _Whole
        if step.name not in value and hasattr(cls, "__missing__"):
            raise _Whole
    elif (
        hasattr(type(member), "__get__") and not is_named and step.name not in getattr(value, "__dict__", ())
    ):
        plain = type(member) is types.MemberDescriptorType or type(member).__name__ == "_tuplegetter"
        if step.name == "__dict__" or not (plain or type(member) is property):
            raise _Whole
    try:
        return getattr(value, step.name) if step.how == "attribute" else value[step.name]
    except (AttributeError, KeyError):
        return Absent.FIELD
    except Exception:
        raise _Whole from None


def _is_users_function(member: Any) -> bool:
    return inspect.isfunction(member) and not is_installed(member.__code__.co_filename)


def _plain_function(function: Any) -> types.FunctionType | None:
    """The function under wrappers that pass their arguments on unread: ours, torch's and functools'."""
    while (inner := getattr(function, "__dict__", {}).get("__wrapped__")) is not None:
        module = (
            function.__globals__.get("__name__")
            if inspect.isfunction(function)
            else type(function).__module__
        )
        if str(module).partition(".")[0] not in ("rank0util", "torch", "functools", "contextlib", "numpy"):
            return None
        if hasattr(function, "registry"):  # singledispatch
            return None
        function = inner
    return function if inspect.isfunction(function) else None
