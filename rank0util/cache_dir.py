"""Where the cache is, what its files are called, and how one is put in place."""

import contextlib
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import IO

READ_FLAGS = os.O_RDONLY | getattr(os, "O_NONBLOCK", 0) | getattr(os, "O_BINARY", 0)
"""With which opening a pipe does not wait."""
MEMO_FOLDER = "rank0util-digests"
ENTRY = re.compile(r"(?P<digest>[0-9a-f]{32,64})(-u\d+-[a-z]+-[\d.]+)?\.r0")
LEASE = re.compile(r"[0-9a-f]{32,64}\.r0\.lease(\.break\.[\w.-]+)?")
MEMO = re.compile(r"[0-9a-f]{2}\.r0memo")
TEMPORARY = re.compile(r"[0-9a-f]{32}\.r0tmp")


def cache_directory(cache: bool | str | os.PathLike[str]) -> Path | None:
    """The absolute directory that a `cache=` argument means, or None for no cache. It is not created."""
    if cache is False:
        return None
    if cache is True:
        base = os.environ.get("XDG_CACHE_HOME", "")
        default = os.path.join(base if os.path.isabs(base) else "~/.cache", "rank0util")
        cache = os.environ.get("RANK0UTIL_CACHE_DIR") or default
    return Path(os.path.expanduser(cache)).absolute()


def is_own_name(name: str) -> bool:
    """Whether a file or folder of this name, in a cache directory, is the cache's."""
    if ".r0" not in name:
        return name == MEMO_FOLDER
    return any(pattern.fullmatch(name) for pattern in (ENTRY, LEASE, TEMPORARY))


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


def user_id() -> int:
    """The owner of this user's files. On Windows that is 0, as it is for every file."""
    return os.geteuid() if hasattr(os, "geteuid") else 0
