"""A call whose work is divided into shards, which all ranks and their workers take from one queue."""

import contextlib
import functools
import inspect
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Set
from functools import cached_property
from pathlib import Path
from typing import Any

from rank0util.base.errors import CoordinationError
from rank0util.base.log import logger
from rank0util.call import entries
from rank0util.call.carried import Carried
from rank0util.call.pipeline import Call
from rank0util.call.shard_queue import ShardQueue
from rank0util.call.shard_results import ShardResults
from rank0util.call.shard_runner import Exchange, ShardRunner, ShardWork
from rank0util.call.work import Produced, Work
from rank0util.dataset import Intake, Items, hand_in, joined
from rank0util.processes import (
    LOCAL,
    WorkerOptions,
    accelerator_identity,
    local_device,
    parse_device,
    require_device,
)
from rank0util.ranks import Coordinator, SharedBuffer
from rank0util.state import CallKey, Invocation, digest_of, key_of
from rank0util.state.shards import shard_keys, whole_key
from rank0util.state.short_repr import short_repr

_SWITCH_SECONDS = 0.0005


class ShardedCall(Call):
    """`args[options.position]` is the sequence of shards. Only the first rank's is used.

    The package's own scans subclass this, and override `shards`, `key`, `reduce` and the like.
    """

    all_ranks_work = True
    self_explanatory: tuple[type[Exception], ...] = ()
    """Errors that name their place in the data, and so need no shard's name."""
    worker_options = WorkerOptions()
    _is_one_shard = _has_ranks = False

    @cached_property
    def shards(self) -> Sequence[Any]:
        given = self.args[self.options.position]
        is_table = hasattr(type(given), "columns")  # A DataFrame would give the names of those.
        if (
            is_table
            or isinstance(given, str | bytes | os.PathLike | Mapping | Set)
            or not (isinstance(given, Iterable) or hasattr(given, "__getitem__"))
        ):
            raise TypeError(
                f"{self.title} takes a sequence of shards, not a {type(given).__name__}. "
                "Pass [shard] for a single one, and sort a set, since results are merged in order."
            )
        return list(given)

    def compared(self) -> dict[str, str | None]:
        position = self.options.position
        if self.args[position] is not None:
            self.args = (*self.args[:position], self.shards, *self.args[position + 1 :])
        # Every rank calls the function with its own arguments, so None is a value like any other.
        return {
            name: digest_of(None) if digest == "None" and name != self._parameter else digest
            for name, digest in super().compared().items()
        }

    def device(self) -> str:
        return require_device(self._device_name())

    def accelerator(self) -> str | None:
        return accelerator_identity(self._device_name()) if self.all_ranks_work else None

    def key(self, directory: Path) -> CallKey:
        return whole_key(
            self.invocation, self.common_key, self._parameter, self.shards, self.keys, self.options.merge
        )

    @cached_property
    def common_key(self) -> CallKey:
        """Of the code and the other arguments."""
        assert self.cache is not None
        extra: dict[str, str] | None = {} if self.observed else None
        return key_of(self._without_shard(), self.options.version, self.cache.directory, extra)

    @cached_property
    def keys(self) -> list[CallKey]:
        assert self.cache is not None
        return shard_keys(
            self.invocation, self.common_key, self._parameter, self.shards, self.cache.directory
        )

    def changed_inputs(self, key: CallKey) -> list[str]:
        return key.changed_inputs() + [
            path for index in range(len(self.shards)) for path in self.changed_in_shard(index)
        ]

    def changed_in_shard(self, index: int) -> list[str]:
        return self.keys[index].changed_inputs()

    def name_of(self, shard: Any) -> str:
        """What messages call a shard."""
        return os.fsdecode(shard) if isinstance(shard, os.PathLike) else short_repr(shard)

    def useful_workers(self, pending: Sequence[Any]) -> int:
        """How many processes, on all ranks together, are worth starting for these shards."""
        return len(pending)

    def keywords(self, workers: int) -> Mapping[str, Any]:
        """The function's keyword arguments, on a rank that runs `workers` shards at a time."""
        return self.kwargs

    def reduce(self, results: Sequence[Any]) -> Any:
        """The call's value. Each result is loaded when it is asked for, and not kept."""
        if self.options.merge is None:
            values = list(results)
            if inspect.isgeneratorfunction(self.function) or Items in map(type, values):
                return joined(values, self.files.staging, self.title)
            return values
        if not results:
            raise ValueError(f"{self.title} was given no shards, so there is nothing to merge")
        return functools.reduce(self._merged, map(self._mergeable, results))

    def _mergeable(self, result: Any) -> Any:
        if type(result) is Items:
            raise TypeError(f"the items of {self.title} are joined in order, so it takes no merge")
        return result

    def _merged(self, so_far: Any, result: Any) -> Any:
        assert self.options.merge is not None
        if (
            (merged := self.options.merge(so_far, result)) is None
            and so_far is not None
            and result is not None
        ):
            raise TypeError(f"{self.title}: merge returned None. It must return the combined result.")
        return merged

    def is_cached(self) -> bool:
        cache = self.cache
        return cache is not None and all(
            entries.look_up(cache, key, self.present()).entry for key in self.keys
        )

    def execute(
        self, coordinator: Coordinator, header: Mapping[str, Any] | None, finished: Callable[[], None]
    ) -> Produced:
        if coordinator.peers_unreachable and self.all_ranks_work:
            logger.warning(
                "%s: the ranks cannot reach each other, so the work is not divided. "
                "Start them with torchrun, or set MASTER_ADDR and MASTER_PORT.",
                self.title,
            )
        with contextlib.closing(ShardResults(self)) as results:
            self.computed = bool(pending := results.pending())
            self._is_one_shard, self._has_ranks = len(pending) == 1, coordinator.size > 1
            if pending:
                with contextlib.closing(ShardQueue(self.title, results, pending)) as queue:
                    self._share_out(
                        coordinator, queue, self.useful_workers([self.shards[i] for i in pending])
                    )
            results.require_all()
            coordinator.begin("merge the shards")
            return results.merged(header, finished)

    def receive(self, coordinator: Coordinator) -> tuple[SharedBuffer, dict[str, Any]]:
        shared, metadata = super().receive(coordinator)
        if "workers" not in metadata:
            return shared, metadata
        self._has_ranks = True
        own = self._state_digests() if metadata["state"] else {}
        for label in (
            label for label, digest in metadata["state"].items() if own.get(label, digest) != digest
        ):
            name = label.removeprefix("argument ")
            raise CoordinationError(
                f"{self.title}: the {label} differs from the first rank's, so a shard's result would depend "
                f"on who takes it. Make it equal on all ranks, or pass key={{{name!r}: None}} if it does not "
                "matter."
            )

        def exchange(*request: Any) -> Any:
            hand_in(self.files.staging, functools.partial(self.ask, coordinator, "file"))
            return self.ask(coordinator, "shards", *request)

        with coordinator.alarm.armed():
            self._take_shards(coordinator, exchange, metadata["workers"])
            coordinator.arrive()
        return super().receive(coordinator)

    def work(self, header: Mapping[str, Any] | None) -> Work:
        return super().work(header)._replace(is_divided=self._has_ranks)

    def shard_work(self, workers: int) -> ShardWork:
        call = self._without_shard()._replace(kwargs=self.keywords(workers))
        carried = Carried(self.title, call, self._parameter) if self.observed else None
        work = self.work(None)._replace(call=call, carried=carried, is_alone=self._is_one_shard)
        work = work._replace(is_divided=self._has_ranks or workers > 1)
        return ShardWork(
            work, self.options.position, self.device(), self.worker_options, self.options.join_timeout, []
        )

    def _share_out(self, coordinator: Coordinator, queue: ShardQueue, useful_workers: int) -> None:
        if not self.all_ranks_work or coordinator.size == 1:
            self._take_shards(coordinator, queue.exchange, useful_workers)
            return
        each = -(-useful_workers // coordinator.size)

        def answer(request: SharedBuffer) -> bytearray:
            kind, *arguments = self.decode(request.buffer)
            return self.encode(intake.answer(*arguments) if kind == "file" else queue.exchange(*arguments))

        with Intake(self.files.staging) as intake:
            coordinator.serve(answer)
            coordinator.share(SharedBuffer(bytearray()), {"workers": each, "state": self._state_digests()})
            self._take_shards(coordinator, queue.exchange, each)
            coordinator.arrive()

    def _take_shards(self, coordinator: Coordinator, exchange: Exchange, useful_workers: int) -> None:
        workers = max(1, min(self.options.workers, useful_workers))
        with _prompt_threads() if coordinator.size > 1 else contextlib.nullcontext():
            ShardRunner(self.shard_work(workers), workers, coordinator, exchange, self.self_explanatory).run()

    def _without_shard(self) -> Invocation:
        call, position = self.invocation, self.options.position
        args = (*call.args[:position], None, *call.args[position + 1 :])
        return call._replace(args=args, key={**call.key, self._parameter: None})

    def _state_digests(self) -> dict[str, str]:
        """Of all that the work reaches: every rank calls the function with its own arguments and globals."""
        return self._without_shard().reach(between_ranks=True).digests if self.observed else {}

    def _device_name(self) -> str:
        return local_device() if self.options.device == LOCAL else parse_device(self.options.device)

    @cached_property
    def _parameter(self) -> str:
        return list(inspect.signature(self.function).parameters)[self.options.position]


@contextlib.contextmanager
def _prompt_threads() -> Iterator[None]:
    """Other ranks' requests pass through threads here, each of which would wait 5 ms for the GIL."""
    before = sys.getswitchinterval()
    sys.setswitchinterval(min(before, _SWITCH_SECONDS))
    try:
        yield
    finally:
        sys.setswitchinterval(before)
