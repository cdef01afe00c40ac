"""What a child is sent: the work, and the state that its key describes.

The script's functions and globals go by value. The user's other modules are imported afresh there, so the
child walks the same variables as the parent, asks for those that differ, and fails unless all are then equal.
"""

import contextlib
import functools
import importlib
import inspect
import io
import multiprocessing
import pickle
import sys
import types
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from rank0util.base.errors import ComputeError
from rank0util.base.origins import SCRIPT_NAMES
from rank0util.state import Invocation, shapes
from rank0util.state.changes import WAYS
from rank0util.state.introspection import closure_values, set_torch_modes, torch_modes
from rank0util.state.shapes import Shape, shape_of
from rank0util.state.source import bytecode_of
from rank0util.state.variables import ABSENT, Variable
from rank0util.state.walk import CodeByName, Walk

_Address = tuple[str, str, str]
"""Of a variable: its module, its class or function or "", and its name."""


class Job:
    """`work` takes one task, and makes `call`. `device` is for a child that can see no other.

    A `lean` one is our own scan, which uses nothing of the user's. `sender` is for messages.
    """

    def __init__(
        self,
        work: Callable[[Any], Any],
        call: Invocation,
        sender: str,
        device: str | None = None,
        *,
        lean: bool = False,
    ) -> None:
        self._sender, self._device, self._home = sender, device, call.function
        self._variables: dict[_Address, Variable] = {}
        imported: Sequence[str] = ()
        with self._sent_by_value():
            if not lean:
                reached = call.reach(skim=True)
                imported, self._variables = (
                    sorted(reached.imported),
                    dict(_addressed(reached.variables, call.ignored)),
                )
            digests = {
                address: _token(address[2], variable.now()) for address, variable in self._variables.items()
            }
            settings = {} if lean else torch_modes(), multiprocessing.get_start_method(allow_none=True)
            self.pickled = self._dumps(
                (sender, settings, call.function, imported, digests, work), "one of them"
            )

    def values_of(self, addresses: Sequence[_Address]) -> bytes:
        """Where one holds the object of another variable, which the child has, that is only named."""
        same = {
            id(value): address
            for address, variable in self._variables.items()
            if address not in addresses and shape_of(type(value := variable.now())) is not Shape.VALUE
        }
        with self._sent_by_value():
            return pickle.dumps([self._dumps(self._variables[at].now(), _name(at), same) for at in addresses])

    def _dumps(self, value: object, what: str, same: Mapping[int, _Address] | None = None) -> bytes:
        from rank0util.processes.relocation import RelocatingPickler

        pickler = RelocatingPickler(file := io.BytesIO(), self._device, same or {}, _value_at)
        try:
            pickler.dump(value)
        except (pickle.PicklingError, TypeError, RuntimeError) as error:
            raise ComputeError(
                f"{self._sender} sends the function, its arguments and the globals that it uses to a new "
                f"process, and {what} cannot be pickled ({error}). Create that object inside the function."
            ) from error
        return file.getvalue()

    @contextlib.contextmanager
    def _sent_by_value(self) -> Iterator[None]:
        """Copy what is needed from the function's module, if the child could not import that."""
        import cloudpickle

        with contextlib.ExitStack() as afterwards:
            # Under multiprocessing's spawn the script is __mp_main__, which cloudpickle takes for a library.
            for name in "__mp_main__", getattr(self._home, "__module__", None) or "__main__":
                finders = [finder for finder in sys.meta_path if hasattr(finder, "find_spec")]
                if _is_imported(name, ()) and not any(
                    each.find_spec(name.partition(".")[0], None) for each in finders
                ):
                    cloudpickle.register_pickle_by_value(sys.modules[name])
                    afterwards.callback(cloudpickle.unregister_pickle_by_value, sys.modules[name])
            yield


def load_job(pickled: bytes, ask: Callable[[list[_Address]], bytes]) -> Any:
    """In the child: the work, once the state is the parent's. `ask` gets the values of some variables."""
    sender, (modes, start_method), home, imported, digests, work = pickle.loads(pickled)
    del pickled
    set_torch_modes(modes)
    multiprocessing.set_start_method(start_method, force=True)
    if getattr(home, "__module__", None) in SCRIPT_NAMES:
        # A pool of workers inside the function finds the script's helpers by name.
        script = sys.modules["__mp_main__"] = sys.modules["__main__"]
        vars(script).update(getattr(home, "__globals__", {}), __name__="__main__", __spec__=None)
    for module in imported:
        with contextlib.suppress(Exception):  # The work will meet this too, if it needs the module.
            importlib.import_module(module)

    def differing() -> list[_Address]:
        # A module is not loaded if all that the work needs of it was copied.
        return [at for at in digests if at[0] in sys.modules and _token(at[2], _value_at(at)) != digests[at]]

    settled: set[_Address] = set()
    while wanted := [address for address in differing() if address not in settled]:
        settled.update(wanted)
        for address, value in zip(wanted, map(pickle.loads, pickle.loads(ask(wanted))), strict=True):
            own = _variable_at(address)
            if (new := _made_like(own.now(), value, set())) is not own.now():
                own.assign(new)
    for address in differing():
        raise ComputeError(
            f"{sender} starts a process in which {_name(address)} cannot be made as this process has it. If "
            "its file was edited after this process imported it, restart. Otherwise pass the value as an "
            "argument."
        )
    return work


def _addressed(
    variables: Mapping[str, Variable], ignored: Sequence[str]
) -> Iterator[tuple[_Address, Variable]]:
    for label, variable in variables.items():
        holder, value, defaults = variable.holder, variable.value, []
        if label.startswith("function ") and "<" not in value.__qualname__:  # Its file may have been edited.
            owner, _, name = value.__qualname__.rpartition(".")
            address = value.__module__, owner, name
            defaults = [(value.__module__, value.__qualname__, f"__{kind}defaults__") for kind in ("", "kw")]
        elif type(holder) is dict:
            address = str(holder.get("__name__")), "", variable.name
        elif issubclass(type(holder), type | types.FunctionType):
            address = holder.__module__, holder.__qualname__, variable.name
        else:
            continue
        if _is_imported(address[0], SCRIPT_NAMES) and "<" not in address[1] and label not in ignored:
            with contextlib.suppress(AttributeError):
                yield from ((each, _variable_at(each)) for each in (address, *defaults))


def _variable_at(address: _Address) -> Variable:
    module, owner, name = address
    holder: Any = functools.reduce(getattr, filter(None, owner.split(".")), importlib.import_module(module))
    if name.endswith("defaults__"):
        holder = inspect.unwrap(getattr(holder, "__func__", holder))
    return Variable(None, holder if owner else vars(holder), name)


def _value_at(address: _Address) -> Any:
    with contextlib.suppress(AttributeError):
        return _variable_at(address).now()
    return ABSENT


def _made_like(own: Any, wanted: Any, seen: set[int]) -> Any:
    """`own`, changed in place as far as that goes, since other variables and defaults may hold it too."""
    cls = type(own)
    if id(own) in seen or _token("", own) == _token("", wanted):
        return own
    if cls is tuple and type(wanted) is tuple and len(own) == len(wanted):
        return tuple(_made_like(*pair, seen) for pair in zip(own, wanted, strict=True))
    if (
        cls is not type(wanted)
        or shape_of(cls) is not Shape.OPEN
        or cls in shapes.HOLDERS
        or issubclass(cls, tuple | frozenset)
    ):
        return wanted
    seen.add(id(own))
    before, attributes = shapes.attributes_of(own), shapes.attributes_of(wanted)
    for name in {**before, **attributes}:
        WAYS["attribute"](own, name, _made_like(before.get(name, ABSENT), attributes.get(name, ABSENT), seen))
    if (items := shapes.items_of(wanted)) is not None:
        had = shapes.items_of(own)
        if type(items) is dict:
            items = {name: _made_like(had.get(name, ABSENT), item, seen) for name, item in items.items()}
        WAYS["items"](own, None, items)
    return own


class _CodeByBytecode(CodeByName):
    """Both processes are the same Python. Classes count by name, since their members are variables too."""

    def token(self, definition: Any) -> bytes:
        if type(definition) is not types.FunctionType or "__rank0__" in vars(definition):
            return super().token(definition)
        held = {name: item for name, item in closure_values(definition).items() if name != "__class__"}
        return self.walk.token([bytecode_of(definition.__code__), held])

    walk: Walk


def _token(name: str, value: Any) -> bytes:
    code = _CodeByBytecode()
    code.walk = Walk(code)
    return code.walk.named(name, value)


def _name(address: _Address) -> str:
    return ".".join(filter(None, address))


def _is_imported(module: str, scripts: Sequence[str]) -> bool:
    """By the child, as against copied to it."""
    from cloudpickle.cloudpickle import list_registry_pickle_by_value

    return module in sys.modules and sys.modules[module].__name__ not in (
        *scripts,
        *list_registry_pickle_by_value(),
    )
