"""An advisory lease on one entry, so that two jobs do not do the same hours of work.

The lease is a file that its holder touches. A waiter only looks at whether the file changes, and never
compares its time with a clock, so the nodes' clocks need not agree. Correctness never depends on the lease:
whatever goes wrong here, the caller goes on to compute.
"""

import contextlib
import os
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO

from rank0util.base.files import open_without_waiting
from rank0util.base.log import logger

LEASE_SECONDS = 10.0
"""How long a lease lasts without being renewed."""

_POLL_SECONDS = 0.1
_HEARTBEAT = Path(__file__).with_name("lease_heartbeat.py")
_held: set[tuple[int, Path]] = set()


@contextlib.contextmanager
def lease(path: Path, name: str, waiting: Callable[[], bool]) -> Iterator[None]:
    """Hold the lease at `path`, or go on without it once `waiting()` is false."""
    claim = threading.get_ident(), path
    with contextlib.ExitStack() as stack:
        if claim not in _held and (marker := _acquire(path, name, waiting)):
            stack.callback(_release, path, marker, os.getpid())
            _held.add(claim)
            stack.callback(_held.discard, claim)
            if hasattr(os, "fork"):  # On Windows the lease is not renewed, and a long miss may be repeated.
                with contextlib.suppress(OSError):
                    stack.enter_context(_kept_alive(path, marker))
        yield


def _acquire(path: Path, name: str, waiting: Callable[[], bool]) -> IO[bytes] | None:
    start = changed_at = time.monotonic()
    next_message, seen = 0.5, None
    while True:
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            with contextlib.suppress(FileExistsError):
                return open(path, "xb")
            now = time.monotonic()
            if (state := _state(path)) != seen:
                seen, changed_at = state, now
            elif now - changed_at > LEASE_SECONDS:
                path.unlink(missing_ok=True)  # This fails for a teammate's in a sticky directory.
                continue
        except OSError as error:
            logger.debug("%s: going on without a lease: %s", name, error)
            return None
        if not waiting():
            return None
        if (waited := now - start) > next_message:
            logger.info("%s: waiting for another process that is computing it (see %s)", name, path)
            next_message = waited + min(max(waited, 60), 600)
        time.sleep(_POLL_SECONDS)


def _state(path: Path) -> tuple[int, int] | None:
    """What changes when the lease is renewed or replaced."""
    # Opening the file makes an NFS client ask the server. It would answer a plain stat from its cache.
    with contextlib.suppress(OSError):
        open_without_waiting(path).close()
    with contextlib.suppress(FileNotFoundError):
        status = path.lstat()
        return status.st_ino, status.st_mtime_ns
    return None


def _release(path: Path, marker: IO[bytes], holder: int) -> None:
    """Remove the lease, unless it has been taken over, or this is a child that the holder forked."""
    with contextlib.suppress(OSError):
        with marker:
            ours = os.path.samestat(os.fstat(marker.fileno()), path.lstat())
        if ours and os.getpid() == holder:
            path.unlink()


@contextlib.contextmanager
def _kept_alive(path: Path, marker: IO[bytes]) -> Iterator[None]:
    """Renew the lease from another process, since a thread starves while the work holds the GIL."""
    arguments = marker.fileno(), path, os.getpid(), LEASE_SECONDS / 10
    heartbeat = subprocess.Popen(
        [sys.executable, "-I", "-S", str(_HEARTBEAT), *map(str, arguments)],
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        pass_fds=[marker.fileno()],
        start_new_session=True,
    )
    with heartbeat:
        try:
            yield
        finally:
            heartbeat.kill()
