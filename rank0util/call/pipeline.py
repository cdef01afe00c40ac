"""One decorated call: key, look up, compute, store, share.

The rank that computes returns a value decoded from the same bytes as everyone else's. So every rank holds
equal values of the same types, on a hit as on a miss, and a node holds one copy of a large one.
"""

import contextlib
import dataclasses
import os
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic, NamedTuple, TypeVar

from rank0util import codec
from rank0util.cache import Cache, Entry, cache_directory
from rank0util.cache_dir import open_without_waiting
from rank0util.call.options import Options, title_of
from rank0util.devices import pinned, require_device
from rank0util.keys import CallKey, argument_digests, call_key, digest_of
from rank0util.log import logger
from rank0util.ranks import Coordinator, SharedBuffer, coordinate
from rank0util.ranks.failure import overdue
from rank0util.ranks.identity import node
from rank0util.ranks.shared_buffer import MAP_FROM_BYTES

R = TypeVar("R")


@dataclass(frozen=True)
class Outcome(Generic[R]):
    value: R
    cached: bool


class _Result(NamedTuple):
    value: Any
    parcel: SharedBuffer
    cached: bool


def call_once(
    function: Callable[..., R],
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    *,
    local: bool = False,
    refresh: bool = False,
    keep: Callable[[], bool] | None = None,
    agree: Mapping[str, Any] | None = None,
    **options: Any,
) -> Outcome[R]:
    """`on_rank0(**options)(function)(*args, **kwargs)`, and whether the value came from the cache.

    `keep` is asked after the work, on the rank that did it. False delivers the result without storing it.
    `agree` holds plain values that the ranks compare as they do arguments. They are not part of the key.
    """
    return Call(function, args, kwargs, Options(**options), keep, agree).run(local=local, refresh=refresh)


@dataclass(frozen=True)
class Call(Generic[R]):
    function: Callable[..., R]
    args: Sequence[Any]
    kwargs: Mapping[str, Any]
    options: Options
    keep: Callable[[], bool] | None = None
    agree: Mapping[str, Any] | None = None

    def run(self, *, local: bool = False, refresh: bool = False) -> Outcome[R]:
        options = self.options
        with coordinate(
            title_of(self.function),
            self._digests_to_compare,
            join_timeout=options.join_timeout,
            group=options.group,
            per_node=options.per_node,
            local=local,
        ) as coordinator:
            if coordinator.computes:
                with coordinator.alarm.armed():
                    result = self._obtain(coordinator, refresh)
                with contextlib.closing(result.parcel):
                    coordinator.share(result.parcel, {"cached": result.cached})
                return Outcome(result.value, result.cached)
            parcel, metadata = coordinator.receive(self._fetch)
        return Outcome(self._decode(parcel), metadata["cached"])

    def _digests_to_compare(self) -> dict[str, str | None]:
        digests = argument_digests(self.function, self.args, self.kwargs, key=self.options.key)
        for name, value in (self.agree or {}).items():
            digests[name] = "None" if value is None else digest_of(value)
        return digests

    def _obtain(self, coordinator: Coordinator, refresh: bool) -> _Result:
        device = require_device(self.options.device)
        directory = cache_directory(self.options.cache)
        if directory is None:
            if coordinator.peers_unreachable:
                logger.warning(
                    "%s: every rank computes this, because the ranks cannot reach each other and "
                    "cache=False. Use a cache that they share, set MASTER_ADDR and MASTER_PORT, or call it "
                    "after init_process_group.",
                    coordinator.title,
                )
            with self._computed(coordinator, device, None) as encoded:
                return self._in_memory(encoded)

        cache, key = Cache(directory), self._key(directory)
        if not refresh and (result := self._look_up(coordinator, cache, key)):
            return result
        coordinator.begin("get its turn at the cache entry")
        with cache.lease(key.digest, name=coordinator.title, check=coordinator.check):
            if not refresh and (result := self._look_up(coordinator, cache, key)):
                return result
            why = "asked to refresh" if refresh else f"cache miss, {cache.explain_miss(key)}"
            logger.info("%s: computing (%s)", coordinator.title, why)
            with self._computed(coordinator, device, key) as encoded:
                return self._stored(coordinator, cache, key, encoded) or self._in_memory(encoded)

    def _key(self, directory: Path) -> CallKey:
        options = self.options
        # Work on one node's disk says nothing about another's, even where the nodes share the cache.
        extra = {"node": node()} if options.per_node else {}
        return call_key(
            self.function,
            self.args,
            self.kwargs,
            key=options.key,
            version=options.version,
            directory=directory,
            extra=extra,
        )

    def _look_up(self, coordinator: Coordinator, cache: Cache, key: CallKey) -> _Result | None:
        entry = cache.load(key.digest, home=self.function)
        if entry is None:
            return None
        if self.options.per_node and (gone := _missing_path(entry.value)):
            logger.debug("%s: the cached result names %s, which is gone", coordinator.title, gone)
            return None
        logger.info("%s: cache hit, saving %.3g s", coordinator.title, entry.header.get("seconds", 0))
        return _Result(entry.value, _parcel_of(entry, key.digest), cached=True)

    @contextlib.contextmanager
    def _computed(
        self, coordinator: Coordinator, device: str, key: CallKey | None
    ) -> Iterator[codec.Encoded]:
        """Do the work. A result that comes too late is still handed to the block, which may store it."""
        timeout = self.options.timeout and float(self.options.timeout)
        late = overdue(coordinator.title, coordinator.rank, timeout or 0)
        coordinator.begin("compute it", timeout)
        coordinator.check()
        if timeout:
            coordinator.alarm.set(timeout, late)
        start = time.monotonic()
        with contextlib.nullcontext() if self.options.isolate else pinned(device, coordinator.title):
            value = self._work(device, coordinator.title)
            coordinator.alarm.cancel()
            seconds = time.monotonic() - start
            coordinator.begin("store and send the result")
            try:
                encoded = codec.encode(value, key.header(seconds) if key else None, home=self.function)
            finally:
                del value
        yield encoded
        if timeout and seconds > timeout:
            raise late.error()

    def _work(self, device: str, title: str) -> Any:
        if not self.options.isolate:
            return self.function(*self.args, **self.kwargs)
        from rank0util.devices.isolation import run_isolated

        return run_isolated(self.function, self.args, self.kwargs, device, title)

    def _stored(
        self, coordinator: Coordinator, cache: Cache, key: CallKey, encoded: codec.Encoded
    ) -> _Result | None:
        """Store the result. A large one is then returned as a mapping of its entry."""
        if self.keep is not None and not self.keep():
            return None
        if changed := key.changed_inputs():
            logger.warning(
                "%s: the result is not cached, because %s changed during the work. "
                "If that is an output, list its argument in key=.",
                coordinator.title,
                changed[0],
            )
        elif cache.store(key.digest, encoded) and encoded.nbytes >= MAP_FROM_BYTES:
            entry = cache.load(key.digest, home=self.function)
            if entry is not None:
                return _Result(entry.value, _parcel_of(entry, key.digest), cached=False)
        return None

    def _in_memory(self, encoded: codec.Encoded) -> _Result:
        parcel = SharedBuffer.of(encoded)
        return _Result(self._decode(parcel), parcel, cached=False)

    def _fetch(self, digest: str) -> SharedBuffer | None:
        directory = cache_directory(self.options.cache)
        entry = Cache(directory).load(digest, home=self.function) if directory else None
        return _parcel_of(entry, digest) if entry else None

    def _decode(self, parcel: SharedBuffer) -> Any:
        """The bytes come from a rank of this job, which has just made them or checked them."""
        return codec.decode(parcel.buffer, allow_pickle=True, verify=False, home=self.function).value


def _parcel_of(entry: Entry, digest: str) -> SharedBuffer:
    """With the entry's file open, unless another job has replaced it since it was checked."""
    if len(entry.buffer) >= MAP_FROM_BYTES:
        with contextlib.suppress(OSError):
            file = open_without_waiting(entry.path)
            if os.path.samestat(os.fstat(file.fileno()), entry.stat):
                return SharedBuffer(entry.buffer, file, digest)
            file.close()
    return SharedBuffer(entry.buffer, digest=digest)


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
