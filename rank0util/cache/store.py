"""Entries on disk. Each is one immutable file, and no trouble with one is more than a warning and a miss."""

import contextlib
import os
import platform
import shutil
import stat
import time
import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import xxhash

from rank0util import codec
from rank0util.base.context import unobserved
from rank0util.base.files import is_ours_alone, open_without_waiting, replacing, user_id
from rank0util.base.log import logger
from rank0util.cache import inventory, item_files, lease
from rank0util.cache.directory import ENTRY, is_on_a_network
from rank0util.codec import Home
from rank0util.ranks import MAP_FROM_BYTES, SharedBuffer, nameless_file

RESULTS_PER_DIGEST = 8
_ENTRIES_COMPARED = 50
_FUNCTION_DIGITS = 8
"""The last digits of a digest are those of its function's name."""


@dataclass(frozen=True)
class Entry:
    """A whole entry that this user may decode. Its name is a digest, perhaps with "-" and a digit."""

    name: str
    header: dict[str, Any]
    path: Path
    buffer: bytearray | memoryview
    """The whole entry, of which the value's arrays are views."""
    stat: os.stat_result
    copy: IO[bytes] | None = None
    """The local file that is mapped in place of one on a network file system."""

    def shared(self) -> SharedBuffer:
        """With the mapped file open, unless another job has replaced it since it was checked."""
        with contextlib.suppress(OSError):
            if self.copy is not None:
                return SharedBuffer(self.buffer, os.fdopen(os.dup(self.copy.fileno()), "rb"), self.name)
            if len(self.buffer) >= MAP_FROM_BYTES:
                file = open_without_waiting(self.path)
                if os.path.samestat(os.fstat(file.fileno()), self.stat):
                    return SharedBuffer(self.buffer, file, self.name)
                file.close()
        return SharedBuffer(self.buffer, digest=self.name)


class _NotForUs(codec.DecodeError):
    """The entry may be sound, and of use to whoever wrote it."""


_BELONGS_TO_OTHERS = (_NotForUs, codec.NewerFormatError, PermissionError)


class Cache:
    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self._reported: set[str] = set()
        self._unusable: set[str] = set()

    def open(self, name: str) -> Entry | None:
        """The verified entry, a large one mapped copy-on-write. It is marked as used."""
        shared, private = self._paths(name)
        try:
            return _read(shared, name)
        except (FileNotFoundError, NotADirectoryError):
            return None
        except (OSError, codec.DecodeError) as error:
            problem = str(error)
        with contextlib.suppress(OSError, codec.DecodeError):
            return _read(private, name)
        self._unusable.add(name)
        self._warn_once(f"ignoring the cache entry {shared}: {problem}")
        return None

    def decoded(self, entry: Entry, home: Home = None, referents: Sequence[Any] = ()) -> codec.Decoded | None:
        try:
            trusted = is_ours_alone(entry.stat)
            return codec.decode(
                entry.buffer, allow_pickle=trusted, verify=False, home=home, referents=referents
            )
        except codec.DecodeError as error:
            self._unusable.add(entry.name)
            self._warn_once(f"ignoring the cache entry {entry.path}: {error}")
            return None

    def load(self, name: str, *, home: Home = None) -> codec.Decoded | None:
        entry = self.open(name)
        return self.decoded(entry, home) if entry else None

    def headers(self, digest: str) -> Iterator[tuple[str, dict[str, Any]]]:
        """The names and unverified headers of the results under a digest, the most recently used first."""
        for _, name in sorted(self._used(digest), reverse=True):
            header = next(filter(None, (_header(path, name) for path in self._paths(name))), None)
            if header is None:
                self.open(name)  # It warns.
            else:
                yield name, header

    def free_name(self, digest: str) -> str:
        """For one more result under a digest: a name that is free or was found unusable, else the least
        recently used."""
        used = list(self._used(digest))
        for _, name in used:
            if name in self._unusable:
                return name
        return min(used)[1] if len(used) == RESULTS_PER_DIGEST else _name(digest, len(used))

    def shrink(self, limit: float | None, *, sparing: Path, has_items: bool = False) -> None:
        """Remove the least recently used entries, until the rest take at most `limit` bytes.

        Files of items go once no entry lists them, as after an entry that `has_items` has replaced another.
        """
        with unobserved(), contextlib.suppress(OSError):
            for file in inventory.beyond(self.directory, limit) if limit is not None else ():
                with contextlib.suppress(OSError):  # It may be a teammate's.
                    if file.path != sparing:
                        file.path.unlink()
            for file in inventory.unlisted_items(self.directory) if has_items or limit is not None else ():
                with contextlib.suppress(OSError):
                    file.path.unlink()

    @staticmethod
    def name_of(path: Path) -> str:
        match = ENTRY.fullmatch(path.name)
        assert match is not None
        return match["name"]

    def store(
        self, name: str, encoded: codec.Encoded, *, sync: bool = True, staged: Sequence[Path] = ()
    ) -> Path | None:
        """Write an entry and return its path, or warn and return None. Its new items lie in `staged`.

        Without `sync`, a power cut may damage the entry, which its checksum then shows.
        """
        shared, private = self._paths(name)
        path = private if _is_taken(shared, name) else shared
        try:
            item_files.publish(encoded.header, staged, self.directory)
            # Even under a generous umask, a pickle that others could write would never be loaded.
            with replacing(path, 0o644 if encoded.pickled else 0o666) as file:
                encoded.write_to(file)
                file.flush()
                if sync:
                    os.fsync(file.fileno())
                if encoded.pickled and not is_ours_alone(status := os.fstat(file.fileno())):
                    self._warn_of_remapping(status)
        except OSError as error:
            self._warn_once(
                f"cannot write to the cache in {self.directory} ({error.strerror or error}), so the result "
                "is not stored; set RANK0UTIL_CACHE_DIR to a writable directory with room"
            )
            return None
        if path == shared:
            with contextlib.suppress(OSError):
                private.unlink()
        return path

    def save(self, digest: str, value: Any, *, name: str, seconds: float) -> Path | None:
        """Store a value that no decorated call made."""
        return self.store(digest, codec.encode(value, provenance(digest, name, seconds)))

    @contextlib.contextmanager
    def lease(
        self,
        digest: str,
        variant: str = "",
        *,
        name: str = "cache",
        check: Callable[[], object] | None = None,
    ) -> Iterator[None]:
        """Wait until nobody else is computing this entry, calling `check` meanwhile. Then look for it again.

        Jobs with another `variant` would get another result, and do not wait for each other.
        """

        def files() -> list[int]:
            return [_identity(self._paths(name)[0])[1] for _, name in self._used(digest)]

        def waiting() -> bool:
            if check is not None:
                check()
            return files() == before

        own = xxhash.xxh3_128_hexdigest(ascii([digest, variant]).encode()) if variant else digest
        with contextlib.ExitStack() as held:
            with unobserved():
                before = files()
                held.enter_context(lease.lease(self.directory / f"{own}.r0.lease", name, waiting))
            yield

    def entries_of_function(self, digest: str) -> list[dict[str, Any]]:
        """The headers of the recent entries of functions with the same name."""
        try:
            found = filter(None, map(ENTRY.fullmatch, os.listdir(self.directory)))
            paths = [
                self.directory / each[0]
                for each in found
                if each["digest"].endswith(digest[-_FUNCTION_DIGITS:])
            ]
        except OSError:
            return []
        headers = (
            _header(path, None) for path in sorted(paths, key=_identity, reverse=True)[:_ENTRIES_COMPARED]
        )
        return [header for header in headers if header and isinstance(header.get("parts"), dict)]

    def _used(self, digest: str) -> Iterator[tuple[int, str]]:
        """When each of a digest's names was last used.

        A gap hides those after it, until it is filled again.
        """
        for index in range(RESULTS_PER_DIGEST):
            if not (used := _identity(self._paths(name := _name(digest, index))[0])[0]):
                return
            yield used, name

    def _paths(self, name: str) -> tuple[Path, Path]:
        """An entry's path, and the one to use when an entry that only others can load is there."""
        if not ENTRY.fullmatch(f"{name}.r0"):
            raise ValueError(f"{name!r} is not a digest")
        return self.directory / f"{name}.r0", self.directory / f"{name}-u{user_id()}-{codec.PYTHON}.r0"

    def _warn_of_remapping(self, status: os.stat_result) -> None:
        self._warn_once(
            "this result will never be a hit: it is stored as a pickle, which is loaded only from a file "
            f"that is ours alone, but {self.directory} remaps the owner of our files (uid {user_id()}) to "
            f"uid {status.st_uid}, with mode {stat.S_IMODE(status.st_mode):o}. Return plain data, such as "
            "arrays, dicts and dataclasses, or set RANK0UTIL_CACHE_DIR to another file system."
        )

    def _warn_once(self, message: str) -> None:
        if message not in self._reported:
            self._reported.add(message)
            logger.warning("%s", message)


def provenance(digest: str, name: str, seconds: float) -> dict[str, Any]:
    from rank0util import __version__  # The package imports this module before it has a version.

    made = {"created": time.time(), "host": platform.node(), "python": platform.python_version()}
    return {"key": digest, "name": name, "seconds": seconds, **made, "rank0util": __version__}


def _name(digest: str, index: int) -> str:
    return f"{digest}-{index}" if index else digest


def _header(path: Path, name: str | None) -> dict[str, Any] | None:
    """With its `name`, only if we may load it."""
    with contextlib.suppress(OSError, codec.DecodeError), open_without_waiting(path) as file:
        return (
            _inspect(file, name)[1]
            if name
            else codec.read_summary(file, os.fstat(file.fileno()).st_size).header
        )
    return None


def _read(path: Path, name: str) -> Entry:
    with contextlib.ExitStack() as on_failure:
        with open_without_waiting(path) as file:
            (status, header), copy = _inspect(file, name), None
            # Once another node replaces a mapped file, touching one of its pages is a SIGBUS.
            if status.st_size >= MAP_FROM_BYTES and is_on_a_network(path.parent):
                copy = on_failure.enter_context(nameless_file())
                file.seek(0)
                shutil.copyfileobj(file, copy, MAP_FROM_BYTES)
                copy.flush()
            buffer = inventory.read_bytes(copy or file, status.st_size)
        codec.check(buffer)
        item_files.require_all(header, path.parent)
        with contextlib.suppress(OSError):  # The cache may be read-only, or the entry a teammate's.
            os.utime(path)
        entry = Entry(name, header, path, buffer, status, copy)
        if copy is not None:
            weakref.finalize(entry, on_failure.pop_all().close)
        return entry


def _inspect(file: IO[bytes], name: str) -> tuple[os.stat_result, dict[str, Any]]:
    """The status and header of an open entry, if those show that we may load it."""
    status = os.fstat(file.fileno())
    if not stat.S_ISREG(status.st_mode):
        raise codec.DecodeError("it is not a regular file")
    summary = codec.read_summary(file, status.st_size)
    if summary.header.get("key", digest := name.partition("-")[0]) != digest:
        raise codec.DecodeError("it was stored under another key")
    pickled_by = summary.pickled_by
    if pickled_by and not is_ours_alone(status):
        raise _NotForUs("it holds a pickle, and another user owns it or can write to it")
    if pickled_by not in (None, codec.PYTHON):
        raise _NotForUs(f"it was pickled by {pickled_by}, and this is {codec.PYTHON}")
    return status, summary.header


def _is_taken(path: Path, name: str) -> bool:
    try:
        with open_without_waiting(path) as file:
            _inspect(file, name)
    except (OSError, codec.DecodeError) as error:
        return isinstance(error, _BELONGS_TO_OTHERS)
    return False


def _identity(path: Path) -> tuple[int, int]:
    try:
        status = path.stat()
    except OSError:
        return 0, 0
    return status.st_mtime_ns, status.st_ino
