"""The pipeline of every call: agree, key, look up, lease, execute, store, share.

The rank that computes returns a value decoded from the same bytes as everyone else's. So every rank holds
equal values of the same types, on a hit as on a miss, and a node holds one copy of a large one.
"""

import contextlib
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

from rank0util import codec
from rank0util.base.errors import CacheKeyError
from rank0util.base.log import logger
from rank0util.cache import Cache, cache_directory
from rank0util.call import entries
from rank0util.call.options import Options, title_of
from rank0util.processes import require_device, run_isolated
from rank0util.ranks import MAP_FROM_BYTES, Coordinator, SharedBuffer, coordinate, node, overdue
from rank0util.state import CallKey, argument_digests, call_key, digest_of, journals

_SLOW_KEY_SECONDS = 1.0
_PROGRESS_SECONDS = 3.0
_NO_RECORD = (
    "the entry is from release 0.1 and has no record of what the work read. If an input has changed that no "
    "argument names, call the function's .refresh(...) once."
)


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
    around: ClassVar[Callable[["Call"], contextlib.AbstractContextManager[object]]] = contextlib.nullcontext
    """Entered around every call. `precompute` replaces it, and reads `entry`, `stored` and `seconds`."""
    observed = True
    """False if the key holds all inputs, by their content. The entry then has no record."""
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
        self._notes: Sequence[str] = ()

    def run(self, *, local: bool = False, refresh: bool = False) -> Outcome:
        self.refresh = refresh
        with (
            Call.around(self),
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
                    self._warn_of(self._notes)
                    sent = {"cached": result.cached, "call": self.metadata, "notes": self._notes}
                    coordinator.share(result.shared, sent)
                return Outcome(result.value, result.cached, self.metadata)
            shared, metadata = self.receive(coordinator)
        self._warn_of(metadata["notes"])
        return Outcome(self.decode(shared.buffer), metadata["cached"], metadata["call"])

    def compared(self) -> dict[str, str | None]:
        """Digests that must be equal on all ranks."""
        digests = argument_digests(self.function, self.args, self.kwargs, key=self.options.key)
        return digests | {
            name: "None" if value is None else digest_of(value) for name, value in self._agree.items()
        }

    @property
    def ignored(self) -> list[str]:
        """The arguments and fields that `key` leaves out."""
        return [name for name, rule in (self.options.key or {}).items() if rule is None]

    def device(self) -> str:
        return require_device(self.options.device)

    def accelerator(self) -> str | None:
        """What identifies this rank's accelerator, if other ranks work at the same time."""
        return None

    def key(self, directory: Path) -> CallKey:
        return self._call_key(directory, None)

    def _call_key(self, directory: Path, first_release: Sequence[Mapping[str, Any]] | None) -> CallKey:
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
            first_release=first_release,
        )

    def look_up(self, key: CallKey) -> entries.Lookup:
        assert self.cache is not None
        if not self.observed:
            return entries.Lookup(self.cache.load(key.digest, home=self.function))
        return entries.look_up(self.cache, key, self.function)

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
            journals=journals() if self.options.isolate else {},
            ignored=self.ignored,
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

        start = time.monotonic()
        with self._saying_if_slow(), codec.without_collections():
            key = self.key(cache.directory)
        key_seconds = time.monotonic() - start
        found = self._look_up_whole(key)
        result = self._hit(key, found) or self._miss(coordinator, cache, key, outdated=bool(found.changed))
        if self.observed and key_seconds > max(_SLOW_KEY_SECONDS, self.seconds):
            logger.warning(
                "%s: making the cache key took %.1f s, longer than the work (%.2g s). Identify large "
                "arguments by something cheaper with key=, or pass cache=False.",
                *(self.title, key_seconds, self.seconds),
            )
        return result

    @contextlib.contextmanager
    def _saying_if_slow(self) -> Iterator[None]:
        timer = threading.Timer(
            _PROGRESS_SECONDS, logger.info, ("%s: still making the cache key", self.title)
        )
        timer.daemon = True
        timer.start()
        try:
            yield
        finally:
            timer.cancel()
            timer.join()

    def _miss(self, coordinator: Coordinator, cache: Cache, key: CallKey, *, outdated: bool) -> _Result:
        relatives = [] if outdated or self.refresh else cache.relatives(key)
        if result := self._from_first_release(cache, [old.parts for old in relatives if not old.has_record]):
            return result
        coordinator.begin("get its turn at the cache entry")
        with cache.lease(key.digest, name=self.title, check=coordinator.check):
            if result := self._hit(key, found := self._look_up_whole(key)):
                return result
            why = (
                f"changed: {found.changed}"
                if found.changed
                else key.explain_miss([old.parts for old in relatives])
            )
            logger.info(
                "%s: computing (%s)", self.title, "asked to refresh" if self.refresh else f"cache miss, {why}"
            )
            with self._executed(coordinator, key.header(0, observed=self.observed)) as encoded:
                self._notes = encoded.header.get("notes", ())
                return self._stored(cache, key, encoded) or self._in_memory(encoded)

    def _from_first_release(self, cache: Cache, earlier: Sequence[Mapping[str, Any]]) -> _Result | None:
        """Its keys held all of each argument, and the files in globals."""
        if earlier and self.observed and not self.refresh:
            with contextlib.suppress(LookupError, CacheKeyError):
                key = self._call_key(cache.directory, earlier)
                return self._hit(key, self._look_up_whole(key))
        return None

    def _look_up_whole(self, key: CallKey) -> entries.Lookup:
        return self.look_up(key) if self.reuses_whole and not self.refresh else entries.Lookup()

    def _hit(self, key: CallKey, found: entries.Lookup) -> _Result | None:
        if (entry := found.entry) is None:
            return None
        self.entry, self.seconds = entry.path, entry.header.get("seconds", 0)
        self._notes = entry.header.get("notes", ())
        logger.info("%s: cache hit, saving %.3g s", self.title, self.seconds)
        if self.observed and found.record is None:
            self._notes = [_NO_RECORD]
        return _Result(entry.value, entry.shared(key.digest), cached=True)

    def _warn_of(self, notes: Sequence[str]) -> None:
        for note in notes:
            logger.warning("%s: %s", self.title, note)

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
            # Another job, whose work read other files, may have stored its result under the same key.
            if entry is not None and codec.checksum_of(entry.buffer) == encoded.checksum:
                return _Result(entry.value, entry.shared(key.digest), cached=not self.computed)
        return None

    def _in_memory(self, encoded: codec.Encoded) -> _Result:
        shared = SharedBuffer.of(encoded)
        return _Result(self.decode(shared.buffer), shared, cached=not self.computed)

    def _fetch(self, digest: str) -> SharedBuffer | None:
        entry = self.cache and self.cache.load(digest, home=self.function)
        return entry.shared(digest) if entry else None
