"""The pipeline of every call: agree, key, look up, lease, execute, store, share.

Every rank, on a hit as on a miss, decodes the same bytes and takes the same steps. So all hold equal values
of the same types, and a node holds one copy of a large one.
"""

import contextlib
import functools
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

from rank0util import codec
from rank0util.base.context import unobserved
from rank0util.base.errors import ComputeError, DatasetError
from rank0util.base.log import logger
from rank0util.cache import Cache, Entry, cache_directory, size_limit
from rank0util.call import entries
from rank0util.call.effects import Replay
from rank0util.call.options import Options, title_of
from rank0util.call.verify import Verification, is_verifying
from rank0util.call.work import Produced, Work
from rank0util.dataset import CallFiles, Items, dataset_of
from rank0util.observe import Present, Reporting, draws
from rank0util.processes import Child, Job, mask_for, require_device
from rank0util.ranks import (
    JOB_VARIABLES,
    MAP_FROM_BYTES,
    Coordinator,
    SharedBuffer,
    coordinate,
    node,
    overdue,
    world,
)
from rank0util.state import CallKey, Invocation, digest_of, key_of
from rank0util.state.comparison import argument_digests

_SLOW_KEY_SECONDS = 1.0
_PROGRESS_SECONDS = 3.0


class Outcome(NamedTuple):
    value: Any
    cached: bool
    """True if nothing had to be computed."""
    metadata: Mapping[str, Any]


class _Result(NamedTuple):
    value: Any
    shared: SharedBuffer
    header: Mapping[str, Any]
    cached: bool
    replay: Replay | None


class Call:
    """One call, whose work the first rank does. A subclass changes how it is keyed and executed.

    `agree` holds plain values that the ranks compare as they do arguments. They are not part of the key.
    """

    all_ranks_work = False
    around: ClassVar[Callable[["Call"], contextlib.AbstractContextManager[object]]] = contextlib.nullcontext
    """Entered around every call. `precompute` replaces it, and reads `entry`, `stored` and `seconds`."""
    observed = True
    """False if the key holds all inputs, by their content. The work is then our own, and is not watched."""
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
        self.files = CallFiles(directory, self.title)
        self.dataset: Callable[[Items, Mapping[str, Any]], Any] = dataset_of
        """Makes the call's value of a generator's items and the `metadata`."""
        self.refresh = False
        self.is_local = False
        """`around` may set this, to the effect of `.local`."""
        self.computed = True
        """`execute` clears this if it only put cached results together."""
        self.metadata: Mapping[str, Any] = {}
        """A JSON object that goes from the computing rank to the others, and is not stored."""
        self.entry: Path | None = None
        self.stored = False
        self.seconds = 0.0
        """That the work took, now or when it was stored."""
        self._agree = agree or {}
        self._separate_results: float = 1
        self._size_limit = size_limit() if self.cache else None

    @property
    def invocation(self) -> Invocation:
        return Invocation(
            self.function, self.args, self.kwargs, self.options.key or {}, self.options.is_bound
        )

    def run(self, *, local: bool = False, refresh: bool = False) -> Outcome:
        self.refresh = refresh
        with contextlib.closing(self.files):
            value, cached, metadata = self._run(local)
            return Outcome(self.dataset(value, metadata) if type(value) is Items else value, cached, metadata)

    def _run(self, local: bool) -> Outcome:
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
                local=local or self.is_local,
            ) as coordinator,
        ):
            self._separate_results = 1 if self.options.sharded else coordinator.separate_results
            if not coordinator.computes:
                return self._received(coordinator, *self.receive(coordinator))
            generators = draws.digests() if coordinator.size > 1 else {}
            with coordinator.alarm.armed():
                result = self._obtain(coordinator)
            with contextlib.closing(result.shared):
                self._share(coordinator, result, generators)
            return Outcome(result.value, result.cached, self.metadata)

    def compared(self) -> dict[str, str | None]:
        """Digests that must be equal on all ranks."""
        agreed = {name: "None" if value is None else digest_of(value) for name, value in self._agree.items()}
        return argument_digests(self.invocation) | agreed

    def device(self) -> str:
        return require_device(self.options.device)

    def accelerator(self) -> str | None:
        """What identifies this rank's accelerator, if other ranks work at the same time."""
        return None

    def key(self, directory: Path) -> CallKey:
        # Work on one node's disk says nothing about another's, even where the nodes share the cache.
        extra = {"node": node()} if self.options.per_node else {}
        return key_of(self.invocation, self.options.version, directory, extra if self.observed else None)

    def header(self, key: CallKey) -> dict[str, Any]:
        """With which work is started whose result will be stored under `key`."""
        return key.header(0) | ({"scope": list(key.scope)} if self.observed else {})

    def present(self) -> Present | None:
        """For `entries.look_up`."""
        assert self.cache is not None
        return (
            Present(self.cache.directory, isolated=self.options.isolate, wants_all=self._wants_all)
            if self.observed
            else None
        )

    def changed_inputs(self, key: CallKey) -> list[str]:
        """The input files that have changed since `key` was made."""
        return key.changed_inputs()

    def work(self, header: Mapping[str, Any] | None) -> Work:
        return Work(
            self.title,
            self.invocation,
            self.files.staging,
            header,
            self._separate_results,
            self._wants_all,
            not self.observed,
        )

    def execute(
        self, coordinator: Coordinator, header: Mapping[str, Any] | None, finished: Callable[[], None]
    ) -> Produced:
        """Do the work, in this process or in an isolated child. `finished` stops the clock of `timeout`."""
        work = self.work(header)
        if not self.options.isolate:
            return work.produce(self.device(), finished)
        mask, device = mask_for(self.device(), os.environ)
        environment = {name: value for name, value in os.environ.items() if name not in JOB_VARIABLES} | mask
        work = work._replace(reporting=Reporting(is_new=True))
        job = Job(functools.partial(_produce, work), work.call, f"{self.title}: isolate=True", device)
        name = f"the isolated process of {self.title}"
        with contextlib.closing(Child(job, name, environment, patience=self.options.join_timeout)) as child:
            child.submit((device, draws.portable_states()))
            answer = child.result()
            child.close(at_once=False)
        finished()
        with contextlib.closing(answer):
            return Produced(codec.Encoded.of(answer.buffer))

    def receive(self, coordinator: Coordinator) -> tuple[SharedBuffer, dict[str, Any]]:
        """What a rank does that does not compute."""
        return coordinator.receive(self._fetch)

    def encode(self, value: object) -> bytearray:
        """For a message between this job's processes."""
        return codec.encode(value, home=self.function).joined()

    def decode(self, buffer: codec.Buffer, referents: Sequence[Any] = ()) -> Any:
        """The bytes come from a process of this job, which has just made them or checked them."""
        return codec.decode(
            buffer, allow_pickle=True, verify=False, home=self.function, referents=referents
        ).value

    def ask(self, coordinator: Coordinator, *request: Any) -> Any:
        """The first rank's answer."""
        with contextlib.closing(coordinator.request(self.encode(request))) as reply:
            return self.decode(reply.buffer)

    @property
    def _wants_all(self) -> bool:
        return self._separate_results == 1 or self._separate_results < world().size

    def _share(self, coordinator: Coordinator, result: _Result, generators: Mapping[str, str]) -> None:
        """If the call has changed or returned the ranks' own objects, all must confirm that they have
        followed."""
        self._warn_of(notes := result.header.get("notes", ()))
        sent = {"cached": result.cached, "call": self.metadata, "notes": notes, "generators": generators}
        if items := result.header.get("items"):
            coordinator.begin("send the dataset")

        def share(more: Mapping[str, Any]) -> None:
            coordinator.share(result.shared, {**sent, **more, "items": items})
            self.files.send(coordinator, result.header)

        replay, effects = result.replay, result.header.get("effects")
        if coordinator.size == 1 or replay is None or effects is None or not effects["on_objects"]:
            return share({"has_effects": effects is not None})
        more = {"has_effects": True, "digests": replay.digests(), "confirm": not self.options.per_node}
        if self.options.per_node:
            return share(more)
        coordinator.serve(
            lambda request: self.encode([replay.referents[at] for at in self.decode(request.buffer)[0]])
        )
        share(more)
        coordinator.arrive()
        coordinator.share(SharedBuffer(bytearray()), {})

    def _received(self, coordinator: Coordinator, shared: SharedBuffer, sent: Mapping[str, Any]) -> Outcome:
        """The other side of `_share`."""
        self._warn_of(sent["notes"])
        self.files.receive(coordinator, sent)
        if not sent["has_effects"]:
            return Outcome(self.decode(shared.buffer), sent["cached"], sent["call"])
        replay = Replay(self.title, self.invocation, codec.summary_of(shared.buffer).header["effects"])
        replay.borrow(
            sent.get("digests", ()), functools.partial(self.ask, coordinator) if sent.get("confirm") else None
        )
        value = replay.apply(self.decode(shared.buffer, replay.referents), sent["generators"])
        if sent.get("confirm"):
            coordinator.arrive()
            coordinator.receive()
        return Outcome(value, sent["cached"], sent["call"])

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
            with self._executed(coordinator, None) as produced:
                return self._result(produced, SharedBuffer.of(produced.encoded))

        start = time.monotonic()
        with self._saying_if_slow(), codec.without_collections():
            key = self.key(cache.directory)
        key_seconds = time.monotonic() - start
        result = self._hit(self._look_up(key)) or self._miss(coordinator, cache, key)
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

    def _miss(self, coordinator: Coordinator, cache: Cache, key: CallKey) -> _Result:
        coordinator.begin("get its turn at the cache entry")
        places = "\0".join(place for _, place, _ in key.scope.named)
        with cache.lease(key.digest, places, name=self.title, check=coordinator.check):
            if result := self._hit(found := self._look_up(key)):
                return result
            check = (
                Verification(self.title, found.entry, self.function, self.files)
                if found.entry and is_verifying()
                else None
            )
            if self.refresh or check:
                why = "asked to refresh" if self.refresh else "to verify the cached result"
            elif found.changed:
                why = f"cache miss, changed: {found.changed}"
            else:
                with unobserved():
                    why = f"cache miss, {key.explain_miss(cache.entries_of_function(key.digest))}"
            logger.info("%s: computing (%s)", self.title, why)
            with self._executed(coordinator, self.header(key)) as produced:
                if check:
                    check.compare(produced.encoded)
                return self._result(produced, self._stored(cache, key, produced.encoded))

    def _look_up(self, key: CallKey) -> entries.Lookup:
        assert self.cache is not None
        wanted = self.reuses_whole and not self.refresh
        return entries.look_up(self.cache, key, self.present()) if wanted else entries.Lookup()

    def _hit(self, found: entries.Lookup) -> _Result | None:
        if (entry := found.entry) is None or (self.observed and is_verifying()):
            return None
        effects, replay = entry.header.get("effects"), None
        with contextlib.suppress(ComputeError):  # These objects are equal to those, but are built otherwise.
            replay = effects and Replay(self.title, self.invocation, effects)
        if effects and not (replay and replay.is_whole()):
            return None
        assert self.cache is not None
        try:
            self.files.hold(entry.header)
        except DatasetError:  # Somebody has pruned the cache just now.
            return None
        if not (decoded := self.cache.decoded(entry, self.function, replay.referents if replay else ())):
            return None
        self.entry, self.seconds = entry.path, entry.header.get("seconds", 0)
        logger.info("%s: cache hit, saving %.3g s", self.title, self.seconds)
        return _Result(
            replay.apply(decoded.value) if replay else decoded.value,
            entry.shared(),
            entry.header,
            True,
            replay,
        )

    def _warn_of(self, notes: Sequence[str]) -> None:
        for note in notes:
            logger.warning("%s: %s", self.title, note)

    @contextlib.contextmanager
    def _executed(self, coordinator: Coordinator, header: Mapping[str, Any] | None) -> Iterator[Produced]:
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

    def _stored(self, cache: Cache, key: CallKey, encoded: codec.Encoded) -> SharedBuffer:
        """Store the result. A large one is then shared as a mapping of its entry."""
        if problem := entries.why_not_stored(encoded, self.changed_inputs(key)):
            logger.warning("%s: the result is not cached, because %s.", self.title, problem)
            return SharedBuffer.of(encoded)
        entries.outwait_outputs(encoded)
        replaces = self.refresh or is_verifying()
        self.entry = entries.store(
            cache, key, encoded, self.present() if replaces else None, self.files.staging.folders
        )
        self.stored = self.entry is not None
        if self.entry is not None:
            cache.shrink(self._size_limit, sparing=self.entry, has_items="items" in encoded.header)
            entry: Entry | None = (
                cache.open(cache.name_of(self.entry)) if encoded.nbytes >= MAP_FROM_BYTES else None
            )
            # Another job may have stored its result under the same name.
            if entry is not None and codec.checksum_of(entry.buffer) == encoded.checksum:
                return entry.shared()
        return SharedBuffer.of(encoded)

    def _result(self, produced: Produced, shared: SharedBuffer) -> _Result:
        header, referents = produced.encoded.header, produced.referents
        self.files.hold(header)
        replay = (
            Replay(self.title, self.invocation, header["effects"], referents) if "effects" in header else None
        )
        if produced.original:
            (value,) = produced.original
        else:
            value = self.decode(shared.buffer, replay.referents if replay else ())
            value = replay.apply(value, has_run=referents is not None) if replay else value
        return _Result(value, shared, header, not self.computed, replay)

    def _fetch(self, name: str) -> SharedBuffer | None:
        entry = self.cache and self.cache.open(name)
        return entry.shared() if entry else None


def _produce(work: Work, task: tuple[str, Mapping[str, Any]]) -> codec.Encoded:
    """In an isolated child, whose generators go on where the parent's are."""
    device, states = task
    for name, state in states.items():
        if name != "torch" or name in sys.modules or name in work.call.reach(skim=True).libraries:
            draws.set_state(name, state)
    return work.produce(device).encoded
