"""The files that hold datasets' items, beside the entries whose headers list them.

A file's name is the checksum of its bytes, so entries may share one. It is written in a staging folder, and
enters the cache just before its entry.
"""

import contextlib
import os
import stat
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import xxhash

from rank0util.base.files import is_ours_alone, open_without_waiting
from rank0util.cache.directory import ITEMS, STAGING, is_on_a_network
from rank0util.codec import DecodeError
from rank0util.ranks import process_table

LOCK = "in-use"
"""The file in a staging folder that its users mark."""
_ABANDONED_SECONDS = 600


class FileRef(NamedTuple):
    """Stored entries hold this, by its module and its fields."""

    name: str
    size: int
    folder: str | None = None
    """None for the cache that holds the entry."""


def listed(header: Mapping[str, Any]) -> list[FileRef]:
    """The files without which an entry's value is not whole. The header may be unverified."""
    with contextlib.suppress(TypeError, ValueError):
        rows = header.get("items", ())
        return [FileRef(str(name), int(size), folder and str(folder)) for name, size, folder in rows]
    return []


def status_of(ref: FileRef, folder: Path) -> os.stat_result | None:
    """None unless the file is there, has its size, and, if it holds pickles, only we can have written it."""
    if not (name := ITEMS.fullmatch(ref.name)):
        return None
    try:
        status = (folder / ref.name).stat()
    except OSError:
        return None
    sound = stat.S_ISREG(status.st_mode) and status.st_size == ref.size
    return status if sound and (not name["owner"] or is_ours_alone(status)) else None


def require_all(header: Mapping[str, Any], directory: Path) -> None:
    """Raise `DecodeError` unless the entry's files can be used. None of them is read."""
    for ref in listed(header):
        if not status_of(ref, Path(ref.folder or directory)):
            raise DecodeError(f"its items in {ref.name} are missing, cut short, or not ours alone")


def problem_with(path: Path) -> Exception | None:
    """Reads the whole file."""
    state = xxhash.xxh3_128()
    try:
        with open_without_waiting(path) as file:
            while block := file.read(1 << 20):
                state.update(block)
    except FileNotFoundError:
        return DecodeError(f"its items in {path.name} are missing")
    except OSError as error:
        return error
    is_whole = path.name.startswith(state.hexdigest())
    return None if is_whole else DecodeError(f"its items in {path.name} do not match their checksum")


def publish(header: Mapping[str, Any], staged: Sequence[Path], directory: Path) -> None:
    """Give the cache those of an entry's files that lie in the folders `staged`. Raises OSError.

    They are linked, where the file system can do that, so that no `prune` takes one from the running call.
    """
    for ref in listed(header):
        folder = next((folder for folder in staged if status_of(ref, folder)), None)
        if folder is None or (status_of(ref, directory) and must_stay(directory / ref.name)):
            continue
        source, spare = folder / ref.name, folder / os.urandom(16).hex()
        try:
            os.link(source, spare)
        except OSError:
            spare = source
        try:
            os.replace(spare, directory / ref.name)
        except PermissionError:  # Another user has stored the same items.
            if not status_of(ref, directory):
                raise


def must_stay(path: Path) -> bool:
    """On a network file system, removing a file takes it from the other machines that have it open."""
    return is_on_a_network(path.parent) and is_in_use(path)


def mark_in_use(descriptor: int) -> None:
    """Until it is closed, or its process ends. Nothing happens on a file system without locks."""
    import fcntl

    with contextlib.suppress(OSError):
        fcntl.flock(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)


def is_in_use(path: Path) -> bool:
    import fcntl

    try:
        descriptor = os.open(path, os.O_RDWR | os.O_NONBLOCK)  # NFS locks exclusively only for a writer.
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        finally:
            os.close(descriptor)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False


def staging_name() -> str:
    """A new one, which says whose the folder is."""
    return f"{_machine()}-{os.getpid()}-{os.urandom(8).hex()}.r0build"


def abandoned_folders(parent: Path) -> list[Path]:
    """The staging folders in `parent` whose jobs were killed, and that this user may remove."""
    import psutil

    folders = []
    for name in filter(None, map(STAGING.fullmatch, os.listdir(parent))):
        folder = parent / name[0]
        with contextlib.suppress(OSError):
            if name["machine"] == _machine():
                abandoned = not psutil.pid_exists(int(name["pid"]))
            else:  # Some file systems do not show one machine's locks to another.
                written = max(path.lstat().st_mtime for path in (folder, *folder.iterdir()))
                abandoned = time.time() - written > _ABANDONED_SECONDS and not is_in_use(folder / LOCK)
            if abandoned and stat.S_ISDIR(folder.lstat().st_mode) and os.access(folder, os.R_OK | os.W_OK):
                folders.append(folder)
    return folders


def _machine() -> str:
    return xxhash.xxh3_64_hexdigest(process_table().encode())
