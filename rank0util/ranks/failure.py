"""A failure in the form in which it travels to other ranks."""

import pkgutil
import sys
import traceback
from collections.abc import Sequence
from typing import NamedTuple

from rank0util.base.errors import ComputeError, CoordinationError, Rank0Error

_LONGEST_TRACEBACK = 20_000
_MOST_RANKS_NAMED = 32


class WorkTimeoutError(ComputeError, TimeoutError):
    """The work took longer than `timeout` allows."""


class Failure(NamedTuple):
    """What every other rank raises: an error of all the classes in `kinds`, each as "module:name"."""

    kinds: Sequence[str]
    message: str

    @classmethod
    def coordination(cls, message: str) -> "Failure":
        return cls([_name(CoordinationError)], message)

    @classmethod
    def of(cls, error: BaseException, title: str, rank: int, *, working: bool) -> "Failure":
        """Describe what `rank` raised. An error that came from a Failure is passed on unchanged."""
        if "_failure" in error.__dict__:
            return cls(*error.__dict__["_failure"])
        summary = summarise(error)
        text = "".join(traceback.format_exception(error))
        if len(text) > _LONGEST_TRACEBACK:
            text = f"{text[: _LONGEST_TRACEBACK // 2]}\n[...]\n{text[-_LONGEST_TRACEBACK // 2 :]}"
        if not working:
            return cls.coordination(f"{title}: rank {rank} left the call: {summary}\n\n{text}")
        # One of our own errors keeps its class, so that `except DatasetError` does the same on every rank.
        own = [kind for kind in type(error).__mro__ if _is_ours(kind) and not issubclass(ComputeError, kind)]
        kinds = own[:1] if own and issubclass(own[0], ComputeError) else [ComputeError, *own[:1]]
        return cls(list(map(_name, kinds)), f"{title} failed on rank {rank}: {summary}\n\n{text}")

    def error(self) -> Rank0Error:
        kind, *others = map(pkgutil.resolve_name, self.kinds)
        if others:
            members = {"__module__": kind.__module__, "__reduce__": lambda _: (Failure.error, (self,))}
            kind = type(kind.__name__, (kind, *others), members)
        error: Rank0Error = kind.__new__(kind, self.message)
        error.__dict__["_failure"] = tuple(self)
        return error


def _is_ours(kind: type) -> bool:
    """False also for a class that `errors.also_a` has made up."""
    ours = issubclass(kind, Rank0Error) and kind.__module__.startswith("rank0util.")
    return ours and getattr(sys.modules[kind.__module__], kind.__name__, None) is kind


def _name(kind: type) -> str:
    return f"{kind.__module__}:{kind.__name__}"


def summarise(error: BaseException) -> str:
    """The error's type and the first line of its message."""
    try:
        line = str(error).strip().partition("\n")[0][:2000]
    except Exception:
        line = ""
    return f"{type(error).__name__}: {line}" if line else type(error).__name__


def lost(title: str, rank: int, activity: str | None = None) -> Failure:
    during = f" while it worked on {activity}" if activity else ""
    return Failure.coordination(
        f"{title}: rank {rank} died{during}, or the connection to it broke. Its own log may say why; "
        "a process that ends without a word was often killed for lack of memory.",
    )


def overdue(title: str, rank: int, timeout: float) -> Failure:
    return Failure(
        [_name(WorkTimeoutError)],
        f"{title} timed out on rank {rank}: the work took longer than timeout={timeout:g} s.",
    )


def name_ranks(ranks: Sequence[int]) -> str:
    """Such as "rank 2" or "rank 1, rank 3", so that a search of the log for one rank finds it."""
    named = ", ".join(f"rank {rank}" for rank in ranks[:_MOST_RANKS_NAMED])
    more = len(ranks) - _MOST_RANKS_NAMED
    return f"{named} and {more} more" if more > 0 else named
