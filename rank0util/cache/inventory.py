"""What a cache directory holds: only regular files with the cache's own names, and never a link."""

import contextlib
import functools
import os
import re
import stat
import time
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

from rank0util import codec
from rank0util.base.files import open_without_waiting
from rank0util.cache import item_files
from rank0util.cache.directory import ENTRY, ITEMS, LEASE, MEMO, MEMO_FOLDER, TEMPORARY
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

    @property
    def sizes(self) -> dict[str, int]:
        """The bytes of each file that it stands for."""
        return {self.path.name: self.status.st_size}


@dataclass(frozen=True)
class ListedEntry(OwnFile):
    header: dict[str, Any]
    pickled_by: str | None
    problem: Exception | None

    @property
    def sizes(self) -> dict[str, int]:
        items = item_files.listed(self.header)
        return super().sizes | {ref.name: ref.size for ref in items if ref.folder is None}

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
    check = functools.cache(item_files.problem_with) if verify else None
    return [_inspect(file, check) for file in sorted(files, key=lambda file: -file.status.st_mtime_ns)]


def beyond(directory: Path, size: float) -> Iterator[OwnFile]:
    """The least recently used entries, without which the rest take at most `size` bytes."""
    if any(_own_files(directory, ITEMS)):
        return past(size, entries(directory))
    return past(size, sorted(_own_files(directory, ENTRY), key=lambda file: -file.status.st_mtime_ns))


def past(size: float, files: Iterable[OwnFile]) -> Iterator[OwnFile]:
    """All but the first that fit in `size` bytes. A file of items counts once, with its first entry."""
    counted: set[str] = set()
    for file in files:
        size -= sum(taken for name, taken in file.sizes.items() if name not in counted)
        counted.update(file.sizes)
        if size < 0:
            yield file


def unlisted_items(directory: Path, without: Collection[Path] = ()) -> list[OwnFile]:
    """The files of items that no entry lists, once the entries `without` are gone, and that may go."""
    if not (files := list(_own_files(directory, ITEMS))):
        return []
    kept = [entry for entry in entries(directory) if entry.path not in without]
    names = {name for entry in kept for name in entry.sizes}
    unread = {entry.status.st_uid for entry in kept if entry.problem and not entry.damaged}
    unlisted = (file for file in files if file.path.name not in names and file.status.st_uid not in unread)
    return [file for file in unlisted if not item_files.must_stay(file.path)]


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
    folders = item_files.abandoned_folders(directory) if directory.is_dir() else []
    staged = [file for folder in folders for file in _own_files(folder, re.compile(".*"))]
    return [file for file in files if file.age > _ABANDONED_SECONDS] + staged


def remove_empty_folder(directory: Path) -> None:
    abandoned = item_files.abandoned_folders(directory) if directory.is_dir() else []
    for folder in (directory / MEMO_FOLDER, *abandoned):
        with contextlib.suppress(OSError):
            folder.rmdir()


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


def _inspect(file: OwnFile, check_items: Callable[[Path], Exception | None] | None) -> ListedEntry:
    """With `check_items`, checksums are verified."""
    problem: Exception | None
    summary, problem = codec.Summary({}, None), None
    try:
        with open_without_waiting(file.path) as stream:
            size = os.fstat(stream.fileno()).st_size
            summary = codec.read_summary(stream, size)
            if check_items is not None:
                codec.check(read_bytes(stream, size))
                refs = item_files.listed(summary.header)
                paths = (Path(ref.folder or file.path.parent, ref.name) for ref in refs)
                problem = next(filter(None, map(check_items, paths)), None)
    except (OSError, codec.DecodeError) as error:
        problem = error.with_traceback(None)  # The traceback would keep the mapping open.
    return ListedEntry(file.path, file.status, summary.header, summary.pickled_by, problem)
