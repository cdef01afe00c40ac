"""Globals whose state cannot be read. As an argument, such an object is an error."""

import contextlib
import functools
import os
import pathlib
from typing import Any

from rank0util.base.log import logger

# Modules whose objects hold no data: locks, threads, pools, terminals, process groups.
_PLUMBING = ("_thread", "threading", "_queue", "multiprocessing", "torch.distributed", "_abc")


def stand_in(label: str, value: Any) -> Any:
    """What counts for an object whose state cannot be read: the file that it reads, if any."""
    cls = type(value)
    if cls.__module__.startswith(_PLUMBING) and cls.__module__ != "multiprocessing.sharedctypes":
        return None
    with contextlib.suppress(Exception):
        if str(getattr(value, "mode", "r")).strip("bt") in ("w", "a", "x"):
            return None
        path = getattr(value, "filename", None) or value.name
        if isinstance(path, str | os.PathLike) and os.path.isfile(path):
            return pathlib.Path(path), os.fsencode(getattr(value, "name", ""))
    if cls.__module__ != "_io":
        _warn_unseen(label, f"{cls.__module__}.{cls.__qualname__}")
    return None


@functools.lru_cache(maxsize=1024)
def _warn_unseen(label: str, kind: str) -> None:
    logger.warning(
        "the cache key cannot see into a %s in the %s; if the result depends on it, pass what identifies it "
        "as an argument",
        kind,
        label,
    )
