"""Where the cache is, and what its files are called."""

import functools
import os
import re
from collections.abc import Mapping
from pathlib import Path

from rank0util.base.errors import Rank0Error

BYTES = {"B": 1, "KiB": 1 << 10, "MiB": 1 << 20, "GiB": 1 << 30, "TiB": 1 << 40}
SIZE_SUFFIXES = {"": 1} | {
    spelling.lower(): size
    for unit, size in BYTES.items()
    for spelling in (unit, unit[0], unit.replace("i", ""))
}
MEMO_FOLDER = "rank0util-digests"
ENTRY = re.compile(r"(?P<name>(?P<digest>[0-9a-f]{32,64})(-\d)?)(-u\d+-[a-z]+-[\d.]+)?\.r0")
LEASE = re.compile(r"[0-9a-f]{32,64}\.r0\.lease(\.break\.[\w.-]+)?")
MEMO = re.compile(r"[0-9a-f]{2}\.r0memo")
TEMPORARY = re.compile(r"[0-9a-f]{32}\.r0tmp")
ITEMS = re.compile(r"(?P<checksum>[0-9a-f]{32})(-u(?P<owner>\d+))?\.r0items")
STAGING = re.compile(r"(?P<machine>[0-9a-f]{16})-(?P<pid>\d{1,9})-[0-9a-f]{16}\.r0build")
_NETWORK_FILE_SYSTEMS = re.compile(
    "nfs.*|lustre|gpfs|beegfs|ceph|cifs|smb.*|wekafs|panfs|dvs|afs|9p|glusterfs|pvfs2|virtiofs|fuse.*"
)


def cache_directory(cache: bool | str | os.PathLike[str]) -> Path | None:
    """The absolute directory that a `cache=` argument means, or None for no cache. It is not created."""
    if cache is False:
        return None
    if cache is True:
        base = os.environ.get("XDG_CACHE_HOME", "")
        default = os.path.join(base if os.path.isabs(base) else "~/.cache", "rank0util")
        cache = os.environ.get("RANK0UTIL_CACHE_DIR") or default
    return Path(os.path.expanduser(cache)).absolute()


def size_limit() -> float | None:
    """The bytes that $RANK0UTIL_CACHE_SIZE allows."""
    if not (text := os.environ.get("RANK0UTIL_CACHE_SIZE", "").strip()):
        return None
    if (size := quantity(text, SIZE_SUFFIXES)) is None:
        raise Rank0Error(f"RANK0UTIL_CACHE_SIZE is {text!r}, which is not a size such as 500M or 50G")
    return size


def quantity(text: str, suffixes: Mapping[str, int]) -> float | None:
    match = re.fullmatch(r"(\d+\.?\d*) ?([a-z]*)", text.lower())
    return float(match[1]) * suffixes[match[2]] if match and match[2] in suffixes else None


def is_own_name(name: str) -> bool:
    """Whether a file or folder of this name, in a cache directory, is the cache's."""
    if ".r0" not in name:
        return name == MEMO_FOLDER
    return any(pattern.fullmatch(name) for pattern in (ENTRY, LEASE, TEMPORARY, ITEMS, STAGING))


@functools.lru_cache(maxsize=16)
def is_on_a_network(directory: Path) -> bool:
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
