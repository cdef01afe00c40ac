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

from rank0util.base.errors import CacheKeyError
from rank0util.state.arguments import bind, counted
from rank0util.state.code import Parts
from rank0util.state.fields import Identities
from rank0util.state.files import MISSING, FileSet, Root
from rank0util.state.introspection import closure_values
from rank0util.state.objects import Unhashable
from rank0util.state.observed import Scope
from rank0util.state.origins import module_name
from rank0util.state.paths import Named, absolute
from rank0util.state.references import assigned_cells
from rank0util.state.short_repr import short_repr
from rank0util.state.values import digest_of, parts_digest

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
    scope: Scope = field(repr=False, compare=False)
    _files: FileSet = field(repr=False, compare=False)
    _indices: Sequence[int] = field(repr=False, compare=False)
    """Which of `_files` are this key's."""
    _absent: set[str] = field(repr=False, compare=False)

    def header(self, seconds: float, *, observed: bool = False) -> dict[str, Any]:
        """The header of this call's entry, for work that took `seconds`.

        The `scope` of work that is to be `observed` is replaced by its record before the entry is stored.
        """
        return {
            **provenance(self.digest, self.name, seconds),
            "arguments": self.arguments,
            "parts": self.parts,
            **({"scope": list(self.scope)} if observed else {}),
        }

    def changed_inputs(self) -> list[str]:
        """The paths that have changed or appeared since the key was made. If any has, store nothing."""
        return self._files.changed(self._indices) + [
            text for text in sorted(self._absent) if os.path.exists(absolute(text))
        ]

    def is_relative(self, digest: str) -> bool:
        """Whether `digest` is the key of a function with the same name."""
        return digest.endswith(self.digest[-_NAME_DIGITS:])

    def explain_miss(self, earlier: Sequence[Mapping[str, Any]]) -> str:
        """How this key differs from the most similar of the `earlier` keys' parts."""
        if not earlier:
            return "no earlier result"
        return _describe_difference(
            min(earlier, key=lambda parts: len(_differing(parts, self.parts))), self.parts
        )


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
    first_release: Sequence[Mapping[str, Any]] | None = None,
) -> CallKey:
    """The key of `function(*args, **kwargs)`. File digests are memoised in the cache `directory`.

    `extra` holds further parts, by label. `first_release` holds the parts of entries that release 0.1 stored,
    and asks for the key that it would have made. `LookupError` says that this is none of theirs.
    """
    key = key or {}
    root = inspect.unwrap(function)
    name = _name_of(function)
    arguments = bind(function, args, kwargs, key)
    parts = Parts(root, follow_classes=version is None, ignored=key, first_release=first_release is not None)
    try:
        if version is None:
            parts.add_variable("function", "", function)
            if parts.release is not None:
                parts.digests["release of its library"] = digest_of(parts.release)
        else:
            _add_version(parts, function, name, version)
        for parameter, value in arguments.items():
            add_argument(parts, function, parameter, value, key)
        parts.finish()
    except RecursionError:
        raise CacheKeyError(
            f"{name}: something that it uses is nested too deeply for a cache key. Give that object a "
            "__rank0_key__ method, or list the argument in key=."
        ) from None

    parts.digests |= {label: digest_of(text) for label, text in (extra or {}).items()}
    if first_release is not None and not any(parts.digests.items() <= old.items() for old in first_release):
        raise LookupError(name)
    return keys_of(name, [(parts, arguments)], directory)[0]


def keys_of(
    name: str, calls: Sequence[tuple[Parts, Mapping[str, Any]]], directory: pathlib.Path | None
) -> list[CallKey]:
    """A key for each (parts, arguments). Their files are digested together."""
    indices: dict[Root, int] = {}

    def numbered(paths: Iterable[Root]) -> set[int]:
        return {indices.setdefault(path, len(indices)) for path in paths}

    located = [
        numbered(path for named in parts.paths.values() for path in named.roots()) for parts, _ in calls
    ]
    read = [numbered(path for named in parts.paths.values() for path in named.contents) for parts, _ in calls]
    always_read = set().union(*read)
    limited = [
        own - always_read for own, (parts, _) in zip(located, calls, strict=True) if not parts.first_release
    ]
    files = FileSet(list(indices), directory, limited)
    contents = dict(zip(indices, files.digests, strict=True))
    keys, suffix = [], digest_of(name)[:_NAME_DIGITS]
    for (parts, arguments), *own in zip(calls, located, read, strict=True):
        digests = dict(parts.digests)
        for label, named in parts.paths.items():
            if named.located or named.contents or named.lists:
                digests[f"files of {label}"] = _files_digest(named, contents)
        digest = parts_digest(name, digests) + suffix
        absent = {text for named in parts.paths.values() for text in named.absent}
        shown = {
            word: short_repr(value) for word, value in arguments.items() if f"argument {word}" in digests
        }
        keys.append(
            CallKey(name, digest, digests, shown, _scope(parts), files, sorted(own[0] | own[1]), absent)
        )
    return keys


def _scope(parts: Parts) -> Scope:
    named = parts.paths.values()
    return Scope(
        located=[path for one in named for path in one.located if os.path.dirname(path) != path],
        by_content=[path for one in named for path in one.contents],
        in_globals=sorted(parts.in_globals),
        libraries=sorted(parts.libraries) if parts.follow_classes else (),
        seeds=sorted(parts.seeds),
        memoised=sorted(parts.memoised),
        follows_code=parts.follow_classes,
    )


def _describe_difference(before: Mapping[str, Any], now: Mapping[str, str]) -> str:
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


def add_argument(
    parts: Parts, function: Callable[..., Any], name: str, argument: Any, key: Identities
) -> None:
    for label, value in [(name, argument)] if parts.first_release else counted(function, name, argument, key):
        identity = key.get(label, _itself)
        if identity is None:
            continue
        try:
            parts.add_argument(f"argument {label}", label, identity(value))
        except Unhashable as error:
            cls = type(error.args[0])
            raise CacheKeyError(
                f"{_name_of(function)}: no cache key can be made from the argument {label!r}, because it "
                f"{'is' if error.args[0] is value else 'holds'} a {cls.__module__}.{cls.__qualname__}. "
                f"If the result does not depend on it, pass key={{{label!r}: None}} to on_rank0. Otherwise "
                f"pass key={{{label!r}: function}} with a function that returns what identifies it, or give "
                "its class a __rank0_key__ method or a register_key function."
            ) from None


def _itself(value: Any) -> Any:
    return value


def _name_of(function: Callable[..., Any]) -> str:
    root = inspect.unwrap(function)
    return str(getattr(root, "__qualname__", type(root).__qualname__))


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


def _files_digest(named: Named, contents: Mapping[Root, str]) -> str:
    located = sorted({f"{place}\0{contents[path]}" for path, place in named.located.items()})
    # Two paths with nothing to read, such as URLs, can be told apart only by name.
    unplaced = [path if contents[path] == MISSING else contents[path] for path in named.contents]
    return digest_of([located, unplaced, *(contents[paths] for paths in named.lists)])
