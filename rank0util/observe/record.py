"""The record of one result: all that its work was seen to read and write. A hit needs all of it to hold."""

import base64
import fnmatch
import functools
import glob
import itertools
import json
import os
import stat
import zlib
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import xxhash

from rank0util.base.origins import library_version
from rank0util.cache import is_own_name
from rank0util.observe import draws, job
from rank0util.observe.system import LOCK_FILES
from rank0util.state import FileSet, Scope, digest_of
from rank0util.state.files import MISSING, is_absence, signature_of, stamp_of
from rank0util.state.images import Images

DIRECTORY = "directory"
ON_DISK = ("path", "link", "place", "unreadable", "listed", "tree")
_ROWS_FIRST = 20
_NEVER = "0" * 16


class Row(NamedTuple):
    """It holds while the probe of its `kind` gives `state` for `name` and `detail`."""

    kind: str
    name: str
    state: str | None
    detail: str = ""

    def describe(self) -> str:
        return _DESCRIPTIONS.get(self.kind, "{0.kind} {0.name}").format(self)


@dataclass
class Record:
    stamps: dict[str, str] = field(default_factory=dict)
    """For each file, 16 hex digits that change when it does."""
    contents: dict[str, str] = field(default_factory=dict)
    """The size and digest of some of them, which may then be touched or copied anew."""
    outputs: set[str] = field(default_factory=set)
    """Those of the files that the work wrote."""
    rows: set[Row] = field(default_factory=set)
    by_content: list[str] = field(default_factory=list)
    problem: str | None = None
    """Why the result must not be stored."""

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> "Record":
        paths = zlib.decompress(base64.b64decode(stored["files"])).decode(errors="surrogatepass").split("\0")
        stamps = dict(zip(paths, stored["stamps"].split(), strict=False))
        outputs = {paths[index] for index in stored["outputs"]}
        rows = set(itertools.starmap(Row, stored["rows"]))
        return cls(stamps, stored["contents"], outputs, rows, stored["by_content"], stored["problem"])

    def to_json(self) -> dict[str, Any]:
        """The paths are compressed: they may be millions, and are much alike."""
        paths = "\0".join(self.stamps).encode(errors="surrogatepass")
        return {
            "files": base64.b64encode(zlib.compress(paths, 1)).decode(),
            "stamps": " ".join(self.stamps.values()),
            "contents": self.contents,
            "outputs": [
                index
                for index, path in enumerate(self.stamps if self.outputs else ())
                if path in self.outputs
            ],
            "rows": list(self.rows),
            "by_content": self.by_content,
            "problem": self.problem,
        }

    def include(self, other: "Record") -> None:
        """Depend on all that `other` does. A file that the two saw in different states never matches."""
        for path, stamp in other.stamps.items():
            content = other.contents.get(path)
            if path not in self.stamps:
                self.stamps[path] = stamp
                if content is not None:
                    self.contents[path] = content
            elif self.stamps[path] != stamp and (content is None or content != self.contents.get(path)):
                self.stamps[path] = _NEVER
                self.contents.pop(path, None)
        self.outputs |= other.outputs
        self.rows |= other.rows
        self.problem = self.problem or other.problem

    def describe(self) -> tuple[list[str], list[str]]:
        """What was read, and what was written."""
        rows = sorted({row.describe() for row in self.rows})
        files = [f"file {path}" for path in self.stamps if path not in self.outputs]
        return [*rows[:_ROWS_FIRST], *files, *rows[_ROWS_FIRST:]], sorted(self.outputs)


class Present:
    """Things as they are now, to hold records against. Each is looked at once, however many records name it.

    An `isolated` child has no ranks around it, and so sees another job than this process does. For
    `wants_all`, see `Asker`.
    """

    def __init__(self, directory: Path | None, *, isolated: bool = False, wants_all: bool = False) -> None:
        self._directory, self._images = directory, Images()
        self._probes: dict[str, Callable[[str, str], str | None]] = {
            "path": _kind_of_path,
            "link": lambda path, _: os.readlink(path) if os.path.islink(path) else None,
            "place": lambda path, _: os.path.realpath(path),
            "unreadable": lambda path, _: "readable" if os.access(path, os.R_OK) else None,
            "listed": _listing,
            "tree": lambda path, is_pattern: tree_digest(path, bool(is_pattern), directory)[0],
            "library": lambda name, _: library_version(name),
            "generator": lambda name, _: draws.digests().get(name),
            "variable": lambda name, _: job.variable(name, isolated=isolated),
            "job": lambda name, _: job.answer(name, isolated=isolated, wants_all=wants_all),
        }
        self._state = functools.cache(lambda kind, name, detail: self._probes[kind](name, detail))

    def first_change(self, record: Record, scope: Scope) -> str | None:
        """The first thing that is no longer as in `record`, for a call whose key has this `scope`."""
        for row in sorted(record.rows, key=lambda row: row.kind in ON_DISK):
            if not self.holds(row, scope):
                return row.describe()
        if beside := _beside_copies(record, scope, self._directory):
            return f"file {beside}"
        doubtful = []
        for path, stamp in record.stamps.items():
            try:
                signature = signature_of(os.stat(path), self._images)
            except OSError:
                return _describe_file(record, path)
            if stamp_of(signature) != int(stamp, 16):
                if not record.contents.get(path, "").startswith(f"{signature[0]} "):
                    return _describe_file(record, path)
                doubtful.append(path)
        digests = FileSet(doubtful, self._directory).digests if doubtful else []
        changed = (
            path
            for path, digest in zip(doubtful, digests, strict=True)
            if not record.contents[path].endswith(digest)
        )
        return next((_describe_file(record, path) for path in changed), None)

    def holds(self, row: Row, scope: Scope) -> bool:
        if row.kind in scope.facts:
            fact = scope.facts[row.kind].get(row.name)
            return fact == row.state or (fact is None and (row.kind, row.detail) == ("memo", OR_UNSET))
        try:
            return row.kind in self._probes and self._state(row.kind, row.name, row.detail) == row.state
        except OSError:
            return False


OR_UNSET = "or unset"
"""The detail of a memo that the work filled itself."""
_DESCRIPTIONS = {
    "listed": "folder {0.name}",
    "tree": "files at {0.name}",
    "unreadable": "access to {0.name}",
    "place": "target of {0.name}",
    "variable": "environment variable {0.name}",
    "library": "version of {0.name}",
    "generator": "random state of {0.name}",
    "job": "the {0.name}",
    "named": "files of {0.detail}",
    "ignored": "argument {0.name}",
    "memo": "what {0.name} has memoised",
    "earlier": "earlier value of {0.name}",
    "sharing": "which {0.name} are the same",
}


def _describe_file(record: Record, path: str) -> str:
    return f"{'output' if path in record.outputs else 'file'} {path}"


def _kind_of_path(path: str, _: str) -> str:
    try:
        return DIRECTORY if stat.S_ISDIR(os.stat(path).st_mode) else "file"
    except OSError as error:
        if is_absence(error):
            return MISSING
        raise


def tree_digest(path: str, is_pattern: bool, directory: Path | None) -> tuple[str, int]:
    """Of a file, a folder with all below it, or a pattern's matches; and when any of that last changed."""
    paths = [path, *sorted(glob.glob(path, recursive=True))] if is_pattern else [path]
    files = FileSet(paths, directory, [range(len(paths))])
    return digest_of([paths, files.digests]), files.newest


def names_digest(folder: str, names: Iterable[str], detail: str) -> str:
    """`detail` holds the glob pattern that was matched there, and the names that are the work's own."""
    pattern, own = json.loads(detail)
    kept = {
        name for name in names if not name.endswith(("__pycache__", *LOCK_FILES)) and not is_own_name(name)
    }
    kept -= {"", ".", "..", *own}
    if (parts := pattern.split("/"))[-1] not in ("", "**"):
        matched = {name for part in parts if part != "**" for name in fnmatch.filter(kept, part)}
        below = kept - matched if "**" in parts else ()
        kept = matched | {name for name in below if os.path.isdir(os.path.join(folder, name))}
    return xxhash.xxh3_128_hexdigest(os.fsencode("\0".join(sorted(kept))))


def _listing(folder: str, detail: str) -> str:
    with job.matching(json.loads(detail)[0]):  # For the work that this call may be part of.
        names = os.listdir(folder)
    return names_digest(folder, names, detail)


def _beside_copies(record: Record, scope: Scope, directory: Path | None) -> str | None:
    """The work may have used a file beside a `by_content` path. Beside a copy, it would use another."""
    moves = {
        (cut(before), cut(now))
        for before, now in zip(record.by_content, scope.by_content, strict=False)
        for cut in (
            lambda path: os.path.join(os.path.dirname(path), ""),
            lambda path: os.path.splitext(path)[0],
        )
        if cut(before) != cut(now)
    }
    absent = [row.name for row in record.rows if (row.kind, row.state) == ("path", MISSING)]
    for path, (before, now) in itertools.product([*record.stamps, *absent] if moves else (), moves):
        if (place := os.path.abspath(path)).startswith(before):
            twin: str = now + place.removeprefix(before)
            if not os.path.exists(
                twin
            ):  # Unless it is named after the copy, it may be a neighbour by chance.
                if path in record.outputs or (path in record.stamps and not before.endswith(os.sep)):
                    return twin
            elif not record.contents.get(path, "").endswith(FileSet([twin], directory).digests[0]):
                return twin
    return None
