"""Digests of the contents of files and directories, and whether those have changed since."""

import contextlib
import errno
import marshal
import operator
import os
import stat
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import xxhash

from rank0util.base.files import READ_FLAGS
from rank0util.base.log import logger
from rank0util.base.threads import ThreadPool
from rank0util.cache import Memo, is_own_name
from rank0util.state.images import Images

MISSING = "missing"
READ_LIMIT = 1 << 30
"""The bytes that a key may read."""
MANY_FILES = 1 << 14
"""And the files that it may open: each is charged at least its share of `READ_LIMIT`."""
INODE_WEIGHT = 0x27D4EB2F165667C5

_FAILED = "failed"
_FORBIDDEN = "forbidden"
_STREAM = "stream"
_EMPTY = xxhash.xxh3_128_hexdigest(b"")
_BLOCK = 1 << 18
_PIECE = 1 << 26
_THREADS, _WORTH_A_THREAD = 4, 1 << 20
_PROGRESS_SECONDS = 5
_CHANGED_BY_READING = ("__pycache__", "lock.mdb")
_ABSENT = (errno.ENOENT, errno.ENOTDIR, errno.ELOOP, errno.ENAMETOOLONG, errno.EINVAL)

Signature = tuple[int, ...]
State = Signature | str
"""A regular file's signature, or a word for anything else."""
Listing = list[tuple[str, State]]
"""What is below a directory, each by the rest of its path."""
Root = str | tuple[str, ...]
"""A path, or a long list of paths that is treated like one directory."""


def signature_of(status: os.stat_result, images: Images) -> Signature:
    """No device number: each node gives a shared file system its own."""
    inode = status.st_ino + (0 if status.st_ctime_ns % 10**9 else images[status.st_dev])
    return status.st_size, status.st_ctime_ns, status.st_mtime_ns, inode, status.st_mode


def stamp_of(signature: Signature) -> int:
    """As `note_status` in observe/native/journal.c."""
    size, ctime, mtime, inode, mode = signature
    mixed = size * 0x9E3779B97F4A7C15 + ctime * 0xC2B2AE3D27D4EB4F + mtime * 0x165667B19E3779F9
    return (mixed + inode * INODE_WEIGHT + mode) & 0xFFFFFFFFFFFFFFFF


class FileSet:
    """Files and directories as they are now. Symbolic links are followed; only regular files are opened.

    `digests` has one for what each path holds. They are memoised in the cache `directory`. Of the paths in
    each of `limited`, the smallest are read up to `READ_LIMIT`, and the rest count by their signatures.
    """

    def __init__(
        self, paths: Sequence[Root], directory: Path | None, limited: Iterable[Collection[int]] = ()
    ) -> None:
        self._cache = "" if directory is None else os.path.realpath(directory)
        self._images = Images()
        self._paths = [
            path if type(path) is tuple or os.path.isabs(path) else os.path.join(os.getcwd(), path)  # type: ignore[arg-type]
            for path in paths
        ]
        self._found = [self._survey(path) for path in self._paths]
        unread = {index for indices in limited for index in self._over_the_limit(indices)}
        unread = set() if self._images.has_nameless else unread
        files = {
            path: signature
            for index in range(len(paths))
            if index not in unread
            for path, signature in self._regular_files(index)
        }
        contents = _contents(files, Memo(directory), self._images)
        self.digests = [
            self._digest(index, None if index in unread else contents) for index in range(len(paths))
        ]

    @property
    def sizes(self) -> list[int]:
        """The bytes of each path that is a regular file, and 0 for the others."""
        return [found[0] if isinstance(found, tuple) else 0 for found in self._found]

    @property
    def newest(self) -> int:
        """The latest time at which any of the files was changed."""
        return max(
            (each[1] for index in range(len(self._paths)) for _, each in self._regular_files(index)),
            default=0,
        )

    def changed(self, which: Iterable[int] | None = None) -> list[str]:
        """The paths that were written to since, even if put back, are streams or could not be examined.

        `which` holds indices into the paths, to look at only those. Nothing is read.
        """
        changed = []
        for index in range(len(self._paths)) if which is None else which:
            path, before = self._prefix(index), self._found[index]
            now = self._survey(self._paths[index])
            if isinstance(before, list) and isinstance(now, list):
                if now != before:
                    changed += sorted({path + name for name, _ in set(before) ^ set(now)})
                changed += [path + name for name, state in now if state == _FAILED]
            elif now != before or now in (_STREAM, _FAILED):
                changed.append(path)
        return changed

    def _prefix(self, index: int) -> str:
        path = self._paths[index]
        return path if isinstance(path, str) else ""

    def _regular_files(self, index: int) -> Iterator[tuple[str, Signature]]:
        path, found = self._prefix(index), self._found[index]
        if isinstance(found, tuple):
            yield path, found
        elif isinstance(found, list):
            yield from ((path + name, state) for name, state in found if isinstance(state, tuple))

    def _over_the_limit(self, indices: Collection[int]) -> Iterator[int]:
        def cost(index: int) -> int:
            if len(self._found[index]) > MANY_FILES:
                return READ_LIMIT + 1
            return sum(
                max(signature[0], READ_LIMIT // MANY_FILES) for _, signature in self._regular_files(index)
            )

        total = 0
        for size, index in sorted((cost(index), index) for index in indices):
            if (total := total + size) > READ_LIMIT and size:
                yield index

    def _digest(self, index: int, contents: dict[str, str] | None) -> str:
        path, found = self._prefix(index), self._found[index]
        if isinstance(found, str):
            return os.urandom(16).hex() if found in (_STREAM, _FAILED) else found
        if contents is None:
            states = [found] if isinstance(found, tuple) else map(operator.itemgetter(1), found)
            outwait_timestamps([state[1] for state in states if type(state) is tuple])
            return _signatures_digest(found)
        if isinstance(found, tuple):
            return contents[path]
        rows = (
            f"{name}\0{state if isinstance(state, str) else contents[path + name]}\0" for name, state in found
        )
        return "d" + xxhash.xxh3_128_hexdigest(os.fsencode("".join(rows)))

    def _survey(self, path: Root) -> State | Listing:
        if isinstance(path, tuple):
            return self._survey_many(path)
        status = _status(path)
        if isinstance(status, str):
            return status
        if stat.S_ISREG(status.st_mode):
            return signature_of(status, self._images)
        if stat.S_ISDIR(status.st_mode):
            is_root = os.path.samestat(status, os.stat(os.path.abspath(os.sep)))
            return "root" if is_root else self._list(path, status)
        return _EMPTY if path == os.devnull else _STREAM

    def _survey_many(self, paths: Sequence[str]) -> Listing:
        with contextlib.suppress(OSError, ValueError):  # The short way, if all are regular files.
            signatures = [signature_of(status, self._images) for status in map(os.stat, paths)]
            if all(map(stat.S_ISREG, set(map(operator.itemgetter(4), signatures)))):
                return list(zip(paths, signatures, strict=True))
        listing: Listing = []
        for path in paths:
            status = _status(path)
            if not isinstance(status, str) and stat.S_ISREG(status.st_mode):
                listing.append((path, signature_of(status, self._images)))
            elif isinstance(found := self._survey(path), list):
                listing += [(path + name, state) for name, state in found]
            else:
                listing.append((path, _FAILED if found == _STREAM else found))
        return listing

    def _list(self, root: str, root_status: os.stat_result) -> Listing:
        listing: Listing = []
        seen = {(root_status.st_dev, root_status.st_ino): ""}
        pending, progress = [""], _Progress()
        while pending:
            folder = pending.pop()
            try:
                names = sorted(os.listdir(root + folder))
            except OSError as error:
                # The work can open no file in a folder that it may not enter, such as lost+found.
                closed = isinstance(error, PermissionError) and not os.access(root + folder, os.X_OK)
                listing.append((folder, _FORBIDDEN if closed else _FAILED))
                continue
            for name in names:
                if name in _CHANGED_BY_READING or is_own_name(name):
                    continue
                below = f"{folder}/{name}"
                status = _status(root + below)
                if isinstance(status, str):
                    listing.append((below, status))
                elif stat.S_ISREG(status.st_mode):
                    listing.append((below, signature_of(status, self._images)))
                elif not stat.S_ISDIR(status.st_mode):
                    listing.append((below, "special"))
                elif (first := seen.setdefault((status.st_dev, status.st_ino), below)) != below:
                    listing.append((below, f"same as {first}"))
                else:
                    pending.append(below)
                    if not self._leads_to_cache(root + below, name):
                        listing.append((below, "directory"))
                if not len(listing) % 256:
                    progress.say("listing %s for the cache key: %d names so far", root, len(listing))
        return listing

    def _leads_to_cache(self, path: str, name: str) -> bool:
        """Such a folder may appear with the first entry, which must not count as a change."""
        return name in self._cache and (self._cache + os.sep).startswith(os.path.realpath(path) + os.sep)


class _Progress:
    def __init__(self) -> None:
        self._interval = _PROGRESS_SECONDS
        self._next = time.monotonic() + self._interval

    def say(self, message: str, *details: object) -> None:
        if time.monotonic() > self._next:
            self._interval = min(2 * self._interval, 60)
            self._next = time.monotonic() + self._interval
            logger.info(message, *details)


def is_absence(error: OSError) -> bool:
    """Whether the error shows that nothing is there, as against a failure to find out."""
    return error.errno in _ABSENT


def _status(path: str) -> os.stat_result | str:
    try:
        return os.stat(path)
    except PermissionError:
        return _FORBIDDEN
    except OSError as error:
        return MISSING if is_absence(error) else _FAILED
    except ValueError:
        return MISSING


def _signatures_digest(found: Any) -> str:
    return "s" + xxhash.xxh3_128_hexdigest(marshal.dumps(found, 2))  # Later versions note what is shared.


def _contents(files: dict[str, Signature], memo: Memo, images: Images) -> dict[str, str]:
    contents, unknown = {}, {}
    for path, signature in files.items():
        if digest := memo.get(path, stamp_of(signature)) if signature[0] else _EMPTY:
            contents[path] = digest
        else:
            unknown[path] = signature
    if not unknown:
        return contents

    outwait_timestamps([signature[1] for signature in unknown.values()])
    total, done = sum(signature[0] for signature in unknown.values()), 0
    progress, stopped = _Progress(), False

    def advance(size: int) -> bool:
        nonlocal done
        done += size
        progress.say("reading files for the cache key: %.1f of %.1f GiB", done / 2**30, total / 2**30)
        return not stopped

    medium = [path for path, (size, *_) in unknown.items() if _WORTH_A_THREAD <= size <= _PIECE]
    with ThreadPool(_THREADS) as pool:
        try:
            running = {at: pool.submit(digest_file, at, unknown[at], images, advance) for at in medium}
            for path, signature in unknown.items():
                if (
                    digest := running[path].result()
                    if path in running
                    else digest_file(path, signature, images, advance, pool.map)
                ):
                    memo.put(path, stamp_of(signature), digest)
                # What could not be read still differs from every other file, and from itself once edited.
                contents[path] = digest or _signatures_digest((path, signature))
        finally:
            stopped = True
            memo.save()
    return contents


def digest_file(
    path: str,
    signature: Signature,
    images: Images,
    advance: Callable[[int], bool] = bool,
    each: Callable[..., Iterable[bytes]] = map,
) -> str | None:
    """None if it cannot be read, no longer has that signature, or `advance(bytes read)` says to stop.

    A large file's is the digest of its pieces' digests, which `each` may take side by side.
    """

    def piece(start: int) -> bytes:
        state, stop = xxhash.xxh3_128(), min(start + _PIECE, signature[0] + 1)
        descriptor = os.open(path, READ_FLAGS)
        try:
            os.lseek(descriptor, start, os.SEEK_SET)
            while block := os.read(descriptor, min(stop - start, _BLOCK)):
                state.update(block)
                start += len(block)
                if not advance(len(block)):
                    raise InterruptedError
            if signature_of(os.fstat(descriptor), images) != signature:
                raise OSError(errno.ESTALE, "it has changed")
        finally:
            os.close(descriptor)
        return state.digest()

    try:
        if signature[0] <= _PIECE:
            return piece(0).hex()
        return xxhash.xxh3_128_hexdigest(b"".join(each(piece, range(0, signature[0], _PIECE))), seed=1)
    except OSError:
        return None


class _FileClock:
    """How far the clock that stamps files is known to have come, from stamps that were seen earlier."""

    def __init__(self) -> None:
        self._lead = -(1 << 63)

    def outwait(self, ctimes: Iterable[int]) -> None:
        """Let that clock move on, so that any write from here on changes a file's signature.

        Local disks stamp in steps of up to 10 ms, Lustre in seconds and FAT in two. A file server's clock may
        differ from ours, so a whole step is waited out unless the file is clearly old.
        """
        newest = max(ctimes, default=0)
        if newest > time.time_ns() - 60 * 10**9:
            step = 20_000_000 if newest % 10**9 else 2_020_000_000
            self._lead = max(self._lead, newest - time.monotonic_ns())
            if (wait := newest + step - self._lead - time.monotonic_ns()) > 0:
                time.sleep(wait / 1e9)


outwait_timestamps = _FileClock().outwait
