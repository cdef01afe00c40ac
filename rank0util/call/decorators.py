"""`on_rank0`, and what it turns a function or a method into."""

import functools
import inspect
import os
import types
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, Concatenate, ParamSpec, Protocol, TypeVar, overload

from rank0util.call.options import JOIN_TIMEOUT, Options, title_of
from rank0util.call.pipeline import Call

if TYPE_CHECKING:
    import torch
    from torch.distributed import ProcessGroup

P = ParamSpec("P")
Rest = ParamSpec("Rest")
R = TypeVar("R")
R_co = TypeVar("R_co", covariant=True)
Instance = TypeVar("Instance")


class Decorated(Protocol[P, R_co]):
    """A decorated function, for type checkers."""

    __name__: str
    __qualname__: str

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R_co: ...

    def refresh(self, *args: P.args, **kwargs: P.kwargs) -> R_co:
        """Compute again and replace the cached result. Every rank calls."""

    def local(self, *args: P.args, **kwargs: P.kwargs) -> R_co:
        """Use the cache, but involve no other rank."""

    @property
    def __wrapped__(self) -> Callable[P, R_co]: ...

    @overload
    def __get__(self, instance: None, owner: type, /) -> "Decorated[P, R_co]": ...
    @overload
    def __get__(
        self: "Decorated[Concatenate[Instance, Rest], R]", instance: Instance, owner: type, /
    ) -> "Decorated[Rest, R]": ...


@overload
def on_rank0(function: Callable[P, R], /) -> Decorated[P, R]: ...
@overload
def on_rank0(
    *,
    device: "str | torch.device" = ...,
    isolate: bool = ...,
    cache: bool | str | os.PathLike[str] = ...,
    key: Mapping[str, Callable[[Any], Any] | None] | None = ...,
    version: object = ...,
    timeout: float | None = ...,
    join_timeout: float = ...,
    group: "ProcessGroup | None" = ...,
    per_node: bool = ...,
) -> Callable[[Callable[P, R]], Decorated[P, R]]: ...
def on_rank0(
    function: Any = None,
    /,
    *,
    device: "str | torch.device" = "cpu",
    isolate: bool = False,
    cache: bool | str | os.PathLike[str] = True,
    key: Mapping[str, Callable[[Any], Any] | None] | None = None,
    version: object = None,
    timeout: float | None = None,
    join_timeout: float = JOIN_TIMEOUT,
    group: "ProcessGroup | None" = None,
    per_node: bool = False,
) -> Any:
    """Make a function run once for a whole job. Every rank calls it, one computes, and all get the value.

    The function must not run collectives or read a per-rank shard, since only one rank enters it.

    Args:
        device: "cpu" or an indexed device such as "cuda:0". It is the default device during the work.
        isolate: Run in a new interpreter that can see only `device`.
        cache: True for $RANK0UTIL_CACHE_DIR or else the user's cache directory, False, or a directory.
        key: Maps a parameter to None, to ignore it, or to a function that gives its identity.
        version: Stands in the cache key for the function's code.
        timeout: Seconds that the work may take.
        join_timeout: Seconds to wait for every rank to arrive.
        group: The process group whose ranks call. Its first rank computes.
        per_node: Compute once on each node, for work on node-local disks.
    """
    options = Options(device, isolate, cache, key, version, timeout, join_timeout, group, per_node)
    return functools.partial(_decorate, options) if function is None else _decorate(options, function)


def _decorate(options: Options, function: Any) -> Any:
    if isinstance(function, staticmethod):
        return staticmethod(_wrap(function.__func__, options))
    if isinstance(function, classmethod):
        return _Method(_wrap(function.__func__, options), of_class=True)
    wrapper = _wrap(function, options)
    scope = title_of(function).rpartition(".")[0]
    in_class = inspect.isfunction(function) and scope and not scope.endswith("<locals>")
    return _Method(wrapper) if in_class else wrapper


def _wrap(function: Callable[..., Any], options: Options) -> Any:
    """A real function, which pickle, cloudpickle and inspect all know how to treat."""
    options.check_fit(function)

    def variant(**how: bool) -> Any:
        @functools.wraps(function)
        def call(*args: Any, **kwargs: Any) -> Any:
            return Call(function, args, kwargs, options).run(**how).value

        return call

    wrapper = variant()
    for name in ("refresh", "local"):
        setattr(wrapper, name, variant(**{name: True}))
        getattr(wrapper, name).__qualname__ = f"{wrapper.__qualname__}.{name}"
    return wrapper


class _Method:
    """A function would bind itself to an instance, but not its `.refresh` and `.local`."""

    def __init__(self, wrapper: Any, *, of_class: bool = False) -> None:
        functools.update_wrapper(self, wrapper)
        self.__wrapped__ = wrapper.__wrapped__
        self._wrapper = wrapper
        self._of_class = of_class

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._wrapper(*args, **kwargs)

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        target = (owner or type(instance)) if self._of_class else instance
        return self._wrapper if target is None else _BoundMethod(self._wrapper, target)


class _BoundMethod:
    def __init__(self, wrapper: Any, instance: object) -> None:
        functools.update_wrapper(self, types.MethodType(wrapper.__wrapped__, instance), updated=())
        self.__self__ = instance
        self.__func__ = wrapper
        self.refresh = types.MethodType(wrapper.refresh, instance)
        self.local = types.MethodType(wrapper.local, instance)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.__func__(self.__self__, *args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return getattr, (self.__self__, self.__func__.__name__)
