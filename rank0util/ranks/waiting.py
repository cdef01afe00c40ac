"""Waiting that sleeps, hears Ctrl-C, and says what it is for."""

import logging
import time
from collections.abc import Callable
from typing import TypeVar

from rank0util.log import logger

T = TypeVar("T")

_FIRST_REMINDER = 2.0
_LONGEST_SILENCE = 600.0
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
            self._next = waited + min(4 * waited, _LONGEST_SILENCE)
            logger.log(self._level, "%s for %s (%.0f s so far)", self._prefix, waiting_for, waited)


def poll(
    attempt: Callable[[], T | None], *, seconds: float, ranks: int, now_and_then: Callable[[], None]
) -> T | None:
    """The first true result of `attempt`, or None after `seconds`.

    The pause is a tenth of the time already waited, so a short wait ends promptly and a long one costs
    little. It also grows with the number of `ranks`, which all ask one store.
    """
    shortest = max(0.0003, ranks / _POLLS_A_SECOND_BY_ALL_RANKS / 5)
    longest = max(0.05, ranks / _POLLS_A_SECOND_BY_ALL_RANKS)
    start = last_look = time.monotonic()
    while not (result := attempt()):
        now = time.monotonic()
        if now - start >= seconds:
            return None
        if now - last_look >= 5 * longest:
            last_look = now
            now_and_then()
        time.sleep(min(max(shortest, (now - start) / 10), longest))
    return result
