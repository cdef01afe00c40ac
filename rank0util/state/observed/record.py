"""The record of what a piece of work read: making it from the events, storing it, and checking it."""

import array
import base64
import fnmatch
import functools
import itertools
import json
import operator
import os
import stat
import sys
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import xxhash

from rank0util.base.cache_dir import MEMO_FOLDER, is_own_name
from rank0util.state.files import MISSING, FileSet, digest_file, is_absence, outwait_timestamps, signature_of
from rank0util.state.memo import Signature
from rank0util.state.observed import notes
from rank0util.state.observed.events import Observer, paused
from rank0util.state.origins import is_installed, library_version

_DIGESTED_FILES = 1000
_DIGESTED_BYTES = 256 << 20
_ROWS_FIRST = 20
_LMDB_LOCKS = ("lock.mdb", "db-lock")
_DOUBTFUL_ENDINGS = (".py", ".r0", ".r0tmp", ".lease", *_LMDB_LOCKS)
_SYSTEM = ("/proc/", "/sys/", "/dev/")
_SCRATCH = "/dev/shm/"
_PACKAGE = os.path.dirname(os.path.dirname(os.path.dirname(os.path.realpath(__file__)))) + os.sep


class Scope(NamedTuple):
    """What the key tells the record. It goes with the work, as JSON."""

    located: Sequence[str] = ()
    """The key covers these files and directories."""
    by_content: Sequence[str] = ()
    """It covers these too, wherever they lie."""
    in_globals: Sequence[str] = ()
    """Each counts whole, unless the work is seen to use it."""
    libraries: Sequence[str] = ()
    seeds: Sequence[str] = ()
    """The libraries whose global generator the code seeds."""
    memoised: Sequence[Sequence[str]] = ()
    """The name and digest of what a memo held before the work, which therefore does not read its files."""
    follows_code: bool = True

    def joined(self, other: "Scope") -> "Scope":
        return Scope(
            [*self.located, *other.located],
            [*self.by_content, *other.by_content],
            [*self.in_globals, *other.in_globals],
            [*self.libraries, *other.libraries],
            [*self.seeds, *other.seeds],
            [*self.memoised, *other.memoised],
            self.follows_code,
        )


class Row(NamedTuple):
    """It holds while `_PROBES[kind]` gives `state` for `name` and `detail`."""

    kind: str
    name: str
    state: str | None
    detail: str = ""


@dataclass
class Record:
    stamps: dict[str, int] = field(default_factory=dict)
    """For each file, a hash of its signature."""
    contents: dict[str, str] = field(default_factory=dict)
    """The size and digest of some of them, which may then be touched or copied anew."""
    rows: set[Row] = field(default_factory=set)
    by_content: Sequence[str] = ()
    problem: str | None = None
    """Why the result must not be stored."""

    @classmethod
    def of(cls, observer: Observer, scope: Scope, result_paths: Iterable[str]) -> "Record":
        with paused():
            return _Recorder(observer, scope).record(result_paths)

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> "Record":
        stamps: dict[str, int] = {}
        if stored["files"]:
            paths = zlib.decompress(base64.b64decode(stored["files"])).decode(errors="surrogatepass")
            hashes = array.array("q", base64.b64decode(stored["stamps"]))
            stamps = dict(zip(paths.split("\0"), hashes, strict=True))
        rows = set(itertools.starmap(Row, stored["rows"]))
        return cls(stamps, stored["contents"], rows, stored["by_content"], stored["problem"])

    def to_json(self) -> dict[str, Any]:
        """The paths are compressed: they may be millions, and are much alike."""
        paths = "\0".join(self.stamps).encode(errors="surrogatepass")
        return {
            "files": base64.b64encode(paths and zlib.compress(paths, 1)).decode(),
            "stamps": base64.b64encode(array.array("q", self.stamps.values())).decode(),
            "contents": self.contents,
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
                self.stamps[path] = 0
                self.contents.pop(path, None)
        self.rows |= other.rows
        self.problem = self.problem or other.problem

    def reads(self) -> "Record":
        """What the work looked at, without what its key and its result have added."""
        rows = {row for row in self.rows if row.kind not in ("library", "memo", "result")}
        return Record(dict(self.stamps), dict(self.contents), rows, problem=self.problem)

    def describe(self) -> list[str]:
        rows = sorted({f"{_PROBES[row.kind].noun} {row.name}" for row in self.rows if row.kind in _PROBES})
        return [*rows[:_ROWS_FIRST], *(f"file {path}" for path in self.stamps), *rows[_ROWS_FIRST:]]

    def changed(self, directory: Path | None, scope: Scope) -> str | None:
        """The first input that is no longer as it was. An enclosing call observes these looks."""
        for row in self.rows:
            if row.kind == "memo":
                if (row.name, row.state) not in scope.memoised:
                    return f"what {row.name} has memoised"
                continue
            probe = _PROBES.get(row.kind)
            try:
                if probe is None or probe.state(row.name, row.detail) != row.state:
                    return f"{probe.noun if probe else row.kind} {row.name}"
            except OSError as error:
                return f"{row.name} ({error.strerror})"
        if side_file := self._side_file_of_one_copy(scope.by_content):
            return f"file {side_file}"
        doubtful = self._twins(scope.by_content)
        for path, stamp in self.stamps.items():
            try:
                status = os.stat(path)
            except OSError:
                return f"file {path}"
            if hash(signature_of(status)) != stamp:
                if not self.contents.get(path, "").startswith(f"{status.st_size} "):
                    return f"file {path}"
                doubtful[path] = path
        for path, digest in (
            zip(doubtful, FileSet(list(doubtful), directory).digests, strict=True) if doubtful else ()
        ):
            if not self.contents.get(doubtful[path], "").endswith(f" {digest}"):
                return f"file {path}"
        return None

    def _side_file_of_one_copy(self, by_content: Sequence[str]) -> str | None:
        """Such as `a.labels` beside `a.txt`, where the equal `b.txt` has none, or the other way round."""
        stems = {
            os.path.splitext(before)[0]: os.path.splitext(now)[0]
            for before, now in zip(self.by_content, by_content, strict=False)
            if before != now
        }
        if not stems:
            return None
        absent = {row.name for row in self.rows if (row.kind, row.state) == ("path", MISSING)}
        for path in (*self.stamps, *absent):
            stem, suffix = os.path.splitext(os.path.abspath(path))
            if stem in stems and os.path.exists(stems[stem] + suffix) == (path in absent):
                return stems[stem] + suffix
        return None

    def _twins(self, by_content: Sequence[str]) -> dict[str, str]:
        """The work may have read a file beside a `by_content` path. Beside a copy, it would read another."""
        twins, moves = {}, set()
        for before, now in zip(self.by_content, by_content, strict=False):
            if before != now:
                moves.add((os.path.dirname(before) + os.sep, os.path.dirname(now) + os.sep))
                moves.add((os.path.splitext(before)[0], os.path.splitext(now)[0]))
        for path in self.stamps if moves else ():
            place = os.path.abspath(path)
            for before, now in moves:
                if before != now and place.startswith(before):
                    twins[now + place.removeprefix(before)] = path
        return {twin: path for twin, path in twins.items() if os.path.isfile(twin)}


def _kind_of_path(path: str, detail: str) -> str:
    try:
        return notes.DIRECTORY if stat.S_ISDIR(os.stat(path).st_mode) else "file"
    except OSError as error:
        if is_absence(error):
            return MISSING
        raise


def _names_digest(folder: str, names: Iterable[str], detail: str) -> str:
    """`detail` holds the glob patterns that were matched there, and the names that the work itself made."""
    patterns, own = json.loads(detail)
    kept = {
        name for name in names if not name.endswith(("__pycache__", *_LMDB_LOCKS)) and not is_own_name(name)
    }.difference(own)
    if patterns:
        matched = {name for part in patterns if part != "**" for name in fnmatch.filter(kept, part)}
        if patterns[-1] != "**":
            with paused():
                below = kept - matched if "**" in patterns else ()
                kept = matched | {name for name in below if os.path.isdir(os.path.join(folder, name))}
    return xxhash.xxh3_128_hexdigest(os.fsencode("\0".join(sorted(kept))))


def _listing(folder: str, detail: str) -> str:
    patterns = json.loads(detail)[0]
    lister = map(os.listdir, [folder])
    names = next(notes.matching("/".join(patterns), lister) if patterns else lister)
    return _names_digest(folder, names, detail)


class _Probe(NamedTuple):
    noun: str
    state: Callable[[str, str], str | None]


_PROBES = {
    "path": _Probe("path", _kind_of_path),
    "link": _Probe("link", lambda path, _: notes.link_target(path) if os.path.islink(path) else None),
    "unreadable": _Probe("access to", lambda path, _: "readable" if os.access(path, os.R_OK) else None),
    "listed": _Probe("folder", _listing),
    "variable": _Probe("environment variable", lambda name, _: notes.note_variable(name)),
    "cwd": _Probe("working directory", lambda *_: os.getcwd()),
    "library": _Probe("version of", lambda name, _: library_version(name)),
    "result": _Probe("result's path", lambda path, _: None if os.path.exists(path) else MISSING),
}


class _Recorder:
    """Sorts an observer's events into inputs and the rest."""

    def __init__(self, observer: Observer, scope: Scope) -> None:
        self._observer, self._scope = observer, scope
        self._record = Record(by_content=scope.by_content)
        self._resolved = functools.cache(lambda folder: os.path.realpath(self._absolute(folder)))
        self._is_left_out = functools.cache(self._folder_is_left_out)
        self._own = self._places("written", "made")
        self._outputs = self._own | self._places("appended")
        self._covered = {*scope.located, *scope.by_content}
        self._covered |= (
            {self._place(path) for path in self._covered} if observer.read or observer.events else set()
        )
        self._whole_folders = self._covered | self._places("made")
        self._special_names = {os.path.basename(path) for path in self._covered | self._outputs}

    def record(self, result_paths: Iterable[str]) -> Record:
        observer, record = self._observer, self._record
        self._add_files(self._files())
        record.rows.update(self._event_rows(), self._listing_rows())
        record.rows.update(Row("library", name, library_version(name)) for name in self._scope.libraries)
        record.rows.update(Row("memo", name, digest) for name, digest in self._scope.memoised)
        if ("cwd", "") in observer.events:
            below = os.path.join(observer.cwd, "")
            paths = itertools.chain(record.stamps, (row.name for row in record.rows))
            if ("cwd", "..") in observer.events or any(path.startswith(below) for path in paths):
                record.rows.add(Row("cwd", observer.cwd, observer.cwd))
        record.rows.update(Row("result", path, None) for path in result_paths if os.path.exists(path))
        return record

    def _files(self) -> dict[str, Signature]:
        observer = self._observer
        files = observer.read.copy()
        for path in self._doubtful(list(files)):
            if not self._is_input(path, self._own):
                del files[path]
        for (kind, path), state in observer.events.items():
            if kind == "found" and self._is_input(path, self._outputs):
                files.setdefault(path, state)
            elif kind == "written" and state:
                self._add_overwritten(path)
        for path in observer.names("updated", *["imported"] * self._scope.follows_code):
            if self._is_input(path, self._own, code=True):
                files.pop(path, None)
                if (signature_now := self._signature(path)) is not None:
                    files[path] = signature_now
                else:
                    self._record.rows.add(Row("path", path, MISSING))
        return files

    def _doubtful(self, paths: list[str]) -> Iterator[str]:
        """Those that may be no input. Most are settled by their folder alone."""
        last, left_out, special = None, False, self._special_names
        spelled = [path.replace(os.altsep, os.sep) for path in paths] if os.altsep else paths
        split = map(str.rpartition, spelled, itertools.repeat(os.sep))
        for path, (folder, separator, name) in zip(paths, split, strict=True):
            if folder != last or not folder:
                last, left_out = folder, self._is_left_out(folder or separator)
            if left_out or name in special or name.endswith(_DOUBTFUL_ENDINGS):
                yield path

    def _add_overwritten(self, path: str) -> None:
        """The work read the file and then replaced or removed it. That is fine if it had also made it."""
        before = self._observer.read[path]
        if (
            before[1] < self._observer.started
            and before != self._signature(path)
            and self._is_input(path, set())
        ):
            self._record.problem = f"{path} changed during the work"

    def _add_files(self, files: dict[str, Signature]) -> None:
        record, budget = self._record, _DIGESTED_BYTES
        record.stamps = dict(zip(files, map(hash, files.values()), strict=True))
        outwait_timestamps(map(operator.itemgetter(1), files.values()))
        for path, signature in itertools.islice(files.items(), _DIGESTED_FILES):
            if signature != self._signature(path):
                record.problem = f"{path} changed during the work"
            elif signature[0] <= budget:
                budget -= signature[0]
                if digest := _remembered_digest(self._absolute(path), signature):
                    record.contents[path] = f"{signature[0]} {digest}"

    def _event_rows(self) -> Iterator[Row]:
        for (kind, name), state in self._observer.events.items():
            if kind == "problem":
                self._record.problem = name
            elif kind == "variable" and not notes.is_the_launchers(name):
                yield Row(kind, name, state)
            elif kind in ("path", "link", "unreadable") and self._is_input(name, self._outputs):
                if state != notes.DIRECTORY or self._place(name) not in self._above_covered:
                    yield Row(kind, name, state)
            elif kind == "stream" and self._is_input(name, self._outputs):
                self._record.problem = f"it read {name}, which is no regular file"
            elif kind == "failed" and not self._is_system(os.path.join(self._place(name), "")):
                self._record.problem = f"reading {name} failed ({state})"

    def _listing_rows(self) -> Iterator[Row]:
        for folder, names, patterns in self._observer.listings:
            if not self._is_left_out(folder):
                detail = json.dumps([patterns, sorted(self._outputs_in.get(self._resolved(folder), ()))])
                yield Row("listed", folder, _names_digest(self._absolute(folder), names, detail), detail)

    @functools.cached_property
    def _outputs_in(self) -> dict[str, list[str]]:
        """By folder, the names that are there only because of the work."""
        existed = {
            self._place(path) for path in self._observer.read if os.path.basename(path) in self._special_names
        }
        folders: dict[str, list[str]] = {}
        for place in self._own | {place for place in self._outputs - existed if not os.path.isdir(place)}:
            folders.setdefault(os.path.dirname(place), []).append(os.path.basename(place))
        return folders

    @functools.cached_property
    def _above_covered(self) -> set[str]:
        return {
            str(parent)
            for folder in set(map(os.path.dirname, self._covered))
            for parent in Path(folder, "_").parents
        }

    @functools.cached_property
    def _module_files(self) -> set[str | None]:
        """Tracebacks, warnings and compilers read these. The key has the code that matters."""
        return {getattr(module, "__dict__", {}).get("__file__") for module in list(sys.modules.values())}

    def _is_input(self, path: str, own: set[str], *, code: bool = False) -> bool:
        folder, name = os.path.split(path)
        if self._is_left_out(folder) or is_own_name(name) or name.endswith(_LMDB_LOCKS):
            return False
        place = self._place(path)
        if place in own or place in self._covered or self._is_system(os.path.join(place, "")):
            return False
        return code or not (name.endswith(".py") and self._absolute(path) in self._module_files)

    def _folder_is_left_out(self, folder: str) -> bool:
        spelled = self._absolute(folder)
        if self._is_system(os.path.join(spelled, "")):  # /proc/self/fd/3 resolves to anything.
            return True
        places = [Path(self._resolved(folder)), *[Path(spelled)] * (".." not in folder)]
        return self._is_system(os.path.join(places[0], "")) or any(
            str(above) in self._whole_folders for place in places for above in (place, *place.parents)
        )

    @staticmethod
    def _is_system(folder: str) -> bool:
        return (
            (folder.startswith(_SYSTEM) and not folder.startswith(_SCRATCH))
            or is_installed(folder)
            or folder.startswith(_PACKAGE)
            or not {"__pycache__", MEMO_FOLDER}.isdisjoint(folder.split(os.sep))
        )

    def _absolute(self, path: str) -> str:
        return os.path.join(self._observer.cwd, path)

    def _place(self, path: str) -> str:
        """One name for all spellings of a path. A link at its end is left in place."""
        folder, name = os.path.split(path)
        return self._resolved(path) if name in ("", ".", "..") else os.path.join(self._resolved(folder), name)

    def _places(self, *kinds: str) -> set[str]:
        return set(map(self._place, self._observer.names(*kinds)))

    def _signature(self, path: str) -> Signature | None:
        try:
            return signature_of(os.stat(self._absolute(path)))
        except OSError:
            return None


def note_untouched(observer: Observer, paths: Sequence[str]) -> None:
    """Make each of `paths` an input, unless the work was seen to use it. An unseen reader may have."""
    if not paths:
        return
    with paused():
        names = {*observer.read, *observer.names("written", "appended", "updated", "made")}
        names |= {os.path.join(folder, "") for folder, _, _ in observer.listings}
        parents = set(map(os.path.dirname, [*names, *observer.names("found", "path")]))
        folders = {os.path.realpath(os.path.join(observer.cwd, parent)) for parent in parents}
        untouched = []
        for path in paths:
            place = os.path.realpath(path)
            below = any(os.path.join(folder, "").startswith(os.path.join(place, "")) for folder in folders)
            same = (name for name in names if os.path.basename(name) == os.path.basename(path))
            if not below and not any(os.path.realpath(name) == place for name in same):
                untouched.append(path)
    for path in untouched:
        notes.note_tree(path)


@functools.lru_cache(maxsize=_DIGESTED_FILES)
def _remembered_digest(path: str, signature: Signature) -> str | None:
    """Many shards may read one file."""
    return digest_file(path, signature)
