"""The state of the decorated calls that are running in this process."""

import contextlib
import os
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

PRECOMPUTING = "RANK0UTIL_PRECOMPUTE"
"""The environment variable that `rank0util precompute` sets."""
_INSIDE_CALL = "RANK0UTIL_INSIDE_CALL"
"""For the processes that one in a call starts: its id and, if the call is in the background, its rank."""
_MAIN_THREAD = threading.main_thread().ident


@dataclass(frozen=True, eq=False)
class _Scope:
    """A whole call, or the work within one, which has a `device`."""

    joint: bool = False
    device: str | None = None
    thread: int = field(default_factory=threading.get_ident)

    @property
    def is_in_background(self) -> bool:
        """The main thread does not work for a call that another thread makes without the other ranks."""
        return not self.joint and self.thread != threading.main_thread().ident


_scopes: list[_Scope] = []
muters: list[Callable[[bool], bool]] = []
"""The observer's switch for one thread, once it is loaded. It returns the earlier setting."""


@contextlib.contextmanager
def inside_call(*, joint: bool, rank: str) -> Iterator[None]:
    """Mark this process, its threads and its children as inside a call. Other ranks join a `joint` one."""
    try:
        with _entered(_Scope(joint=joint)):
            _mark(rank)
            yield
    finally:
        _mark(rank)


def is_nested(rank: str | None = None) -> bool:
    """Whether a call made now is part of a running one, of this process or of one that started it.

    While a call runs in the background, the main thread may start new ranks, as Lightning does. So a process
    is part of such a call only if it has kept the caller's `rank`.
    """
    main = threading.current_thread() is threading.main_thread()
    return _is_started_by_a_call(rank) or any(
        not (main and scope.is_in_background) for scope in list(_scopes)
    )


def _is_started_by_a_call(rank: str | None) -> bool:
    pid, _, callers_rank = os.environ.get(_INSIDE_CALL, "").partition(" ")
    return pid not in ("", str(os.getpid())) and callers_rank in ("", rank)


def _mark(rank: str) -> None:
    if _is_started_by_a_call(rank):
        return
    if not (scopes := list(_scopes)):
        os.environ.pop(_INSIDE_CALL, None)
        return
    mark = f"{os.getpid()} {rank if all(scope.is_in_background for scope in scopes) else ''}"
    if os.environ.get(_INSIDE_CALL) != mark:
        os.environ[_INSIDE_CALL] = mark


def working_on(device: str) -> contextlib.AbstractContextManager[None]:
    """Make `device` the answer of `current_device`."""
    return _entered(_Scope(device=device))


def current_device() -> str | None:
    """The device of this thread's innermost work, else of the latest in any thread. None outside all work."""
    working = [scope for scope in list(_scopes) if scope.device]
    own = [scope for scope in working if scope.thread == threading.get_ident()]
    return (own or working)[-1].device if working else None


def precomputing() -> bool:
    """Whether this runs under `rank0util precompute`, where every accelerator's name means the CPU."""
    return PRECOMPUTING in os.environ


def after_fork(function: Callable[[], object]) -> None:
    """Have `function` run in every forked child, on a system that can fork."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=function)


@contextlib.contextmanager
def _entered(scope: _Scope) -> Iterator[None]:
    _scopes.append(scope)
    try:
        yield
    finally:
        _scopes.remove(scope)


@contextlib.contextmanager
def unobserved() -> Iterator[None]:
    """What this thread reads, writes and starts in the block is our own business, and no part of any work."""
    before = [mute(True) for mute in muters]
    try:
        yield
    finally:
        for mute, was in zip(muters, before, strict=False):
            mute(was)


def _leave_background_calls() -> None:
    """A child that the main thread forks has none of the threads that make them."""
    pid, _, rank = os.environ.get(_INSIDE_CALL, "").partition(" ")
    if rank and pid == str(os.getppid()) and threading.get_ident() == _MAIN_THREAD:
        _scopes.clear()
        del os.environ[_INSIDE_CALL]


after_fork(_leave_background_calls)
