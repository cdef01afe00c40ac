"""A call's arguments by name, and the fields of each that count."""

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from rank0util.state.fields import Identities, counted_fields, parameter_uses


def bind(
    function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any], key: Identities
) -> dict[str, Any]:
    """Values by parameter name, with defaults. A name in `key` is picked out of `**kwargs`."""
    try:
        bound = inspect.signature(function).bind(*args, **kwargs)
    except TypeError:
        # A wrapper may supply some of the arguments of the function whose signature it shows.
        if not inspect.isfunction(function) or not hasattr(function, "__wrapped__"):
            raise
        bound = inspect.signature(function, follow_wrapped=False).bind(*args, **kwargs)
    bound.apply_defaults()
    arguments = dict(bound.arguments)
    words = dict.fromkeys(name.partition(".")[0] for name in key)
    for name, parameter in bound.signature.parameters.items():
        if parameter.kind is parameter.VAR_KEYWORD:
            extra = arguments[name] = dict(arguments[name])
            arguments |= {word: extra.pop(word) for word in words if word in extra and word not in arguments}
    return arguments


def named(function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments that are given, by name. It is quick, and leaves a wrong call to fail by itself."""
    code = getattr(inspect.unwrap(function), "__code__", None)
    names = code.co_varnames[inspect.ismethod(function) : code.co_argcount] if code else ()
    return {names[at] if at < len(names) else f"argument {at}": value for at, value in enumerate(args)} | {
        **kwargs
    }


def counted(
    function: Callable[..., Any], name: str, value: Any, key: Identities
) -> Iterator[tuple[str, Any]]:
    if type(value) in (int, float, str, range):  # The short way, for shards.
        return iter([(name, value)])
    return counted_fields(name, value, parameter_uses(function, name), key, package_of(function))


def package_of(function: Callable[..., Any]) -> str:
    return str(getattr(getattr(function, "func", function), "__module__", "")).partition(".")[0]
