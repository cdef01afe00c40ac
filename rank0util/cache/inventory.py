"""What a cache directory holds: only regular files with the cache's own names, and never a link."""

import contextlib
import os
import re
import stat
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

from rank0util import codec
from rank0util.base.files import open_without_waiting
from rank0util.cache.directory import ENTRY, LEASE, MEMO, MEMO_FOLDER, TEMPORARY
from rank0util.ranks import MAP_FROM_BYTES, map_file

_ABANDONED_SECONDS = 600
"""A running job touches its lease, and writes to its temporary file, far more often than this."""


@dataclass(frozen=True)
class OwnFile:
    path: Path
    status: os.stat_result

    @property
    def age(self) -> float:
        return max(0.0, time.time() - self.status.st_mtime)


@dataclass(frozen=True)
class ListedEntry(OwnFile):
    header: dict[str, Any]
    pickled_by: str | None
    problem: Exception | None

    @property
    def damaged(self) -> bool:
        """As against unreadable to this user or to this release."""
        return isinstance(self.problem, codec.DecodeError) and not isinstance(
            self.problem, codec.NewerFormatError
        )


def entries(directory: Path, *, verify: bool = False, prefix: str = "") -> list[ListedEntry]:
    """Most recently used first.

    Only headers are read, unless to `verify` checksums. No value is ever rebuilt.
    """
    files = [file for file in _own_files(directory, ENTRY) if file.path.name.startswith(prefix)]
    return [_inspect(file, verify) for file in sorted(files, key=lambda file: -file.status.st_mtime_ns)]


def beyond(directory: Path, size: float) -> Iterator[OwnFile]:
    """The least recently used entries, without which the rest take at most `size` bytes."""
    for file in sorted(_own_files(directory, ENTRY), key=lambda file: -file.status.st_mtime_ns):
        if (size := size - file.status.st_size) < 0:
            yield file


def read_bytes(file: IO[bytes], size: int) -> bytearray | memoryview:
    """A private, writable image of a whole file."""
    if size >= MAP_FROM_BYTES:
        return map_file(file)
    file.seek(0)
    return bytearray(file.read(size))


def memos(directory: Path) -> list[OwnFile]:
    return list(_own_files(_memo_folder(directory), MEMO))


def leftovers(directory: Path) -> list[OwnFile]:
    """The leases and temporary files of jobs that were killed."""
    files = [
        *_own_files(directory, LEASE),
        *_own_files(directory, TEMPORARY),
        *_own_files(_memo_folder(directory), TEMPORARY),
    ]
    return [file for file in files if file.age > _ABANDONED_SECONDS]


def remove_empty_folder(directory: Path) -> None:
    with contextlib.suppress(OSError):
        (directory / MEMO_FOLDER).rmdir()


def _memo_folder(directory: Path) -> Path | None:
    folder = directory / MEMO_FOLDER
    return folder if folder.is_dir() and not folder.is_symlink() else None


def _own_files(folder: Path | None, pattern: re.Pattern[str]) -> Iterator[OwnFile]:
    if folder is None or not folder.exists():
        return
    for name in filter(pattern.fullmatch, os.listdir(folder)):
        with contextlib.suppress(FileNotFoundError):
            status = (folder / name).lstat()
            if stat.S_ISREG(status.st_mode):
                yield OwnFile(folder / name, status)


def _inspect(file: OwnFile, verify: bool) -> ListedEntry:
    summary, problem = codec.Summary({}, None), None
    try:
        with open_without_waiting(file.path) as stream:
            size = os.fstat(stream.fileno()).st_size
            summary = codec.read_summary(stream, size)
            if verify:
                codec.check(read_bytes(stream, size))
    except (OSError, codec.DecodeError) as error:
        problem = error.with_traceback(None)  # The traceback would keep the mapping open.
    return ListedEntry(file.path, file.status, summary.header, summary.pickled_by, problem)
