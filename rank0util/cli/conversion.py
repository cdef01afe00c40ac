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
import typing
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence, Set
from pathlib import Path
from types import GenericAlias, NoneType, SimpleNamespace, UnionType
from typing import Any

import pydantic

_BUILT_AS = {Sequence: list, Iterable: list, Collection: list, Set: set, os.PathLike: Path}
_USUAL_NAMES = vars(typing) | vars(collections.abc) | {"os": os, "pathlib": pathlib}
_USUAL_NAMES |= {"Path": Path, "PathLike": os.PathLike}
"""A module may import these for type checkers only."""


def annotation_of(parameter: inspect.Parameter, namespace: Mapping[str, Any]) -> Any:
    """The annotation, else the type of the default, else `Any`."""
    default, kind = parameter.default, type(parameter.default)
    if parameter.annotation is not parameter.empty:
        holder = SimpleNamespace(__annotations__={"value": parameter.annotation})
        return typing.get_type_hints(holder, {**_USUAL_NAMES, **namespace})["value"]
    if kind in (tuple, list) and len(set(map(type, default))) == 1:
        return GenericAlias(kind, (type(default[0]), ...) if kind is tuple else type(default[0]))
    if kind is int:  # `cutoff=5` may well be given 5.5.
        return int | float
    return kind if isinstance(default, bool | float | str | Path | enum.Enum | tuple | list) else Any


def convert(text: str, annotation: Any) -> Any:
    """Raises ValueError. pydantic would keep text as it is for a union with `str`, so members take turns."""
    is_union = typing.get_origin(annotation) in (typing.Union, UnionType)
    members = typing.get_args(annotation) if is_union else (annotation,)
    for member in sorted(members, key=lambda member: _turn(member, text)):
        if text in (names := _names(member)):
            return names[text]
        for reading in _readings(text, member):
            with contextlib.suppress(ValueError, pydantic.PydanticUserError):
                return member(text) if member in (int, float, str) else _validated(reading, member)
    raise ValueError(f"that is no {inspect.formatannotation(annotation)}")


def _validated(value: Any, member: Any) -> Any:
    if (cls := _class_of(member)) in _BUILT_AS.values():
        member = cls if cls is Path else cls[typing.get_args(member) or Any]
    # Within a tuple, a dataclass takes this config too, and refuses a misspelt field.
    adapter: Any = pydantic.TypeAdapter(tuple[member], config=pydantic.ConfigDict(extra="forbid"))
    return adapter.validate_python((value,))[0]


def _class_of(member: Any) -> Any:
    origin = typing.get_origin(member) or member
    return _BUILT_AS.get(origin, origin)


def _turn(member: Any, text: str) -> int:
    """Any text is a `str`, a `Path`, or a list of one."""
    if _class_of(member) in (list, tuple, set, frozenset):
        return 0 if text.startswith(("[", "(")) else 3
    return 2 if _class_of(member) in (str, Path) else 1


def _readings(text: str, member: Any) -> list[Any]:
    expand: Callable[[str], str] = os.path.expanduser if "Path" in str(member) else str
    names = {name: value for item in typing.get_args(member) for name, value in _names(item).items()}
    inner = text[1:-1] if text[:1] + text[-1:] in ("[]", "()") else text
    value, words = _literal(expand(text)), [expand(word.strip()) for word in inner.split(",") if word.strip()]
    if not isinstance(value, str) and set(inner) & set("[({'\""):  # Its commas may not be between items.
        return [value, text]
    return [value, text, [names.get(word, _literal(word)) for word in words], words]


def _names(member: Any) -> Mapping[str, Any]:
    """The values that are written by a name that pydantic does not know."""
    if (torch := sys.modules.get("torch")) and member is torch.dtype:
        dtypes = {name: item for name, item in vars(torch).items() if isinstance(item, torch.dtype)}
        return dtypes | {f"torch.{name}": item for name, item in dtypes.items()}
    return {"none": None} if member is NoneType else getattr(member, "__members__", {})


def _literal(text: str) -> Any:
    """A Python or JSON literal's value, or else the text itself."""
    for parse in (ast.literal_eval, json.loads):
        with contextlib.suppress(ValueError, SyntaxError, TypeError, RecursionError):
            return parse(text)
    return text
