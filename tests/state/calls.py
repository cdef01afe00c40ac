"""Telling a hit from a miss within one process."""

import logging
import os

from rank0util import on_rank0
from rank0util.state import Invocation, comparison


def stamped(work, **options):
    """`work`, decorated. It also returns a stamp, which two calls share only if the second was a hit."""
    return on_rank0(**options)(lambda *args: (work(*args), stamp()))


def stamp():
    return os.urandom(8).hex()


def follows_edits(write, call):
    """`call()` gives the number that was written, and a stamp."""
    write(1)
    first = call()
    assert first[0] == 1
    assert call() == first, "a needless miss"
    write(3)
    assert call()[0] == 3, "a stale hit"


def warnings_in(caplog):
    return [record.getMessage() for record in caplog.records if record.levelno >= logging.WARNING]


def argument_digests(function, args, kwargs, key=None):
    return comparison.argument_digests(Invocation(function, args, kwargs, key or {}))
