"""Text from a command line as the value that a parameter's annotation asks for."""

import ast
import collections.abc
import contextlib
import dataclasses
import enum
import inspect
import json
import os
import pathlib
import sys
import types
import typing
from collections.abc import Callable, Mapping
from typing import Any

_NONE = type(None)
_BOOLEANS = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}
_COLLECTIONS: dict[Any, type] = {
    **{cls: cls for cls in (list, tuple, set, frozenset)},
    **dict.fromkeys((collections.abc.Sequence, collections.abc.Iterable, collections.abc.Collection), list),
    collections.abc.Set: set,
}
_PLAIN_DEFAULTS = (bool, int, float, str, pathlib.PurePath, enum.Enum, tuple, list)


def annotation_of(parameter: inspect.Parameter, namespace: Mapping[str, Any]) -> Any:
    """The annotation, else the type of the default, else `Any`."""
    if parameter.annotation is not parameter.empty:
        return _evaluated(parameter.annotation, namespace)
    default = parameter.default
    if isinstance(default, tuple | list) and len({type(item) for item in default}) == 1:
        item = type(default[0])
        return (
            types.GenericAlias(tuple, (item, ...))
            if isinstance(default, tuple)
            else types.GenericAlias(list, item)
        )
    if type(default) is int:  # `cutoff=5` may well be given 5.5.
        return int | float
    return type(default) if isinstance(default, _PLAIN_DEFAULTS) else Any


def convert(given: Any, annotation: Any) -> Any:
    """`given` is text, or an item of a literal that has been parsed. Raises ValueError."""
    origin, arguments = typing.get_origin(annotation) or annotation, typing.get_args(annotation)
    if origin is typing.Annotated:
        return convert(given, arguments[0])
    if hasattr(origin, "__supertype__") or type(origin).__name__ == "TypeAliasType":
        return convert(given, getattr(origin, "__supertype__", None) or origin.__value__)
    if origin in (Any, object):
        return _literal(given)
    if origin in (typing.Union, types.UnionType):
        return _first_fit(given, arguments)
    if origin is typing.Literal:
        return _choice(given, {str(choice): choice for choice in arguments})
    if origin in _COLLECTIONS:
        return _collection(given, _COLLECTIONS[origin], arguments)
    if origin in (dict, collections.abc.Mapping):
        names, values = arguments or (None, None)
        return {_item(name, names): _item(value, values) for name, value in _dict(given).items()}
    if isinstance(origin, type) and dataclasses.is_dataclass(origin):
        hints = typing.get_type_hints(origin)
        return origin(**{name: _item(value, hints.get(name)) for name, value in _dict(given).items()})
    if isinstance(given, list | tuple | set | dict) or (given is None and origin is not _NONE):
        raise ValueError(f"{given!r} is not one {_name(origin)}")
    return _scalar(origin)(str(given))


def _scalar(cls: Any) -> Callable[[str], Any]:
    torch = sys.modules.get("torch")
    if cls is _NONE:
        return lambda text: _choice(text, {"None": None, "none": None, "null": None})
    if cls is bool:
        return lambda text: _choice(text.lower(), _BOOLEANS)
    if cls is bytes:
        return os.fsencode
    if isinstance(cls, enum.EnumMeta):
        members: Mapping[str, Any] = cls.__members__
        return lambda text: _choice(text, {str(item.value): item for item in members.values()} | {**members})
    if cls is os.PathLike or (isinstance(cls, type) and issubclass(cls, pathlib.PurePath)):
        path_type: Any = pathlib.Path if cls is os.PathLike else cls
        return lambda text: path_type(os.path.expanduser(text))
    if torch and cls is torch.dtype:
        dtypes = {name: item for name, item in vars(torch).items() if isinstance(item, torch.dtype)}
        return lambda text: _choice(text.removeprefix("torch."), dtypes)
    is_number = isinstance(cls, type) and cls.__module__ == "numpy" and hasattr(cls, "is_integer")
    if cls in (str, int, float, complex) or is_number or (torch and cls is torch.device):
        return typing.cast(Callable[[str], Any], cls)
    raise ValueError(f"a {_name(cls)} cannot be made from text; call the function from a script instead")


def _first_fit(given: Any, choices: tuple[Any, ...]) -> Any:
    """None first, then what can refuse the text, then the rest in the order written."""
    is_list = isinstance(given, list | tuple) or str(given).startswith(("[", "("))

    def turn(choice: Any) -> int:
        origin = typing.get_origin(choice) or choice
        if origin in _COLLECTIONS:
            return 1 if is_list else 4
        return 0 if choice is _NONE else 3 if origin in (str, pathlib.Path, os.PathLike) else 2

    for choice in sorted(choices, key=turn):
        with contextlib.suppress(ValueError, TypeError, RuntimeError):
            return convert(given, choice)
    raise ValueError(f"it is none of {', '.join(map(_name, choices))}")


def _collection(given: Any, cls: type, arguments: tuple[Any, ...]) -> Any:
    """A literal such as `[1, 2]`, or items between commas."""
    items = _literal(given) if str(given).startswith(("[", "(", "{")) else given
    if isinstance(items, str):
        inner = items[1:-1] if items[:1] + items[-1:] in ("[]", "()", "{}") else items
        items = [word.strip() for word in inner.split(",") if word.strip()]
        items = list(map(_literal, items)) if arguments in ((), (Any,), (Any, ...)) else items
    if not isinstance(items, list | tuple | set):
        raise ValueError(f"{given!r} is not a {cls.__name__}")
    if cls is tuple and arguments and arguments[-1] is not ...:
        if len(items) != len(arguments):
            raise ValueError(f"it takes {len(arguments)} items, not {len(items)}")
        return tuple(map(convert, items, arguments))
    return cls(_item(item, arguments[0] if arguments else None) for item in items)


def _item(given: Any, annotation: Any) -> Any:
    return given if annotation in (None, Any, object) else convert(given, annotation)


def _dict(given: Any) -> dict[Any, Any]:
    if not isinstance(parsed := _literal(given), dict):
        raise ValueError("""write it as a dict, such as '{"name": 1}'""")
    return parsed


def _literal(given: Any) -> Any:
    """A Python or JSON literal's value, or else the text itself."""
    if isinstance(given, str):
        for parse in (ast.literal_eval, json.loads):
            with contextlib.suppress(ValueError, SyntaxError, TypeError, RecursionError):
                return parse(given)
    return given


def _choice(given: Any, choices: Mapping[str, Any]) -> Any:
    if str(given) not in choices:
        raise ValueError(f"choose from {', '.join(choices)}")
    return choices[str(given)]


def _evaluated(annotation: Any, namespace: Mapping[str, Any]) -> Any:
    """Names that the module imports only for type checkers are taken to be the usual ones."""
    usual = {**vars(typing), **vars(collections.abc), "Path": pathlib.Path, "PathLike": os.PathLike}
    holder = types.SimpleNamespace(__annotations__={"value": annotation})
    try:
        return typing.get_type_hints(holder, usual | {"os": os, "pathlib": pathlib, **namespace})["value"]
    except (NameError, AttributeError, SyntaxError, TypeError) as error:
        raise ValueError(f"its annotation {annotation!r} cannot be evaluated: {error}") from None


def _name(annotation: Any) -> str:
    return "None" if annotation is _NONE else getattr(annotation, "__name__", str(annotation))
