"""A worker process for shards. loky starts it without importing the script, so that needs no main guard."""

import functools
import io
import os
import re
import signal
from collections.abc import Callable, Mapping
from concurrent.futures import BrokenExecutor, Future
from typing import Any

from rank0util import limits
from rank0util.devices.child import RemoteError, die_with, load_work
from rank0util.devices.isolation import describe_exit, dump_work
from rank0util.errors import ComputeError

_work: list[Callable[[Any], Any]] = []
"""In the worker, once it has had its first task."""


class Worker:
    """A pool of one, so that a death points to one task. The process starts with the first task."""

    def __init__(self, pickled_work: bytes, environment: Mapping[str, str]) -> None:
        import loky

        self._unsent: bytes | None = pickled_work
        self._kills_before = limits.oom_kill_count()
        self._pool = loky.ProcessPoolExecutor(1, initializer=_start, initargs=(os.getpid(),), env=environment)

    @classmethod
    def factory(
        cls, work: Callable[[Any], Any], home: object, sender: str, *, uses_blas: bool
    ) -> Callable[[], "Worker"]:
        """Makes workers that run `work`, which calls the user's function `home`.

        Unless the work `uses_blas`, numpy starts no thread for each CPU in each worker.
        """
        dump_work(work, home, pickled := io.BytesIO(), sender)
        return functools.partial(cls, pickled.getvalue(), {} if uses_blas else {"OPENBLAS_NUM_THREADS": "1"})

    def submit(self, task: object) -> Future[Any]:
        future: Future[Any] = self._pool.submit(_run, self._unsent, task)
        self._unsent = None
        return future

    def result(self, future: Future[Any]) -> Any:
        """What the task returned. Raises what it raised, or says how the process ended."""
        try:
            result = future.result()
        except BrokenExecutor as error:
            if code := re.search(r"exit codes of the workers are \{\w*\((-?\d+)\)", str(error)):
                raise ComputeError(f"its worker {describe_exit(int(code[1]), self._kills_before)}") from None
            raise
        if isinstance(result, RemoteError):
            raise result.rebuilt("the work failed in a worker")
        return result

    def close(self) -> None:
        self._pool.shutdown(kill_workers=True)


def _start(parent: int) -> None:
    import loky.process_executor

    die_with(parent)
    signal.signal(signal.SIGINT, lambda *_: None)  # A terminal signals the parent too, which then ends us.
    # loky would take a large shard for a leak, and replace this process by one that lacks the work.
    loky.process_executor._USE_PSUTIL = False


def _run(pickled_work: bytes | None, task: object) -> Any:
    try:
        if pickled_work is not None:
            _work.append(load_work(io.BytesIO(pickled_work)))
        return _work[0](task)
    except BaseException as error:
        return RemoteError.of(error)
