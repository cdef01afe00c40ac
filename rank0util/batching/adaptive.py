"""Call a whole function again with half the batch size when it runs out of memory."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, Concatenate, ParamSpec, Protocol, TypeVar, overload

from rank0util.batching.recovery import attempt
from rank0util.batching.sizing import checked_size, fixed_size

P = ParamSpec("P")
R = TypeVar("R")
S = TypeVar("S")

_START = 1024


class _Decorator(Protocol):
    @overload
    def __call__(self, function: Callable[Concatenate[int, P], R], /) -> Callable[P, R]: ...
    @overload
    def __call__(self, method: Callable[Concatenate[S, int, P], R], /) -> Callable[Concatenate[S, P], R]: ...


@overload
def adaptive_batch_size(start: Callable[Concatenate[int, P], R]) -> Callable[P, R]: ...
@overload
def adaptive_batch_size(start: int = _START) -> _Decorator: ...
def adaptive_batch_size(start: Any = _START) -> Any:
    """Decorate a function whose first argument (after `self` or `cls`) is a batch size that callers omit.

    The function is called with `start`, and again from its beginning with half as much after each
    out-of-memory error that can be retried. Later calls begin with the size that worked.
    """
    if callable(start):
        return _adaptive(start, _START)
    return functools.partial(_adaptive, start=checked_size("start", start))


def _adaptive(function: Callable[..., R], start: int) -> Callable[..., R]:
    name = getattr(function, "__qualname__", repr(function))
    signature = inspect.signature(function)
    parameters = list(signature.parameters.values())
    place = 1 if parameters and parameters[0].name in ("self", "cls") else 0
    if len(parameters) <= place or parameters[place].kind >= inspect.Parameter.KEYWORD_ONLY:
        raise TypeError(f"adaptive_batch_size: {name} must take the batch size as its first argument")
    lazy = (inspect.isgeneratorfunction, inspect.iscoroutinefunction, inspect.isasyncgenfunction)
    if any(test(function) for test in lazy):
        raise TypeError(f"adaptive_batch_size: {name} returns before it works, so it cannot be retried")
    remembered = start

    @functools.wraps(function)
    def wrapper(*args: Any, **kwargs: Any) -> R:
        nonlocal remembered
        fixed = fixed_size()
        size = fixed or remembered
        while True:
            done = attempt(
                functools.partial(function, *args[:place], size, *args[place:], **kwargs),
                size=size,
                device=None,
                last=(lambda: f"{name} with a batch size of 1") if size == 1 else None,
                fixed=bool(fixed),
            )
            if done:
                remembered = remembered if fixed else size
                return done.value
            size //= 2

    if parameters[place].kind != inspect.Parameter.VAR_POSITIONAL:
        del parameters[place]
    wrapper.__signature__ = signature.replace(parameters=parameters)  # type: ignore[attr-defined]
    return wrapper
