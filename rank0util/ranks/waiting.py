"""Waiting that sleeps, hears Ctrl-C, and says what it is for."""

import contextlib
import logging
import queue
import threading
import time
from collections.abc import Callable
from typing import Any, TypeVar

from rank0util.base.log import logger

T = TypeVar("T")

STEP_TIMEOUT = 60.0
"""How long a rank that has joined a call may take over a step that needs no work."""
WAKE_SECONDS = 0.2

_SHORTEST_SILENCE = 10.0
_FIRST_REMINDER = 2.0
_LONGEST_BETWEEN_REMINDERS = 600.0
_RANKS_THAT_SPEAK = 16
_POLLS_A_SECOND_BY_ALL_RANKS = 4000


class Reminder:
    """Logs what a rank waits for, ever less often. In a large job only the first few ranks do."""

    def __init__(self, title: str, rank: int) -> None:
        self._prefix = f"{title}: rank {rank} is waiting"
        self._level = logging.INFO if rank < _RANKS_THAT_SPEAK else logging.DEBUG
        self._start = time.monotonic()
        self._next = _FIRST_REMINDER

    def tick(self, waiting_for: str) -> None:
        waited = time.monotonic() - self._start
        if waited >= self._next:
            self._next = waited + min(4 * waited, _LONGEST_BETWEEN_REMINDERS)
            logger.log(self._level, "%s for %s (%.0f s so far)", self._prefix, waiting_for, waited)


class BlockingCalls:
    """A thread for calls that block in C, so that the caller still hears Ctrl-C and can give up."""

    def __init__(self) -> None:
        self._calls: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._abandoned = False
        # Unlike an executor's thread, a daemon that is stuck does not keep the process from ending.
        self._thread = threading.Thread(target=self._serve, name="rank0util-blocking", daemon=True)
        self._thread.start()

    def run(self, function: Callable[[], T], seconds: float, check: Callable[[], None]) -> T:
        """The value of `function`, or `TimeoutError`. `check` is called meanwhile, and may raise."""
        answer: queue.SimpleQueue[tuple[T, Exception | None]] = queue.SimpleQueue()
        try:
            self._calls.put((function, answer))
            # Wake-ups are counted, so the time for which the whole job was suspended is not.
            for _ in range(round(seconds / WAKE_SECONDS)):
                with contextlib.suppress(queue.Empty):
                    value, error = answer.get(timeout=WAKE_SECONDS)
                    break
                check()
            else:
                raise TimeoutError(f"no answer for {seconds:.0f} s")
        except BaseException:
            self._abandoned = True
            raise
        if error is not None:
            raise error
        return value

    def close(self) -> None:
        self._calls.put(None)
        self._thread.join(0 if self._abandoned else WAKE_SECONDS * 5)

    def _serve(self) -> None:
        for function, answer in iter(self._calls.get, None):
            try:
                answer.put((function(), None))
            except Exception as error:
                answer.put((None, error.with_traceback(None)))


def silence_limit(ranks: int) -> float:
    """After how many seconds without a sign of life the store, or a rank that only waits, counts as lost."""
    return _SHORTEST_SILENCE + ranks / 20


def check_interval(ranks: int) -> float:
    """The seconds between two looks for failures. It grows with the `ranks`, which all ask one store."""
    return max(WAKE_SECONDS, 5 * ranks / _POLLS_A_SECOND_BY_ALL_RANKS)


def poll(
    attempt: Callable[[], T | None], *, seconds: float, ranks: int, check: Callable[[], None]
) -> T | None:
    """The first true result of `attempt`, or None after `seconds`. `check` is called every `check_interval`.

    The pause is a tenth of the time already waited, so a short wait ends promptly and a long one is cheap.
    """
    shortest, interval = max(0.0003, ranks / _POLLS_A_SECOND_BY_ALL_RANKS / 5), check_interval(ranks)
    start = last_check = time.monotonic()
    while not (result := attempt()):
        now = time.monotonic()
        if now - start >= seconds:
            return None
        if now - last_check >= interval:
            last_check = now
            check()
        time.sleep(min(max(shortest, (now - start) / 10), interval / 5))
    return result
