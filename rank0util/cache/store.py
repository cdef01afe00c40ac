"""Entries on disk. Each is one immutable file, and no trouble with one is more than a warning and a miss."""

import contextlib
import functools
import os
import re
import shutil
import stat
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, NamedTuple

from rank0util import codec
from rank0util.base.cache_dir import ENTRY
from rank0util.base.files import open_without_waiting, replacing, user_id
from rank0util.base.log import logger
from rank0util.cache import lease
from rank0util.codec import Home
from rank0util.ranks import MAP_FROM_BYTES, SharedBuffer, map_file, nameless_file
from rank0util.state import CallKey, provenance

_ENTRIES_COMPARED = 50
_NETWORK_FILE_SYSTEMS = re.compile(
    "nfs.*|lustre|gpfs|beegfs|ceph|cifs|smb.*|wekafs|panfs|dvs|afs|9p|glusterfs|pvfs2|virtiofs|fuse.*"
)


@dataclass(frozen=True)
class Entry:
    value: Any
    header: dict[str, Any]
    path: Path
    buffer: bytearray | memoryview
    """The whole entry, of which the value's arrays are views."""
    stat: os.stat_result
    copy: IO[bytes] | None = None
    """The local file that is mapped in place of one on a network file system."""

    def shared(self, digest: str) -> SharedBuffer:
        """With the mapped file open, unless another job has replaced it since it was checked."""
        with contextlib.suppress(OSError):
            if self.copy is not None:
                return SharedBuffer(self.buffer, os.fdopen(os.dup(self.copy.fileno()), "rb"), digest)
            if len(self.buffer) >= MAP_FROM_BYTES:
                file = open_without_waiting(self.path)
                if os.path.samestat(os.fstat(file.fileno()), self.stat):
                    return SharedBuffer(self.buffer, file, digest)
                file.close()
        return SharedBuffer(self.buffer, digest=digest)


class Relative(NamedTuple):
    parts: dict[str, Any]
    """Of its key."""
    has_record: bool


class _NotForUs(codec.DecodeError):
    """The entry may be sound, and of use to whoever wrote it."""


_BELONGS_TO_OTHERS = (_NotForUs, codec.NewerFormatError, PermissionError)


class Cache:
    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self._reported: set[str] = set()

    def load(self, digest: str, *, home: Home = None) -> Entry | None:
        """The verified entry, with a large one's arrays mapped copy-on-write. Nothing is written."""
        shared, private = self._paths(digest)
        try:
            return _read(shared, digest, home)
        except (FileNotFoundError, NotADirectoryError):
            return None
        except (OSError, codec.DecodeError) as error:
            problem = str(error)
        with contextlib.suppress(OSError, codec.DecodeError):
            return _read(private, digest, home)
        self._warn_once(f"ignoring the cache entry {shared}: {problem}")
        return None

    def store(self, digest: str, encoded: codec.Encoded, *, sync: bool = True) -> Path | None:
        """Write an entry and return its path, or warn and return None.

        Without `sync`, a power cut may damage the entry, which its checksum then shows.
        """
        shared, private = self._paths(digest)
        path = private if _is_taken(shared, digest) else shared
        try:
            # Even under a generous umask, a pickle that others could write would never be loaded.
            with replacing(path, 0o644 if encoded.pickled else 0o666) as file:
                encoded.write_to(file)
                file.flush()
                if sync:
                    os.fsync(file.fileno())
                if encoded.pickled and not _is_ours_alone(status := os.fstat(file.fileno())):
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

    def lease(
        self, digest: str, *, name: str = "cache", check: Callable[[], object] | None = None
    ) -> contextlib.AbstractContextManager[None]:
        """Wait until nobody else is computing this entry, calling `check` meanwhile. Then `load` again."""
        shared, _ = self._paths(digest)
        before = _identity(shared)

        def waiting() -> bool:
            if check is not None:
                check()
            return _identity(shared) == before

        return lease.lease(shared.with_name(f"{shared.name}.lease"), name, waiting)

    def relatives(self, key: CallKey) -> list[Relative]:
        """The recent entries of functions with the same name."""
        paths = [self.directory / entry[0] for entry in self._entries() if key.is_relative(entry["digest"])]
        earlier = []
        for path in sorted(paths, key=_identity, reverse=True)[:_ENTRIES_COMPARED]:
            with contextlib.suppress(OSError, codec.DecodeError), open_without_waiting(path) as file:
                header = codec.read_summary(file, os.fstat(file.fileno()).st_size).header
                if isinstance(header.get("parts"), dict):
                    earlier.append(Relative(header["parts"], "inputs" in header))
        return earlier

    def _entries(self) -> list[re.Match[str]]:
        try:
            return list(filter(None, map(ENTRY.fullmatch, os.listdir(self.directory))))
        except OSError:
            return []

    def _paths(self, digest: str) -> tuple[Path, Path]:
        """An entry's name, and the one to use when an entry that only others can load has that name."""
        if not ENTRY.fullmatch(f"{digest}.r0"):
            raise ValueError(f"{digest!r} is not a digest")
        return self.directory / f"{digest}.r0", self.directory / f"{digest}-u{user_id()}-{codec.PYTHON}.r0"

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


def read_bytes(file: IO[bytes], size: int) -> bytearray | memoryview:
    """A private, writable image of a whole file."""
    if size >= MAP_FROM_BYTES:
        return map_file(file)
    file.seek(0)
    return bytearray(file.read(size))


def _read(path: Path, digest: str, home: Home) -> Entry:
    with contextlib.ExitStack() as on_failure:
        with open_without_waiting(path) as file:
            status, copy = _inspect(file, digest), None
            # Once another node replaces a mapped file, touching one of its pages is a SIGBUS.
            if status.st_size >= MAP_FROM_BYTES and _is_on_a_network(path.parent):
                copy = on_failure.enter_context(nameless_file())
                file.seek(0)
                shutil.copyfileobj(file, copy, MAP_FROM_BYTES)
                copy.flush()
            buffer = read_bytes(copy or file, status.st_size)
        decoded = codec.decode(buffer, allow_pickle=_is_ours_alone(status), home=home)
        entry = Entry(decoded.value, decoded.header, path, buffer, status, copy)
        if copy is not None:
            weakref.finalize(entry, on_failure.pop_all().close)
        return entry


@functools.lru_cache(maxsize=16)
def _is_on_a_network(directory: Path) -> bool:
    import psutil

    place = directory.resolve()
    try:
        mounts = [
            mount for mount in psutil.disk_partitions(all=True) if place.is_relative_to(mount.mountpoint)
        ]
    except (OSError, psutil.Error):
        return True
    # Of two mounts at one place, the later is on top.
    nearest = max(reversed(mounts), key=lambda mount: len(mount.mountpoint), default=None)
    return (
        nearest is None
        or "remote" in nearest.opts.split(",")
        or bool(_NETWORK_FILE_SYSTEMS.fullmatch(nearest.fstype))
    )


def _inspect(file: IO[bytes], digest: str) -> os.stat_result:
    """The status of an open entry, if its header shows that we may load it."""
    status = os.fstat(file.fileno())
    if not stat.S_ISREG(status.st_mode):
        raise codec.DecodeError("it is not a regular file")
    summary = codec.read_summary(file, status.st_size)
    if summary.header.get("key", digest) != digest:
        raise codec.DecodeError("it was stored under another key")
    pickled_by = summary.pickled_by
    if pickled_by and not _is_ours_alone(status):
        raise _NotForUs("it holds a pickle, and another user owns it or can write to it")
    if pickled_by not in (None, codec.PYTHON):
        raise _NotForUs(f"it was pickled by {pickled_by}, and this is {codec.PYTHON}")
    return status


def _is_ours_alone(status: os.stat_result) -> bool:
    if not hasattr(os, "geteuid"):  # Windows reports neither owners nor who may write.
        return True
    return status.st_uid == user_id() and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)


def _is_taken(path: Path, digest: str) -> bool:
    try:
        with open_without_waiting(path) as file:
            _inspect(file, digest)
    except (OSError, codec.DecodeError) as error:
        return isinstance(error, _BELONGS_TO_OTHERS)
    return False


def _identity(path: Path) -> tuple[int, int]:
    try:
        status = path.stat()
    except OSError:
        return 0, 0
    return status.st_mtime_ns, status.st_ino
