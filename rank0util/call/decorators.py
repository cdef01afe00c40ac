"""`on_rank0` and `on_shards`, and what they turn a function or a method into."""

import dataclasses
import functools
import inspect
import os
import types
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Concatenate, ParamSpec, Protocol, TypeVar, overload

from rank0util.call.options import JOIN_TIMEOUT, Options, title_of
from rank0util.call.pipeline import Call
from rank0util.call.shards import ShardedCall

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


@overload
def on_shards(
    function: Callable[Concatenate[Any, P], Any], /
) -> Decorated[Concatenate[Iterable[Any] | None, P], Any]: ...
@overload
def on_shards(
    *,
    merge: Callable[[Any, Any], Any] | None = ...,
    workers: int = ...,
    device: "str | torch.device" = ...,
    cache: bool | str | os.PathLike[str] = ...,
    key: Mapping[str, Callable[[Any], Any] | None] | None = ...,
    version: object = ...,
    join_timeout: float = ...,
    group: "ProcessGroup | None" = ...,
) -> Callable[[Callable[Concatenate[Any, P], Any]], Decorated[Concatenate[Iterable[Any] | None, P], Any]]: ...
def on_shards(
    function: Any = None,
    /,
    *,
    merge: Callable[[Any, Any], Any] | None = None,
    workers: int = 1,
    device: "str | torch.device" = "cpu",
    cache: bool | str | os.PathLike[str] = True,
    key: Mapping[str, Callable[[Any], Any] | None] | None = None,
    version: object = None,
    join_timeout: float = JOIN_TIMEOUT,
    group: "ProcessGroup | None" = None,
) -> Any:
    """Divide work among all ranks. The function is written for one shard, and called with a sequence of them.

    Each shard's result is cached. Every rank gets the results merged in the shards' order, or without
    `merge` their list.

    Args:
        merge: Combines the result so far with the next shard's, as in `functools.reduce`.
        workers: The processes of each rank. With 1, the rank itself does the work.
        device: "cpu", "local" for each rank's own accelerator, or an indexed device such as "cuda:0".
        key: As for `on_rank0`. A function for the first parameter is given one shard at a time.

    `cache`, `version`, `join_timeout` and `group` are as for `on_rank0`.
    """
    options = Options(
        device,
        False,
        cache,
        key,
        version,
        None,
        join_timeout,
        group,
        sharded=True,
        merge=merge,
        workers=workers,
    )
    if function is None:
        return functools.partial(_decorate, options)
    if merge is not None:
        return _decorate(options, function)
    # `@on_shards` above a function and `@on_shards(merge)` are the same call. The next one tells which.
    try:
        return _decorate(dataclasses.replace(options, or_merge=function), function)
    except (TypeError, ValueError) as error:  # It is not fit for a shard, as many a built-in merge is not.
        return functools.partial(_merging_or_raising, dataclasses.replace(options, merge=function), error)


def _merging_or_raising(options: Options, error: Exception, /, *args: Any, **kwargs: Any) -> Any:
    if kwargs or not _is_a_function(args):
        raise error
    return _decorate(options, args[0])


def _is_a_function(args: Sequence[Any]) -> bool:
    """Whether these are the arguments of a decorator, and not a sequence of shards."""
    return (
        len(args) == 1
        and not isinstance(args[0], Iterable)
        and (callable(args[0]) or isinstance(args[0], classmethod))
    )


@dataclasses.dataclass(frozen=True)
class Definition:
    """A decorated function's original and options. Its wrapper has this as `__rank0__`."""

    function: Callable[..., Any]
    options: Options

    def call(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Call:
        if not self.options.sharded:
            return Call(self.function, args, kwargs, self.options)
        if len(args) <= self.options.position:  # The shards are passed by name, or are the default.
            bound = inspect.signature(self.function).bind(*args, **kwargs)
            bound.apply_defaults()
            args, kwargs = bound.args, bound.kwargs
        return ShardedCall(self.function, args, kwargs, self.options)

    def used_as_merge(self, args: Sequence[Any]) -> Any:
        """The function in `args`, decorated, if this turns out to be the `merge` of `@on_shards(merge)`."""
        merge, given = self.options.or_merge, args[self.options.is_bound :]
        if merge is None or not _is_a_function(given):
            return None
        if self.options.position and hasattr(given[0], self.function.__name__):  # That is the method's self.
            return None
        options = dataclasses.replace(self.options, merge=merge, or_merge=None, position=0, is_bound=False)
        return _decorate(options, given[0])

    def identity(self) -> dict[str, Any]:
        """The options that can change the result, for the key of a function that calls this one."""
        return {"version": self.options.version} | (
            {"merge": self.options.merge} if self.options.sharded else {}
        )


def definition_of(decorated: object) -> Definition | None:
    """None unless one of our decorators is the outermost. `functools.wraps` copies the attribute outwards."""
    definition = getattr(decorated, "__dict__", {}).get("__rank0__")
    ours = isinstance(definition, Definition) and definition.function is getattr(
        decorated, "__wrapped__", None
    )
    return definition if ours else None


def _decorate(options: Options, function: Any) -> Any:
    if (
        inspect.ismethod(function)
        and inspect.isfunction(function.__func__)
        and _names_its_object(function.__func__)
    ):
        options = dataclasses.replace(options, position=1, is_bound=True)
        return _BoundMethod(_wrap(function.__func__, options), function.__self__)
    if isinstance(function, staticmethod):
        return staticmethod(_wrap(function.__func__, options))
    if isinstance(function, classmethod):
        return _Method(_wrap(function.__func__, dataclasses.replace(options, position=1)), of_class=True)
    scope = title_of(function).rpartition(".")[0]
    if not (inspect.isfunction(function) and scope and not scope.endswith("<locals>")):
        return _wrap(function, options)
    # Under @staticmethod it cannot be told from a method, but for the name of its first parameter.
    takes_self = next(iter(inspect.signature(function).parameters), None) in ("self", "cls")
    return _Method(_wrap(function, dataclasses.replace(options, position=int(takes_self))))


def _names_its_object(function: Callable[..., Any]) -> bool:
    kinds = [parameter.kind for parameter in inspect.signature(function).parameters.values()]
    return bool(kinds) and kinds[0] <= inspect.Parameter.POSITIONAL_OR_KEYWORD


def _wrap(function: Callable[..., Any], options: Options) -> Any:
    """A real function, which pickle, cloudpickle and inspect all know how to treat."""
    options.check_fit(function)
    definition = Definition(function, options)

    def variant(**how: bool) -> Any:
        @functools.wraps(function)
        def call(*args: Any, **kwargs: Any) -> Any:
            if not kwargs and (decorated := definition.used_as_merge(args)):
                return decorated
            return definition.call(args, kwargs).run(**how).value

        vars(call)["__rank0__"] = definition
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
        if self.__func__.__rank0__.options.is_bound:
            return _decorate, (self.__func__.__rank0__.options, self.__wrapped__)  # type: ignore[attr-defined]
        return getattr, (self.__self__, self.__func__.__name__)
