"""One rank's part in a sharded call: ask for shards, run them here or in workers, and hand the results in."""

import contextlib
import multiprocessing
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from typing import Any, NamedTuple, TypeAlias

from rank0util import codec
from rank0util.base.errors import ComputeError, also_a
from rank0util.call.entries import Work
from rank0util.processes import Worker, WorkerOptions
from rank0util.ranks import Coordinator
from rank0util.state import ready_to_observe

_WAKE_SECONDS = 0.1
_DRAIN_SECONDS = 3.0
"""After a failure, how long the shards that are still running get to finish and be stored."""


class Task(NamedTuple):
    position: int
    name: str
    shard: Any
    header: Mapping[str, Any] | None


Batch: TypeAlias = list[Task]
Finished: TypeAlias = list[tuple[int, bytearray]]
"""Each shard's position, and its encoded result."""
Exchange: TypeAlias = Callable[[Finished, int, Sequence[int]], tuple[list[Batch], int]]
"""`ShardQueue.exchange`, on this rank or another."""


class ShardWork(NamedTuple):
    """The call without its shard, which goes in at `position`. It is sent to each worker once."""

    work: Work
    position: int
    device: str
    observed: bool
    workers: WorkerOptions

    def prepared(self) -> contextlib.AbstractContextManager[None]:
        return ready_to_observe() if self.observed else contextlib.nullcontext()

    def produce(self, shard: Any, header: Mapping[str, Any] | None) -> codec.Encoded:
        args = list(self.work.args)
        args[self.position] = shard
        return self.work._replace(args=args, header=header).produce(self.device)

    def run(self, batch: Batch) -> Finished:
        """Stops before a failing shard, unless that is the first. So an error is always the first shard's."""
        finished: Finished = []
        with self.work.scope(self.device), self.prepared():
            for task in batch:
                try:
                    finished.append((task.position, self.produce(task.shard, task.header).joined()))
                except Exception:
                    if not finished:
                        raise
                    break
        return finished


class _ThisProcess:
    """Stands in for a `Worker`."""

    def __init__(self, work: ShardWork) -> None:
        self._work = work

    def submit(self, batch: Batch) -> Future[Finished]:
        future: Future[Finished] = Future()
        try:
            future.set_result(self._work.run(batch))
        except Exception as error:
            future.set_exception(error)
        return future

    def result(self, future: Future[Finished]) -> Finished:
        return future.result()


class ShardRunner:
    def __init__(
        self,
        work: ShardWork,
        workers: int,
        coordinator: Coordinator,
        exchange: Exchange,
        self_explanatory: tuple[type[Exception], ...],
    ) -> None:
        self._work, self._coordinator, self._exchange = work, coordinator, exchange
        # A daemonic process, such as a DataLoader's worker, may not have children.
        self._workers = 1 if multiprocessing.current_process().daemon else workers
        self._self_explanatory = self_explanatory
        self._idle: list[Worker | _ThisProcess] = []
        self._running: dict[Future[Finished], tuple[Worker | _ThisProcess, Batch]] = {}
        self._unfinished: list[Batch] = []
        self._error: BaseException | None = None
        self._give_up_at = float("inf")

    def run(self) -> None:
        with contextlib.ExitStack() as workers, self._work.prepared():
            new_worker = self._worker_factory(workers)
            finished: Finished = []
            failed: list[int] = []
            while True:
                free = self._workers - len(self._running) - len(self._unfinished)
                batches, running_anywhere = self._exchange(finished, free, failed)
                self._start([*self._unfinished, *batches], new_worker)
                if self._error is not None and (not running_anywhere or time.monotonic() > self._give_up_at):
                    raise self._error
                if self._error is None and not self._running:
                    return
                finished, failed = self._collect()

    def _worker_factory(self, afterwards: contextlib.ExitStack) -> Callable[[], Worker | _ThisProcess]:
        if self._workers == 1:
            return lambda: _ThisProcess(self._work)
        work = self._work.work
        start = Worker.factory(
            self._work.run,
            work.function,
            f"{work.title}: workers={self._workers}",
            self._work.workers,
        )
        return lambda: afterwards.enter_context(contextlib.closing(start()))

    def _start(self, batches: list[Batch], new_worker: Callable[[], Worker | _ThisProcess]) -> None:
        self._unfinished = []
        self._coordinator.report(
            " and ".join(map(_name, [*(b for _, b in self._running.values()), *batches]))
        )
        self._idle += [new_worker() for _ in range(len(batches) - len(self._idle))]
        for batch in batches:
            self._coordinator.check()
            worker = self._idle.pop()
            self._running[worker.submit(batch)] = worker, batch

    def _collect(self) -> tuple[Finished, list[int]]:
        """Wait for at least one batch; after a failure, only for a moment."""
        if not self._running:
            time.sleep(_WAKE_SECONDS)
        while not (done := wait(self._running, _WAKE_SECONDS, FIRST_COMPLETED).done) and self._error is None:
            self._coordinator.check()
        finished: Finished = []
        failed: list[int] = []
        for future in done:
            worker, batch = self._running.pop(future)
            try:
                finished += (results := worker.result(future))
            except Exception as error:
                failed += [task.position for task in batch]
                self._fail(error, batch)
                continue
            self._idle.append(worker)
            if rest := batch[len(results) :]:
                self._unfinished.append(rest)
        return finished, failed

    def _fail(self, error: Exception, batch: Batch) -> None:
        if self._error is not None:
            return
        self._give_up_at = time.monotonic() + _DRAIN_SECONDS
        if isinstance(error, self._self_explanatory):
            self._error = error
            return
        # The batch's first shard raised the error, unless the process died and took the results with it.
        name = _name(batch if type(error) is ComputeError else batch[:1])
        self._error = also_a(ComputeError, error, f"{name}: {str(error).strip() or type(error).__name__}")


def _name(batch: Batch) -> str:
    first = f"shard {batch[0].position} ({batch[0].name})"
    return first if len(batch) == 1 else f"{first} or one of the next {len(batch) - 1}"
