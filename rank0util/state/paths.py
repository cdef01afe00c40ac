"""The files and directories that a value names."""

import functools
import os
from dataclasses import dataclass, field
from typing import Any

from rank0util.base.context import unobserved

_LONGEST_PATH = 4096


@dataclass(frozen=True)
class Content:
    """Stands in a key for what is at a path, wherever that is."""

    path: str
    __hash__ = None  # type: ignore[assignment]  # In a set, these would have no order to be matched by.


def by_content(path: Any) -> object:
    """Identify a path by what it holds and not by where it is: `@on_rank0(key={"data": by_content})`.

    A copy of the file or directory then finds the same entry. Takes a path, None, or a list, tuple, set or
    dict of them. The result is meant only for `key` and `__rank0_key__`.
    """
    if path is None:
        return None
    if isinstance(path, dict):
        return {name: by_content(item) for name, item in path.items()}
    if isinstance(path, set | frozenset):
        path = sorted(path, key=os.fsdecode)
    if isinstance(path, list | tuple):
        return [by_content(item) for item in path]
    return Content(os.fsdecode(path))


@dataclass
class Named:
    """The paths that one part of a key names."""

    located: dict[str, str] = field(default_factory=dict)
    """Maps each, as it is spelled, to its place: absolute, with links resolved."""
    lists: list[tuple[str, ...]] = field(default_factory=list)
    """Lists of paths that are too long to resolve one by one."""
    contents: list[str] = field(default_factory=list)


def absolute(path: str) -> str:
    """Links are left in place, so that pointing one elsewhere shows as a change."""
    if path.startswith("~") and not os.path.lexists(path):
        path = os.path.expanduser(path)
    return path if os.path.isabs(path) else os.path.join(os.getcwd(), path)


class Prober:
    """Looks names up sparingly: a million labels must not cost a million calls to a file server."""

    def __init__(self) -> None:
        self._resolve_folder = functools.cache(os.path.realpath)

    def resolve(self, path: str) -> str:
        folder, name = os.path.split(path)
        if "\0" in path:
            return path
        if name in ("", ".", "..") or os.path.islink(path):
            return os.path.realpath(path)
        return os.path.join(self._resolve_folder(folder), name)

    def exists(self, text: str) -> bool:
        """False for text that is only dots and slashes."""
        first = text.replace(os.sep, "/").partition("/")[0]
        anywhere = first in ("", ".", "..") or first[0] == "~" or first[-1] == ":" or not first.isascii()
        if not (anywhere or self._here is None or first.lower() in self._here):
            return False
        if len(text) >= _LONGEST_PATH or not text.strip("./" + os.sep):
            return False
        try:
            return os.path.exists(absolute(text))
        except (OSError, ValueError):
            return False

    @functools.cached_property
    def _here(self) -> set[str] | None:
        try:
            with unobserved():
                return {name.lower() for name in os.listdir()}
        except OSError:
            return None
