"""A pool of threads that also serves a call which outlives the script's last line."""

import collections
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

T = TypeVar("T")


class ThreadPool(ThreadPoolExecutor):
    """Python's pools take no task once the main thread has ended. The caller then runs it."""

    def __init__(self, threads: int) -> None:
        super().__init__(threads, "rank0util")

    def submit(self, task: Callable[..., T], /, *args: Any, **kwargs: Any) -> Future[T]:
        try:
            return super().submit(task, *args, **kwargs)
        except RuntimeError as error:
            if "new futures after interpreter shutdown" not in str(error):
                raise
        done: Future[T] = Future()
        done.set_result(task(*args, **kwargs))
        return done


def map_ahead(function: Callable[[Any], T], items: Iterable[Any], threads: int) -> Iterator[T]:
    """In order. The threads stay only a few items ahead, so that few results wait in memory."""
    ahead: collections.deque[Future[T]] = collections.deque()
    with ThreadPool(threads) as pool:
        for item in items:
            ahead.append(pool.submit(function, item))
            if len(ahead) > threads:
                yield ahead.popleft().result()
        while ahead:
            yield ahead.popleft().result()
