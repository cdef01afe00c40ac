"""One result under one key, for a whole call or for a shard: finding it, producing it and storing it."""

import contextlib
import dataclasses
import os
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from rank0util import codec
from rank0util.cache import Cache, Entry
from rank0util.call.guards import guarded
from rank0util.devices import pinned
from rank0util.keys import CallKey
from rank0util.log import logger


class Work(NamedTuple):
    """One call of the user's function. It may be pickled, to run in a child process."""

    title: str
    function: Callable[..., Any]
    args: Sequence[Any]
    kwargs: Mapping[str, Any]
    header: Mapping[str, Any] | None
    """Of the entry that the result becomes. None without a cache."""
    home: Callable[..., Any] | None = None
    """The user's function, if `function` only merges its results."""
    started: float | None = None
    """When those began, by `time.monotonic`."""
    separate_results: float = 1
    """As `Coordinator.separate_results`."""

    @contextlib.contextmanager
    def scope(self, device: str) -> Iterator[None]:
        """Pin and guard a block. Within one such block, another costs little."""
        with pinned(device, self.title), guarded(self.title, self.separate_results):
            yield

    def produce(self, device: str, finished: Callable[[], object] = lambda: None) -> codec.Encoded:
        """Run on `device` and encode the result. `finished` is called between the two."""
        start = self.started or time.monotonic()
        with self.scope(device):
            value = self.function(*self.args, **self.kwargs)
            try:
                finished()
                header = self.header and {**self.header, "seconds": time.monotonic() - start}
                return codec.encode(value, header, home=self.home or self.function)
            finally:
                del value


def look_up(
    cache: Cache, key: CallKey, function: Callable[..., Any], *, per_node: bool = False
) -> Entry | None:
    """The entry, if it is there and still holds."""
    entry = cache.load(key.digest, home=function)
    if entry is not None and per_node and (gone := _missing_path(entry.value)):
        logger.debug("%s: the cached result names %s, which is gone", key.name, gone)
        return None
    return entry


def store(
    cache: Cache, key: CallKey, encoded: codec.Encoded, changed: Sequence[str], *, sync: bool = True
) -> Path | None:
    """Store what `Work.produce` made, unless inputs have `changed` meanwhile. Returns the entry's path."""
    if changed:
        logger.warning(
            "%s: the result is not cached, because %s changed during the work. "
            "If that is an output, list its argument in key=.",
            key.name,
            changed[0],
        )
        return None
    return cache.store(key.digest, encoded, sync=sync)


def _missing_path(value: object, depth: int = 4) -> Path | None:
    """A path in a result that is no longer there. Clusters wipe node-local disks between jobs."""
    if isinstance(value, Path):
        return None if os.path.lexists(value) else value
    if dataclasses.is_dataclass(value):
        value = [getattr(value, field.name, None) for field in dataclasses.fields(value)]
    elif isinstance(value, dict):
        value = list(value.values())
    if depth and isinstance(value, list | tuple | set | frozenset):
        return next(filter(None, (_missing_path(item, depth - 1) for item in value)), None)
    return None
