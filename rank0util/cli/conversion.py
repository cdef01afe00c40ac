"""Text from a command line as the value that a parameter's annotation asks for. pydantic builds the value."""

import ast
import collections.abc
import contextlib
import enum
import inspect
import json
import os
import pathlib
import sys
import types
import typing
from collections.abc import Iterator, Mapping
from typing import Any

import pydantic

_CONCRETE: dict[Any, Any] = {
    **{cls: cls for cls in (list, tuple, set, frozenset)},
    **dict.fromkeys((collections.abc.Sequence, collections.abc.Iterable, collections.abc.Collection), list),
    collections.abc.Set: set,
}
_PLAIN_DEFAULTS = (bool, int, float, str, pathlib.PurePath, enum.Enum, tuple, list)
_FIT_ANY_TEXT = (str, pathlib.Path, os.PathLike)


def annotation_of(parameter: inspect.Parameter, namespace: Mapping[str, Any]) -> Any:
    """The annotation, else the type of the default, else `Any`."""
    if parameter.annotation is not parameter.empty:
        return _evaluated(parameter.annotation, namespace)
    default = parameter.default
    if isinstance(default, tuple | list) and len({type(item) for item in default}) == 1:
        kind, rest = (tuple, (...,)) if isinstance(default, tuple) else (list, ())
        return types.GenericAlias(kind, (type(default[0]), *rest))
    if type(default) is int:  # `cutoff=5` may well be given 5.5.
        return int | float
    return next((type(default) for cls in _PLAIN_DEFAULTS if isinstance(default, cls)), Any)


def convert(text: str, annotation: Any) -> Any:
    """Raises ValueError."""
    if annotation in (Any, object):
        return _literal(text)
    is_union = typing.get_origin(annotation) in (typing.Union, types.UnionType)
    members = typing.get_args(annotation) if is_union else (annotation,)
    problems = []
    for member in sorted(members, key=lambda member: _turn(member, text)):
        try:
            return _validated(text, member)
        except pydantic.ValidationError as error:
            problems.append(error.errors()[0]["msg"])
        except pydantic.PydanticUserError:
            problems.append(f"{member} cannot be made from text; call the function from a script instead")
    raise ValueError(", or ".join(problems))


def _turn(member: Any, text: str) -> int:
    origin = typing.get_origin(member) or member
    if origin in _CONCRETE:
        return 1 if text.startswith(("[", "(")) else 4
    return 0 if origin is types.NoneType else 3 if origin in _FIT_ANY_TEXT else 2


def _validated(text: str, member: Any) -> Any:
    origin, arguments = typing.get_origin(member) or member, typing.get_args(member)
    if text in (names := _names(member)):
        return names[text]
    if origin in _CONCRETE:
        member = _CONCRETE[origin][arguments] if arguments else _CONCRETE[origin]
    # Within a tuple, a dataclass takes this config too, and refuses a misspelt field.
    within: Any = types.GenericAlias(tuple, pathlib.Path if origin is os.PathLike else member)
    adapter: Any = pydantic.TypeAdapter(within, config=pydantic.ConfigDict(extra="forbid"))
    *readings, last = _readings(text, origin, is_path="Path" in str(member))
    for reading in readings:
        with contextlib.suppress(pydantic.ValidationError):
            return adapter.validate_python((reading,), strict=True)[0]
        with contextlib.suppress(pydantic.ValidationError, TypeError):
            return adapter.validate_json(json.dumps([reading]), strict=True)[0]
    return adapter.validate_python((last,), strict=origin is int)[0]


def _readings(text: str, origin: Any, *, is_path: bool) -> Iterator[Any]:
    """What the text may mean. All but the last must have the right type already, as JSON has types."""
    expand = os.path.expanduser if is_path else str
    value = _literal(text)
    if origin not in _CONCRETE:
        yield from [value] * (not isinstance(value, str))
        yield value if isinstance(value, dict) and origin not in _FIT_ANY_TEXT else expand(text)
    elif text.startswith(("[", "(", "{")) and not isinstance(value, str):
        yield from (value, value)
    else:
        inner = text[1:-1] if text[:1] + text[-1:] in ("[]", "()", "{}") else text
        words = [expand(word.strip()) for word in inner.split(",") if word.strip()]
        yield from ([_literal(word) for word in words], words)


def _names(member: Any) -> Mapping[str, Any]:
    """The values that are written by a name that pydantic does not know."""
    if member is types.NoneType:
        return {"none": None}
    if (torch := sys.modules.get("torch")) and member is torch.dtype:
        dtypes = {name: item for name, item in vars(torch).items() if isinstance(item, torch.dtype)}
        return dtypes | {f"torch.{name}": item for name, item in dtypes.items()}
    return member.__members__ if isinstance(member, enum.EnumMeta) else {}


def _literal(text: str) -> Any:
    """A Python or JSON literal's value, or else the text itself."""
    for parse in (ast.literal_eval, json.loads):
        with contextlib.suppress(ValueError, SyntaxError, TypeError, RecursionError):
            return parse(text)
    return text


def _evaluated(annotation: Any, namespace: Mapping[str, Any]) -> Any:
    """Names that the module imports only for type checkers are taken to be the usual ones."""
    usual = {**vars(typing), **vars(collections.abc), "Path": pathlib.Path, "PathLike": os.PathLike}
    holder = types.SimpleNamespace(__annotations__={"value": annotation})
    try:
        return typing.get_type_hints(holder, usual | {"os": os, "pathlib": pathlib, **namespace})["value"]
    except (NameError, AttributeError, SyntaxError, TypeError) as error:
        raise ValueError(f"its annotation {annotation!r} cannot be evaluated: {error}") from None
