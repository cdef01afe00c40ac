"""Opening and replacing files that other processes use at the same time."""

import contextlib
import ctypes
import errno
import os
import stat
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import IO

READ_FLAGS = os.O_RDONLY | getattr(os, "O_NONBLOCK", 0) | getattr(os, "O_BINARY", 0)
"""With which opening a pipe does not wait."""
_MEMFD_CREATE = {"x86_64": 319, "aarch64": 279, "ppc64le": 360}
"""The system call's numbers. conda's Pythons are built for a glibc without it, and lack `os.memfd_create`."""


@contextlib.contextmanager
def replacing(path: Path, mode: int = 0o666) -> Iterator[IO[bytes]]:
    """A new file that takes the name `path` once it is whole. Readers of the old file keep the old bytes."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.with_name(f"{os.urandom(16).hex()}.r0tmp")
    try:
        # Unlike mkstemp, this leaves the permissions to the umask.
        with open(temporary, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
            yield file
        os.replace(temporary, path)
    except BaseException:
        with contextlib.suppress(OSError):
            temporary.unlink()
        raise


def open_without_waiting(path: str | Path) -> IO[bytes]:
    """Open for reading. A plain `open` would wait for ever if a pipe had taken the file's name."""
    return open(path, "rb", opener=lambda name, flags: os.open(name, flags | READ_FLAGS))


def memory_file(name: str) -> int:
    """The descriptor of a new file in memory, which is closed on exec. Raises OSError but on Linux."""
    if sys.platform != "linux" or not (number := _MEMFD_CREATE.get(os.uname().machine)):
        raise OSError(errno.ENOSYS, "this system has no files in memory")
    descriptor: int = ctypes.CDLL(None, use_errno=True).syscall(ctypes.c_long(number), name.encode(), 1)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return descriptor


def user_id() -> int:
    """The owner of this user's files. On Windows that is 0, as it is for every file."""
    return os.geteuid() if hasattr(os, "geteuid") else 0


def is_ours_alone(status: os.stat_result) -> bool:
    """Whether nobody else can have written the file, so that a pickle in it may be loaded."""
    if not hasattr(os, "geteuid"):  # Windows reports neither owners nor who may write.
        return True
    return status.st_uid == user_id() and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)
