"""Values that are not plain data: one cloudpickle, with the bytes of arrays and tensors kept outside it.

Stored pickles name `_find`, `_globals_of`, `_set_attributes` and `tensors.assemble`: none may move or change
parameters.
"""

import functools
import io
import pickle
import sys
import types
import weakref
from collections.abc import Sequence
from typing import Any

from rank0util.base.errors import ComputeError
from rank0util.codec import faithful, tensors
from rank0util.codec.classes import HOME, MAIN, Names
from rank0util.codec.views import Views, view_of

_MOVED = {"rank0util.errors": "rank0util.base.errors"}
"""Modules that stored pickles know by an earlier name."""


def dump(value: Any, names: Names, views: Views) -> tuple[list[memoryview], list[Any]]:
    """The pickle followed by its buffers, and the objects in it."""
    import cloudpickle

    class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
        def reducer_override(self, target: Any) -> Any:
            objects.append(target)
            if type(target) is _Globals:
                return _globals_of, (target.module,)
            if id(target) in views:
                return view_of, views[id(target)]
            own = _reduce(target, names) or faithful.reduce(target)
            return own or _with_live_variables(target, super().reducer_override(target), names)

        if names.refer is not None:
            persistent_id = staticmethod(names.refer)

    objects: list[Any] = []
    stream = io.BytesIO()
    buffers: list[pickle.PickleBuffer] = []
    try:
        Pickler(stream, protocol=5, buffer_callback=buffers.append).dump(value)
    except pickle.PicklingError as error:
        if not isinstance(error.__cause__, RecursionError):
            raise
        raise ComputeError(
            "the result is nested too deeply to be stored and shared. Return a flatter one, such as a list "
            "of nodes that refer to each other by index."
        ) from None
    return [stream.getbuffer(), *(buffer.raw() for buffer in buffers)], objects


def load(buffers: Sequence[memoryview], names: Names) -> Any:
    class Unpickler(pickle.Unpickler):
        def find_class(self, module: str, name: str) -> Any:
            try:
                found = super().find_class(_MOVED.get(module, module), name)
            except (ImportError, AttributeError):
                return names.require(module, name)
            return functools.partial(found, names) if found in (_find, _globals_of) else found

        def persistent_load(self, number: int) -> Any:
            return names.referents[number]

    return Unpickler(io.BytesIO(buffers[0]), buffers=buffers[1:]).load()


def _reduce(target: Any, names: Names) -> Any:
    if isinstance(target, type | types.FunctionType) and target not in (_find, _globals_of):
        return _reduce_definition(target, names)
    if type(target) is weakref.ref and names.refer and names.refer(target()) is not None:
        return weakref.ref, (target(),)  # To an object that the reader has, and keeps alive.
    if type(target) is types.CellType:  # It is filled afterwards, since it may hold its own function.
        try:
            return types.CellType, (), (None, {"cell_contents": target.cell_contents})
        except ValueError:
            return types.CellType, ()
    return faithful.writable_mapping(target) or reduce_torch(target)


def reduce_torch(target: Any) -> Any:
    """As `__reduce__`, for a tensor or a script module, which comes back on the CPU. Else None."""
    torch = sys.modules.get("torch")
    if torch and isinstance(target, torch.jit.ScriptModule):  # It refuses to be pickled.
        saved = io.BytesIO()
        torch.jit.save(target, saved)
        return torch.jit.load, (io.BytesIO(saved.getvalue()), "cpu")
    if torch is None or not isinstance(target, torch.Tensor):
        return None
    if (fields := tensors.take_apart(target)) is not None:
        return tensors.assemble, fields, vars(target) or None, None, None, _set_attributes
    if target.device.type not in ("cpu", "meta"):
        moved = target.detach().cpu().requires_grad_(target.requires_grad)
        vars(moved).update(vars(target))
        return moved.__reduce_ex__(5)
    return None


def _reduce_definition(target: Any, names: Names) -> Any:
    """Refer to a script's class by name. cloudpickle would copy it, and a copy is another type."""
    import cloudpickle

    module, qualname = names.name(target)
    if module not in (HOME, MAIN):
        return None
    if names.find(module, qualname) is target:
        return _find, (module, qualname, None)
    if isinstance(target, type) and "<locals>" not in qualname:
        # An isolated child holds copies of the script's classes, but the reader may have the originals.
        return _find, (module, qualname, cloudpickle.dumps(target))
    return None


class _Globals:
    def __init__(self, module: str) -> None:
        self.module = module


def _with_live_variables(function: Any, reduced: Any, names: Names) -> Any:
    """cloudpickle gives a lambda or an inner function its own globals and cells, which later changes would
    miss."""
    if type(function) is not types.FunctionType or reduced is NotImplemented:
        return reduced
    make, (code, namespace, name, defaults, _), (state, slots), *rest = reduced
    module, slots = names.name(function)[0], {**slots, "__closure__": None}
    if any(function.__globals__ is each for each in names.namespaces(module)):
        namespace, slots["__globals__"] = _Globals(module), {}
    return make, (code, namespace, name, defaults, function.__closure__), (state, slots), *rest


def _globals_of(names: Names, module: str) -> dict[str, Any]:
    return names.namespaces(module)[0]


def _find(names: Names, module: str, qualname: str, copy: bytes | None) -> Any:
    if copy is None:
        return names.require(module, qualname)
    found = names.find(module, qualname)
    return found if isinstance(found, type) else pickle.loads(copy)


def _set_attributes(tensor: Any, attributes: dict[str, Any]) -> None:
    vars(tensor).update(attributes)
