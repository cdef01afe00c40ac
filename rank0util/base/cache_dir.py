"""Where the cache is, and what its files are called."""

import os
import re
from pathlib import Path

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
