"""One rank's part in a sharded call: ask for shards, run them here or in workers, and hand the results in."""

import contextlib
import os
import pickle
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

from rank0util import codec
from rank0util.base.errors import ComputeError, also_a
from rank0util.call.work import Work
from rank0util.observe import Reporting, hooks_held, watching
from rank0util.observe.journal import keep_hooks
from rank0util.processes import Child, Job, WorkerOptions, wait
from rank0util.ranks import Coordinator

_DRAIN_SECONDS = 3.0
"""After a failure, how long the shards that are still running get to finish and be stored."""


class Task(NamedTuple):
    position: int
    name: str
    shard: Any
    header: Mapping[str, Any] | None


@dataclass(frozen=True)
class _Apart:
    """Arrives as its task, sharing no object with the rest of the batch: a worker takes no change back."""

    task: Task

    def __reduce__(self) -> tuple[Any, ...]:
        import cloudpickle

        return pickle.loads, (cloudpickle.dumps(self.task),)


Batch: TypeAlias = list[Task]
Finished: TypeAlias = list[tuple[int, bytes | bytearray]]
"""Each shard's position, and its encoded result."""
Exchange: TypeAlias = Callable[[Finished, int, Sequence[int]], tuple[list[Batch], int]]
"""`ShardQueue.exchange`, on this rank or another."""


class ShardWork(NamedTuple):
    """The call without its shard, which goes in at `position`. It is sent to each worker once."""

    work: Work
    position: int
    device: str
    workers: WorkerOptions
    patience: float
    """As for `Child`."""
    errors: list[Exception]
    """That of the shard at which this process's last batch stopped."""
    is_worker: bool = False

    @contextlib.contextmanager
    def in_this_process(self) -> Iterator[None]:
        """Around all the shards that a rank takes itself."""
        try:
            with hooks_held(), watching(None) if self.work.carried else contextlib.nullcontext():
                yield
        finally:
            if self.work.carried is not None:
                self.work.carried.undo()

    def produce(self, shard: Any, header: Mapping[str, Any] | None) -> codec.Encoded:
        args = list(self.work.call.args)
        args[self.position] = shard
        if self.work.carried is not None:
            self.work.carried.before_shard(shard, undoes=not self.is_worker)
        return (
            self.work._replace(call=self.work.call._replace(args=args), header=header)
            .produce(self.device)
            .encoded
        )

    def run_in_worker(self, batch: Batch) -> codec.Encoded:
        keep_hooks()
        return codec.encode(self._replace(is_worker=True).run(batch))

    def run(self, batch: Batch) -> Finished:
        """An error is always the first shard's. That of a later one is kept until the rest is asked for.

        To run that shard again might succeed, on what it had changed before it failed.
        """
        finished: Finished = []
        with self.work.scope(self.device):
            if self.errors:
                raise self.errors.pop()
            for task in batch:
                try:
                    finished.append((task.position, self.produce(task.shard, task.header).joined()))
                except Exception as error:
                    if not finished:
                        raise
                    self.errors.append(error)
                    break
        return finished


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
        self._workers = workers if os.name == "posix" else 1
        self._self_explanatory = self_explanatory
        self._idle: list[Child | None] = []
        self._running: dict[Child | None, Batch] = {}
        """None stands for this process."""
        self._error: BaseException | None = None
        self._give_up_at = float("inf")

    def run(self) -> None:
        with contextlib.ExitStack() as workers, self._work.in_this_process():
            new_worker = self._worker_factory(workers)
            finished: Finished = []
            failed: list[int] = []
            while True:
                free = self._workers - len(self._running)
                batches, running_anywhere = self._exchange(finished, free, failed)
                self._start(batches, new_worker)
                if self._error is not None and (not running_anywhere or time.monotonic() > self._give_up_at):
                    raise self._error
                if self._error is None and not self._running:
                    return
                finished, failed = self._collect()

    def _worker_factory(self, afterwards: contextlib.ExitStack) -> Callable[[], Child | None]:
        if self._workers == 1:
            return lambda: None
        work, options = self._work.work._replace(reporting=Reporting(is_new=True)), self._work.workers
        run = self._work._replace(work=work).run_in_worker
        job = Job(run, work.call, f"{work.title}: workers={self._workers}", lean=options.lean)
        environment = os.environ | ({"OPENBLAS_NUM_THREADS": "1"} if options.lean else {})
        forks = options.may_fork and sys.platform == "linux" and "torch" not in sys.modules

        def start() -> Child:
            child = Child(job, "its worker", environment, patience=self._work.patience, forks=forks)
            return afterwards.enter_context(contextlib.closing(child))

        return start

    def _start(self, batches: list[Batch], new_worker: Callable[[], Child | None]) -> None:
        self._coordinator.report(" and ".join(map(_name, [*self._running.values(), *batches])))
        self._idle += [new_worker() for _ in range(len(batches) - len(self._idle))]
        for batch in batches:
            self._coordinator.check()
            self._submit(self._idle.pop(), batch)

    def _submit(self, worker: Child | None, batch: Batch) -> None:
        self._running[worker] = batch
        if worker is not None:
            worker.submit([batch[0], *map(_Apart, batch[1:])])

    def _collect(self) -> tuple[Finished, list[int]]:
        """Wait for at least one batch; after a failure, only for a moment."""
        finished: Finished = []
        failed: list[int] = []
        while True:
            if None not in self._running:
                wait([worker for worker in self._running if worker is not None])
            for worker, batch in list(self._running.items()):
                try:
                    if (results := self._results(worker, batch)) is None:
                        continue
                except Exception as error:
                    failed += [task.position for task in self._running.pop(worker)]
                    self._fail(error, batch)
                    continue
                finished += results
                if rest := self._running.pop(worker)[len(results) :]:
                    self._submit(worker, rest)
                else:
                    self._idle.append(worker)
            if finished or failed or self._error is not None:
                return finished, failed
            self._coordinator.check()

    def _results(self, worker: Child | None, batch: Batch) -> Finished | None:
        if worker is None:
            return self._work.run(batch)
        if (answer := worker.poll()) is None:
            return None
        with contextlib.closing(answer):
            results: Finished = codec.decode(answer.buffer, allow_pickle=False, verify=False).value
        return results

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
