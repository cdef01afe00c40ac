"""What a function's names lead to while the program runs."""

import contextlib
import importlib.util
import inspect
import sys
import types
from collections.abc import Callable, Mapping
from typing import Any

from rank0util.state.identities import declared_identity
from rank0util.state.references import Reference

UNDEFINED = object()
_OUR_DECORATORS = ("on_rank0", "on_shards", "adaptive_batch_size")


def read_attribute(value: Any, name: str, is_users: Callable[[str], bool]) -> Any:
    """`value.name`, if that is all that reading it can involve: `args.cutoff` leaves `args.rank` out."""
    cls = type(value)
    if issubclass(cls, types.ModuleType):
        return vars(value).get(name, UNDEFINED) if is_users(value.__name__) else UNDEFINED
    computed = declared_identity(cls) or inspect.isfunction(cls.__getattribute__)
    if computed or callable(value) or inspect.isdatadescriptor(inspect.getattr_static(cls, name, None)):
        return UNDEFINED
    if cls.__module__.startswith("omegaconf") and not hasattr(cls, name):
        with contextlib.suppress(Exception):
            return getattr(value, name)
    return getattr(value, "__dict__", {}).get(name, UNDEFINED)


def run_import(reference: Reference, namespace: Mapping[str, Any], is_users: Callable[[str], bool]) -> Any:
    """Import what the function will, if it is the user's. A failure is the function's to report."""
    with contextlib.suppress(Exception, SystemExit):
        module, start = (
            importlib.util.resolve_name(name, namespace.get("__package__"))
            for name in (reference.module, reference.chain[0])
        )
        if is_users(module):
            __import__(module, fromlist=reference.chain[1:2] if start == module else ())
            return sys.modules[start]
    return UNDEFINED


def reads_globals_by_name(function: types.FunctionType, reference: Reference) -> bool:
    """As `globals()[name]`, `eval(text)` and `getattr(sys.modules[__name__], name)` do."""
    if reference.chain == ("sys", "modules"):
        return "__name__" in function.__code__.co_names
    return (
        reference.chain[0] in ("globals", "eval", "exec") and reference.chain[0] not in function.__globals__
    )


def changed_default_dtype(reference: Reference, value: Any) -> str | None:
    """torch's default dtype, if `reference` leads to `value` in torch and the dtype is not float32."""
    torch, cls = sys.modules.get("torch"), type(value)
    if torch is None or torch.get_default_dtype() is torch.float32:
        return None
    module = reference.module
    if issubclass(cls, types.ModuleType):
        module = value.__name__
    elif issubclass(cls, type | types.FunctionType | types.BuiltinFunctionType):
        module = str(value.__module__)
    return str(torch.get_default_dtype()) if module.partition(".")[0] == "torch" else None


def seeded_libraries(reference: Reference, value: Any) -> tuple[str, ...]:
    """The libraries whose global generator is seeded by what `reference` names. It starts at `value`."""
    last = reference.chain[-1]
    if last in ("seed_everything", "set_seed"):
        return "random", "numpy", "torch"
    module = value.__name__ if issubclass(type(value), types.ModuleType) else reference.module
    return (module.partition(".")[0],) if module and last in ("seed", "manual_seed") else ()


def closure_values(function: Any) -> dict[str, Any]:
    values = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # The cell is empty.
            values[name] = cell.cell_contents
    return values


def is_made_at_run_time(cls: type) -> bool:
    """`make_dataclass` and `type(...)` may credit a class to the module that built it."""
    return cls.__module__ in ("types", "abc") and not hasattr(sys.modules[cls.__module__], cls.__name__)


def defaults(function: types.FunctionType) -> dict[str, Any]:
    names = function.__code__.co_varnames[: function.__code__.co_argcount]
    positional = dict(zip(reversed(names), reversed(function.__defaults__ or ()), strict=False))
    return positional | (function.__kwdefaults__ or {})


def is_our_decorator(text: str, namespace: Mapping[str, Any]) -> bool:
    """Our decorators' arguments say where and how to run, which is never in a key."""
    name = text.partition("(")[0]
    module = getattr(namespace.get(name), "__module__", None)
    return name.rpartition(".")[2] in _OUR_DECORATORS or str(module).startswith("rank0util.")
