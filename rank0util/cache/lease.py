"""An advisory lease on one entry, so that two jobs do not do the same hours of work.

Correctness never depends on it: whatever goes wrong here, the caller goes on to compute.
"""

import contextlib
import os
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from rank0util.log import logger

LEASE_SECONDS = 30.0
"""How long a lease outlives a holder whose whole node is lost. filelock wants every job to agree on it."""

_POLL_SECONDS = 0.1
_HEARTBEAT = Path(__file__).with_name("lease_heartbeat.py")
_held: set[tuple[int, Path]] = set()


@contextlib.contextmanager
def lease(path: Path, name: str, waiting: Callable[[], bool]) -> Iterator[None]:
    """Hold the lease at `path`, or go on without it once `waiting()` is false."""
    import filelock

    claim = threading.get_ident(), path
    with contextlib.ExitStack() as stack:
        lock = filelock.SoftFileLease(path, lease_duration=LEASE_SECONDS)
        stack.callback(_release, lock)
        if claim not in _held and _acquire(lock, path, name, waiting):
            _held.add(claim)
            stack.callback(_held.discard, claim)
            with contextlib.suppress(OSError):
                stack.enter_context(_kept_alive(path))
        yield


def _acquire(lock: Any, path: Path, name: str, waiting: Callable[[], bool]) -> bool:
    import filelock

    start, next_message = time.monotonic(), 0.5
    while True:
        try:
            lock.acquire(blocking=False)
            return True
        except filelock.Timeout:
            pass
        except (OSError, ValueError, RuntimeError) as error:
            logger.debug("%s: going on without a lease: %s", name, error)
            return False
        waited = time.monotonic() - start
        if not waiting() or (waited > 2 * LEASE_SECONDS and _cannot_be_taken_over(path)):
            return False
        if waited > next_message:
            logger.info("%s: waiting for another process that is computing it (see %s)", name, path)
            next_message = waited + min(max(waited, 60), 600)
        time.sleep(_POLL_SECONDS)


def _cannot_be_taken_over(path: Path) -> bool:
    """A lease that is long dead and still there: another user's in a sticky directory, say."""
    try:
        return time.time() - path.lstat().st_mtime > 2 * LEASE_SECONDS
    except OSError:
        return False


def _release(lock: Any) -> None:
    with contextlib.suppress(OSError):
        lock.release()


@contextlib.contextmanager
def _kept_alive(path: Path) -> Iterator[None]:
    """Renew the lease from another process: filelock's own thread starves while the work holds the GIL."""
    with open(path, "rb") as marker:
        arguments = marker.fileno(), path, os.getpid(), LEASE_SECONDS / 6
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
