"""One change to an object that existed before the work, and making it again, in place, or taking it back."""

import array
import collections
import contextlib
import contextvars
import gc
import operator
import sys
import threading
import types
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from rank0util.base.origins import class_names, per_class
from rank0util.codec import faithful, slots_of
from rank0util.state import shapes, tables
from rank0util.state.shapes import elements_of
from rank0util.state.variables import ABSENT


class Change(NamedTuple):
    how: str
    """A key of `WAYS`, or "assign" for a variable."""
    target: Any
    """What the snapshot has seen of the object, or the variable's label."""
    label: str
    new: Any
    """`ABSENT` if it was deleted, or is the target's own content."""
    old: Any
    name: Any = None
    """Of the attribute or item. For a random generator's content, its earlier token; for a table's, the
    columns that did not move."""

    @property
    def is_of_content(self) -> bool:
        return self.how in ("write", "replace", "restore")

    def payload(self) -> Any:
        """What repeats the change."""
        if not self.is_of_content:
            return self.new
        return state_of(self.target.value) if self.how == "restore" else elements_of(self.target.value)

    def take_back(self) -> None:
        is_of_table = self.how == "restore" and type(self.name) is list
        name = [pair[::-1] for pair in self.name] if is_of_table else self.name
        WAYS[self.how](self.target.value, name, self.old)


def memory_of(value: Any) -> object:
    """What changes when a tensor is given other memory, which its views then do not share.

    Of a generator, whose state cannot be read, it is what changes when it goes on.
    """
    if type(value) is types.GeneratorType and (frame := value.gi_frame) is not None:
        held = gc.get_referents(value, frame)
        iterators = [it for it in held if type(it).__module__ == "builtins" and isinstance(it, Iterator)]
        return frame.f_lasti, list(map(id, held)), list(map(operator.length_hint, iterators))
    if tables.is_table(value):
        return tables.columns_of(value)
    with contextlib.suppress(AttributeError, RuntimeError, ValueError):
        return value.data_ptr(), value.shape, value.stride(), value.dtype
    return None


class _Sealed(NamedTuple):
    read: Callable[[Any], Any]
    write: Callable[[Any, Any], object]


def _pickled_state(value: Any) -> Any:
    state = value.__reduce_ex__(4)[2]
    return state, faithful.left_out(value, state)


def _set_pickled_state(value: Any, both: Any) -> None:
    if not hasattr(type(value), "__setstate__"):
        getattr(value, "__dict__", {}).clear()
    faithful.set_state(value, both[0])
    getattr(value, "__dict__", {}).update(both[1])
    if tables.is_table(value):
        vars(value).get("_item_cache", {}).clear()


def _fill_buffer(value: Any, raw: bytes) -> None:
    value[:] = array.array(value.typecode, raw) if isinstance(value, array.array) else raw


def _load_molecule(molecule: Any, binary: bytes) -> None:
    """Its constructor gives it a new C++ object, which is found before the old."""
    base: Any = next(base for base in type(molecule).__mro__ if base.__module__.startswith("rdkit"))
    base.__init__(molecule, sys.modules["rdkit.Chem"].Mol(binary))


_SEALED = {
    "numpy Generator": _Sealed(
        lambda it: _pickled_state(it.bit_generator),
        lambda it, state: _set_pickled_state(it.bit_generator, state),
    ),
    "torch Generator": _Sealed(lambda it: it.get_state(), lambda it, state: it.set_state(state.clone())),
    "rdkit Mol": _Sealed(faithful.molecule_bytes, _load_molecule),
    **dict.fromkeys(("builtins bytearray", "array array"), _Sealed(bytes, _fill_buffer)),
    **dict.fromkeys(
        ("_io BufferedReader", "_io TextIOWrapper", "_io FileIO"),
        _Sealed(lambda file: file.tell(), lambda file, position: file.seek(position)),
    ),
}
_GENERATORS = {
    "numpy Generator",
    "numpy BitGenerator",
    "numpy RandomState",
    "torch Generator",
    "random Random",
}


@per_class
def _sealed(cls: type) -> _Sealed | None:
    names = class_names(cls)
    if row := next((_SEALED[name] for name in names if name in _SEALED), None):
        return row
    has_state = hasattr(cls, "__setstate__") or shapes.is_made_in_python(cls)
    return _Sealed(_pickled_state, _set_pickled_state) if has_state and cls is not threading.Event else None


def is_generator(value: Any) -> bool:
    return not _GENERATORS.isdisjoint(class_names(type(value)))


def can_be_restored(value: Any) -> bool:
    return _sealed(type(value)) is not None


def state_of(value: Any) -> Any:
    if (sealed := _sealed(type(value))) is None:
        raise TypeError(f"this {type(value).__name__} cannot be changed in place")
    return sealed.read(value)


def _restore(target: Any, unmoved: Any, state: Any) -> None:
    sealed = _sealed(type(target))
    assert sealed is not None
    with tables.keeping_memory(target, unmoved) if type(unmoved) is list else contextlib.nullcontext():
        sealed.write(target, state)


def _write(target: Any, _: Any, elements: Any) -> None:
    np = sys.modules["numpy"]
    if isinstance(target, np.ndarray):
        if (target.shape, target.dtype) != (elements.shape, elements.dtype):
            target.resize(elements.nbytes // target.itemsize, refcheck=False)
            target.dtype, target.shape = elements.dtype, elements.shape
        if is_locked := not target.flags.writeable:
            target.setflags(write=True)
        np.copyto(elements_of(target), elements)
        if is_locked:
            target.setflags(write=False)
    elif target.shape != elements.shape or target.dtype != elements.dtype:
        _replace(target, None, elements)
    else:
        torch = sys.modules["torch"]
        with torch.inference_mode(target.is_inference()), torch.no_grad():
            target.copy_(elements)


def _replace(target: Any, _: Any, elements: Any) -> None:
    target.data = elements.to(target.device)


def _set_attribute(target: Any, name: str, new: Any) -> None:
    if type(target) is contextvars.ContextVar:
        target.set(new)
    elif new is ABSENT:
        with contextlib.suppress(AttributeError):
            (delattr if type(target) is threading.local else object.__delattr__)(target, name)
    elif type(target) is threading.local or "torch ScriptModule" in class_names(type(target)):
        setattr(target, name, new)
    elif (
        name in ("grad", "requires_grad", "_backward_hooks")
        and shapes.shape_of(type(target)) is shapes.Shape.ARRAY
    ):
        setattr(target, name, new.to(target.device) if hasattr(new, "to") else new)
    elif type(target).__dictoffset__ and name not in slots_of(type(target)):
        _set_item(object.__getattribute__(target, "__dict__"), name, new)
    else:
        object.__setattr__(target, name, new)


def _base(target: Any) -> Any:
    """The standard container that it is. A subclass's own methods have run in the work already."""
    return next(
        base
        for base in (collections.OrderedDict, dict, list, set, collections.deque)
        if isinstance(target, base)
    )


def _set_item(target: Any, name: Any, new: Any) -> None:
    base = _base(target)
    if new is not ABSENT:
        old: Any = dict.get(target, name)
        if (
            "torch Tensor" in class_names(type(old))
            and "torch Tensor" in class_names(type(new))
            and not old.is_meta
        ):
            new.data = new.data.to(old.device)  # A buffer of a model on this rank's GPU stays there.
        base.__setitem__(target, name, new)
    elif dict.__contains__(target, name):
        base.__delitem__(target, name)


def _set_items(target: Any, _: Any, items: Any) -> None:
    if shapes.shape_of(type(target)) is shapes.Shape.ARRAY:
        for index, item in zip(sys.modules["numpy"].ndindex(target.shape), items, strict=True):
            target[index] = item
        return
    (base := _base(target)).clear(target)
    if type(items) is dict:
        for name, item in items.items():
            base.__setitem__(target, name, item)
    else:
        (base.update if base is set else base.extend)(target, items)


def _set_order(target: Any, _: Any, names: list[Any]) -> None:
    base = _base(target)
    for name in names:
        if dict.__contains__(target, name):
            base.__setitem__(target, name, base.pop(target, name))


WAYS: dict[str, Callable[[Any, Any, Any], object]] = {
    "attribute": _set_attribute,
    "item": _set_item,
    "items": _set_items,
    "order": _set_order,
    "write": _write,
    "replace": _replace,
    "restore": _restore,
    "flag": lambda target, _, is_writable: target.setflags(write=is_writable),
    "class": lambda target, _, cls: object.__setattr__(target, "__class__", cls),
}
"""Each is given the object, the name of what changes in it, and the payload."""
