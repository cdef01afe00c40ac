"""The state of the decorated calls that are running in this process."""

import contextlib
import os
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

PRECOMPUTING = "RANK0UTIL_PRECOMPUTE"
"""The environment variable that `rank0util precompute` sets."""
_INSIDE_CALL = "RANK0UTIL_INSIDE_CALL"
"""Holds the id of the process that is in a call, for the processes that it starts."""


@dataclass(frozen=True, eq=False)
class _Scope:
    """A whole call, or the work within one, which has a `device`."""

    joint: bool = False
    device: str | None = None
    thread: int = field(default_factory=threading.get_ident)


_scopes: list[_Scope] = []
muters: list[Callable[[bool], bool]] = []
"""The observer's switch for one thread, once it is loaded. It returns the earlier setting."""


@contextlib.contextmanager
def inside_call(*, joint: bool) -> Iterator[None]:
    """Mark this process, its threads and its children as inside a call. Other ranks join a `joint` one."""
    pid = str(os.getpid())
    os.environ.setdefault(_INSIDE_CALL, pid)
    try:
        with _entered(_Scope(joint=joint)):
            yield
    finally:
        if not _scopes and os.environ.get(_INSIDE_CALL) == pid:
            os.environ.pop(_INSIDE_CALL, None)


def is_nested() -> bool:
    """Whether a call made now is part of a running one.

    Any thread may be working for a running call, except that the main thread does not work for a call
    that another thread makes without the other ranks.
    """
    if os.environ.get(_INSIDE_CALL) not in (None, str(os.getpid())):
        return True
    main = threading.current_thread() is threading.main_thread()
    return any(scope.joint or not main or scope.thread == threading.get_ident() for scope in list(_scopes))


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
