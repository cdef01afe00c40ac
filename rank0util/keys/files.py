"""Digests of the contents of files and directories, and whether those have changed since."""

import os
import stat
import time
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import xxhash

from rank0util.cache_dir import is_own_name
from rank0util.keys.memo import Memo, Signature
from rank0util.log import logger

MISSING = "missing"
_UNREADABLE = "unreadable"
_STREAM = "stream"
_EMPTY = xxhash.xxh3_128_hexdigest(b"")
_BLOCK = 1 << 16
_WORTH_A_MESSAGE = 1 << 30
_PATIENCE_SECONDS = 10
_CHANGED_BY_READING = ("__pycache__", "lock.mdb")

State = Signature | str
"""A regular file's signature, or a word for anything else."""
Listing = list[tuple[str, State]]
"""What is below a directory, each by the rest of its path."""


class FileSet:
    """Files and directories as they are now. Symbolic links are followed; only regular files are opened.

    `digests` has one for what each path holds. They are memoised in the cache `directory`.
    """

    def __init__(self, paths: Sequence[str], directory: Path | None) -> None:
        self._cache = "" if directory is None else os.path.realpath(directory)
        here = os.getcwd() if any(not path.startswith("/") for path in paths) else ""
        self._paths = [path if path.startswith("/") else f"{here}/{path}" for path in paths]
        self._found = [self._survey(path) for path in self._paths]
        contents = _contents(dict(self._regular_files()), Memo(directory))
        self.digests = [_digest(*pair, contents) for pair in zip(self._paths, self._found, strict=True)]

    @property
    def sizes(self) -> list[int]:
        """The bytes of each path that is a regular file, and 0 for the others."""
        return [found[0] if isinstance(found, tuple) else 0 for found in self._found]

    def changed(self, which: Iterable[int] | None = None) -> list[str]:
        """The paths that were written to since, even if put back, or that are streams. Nothing is read.

        `which` holds indices into the paths, to look at only those.
        """
        changed = []
        for index in range(len(self._paths)) if which is None else which:
            path, before = self._paths[index], self._found[index]
            now = self._survey(path)
            if isinstance(before, list) and isinstance(now, list):
                changed += sorted({path + name for name, _ in set(before) ^ set(now)})
            elif now != before or now == _STREAM:
                changed.append(path)
        return changed

    def _regular_files(self) -> Iterator[tuple[str, Signature]]:
        for path, found in zip(self._paths, self._found, strict=True):
            if isinstance(found, tuple):
                yield path, found
            elif isinstance(found, list):
                yield from ((path + name, state) for name, state in found if isinstance(state, tuple))

    def _survey(self, path: str) -> State | Listing:
        status = _status(path)
        if isinstance(status, str):
            return status
        if stat.S_ISREG(status.st_mode):
            return _signature(status)
        if stat.S_ISDIR(status.st_mode):
            return "root" if os.path.samestat(status, os.stat("/")) else self._list(path, status)
        return _EMPTY if path == os.devnull else _STREAM

    def _list(self, root: str, root_status: os.stat_result) -> Listing:
        listing: Listing = []
        seen = {(root_status.st_dev, root_status.st_ino): ""}
        pending, next_message = [""], time.monotonic() + _PATIENCE_SECONDS
        while pending:
            folder = pending.pop()
            if time.monotonic() > next_message:
                logger.info("still listing %s, to know when it changes: %d names so far", root, len(listing))
                next_message += 6 * _PATIENCE_SECONDS
            try:
                names = sorted(os.listdir(root + folder))
            except OSError:
                listing.append((folder, _UNREADABLE))
                continue
            for name in names:
                if name in _CHANGED_BY_READING or is_own_name(name):
                    continue
                below = f"{folder}/{name}"
                status = _status(root + below)
                if isinstance(status, str):
                    listing.append((below, status))
                elif stat.S_ISREG(status.st_mode):
                    listing.append((below, _signature(status)))
                elif not stat.S_ISDIR(status.st_mode):
                    listing.append((below, "special"))
                elif (first := seen.setdefault((status.st_dev, status.st_ino), below)) != below:
                    listing.append((below, f"same as {first}"))
                else:
                    pending.append(below)
                    if not self._leads_to_cache(root + below, name):
                        listing.append((below, "directory"))
        return listing

    def _leads_to_cache(self, path: str, name: str) -> bool:
        """Such a folder may appear with the first entry, which must not count as a change."""
        return name in self._cache and f"{self._cache}/".startswith(f"{os.path.realpath(path)}/")


def _status(path: str) -> os.stat_result | str:
    try:
        return os.stat(path)
    except PermissionError:
        return _UNREADABLE
    except (OSError, ValueError):
        return MISSING


def _signature(status: os.stat_result) -> Signature:
    # No device number: each node gives a shared file system its own.
    return status.st_size, status.st_ctime_ns, status.st_mtime_ns, status.st_ino, status.st_mode


def _digest(path: str, found: State | Listing, contents: dict[str, str]) -> str:
    if isinstance(found, tuple):
        return contents[path]
    if isinstance(found, str):
        return os.urandom(16).hex() if found == _STREAM else found
    rows = (
        f"{name}\0{state if isinstance(state, str) else contents[path + name]}\0" for name, state in found
    )
    return "d" + xxhash.xxh3_128_hexdigest(os.fsencode("".join(rows)))


def _contents(files: dict[str, Signature], memo: Memo) -> dict[str, str]:
    contents, unknown = {}, {}
    for path, signature in files.items():
        if digest := memo.get(path, signature) if signature[0] else _EMPTY:
            contents[path] = digest
        else:
            unknown[path] = signature
    if not unknown:
        return contents

    size = sum(signature[0] for signature in unknown.values())
    if size > _WORTH_A_MESSAGE:
        where = os.path.commonpath(list(unknown))
        logger.info("reading %.1f GiB in %s once, to know when it changes", size / 2**30, where)
    _outwait_timestamps([signature[1] for signature in unknown.values()])
    try:
        for path, signature in unknown.items():
            try:
                contents[path], after = _read(path)
            except OSError:
                contents[path] = _UNREADABLE
                continue
            if after == signature:
                memo.put(path, signature, contents[path])
    finally:
        memo.save()
    return contents


def _outwait_timestamps(ctimes: Sequence[int]) -> None:
    """Let the file system's clock move on, so that any write from here on changes a file's signature.

    Local disks stamp in steps of up to 10 ms, Lustre in seconds and FAT in two. A file server's clock may
    differ from ours, so a whole step is waited out unless the file is clearly old.
    """
    long_ago = time.time_ns() - 60 * 10**9
    recent = [ctime for ctime in ctimes if ctime > long_ago]
    if recent:
        time.sleep(0.02 if all(ctime % 10**9 for ctime in recent) else 2.02)


def _read(path: str) -> tuple[str, Signature]:
    """A file's digest, and its signature afterwards."""
    descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
    try:
        state = xxhash.xxh3_128()
        while block := os.read(descriptor, _BLOCK):
            state.update(block)
        return state.hexdigest(), _signature(os.fstat(descriptor))
    finally:
        os.close(descriptor)
