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


def run_import(
    reference: Reference, namespace: Mapping[str, Any], is_users: Callable[[str], bool], imported: set[str]
) -> Any:
    """Import what the function will, if it is the user's. A failure is the function's to report."""
    with contextlib.suppress(Exception, SystemExit):
        module, start = (
            importlib.util.resolve_name(name, namespace.get("__package__"))
            for name in (reference.module, reference.chain[0])
        )
        if is_users(module):
            __import__(module, fromlist=reference.chain[1:2] if start == module else ())
            imported.update({module, ".".join([module, *reference.chain[1:2]])} & sys.modules.keys())
            return sys.modules[start]
    return UNDEFINED


def reads_globals_by_name(function: types.FunctionType, reference: Reference) -> bool:
    """As `globals()[name]`, `eval(text)` and `getattr(sys.modules[__name__], name)` do."""
    if reference.chain == ("sys", "modules"):
        return "__name__" in function.__code__.co_names
    return (
        reference.chain[0] in ("globals", "eval", "exec") and reference.chain[0] not in function.__globals__
    )


def torch_modes() -> dict[str, Any]:
    """The settings of torch that change results, where they are not as it starts with."""
    if (torch := sys.modules.get("torch")) is None:
        return {}
    kinds = [kind for kind in ("cpu", "cuda", "xpu") if torch.is_autocast_enabled(kind)]
    modes = {
        "torch's default dtype": torch.get_default_dtype() is not torch.float32 and torch.get_default_dtype(),
        "autocast": {kind: torch.get_autocast_dtype(kind) for kind in kinds},
        "no_grad": not torch.is_grad_enabled(),
    }
    return {name: mode for name, mode in modes.items() if mode}


SWITCHES: dict[str, tuple[str, Callable[[Any], Any], Callable[[Any, Any], object]]] = {
    **{
        f"numpy's handling of {name}": (
            "numpy",
            lambda numpy, name=name: numpy.geterr()[name],
            lambda numpy, state, name=name: numpy.seterr(**{name: state}),
        )
        for name in ("divide", "over", "under", "invalid")
    },
    "torch's matmul precision": (
        "torch",
        lambda torch: torch.get_float32_matmul_precision(),
        lambda torch, state: torch.set_float32_matmul_precision(state),
    ),
    "torch's deterministic mode": (
        "torch",
        lambda torch: torch.get_deterministic_debug_mode(),
        lambda torch, state: torch.set_deterministic_debug_mode(state),
    ),
    **{
        f"torch's cudnn.{name}": (
            "torch",
            lambda torch, name=name: getattr(torch.backends.cudnn, name),
            lambda torch, state, name=name: setattr(torch.backends.cudnn, name, state),
        )
        for name in ("allow_tf32", "benchmark", "deterministic")
    },
}
"""How to read and set the libraries' settings that are in no key, but that the later training follows."""


def switches() -> dict[str, Any]:
    states = {}
    for name, (library, read, _) in SWITCHES.items():
        with contextlib.suppress(KeyError, RuntimeError):  # Not loaded, or set through a newer interface.
            states[name] = read(sys.modules[library])
    return states


def set_switch(name: str, state: Any) -> None:
    library, _, write = SWITCHES[name]
    write(importlib.import_module(library), state)


def set_torch_modes(modes: Mapping[str, Any]) -> None:
    """In a new process."""
    if modes:
        import torch

        torch.set_default_dtype(modes.get("torch's default dtype") or torch.float32)
        torch.set_grad_enabled("no_grad" not in modes)
        for kind, dtype in modes.get("autocast", {}).items():
            torch.set_autocast_enabled(kind, True)
            torch.set_autocast_dtype(kind, dtype)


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


def is_our_decorator(name: str, namespace: Mapping[str, Any]) -> bool:
    """Our decorators' arguments say where and how to run, which is never in a key."""
    module = getattr(namespace.get(name), "__module__", None)
    return name.rpartition(".")[2] in _OUR_DECORATORS or str(module).startswith("rank0util.")
