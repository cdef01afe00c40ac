"""The decorators' arguments, checked where they are written and not hours into a job."""

import contextlib
import inspect
import os
import weakref
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any

from rank0util.processes import LOCAL, parse_device

JOIN_TIMEOUT = 1800.0

_NOT_ONE_VALUE = (inspect.iscoroutinefunction, inspect.isasyncgenfunction)


@dataclass(frozen=True)
class Options:
    device: object = "cpu"
    isolate: bool = False
    cache: bool | str | os.PathLike[str] = True
    key: Mapping[str, Callable[[Any], Any] | None] | None = None
    version: object = None
    timeout: float | None = None
    join_timeout: float = JOIN_TIMEOUT
    group: object = None
    """Held weakly: a group that stayed alive would break the user's destroy and re-init."""
    per_node: bool = False
    sharded: bool = False
    merge: Callable[[Any, Any], Any] | None = None
    workers: int = 1
    or_merge: Callable[..., Any] | None = None
    """What `on_shards` was given by position. It is the merge if the result is then used as a decorator."""
    position: int = 0
    """Of the parameter that takes a shard: 1 in a method."""
    is_bound: bool = False
    """As in `Invocation`."""

    def __post_init__(self) -> None:
        if not (self.sharded and self.device == LOCAL):
            parse_device(self.device)
        if self.merge is not None and not callable(self.merge):
            raise TypeError(f"merge must be a function of two results, not {self.merge!r}")
        if isinstance(self.workers, bool) or not isinstance(self.workers, Integral) or int(self.workers) < 1:
            raise ValueError(f"workers must be a whole number of at least 1, not {self.workers!r}")
        # None, a weak reference, or new_group's number for a non-member.
        with contextlib.suppress(TypeError):
            object.__setattr__(self, "group", weakref.ref(self.group))
        if not isinstance(self.cache, bool | str | os.PathLike) or self.cache == "":
            raise TypeError(f"cache must be True, False or a directory, not {self.cache!r}")
        if self.timeout is not None:
            _check_seconds("timeout", self.timeout)
        _check_seconds("join_timeout", self.join_timeout)
        if self.key is not None and not (
            isinstance(self.key, Mapping)
            and all(rule is None or callable(rule) for rule in self.key.values())
        ):
            raise TypeError(
                "key must map parameter names to None, to ignore the argument, or to a function that "
                f"gives its identity, not {self.key!r}"
            )

    def check_fit(self, function: object) -> None:
        decorator = "on_shards" if self.sharded else "on_rank0"
        if not callable(function):
            raise TypeError(
                f"{decorator} decorates a function, not {function!r}. "
                f'Its options are keywords, as in @{decorator}(device="cuda:0").'
            )
        if any(test(function) for test in _NOT_ONE_VALUE):
            raise TypeError(
                f"{title_of(function)} is async, so it has no value to store and share. "
                "Decorate a plain function or a generator."
            )
        if self.merge is not None and inspect.isgeneratorfunction(function):
            raise TypeError(f"the items of {title_of(function)} are joined in order, so it takes no merge")
        if self.sharded:
            names = list(parameters := inspect.signature(function).parameters)
            kinds = [parameter.kind for parameter in parameters.values()]
            if len(kinds) <= self.position or kinds[self.position] > inspect.Parameter.POSITIONAL_OR_KEYWORD:
                raise TypeError(f"{title_of(function)} needs a first parameter that takes one shard")
            if (self.key or {}).get(name := names[self.position], True) is None:
                raise ValueError(
                    f"key cannot ignore {name!r}, or all shards would share one result. If the ranks' "
                    "lists differ, sort them, or pass None on all ranks but the first."
                )
        if not self.key:
            return
        parameters = inspect.signature(function).parameters
        if any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
            return
        if unknown := [
            name for name in self.key if name.partition(".")[0] not in parameters and " " not in name
        ]:
            raise ValueError(
                f"key names {unknown[0]!r}, but the parameters of {title_of(function)} are: "
                f"{', '.join(parameters) or 'none'}"
            )


def title_of(function: object) -> str:
    """The name in messages. It is compared between ranks, so it holds no module name and no address."""
    named = getattr(function, "func", function)
    return str(getattr(named, "__qualname__", type(named).__qualname__))


def _check_seconds(name: str, seconds: object) -> None:
    if isinstance(seconds, bool) or not isinstance(seconds, Real):
        raise TypeError(f"{name} must be a number of seconds, not {seconds!r}")
    if not float(seconds) > 0:
        raise ValueError(f"{name} must be above 0 seconds, not {seconds!r}")
