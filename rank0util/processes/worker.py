"""A worker process for shards. loky starts it without importing the script, so that needs no main guard."""

import functools
import gc
import io
import multiprocessing
import os
import re
import signal
import sys
from collections.abc import Callable
from concurrent.futures import BrokenExecutor, Future
from typing import Any, NamedTuple

from rank0util.base import limits
from rank0util.base.errors import ComputeError
from rank0util.processes.child import RemoteError, die_with, load_work
from rank0util.processes.isolation import describe_exit, dump_work

_work: list[Callable[[Any], Any]] = []
"""In the worker, once it has had its first task."""


class WorkerOptions(NamedTuple):
    lean: bool = False
    """For our own scans, which need neither BLAS threads nor torch's default dtype, and so no torch."""
    may_fork: bool = False
    """For our own command, whose process has no library's threads or devices unless it has loaded torch.

    A forked worker imports nothing again, which from a shared file system takes long.
    """


class Worker:
    """A pool of one, so that a death points to one task. Make all of them before any gets a task."""

    def __init__(self, pickled_work: bytes, options: WorkerOptions) -> None:
        import loky

        forks = options.may_fork and sys.platform == "linux" and "torch" not in sys.modules
        self._unsent: bytes | None = pickled_work
        self._kills_before = limits.oom_kill_count()
        self._pool = loky.ProcessPoolExecutor(
            1,
            context=multiprocessing.get_context("fork") if forks else None,
            initializer=_start,
            initargs=(os.getpid(), multiprocessing.get_start_method(allow_none=True)),
            env={"OPENBLAS_NUM_THREADS": "1"} if options.lean else {},
        )
        if forks:  # Now, since a pool's first task starts threads.
            self._pool._adjust_process_count()

    @classmethod
    def factory(
        cls, work: Callable[[Any], Any], home: object, sender: str, options: WorkerOptions
    ) -> Callable[[], "Worker"]:
        """Makes workers that run `work`, which calls the user's function `home`."""
        dump_work(work, home, pickled := io.BytesIO(), sender, with_settings=not options.lean)
        return functools.partial(cls, pickled.getvalue(), options)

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


def _start(parent: int, start_method: str | None) -> None:
    import loky.process_executor

    gc.freeze()  # A collection would write to, and so copy, the pages that a fork shares.
    die_with(parent)
    # Under loky's own method, a pool or a DataLoader within the work would not start.
    multiprocessing.set_start_method(start_method, force=True)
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
    finally:
        if pickled_work is not None:  # loky collects every second, and need not go through all imports again.
            gc.collect()
            gc.freeze()
