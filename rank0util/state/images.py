"""Telling file system images apart.

In two that are built with fixed times, files may have equal signatures.
"""

import contextlib
import os
import re
from pathlib import Path

import xxhash

from rank0util.base.context import unobserved

_IMAGE_TYPES = re.compile(r".*(squash|erofs|iso9660|fuse2fs|cramfs|romfs|udf|ratarmount|overlay).*")


class Images(dict[int, int]):
    """For each device, a number that stands for the image that is mounted there now, or 0 if none is.

    Where the image's file cannot be found the number is random, so that its files count by their content.
    """

    has_nameless = False

    def __missing__(self, device: int) -> int:
        number = f"{os.major(device)}:{os.minor(device)}" if hasattr(os, "major") else ""
        with unobserved():
            identity = _backing_file(number)
            if identity is None and _is_image(number):
                identity, self.has_nameless = os.urandom(8), True
        return self.setdefault(device, xxhash.xxh3_64_intdigest(identity) if identity else 0)


def _backing_file(number: str) -> bytes | None:
    with contextlib.suppress(OSError):
        loop = Path("/sys/dev/block", number, "loop")
        status = os.stat((loop / "backing_file").read_bytes().rstrip(b"\n"))
        return (loop / "offset").read_bytes() + b"%d %d %d" % (
            status.st_size,
            status.st_ctime_ns,
            status.st_ino,
        )
    return None


def _is_image(number: str) -> bool:
    try:
        mounts = [
            line.split() for line in Path("/proc/self/mountinfo").read_text(errors="replace").splitlines()
        ]
    except OSError:
        return False
    kinds = [" ".join(mount[mount.index("-") + 1 :][:2]) for mount in mounts if mount[2] == number]
    # An overlay gives the files of its lower layers devices that are not listed.
    return not kinds or any(_IMAGE_TYPES.fullmatch(kind.split()[0]) or "/dev/loop" in kind for kind in kinds)
