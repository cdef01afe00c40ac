"""The key of a call: its code, its arguments and the files that they name.

A miss costs time, and a stale hit costs a wrong model. When in doubt, miss.
"""

import inspect
import os
import pathlib
import platform
import sys
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from rank0util.errors import CacheKeyError
from rank0util.keys.code import Parts
from rank0util.keys.files import MISSING, FileSet
from rank0util.keys.introspection import closure_values
from rank0util.keys.objects import Unhashable
from rank0util.keys.origins import module_name
from rank0util.keys.paths import Named, absolute
from rank0util.keys.references import assigned_cells
from rank0util.keys.short_repr import short_repr
from rank0util.keys.values import Hasher, combine, digest_of, hex_digest, is_device

Identities = Mapping[str, Callable[[Any], Any] | None]
"""The decorator's `key` argument."""

_NAME_DIGITS = 8
_NAMED_IN_A_MESSAGE = 5


@dataclass(frozen=True)
class CallKey:
    name: str
    digest: str
    """It ends with digits that depend on `name` alone, so a function's entries can be found by file name."""
    parts: dict[str, str]
    """Digests by labels such as "argument cutoff"."""
    arguments: dict[str, str]
    """Short descriptions, for people."""
    _files: FileSet = field(repr=False, compare=False)
    _indices: Sequence[int] = field(repr=False, compare=False)
    """Which of `_files` are this key's."""
    _absent: set[str] = field(repr=False, compare=False)

    def header(self, seconds: float) -> dict[str, Any]:
        """The header of this call's entry, for work that took `seconds`."""
        return {
            **provenance(self.digest, self.name, seconds),
            "arguments": self.arguments,
            "parts": self.parts,
        }

    def changed_inputs(self) -> list[str]:
        """The paths that have changed or appeared since the key was made. If any has, store nothing."""
        return self._files.changed(self._indices) + [
            text for text in sorted(self._absent) if os.path.exists(absolute(text))
        ]

    def is_relative(self, digest: str) -> bool:
        """Whether `digest` is the key of a function with the same name."""
        return digest.endswith(self.digest[-_NAME_DIGITS:])

    def distance(self, parts: Mapping[str, Any]) -> int:
        return len(_differing(parts, self.parts))


def provenance(digest: str, name: str, seconds: float) -> dict[str, Any]:
    from rank0util import __version__  # The package imports this module before it has a version.

    return {
        "key": digest,
        "name": name,
        "seconds": seconds,
        "created": time.time(),
        "host": platform.node(),
        "python": platform.python_version(),
        "rank0util": __version__,
    }


def call_key(
    function: Callable[..., Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    *,
    key: Identities | None = None,
    version: object = None,
    directory: pathlib.Path | None = None,
    extra: Mapping[str, str] | None = None,
) -> CallKey:
    """The key of `function(*args, **kwargs)`. File digests are memoised in the cache `directory`.

    `extra` holds further parts, by label.
    """
    key = key or {}
    root = inspect.unwrap(function)
    name = getattr(root, "__qualname__", type(root).__qualname__)
    arguments = _arguments(function, args, kwargs, key)
    parts = Parts(root, follow_classes=version is None, ignored=key)
    try:
        if version is None:
            parts.add_variable("function", "", function)
        else:
            _add_version(parts, function, name, version)
        for parameter, value in arguments.items():
            add_argument(parts, name, parameter, value, key)
        parts.finish()
    except RecursionError:
        raise CacheKeyError(
            f"{name}: something that it uses is nested too deeply for a cache key. Give that object a "
            "__rank0_key__ method, or list the argument in key=."
        ) from None

    parts.digests |= {label: digest_of(text) for label, text in (extra or {}).items()}
    return keys_of(name, [(parts, arguments)], directory)[0]


def keys_of(
    name: str, calls: Sequence[tuple[Parts, Mapping[str, Any]]], directory: pathlib.Path | None
) -> list[CallKey]:
    """A key for each (parts, arguments). Their files are digested together."""
    own = [
        {path for named in parts.paths.values() for path in (*named.located, *named.contents)}
        for parts, _ in calls
    ]
    indices = {path: index for index, path in enumerate(sorted(set().union(*own)))}
    files = FileSet(list(indices), directory)
    contents = dict(zip(indices, files.digests, strict=True))
    keys, suffix = [], digest_of(name)[:_NAME_DIGITS]
    for (parts, arguments), paths in zip(calls, own, strict=True):
        digests = dict(parts.digests)
        for label, named in parts.paths.items():
            if named.located or named.contents:
                digests[f"files of {label}"] = _files_digest(named, contents)
        digest = digest_of([name, sorted(digests.items())]) + suffix
        absent = {text for named in parts.paths.values() for text in named.absent}
        shown = {
            word: short_repr(value) for word, value in arguments.items() if f"argument {word}" in digests
        }
        keys.append(
            CallKey(name, digest, digests, shown, files, sorted(indices[path] for path in paths), absent)
        )
    return keys


def argument_digests(
    function: Callable[..., Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    *,
    key: Identities | None = None,
) -> dict[str, str | None]:
    """What the ranks compare. No file is looked at.

    A value of None has the digest "None". Arguments in `key`, devices and objects have no digest.
    """
    digests: dict[str, str | None] = {}
    for name, value in _arguments(function, args, kwargs, key or {}).items():
        if name in (key or {}) or is_device(name, value):
            digests[name] = None
        else:
            digests[name] = "None" if value is None else _ComparingHasher().digest(value)
    return digests


def describe_difference(before: Mapping[str, Any], now: Mapping[str, str]) -> str:
    labels = _differing(before, now)
    if not labels:
        return "the earlier result cannot be used"
    # What an edit brings into reach, or takes out of it, is only a consequence of that edit.
    labels = [label for label in labels if label in before and label in now] or labels
    labels = [label for label in labels if label.removeprefix("files of ") not in set(labels) - {label}]
    more = len(labels) - _NAMED_IN_A_MESSAGE
    return "changed: " + ", ".join(labels[:_NAMED_IN_A_MESSAGE]) + (f" and {more} more" if more > 0 else "")


def _differing(before: Mapping[str, Any], now: Mapping[str, str]) -> list[str]:
    return [label for label in {**now, **before} if before.get(label) != now.get(label)]


class _ComparingHasher(Hasher):
    """Equal arguments must compare equal, so dicts are sorted. Objects may well differ between ranks."""

    _OBJECT = b"object"

    def digest(self, value: Any) -> str | None:
        try:
            token = self.token(value)
        except RecursionError:
            return None
        return None if token == self._OBJECT else hex_digest(token)

    def items(self, tokens: Iterable[bytes]) -> bytes:
        return combine("dict", sorted(tokens))

    def gradient(self, tensor: Any) -> list[bytes]:
        return []

    def unknown(self, value: Any) -> bytes:
        return self._OBJECT


def _arguments(
    function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any], key: Identities
) -> dict[str, Any]:
    """Values by parameter name, with defaults. A name in `key` is picked out of `**kwargs`."""
    try:
        bound = inspect.signature(function).bind(*args, **kwargs)
    except TypeError:
        # A wrapper may supply some of the arguments of the function whose signature it shows.
        if not inspect.isfunction(function) or not hasattr(function, "__wrapped__"):
            raise
        bound = inspect.signature(function, follow_wrapped=False).bind(*args, **kwargs)
    bound.apply_defaults()
    arguments = dict(bound.arguments)
    for name, parameter in bound.signature.parameters.items():
        if parameter.kind is parameter.VAR_KEYWORD:
            extra = arguments[name] = dict(arguments[name])
            arguments |= {word: extra.pop(word) for word in key if word in extra and word not in arguments}
    return arguments


def add_argument(parts: Parts, function: str, name: str, value: Any, key: Identities) -> None:
    if name in key:
        identity = key[name]
        if identity is None:
            return
        value = identity(value)
    try:
        parts.add_argument(f"argument {name}", name, value)
    except Unhashable as error:
        cls = type(error.args[0])
        raise CacheKeyError(
            f"{function}: no cache key can be made from the argument {name!r}, because it "
            f"{'is' if error.args[0] is value else 'holds'} a {cls.__module__}.{cls.__qualname__}. "
            f"If the result does not depend on it, pass key={{{name!r}: None}} to on_rank0. Otherwise pass "
            f"key={{{name!r}: function}} with a function that returns what identifies it, or give its class "
            "a __rank0_key__ method."
        ) from None


def _add_version(parts: Parts, function: Callable[..., Any], name: str, version: object) -> None:
    """A version stands for the code, but not for what tells two functions with that code apart."""
    root = inspect.unwrap(function)
    if not inspect.isfunction(root):  # A bound method, a partial or a callable object.
        owner = root.__self__ if inspect.ismethod(root) else root
        parts.add_variable("function", "", owner)
    module = module_name(getattr(root, "__globals__", None) or vars(sys.modules[type(root).__module__]))
    parts.add_variable("version", "", (module.encode(), name.encode(), version), track_files=False)
    if inspect.isfunction(root):
        assigned = assigned_cells(root.__code__)
        for variable, value in closure_values(root).items():
            if variable not in assigned and _is_constant(value):
                parts.add_variable(f"closure variable {variable}", variable, value, track_files=False)


def _is_constant(value: Any) -> bool:
    if isinstance(value, tuple | frozenset):
        return all(map(_is_constant, value))
    return isinstance(value, int | float | complex | str | bytes | pathlib.PurePath | None)


def _files_digest(named: Named, contents: Mapping[str, str]) -> str:
    located = sorted({f"{place}\0{contents[path]}" for path, place in named.located.items()})
    # Two paths with nothing to read, such as URLs, can be told apart only by name.
    unplaced = [path if contents[path] == MISSING else contents[path] for path in named.contents]
    return digest_of([located, unplaced])
