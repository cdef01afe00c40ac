"""The pipeline of every call: agree, key, look up, lease, execute, store, share.

The rank that computes returns a value decoded from the same bytes as everyone else's. So every rank holds
equal values of the same types, on a hit as on a miss, and a node holds one copy of a large one.
"""

import contextlib
import os
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

from rank0util import codec
from rank0util.cache import Cache, Entry, cache_directory
from rank0util.cache_dir import open_without_waiting
from rank0util.call import entries
from rank0util.call.options import Options, title_of
from rank0util.devices import require_device, run_isolated
from rank0util.keys import CallKey, argument_digests, call_key, digest_of
from rank0util.log import logger
from rank0util.ranks import MAP_FROM_BYTES, Coordinator, SharedBuffer, coordinate, node, overdue


class Outcome(NamedTuple):
    value: Any
    cached: bool
    """True if nothing had to be computed."""
    metadata: Mapping[str, Any]


class _Result(NamedTuple):
    value: Any
    shared: SharedBuffer
    cached: bool


class Call:
    """One call, whose work the first rank does. A subclass changes how it is keyed and executed.

    `agree` holds plain values that the ranks compare as they do arguments. They are not part of the key.
    """

    all_ranks_work = False
    observer: ClassVar[Callable[["Call"], contextlib.AbstractContextManager[object]]] = contextlib.nullcontext
    """Entered around every call. `precompute` replaces it, and reads `entry`, `stored` and `seconds`."""
    reuses_whole = True
    """False if `execute` is needed for more than its value. Stored shards are still used."""

    def __init__(
        self,
        function: Callable[..., Any],
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        options: Options,
        agree: Mapping[str, Any] | None = None,
    ) -> None:
        self.function, self.args, self.kwargs, self.options = function, args, kwargs, options
        self.title = title_of(function)
        directory = cache_directory(options.cache)
        self.cache = None if directory is None else Cache(directory)
        self.refresh = False
        self.computed = True
        """`execute` clears this if it only put cached results together."""
        self.metadata: Mapping[str, Any] = {}
        """A JSON object that goes from the computing rank to the others, and is not stored."""
        self.entry: Path | None = None
        self.stored = False
        self.seconds = 0.0
        """That the work took, now or when it was stored."""
        self._agree = agree or {}

    def run(self, *, local: bool = False, refresh: bool = False) -> Outcome:
        self.refresh = refresh
        with (
            Call.observer(self),
            coordinate(
                self.title,
                self.compared,
                join_timeout=self.options.join_timeout,
                group=self.options.group,
                per_node=self.options.per_node,
                all_work=self.all_ranks_work,
                accelerator=self.accelerator,
                local=local,
            ) as coordinator,
        ):
            if coordinator.computes:
                with coordinator.alarm.armed():
                    result = self._obtain(coordinator)
                with contextlib.closing(result.shared):
                    coordinator.share(result.shared, {"cached": result.cached, "call": self.metadata})
                return Outcome(result.value, result.cached, self.metadata)
            shared, metadata = self.receive(coordinator)
        return Outcome(self.decode(shared.buffer), metadata["cached"], metadata["call"])

    def compared(self) -> dict[str, str | None]:
        """Digests that must be equal on all ranks."""
        digests = argument_digests(self.function, self.args, self.kwargs, key=self.options.key)
        return digests | {
            name: "None" if value is None else digest_of(value) for name, value in self._agree.items()
        }

    def device(self) -> str:
        return require_device(self.options.device)

    def accelerator(self) -> str | None:
        """What identifies this rank's accelerator, if other ranks work at the same time."""
        return None

    def key(self, directory: Path) -> CallKey:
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

    def changed_inputs(self, key: CallKey) -> list[str]:
        """The input files that have changed since `key` was made."""
        return key.changed_inputs()

    def execute(
        self, coordinator: Coordinator, header: Mapping[str, Any] | None, finished: Callable[[], None]
    ) -> codec.Encoded:
        """Do the work, in this process or in an isolated child. `finished` stops the clock of `timeout`."""
        work = entries.Work(
            self.title,
            self.function,
            self.args,
            self.kwargs,
            header,
            separate_results=coordinator.separate_results,
        )
        if not self.options.isolate:
            return work.produce(self.device(), finished)
        encoded = run_isolated(work.produce, self.function, self.device(), self.title)
        finished()
        return encoded

    def receive(self, coordinator: Coordinator) -> tuple[SharedBuffer, dict[str, Any]]:
        """What a rank does that does not compute."""
        return coordinator.receive(self._fetch)

    def decode(self, buffer: codec.Buffer) -> Any:
        """The bytes come from a process of this job, which has just made them or checked them."""
        return codec.decode(buffer, allow_pickle=True, verify=False, home=self.function).value

    def _obtain(self, coordinator: Coordinator) -> _Result:
        self.device()
        cache = self.cache
        if cache is None:
            if coordinator.peers_unreachable:
                logger.warning(
                    "%s: every rank computes this, because the ranks cannot reach each other and "
                    "cache=False. Use a cache that they share, set MASTER_ADDR and MASTER_PORT, or call it "
                    "after init_process_group.",
                    self.title,
                )
            with self._executed(coordinator, None) as encoded:
                return self._in_memory(encoded)

        key = self.key(cache.directory)
        if result := self._look_up(cache, key):
            return result
        coordinator.begin("get its turn at the cache entry")
        with cache.lease(key.digest, name=self.title, check=coordinator.check):
            if result := self._look_up(cache, key):
                return result
            why = "asked to refresh" if self.refresh else f"cache miss, {cache.explain_miss(key)}"
            logger.info("%s: computing (%s)", self.title, why)
            with self._executed(coordinator, key.header(0)) as encoded:
                return self._stored(cache, key, encoded) or self._in_memory(encoded)

    def _look_up(self, cache: Cache, key: CallKey) -> _Result | None:
        entry = (
            None
            if self.refresh or not self.reuses_whole
            else entries.look_up(cache, key, self.function, per_node=self.options.per_node)
        )
        if entry is None:
            return None
        self.entry, self.seconds = entry.path, entry.header.get("seconds", 0)
        logger.info("%s: cache hit, saving %.3g s", self.title, self.seconds)
        return _Result(entry.value, _shared(entry, key.digest), cached=True)

    @contextlib.contextmanager
    def _executed(
        self, coordinator: Coordinator, header: Mapping[str, Any] | None
    ) -> Iterator[codec.Encoded]:
        """A result that comes too late is still handed to the block, which may store it."""
        timeout = self.options.timeout and float(self.options.timeout)
        late = overdue(self.title, coordinator.rank, timeout or 0)
        coordinator.begin("compute it", timeout)
        coordinator.check()
        if timeout:
            coordinator.alarm.set(timeout, late)
        start = time.monotonic()

        def finished() -> None:
            coordinator.alarm.cancel()
            self.seconds = time.monotonic() - start
            coordinator.begin("store and send the result")

        yield self.execute(coordinator, header, finished)
        if timeout and self.seconds > timeout:
            raise late.error()

    def _stored(self, cache: Cache, key: CallKey, encoded: codec.Encoded) -> _Result | None:
        """Store the result. A large one is then returned as a mapping of its entry."""
        self.entry = entries.store(cache, key, encoded, self.changed_inputs(key))
        self.stored = self.entry is not None
        if self.stored and encoded.nbytes >= MAP_FROM_BYTES:
            entry = cache.load(key.digest, home=self.function)
            if entry is not None:
                return _Result(entry.value, _shared(entry, key.digest), cached=not self.computed)
        return None

    def _in_memory(self, encoded: codec.Encoded) -> _Result:
        shared = SharedBuffer.of(encoded)
        return _Result(self.decode(shared.buffer), shared, cached=not self.computed)

    def _fetch(self, digest: str) -> SharedBuffer | None:
        entry = self.cache and self.cache.load(digest, home=self.function)
        return _shared(entry, digest) if entry else None


def _shared(entry: Entry, digest: str) -> SharedBuffer:
    """With the entry's file open, unless another job has replaced it since it was checked."""
    if len(entry.buffer) >= MAP_FROM_BYTES:
        with contextlib.suppress(OSError):
            file = open_without_waiting(entry.path)
            if os.path.samestat(os.fstat(file.fileno()), entry.stat):
                return SharedBuffer(entry.buffer, file, digest)
            file.close()
    return SharedBuffer(entry.buffer, digest=digest)
