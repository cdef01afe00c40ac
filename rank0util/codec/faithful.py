"""Pickling the objects whose own pickle loses data, and open files, which have none.

Stored pickles name `_molecule`, `_restore`, `_reopen`, `_closed_file` and `_part_of_mapping`: none may move
or change parameters.
"""

import copyreg
import importlib
import io
import mmap
import os
import pickle
import pkgutil
import sys
from collections.abc import Callable
from typing import Any

from rank0util.base.origins import class_names, is_library_class, per_class

LARGEST_COPY = 64 << 20
"""Of a memory map, in bytes."""


def reduce(value: Any) -> Any:
    """As `__reduce__`, or None if the object's own will do."""
    reducer = reducer_for(type(value))
    return reducer and reducer(value)


def left_out(value: Any, state: Any) -> dict[str, Any]:
    """The attributes that its pickled `state` lacks. A library's private ones are its caches."""
    cls, attributes = type(value), getattr(value, "__dict__", {})
    if state is attributes:
        return {}
    if not all(map(is_library_class, _picklers(cls))):
        kept = state if type(state) is dict else {}
        return {name: item for name, item in attributes.items() if kept.get(name, kept) is not item}
    if type(state) is not dict and "numpy ndarray" not in class_names(cls):
        return {}
    kept = state if type(state) is dict else {}
    return {
        name: item
        for name, item in attributes.items()
        if name not in kept and (name[:1] != "_" or not is_library_class(cls))
    }


def has_own_pickle(cls: type) -> bool:
    """Whether a class outside the standard library decides what its pickle holds."""
    return bool(_picklers(cls))


@per_class
def _picklers(cls: type) -> list[type]:
    bases = [base for base in cls.__mro__ if base.__module__.partition(".")[0] not in sys.stdlib_module_names]
    return [base for base in bases if vars(base).keys() & {"__getstate__", "__reduce__", "__reduce_ex__"}]


def molecule_bytes(molecule: Any) -> bytes:
    """RDKit's pickle has no properties, and coordinates in float32."""
    options = sys.modules["rdkit.Chem"].PropertyPickleOptions
    return bytes(molecule.ToBinary(options.AllProps | options.CoordsAsDouble))


@per_class
def reducer_for(cls: type) -> Callable[[Any], Any] | None:
    names = class_names(cls)
    if "rdkit Mol" in names:
        return lambda value: (
            _molecule,
            (cls, molecule_bytes(value)),
            (None, vars(value)),
            None,
            None,
            _restore,
        )
    if "pandas BaseBlockManager" in names:
        return _without_lazy_copies
    if where := next((_GLOBAL_GENERATORS[name] for name in names[:1] if name in _GLOBAL_GENERATORS), None):
        return lambda value: (
            (pkgutil.resolve_name, (where,)) if value is pkgutil.resolve_name(where) else None
        )
    if opener := next((_OPEN_FILES[name] for name in names if name in _OPEN_FILES), None):
        return opener
    is_special = issubclass(cls, type) or "torch Tensor" in names
    return _with_all_attributes if has_own_pickle(cls) and not is_special else None


def is_lazy_copy(block: Any) -> bool:
    """Whether a pandas block shares its memory with another only until one of them is written to."""
    pandas = sys.modules["pandas"]
    is_on = (
        int(pandas.__version__.partition(".")[0]) >= 3
        or getattr(pandas.options.mode, "copy_on_write", None) is True
    )
    return is_on and bool(block.refs.has_reference())


def _without_lazy_copies(columns: Any) -> Any:
    """Their reader would share the memory too, and not know that it must copy before it writes."""
    if not any(map(is_lazy_copy, columns.blocks)):
        return None
    copied = columns.copy(deep=False)
    for block in copied.blocks:
        block.values = block.values.copy()
    return copied.__reduce_ex__(5)


def _with_all_attributes(value: Any) -> Any:
    if type(value) in copyreg.dispatch_table:  # That may change after the class's first use.
        return None
    if not getattr(value, "__dict__", None) or isinstance(reduced := value.__reduce_ex__(5), str):
        return None
    make, arguments, state, items, pairs, setter = (*reduced, None, None, None, None)[:6]
    if setter is not None or not (extra := left_out(value, state)) or not _can_be_pickled(extra):
        return reduced  # Then it is a handle that was left out, perhaps with the flag that says it is open.
    return make, arguments, (state, extra), items, pairs, _restore


def _can_be_pickled(attributes: dict[str, Any]) -> bool:
    import cloudpickle

    try:
        cloudpickle.dumps(attributes, protocol=5, buffer_callback=lambda _: None)
    except (pickle.PicklingError, TypeError, ValueError, RuntimeError, AttributeError):
        return False
    return not any("numpy memmap" in class_names(type(item)) for item in attributes.values())


def set_state(value: Any, state: Any) -> None:
    """As unpickling does."""
    if hasattr(type(value), "__setstate__"):
        value.__setstate__(state)
        return
    attributes, slots = state if type(state) is tuple else (state, None)
    for name, item in {**(attributes or {}), **(slots or {})}.items():
        object.__setattr__(value, name, item)


def _restore(value: Any, both: tuple[Any, dict[str, Any]]) -> None:
    if both[0] is not None:
        set_state(value, both[0])
    vars(value).update(both[1])


def _molecule(cls: type, binary: bytes) -> Any:
    molecule = importlib.import_module("rdkit.Chem").Mol(binary)
    return molecule if cls is type(molecule) else cls(molecule)


def _reopen(module: str, name: str, path: str, options: dict[str, Any], within: Any = None) -> Any:
    """`within` is a place in the file: the name of a member, or a position."""
    opened = getattr(importlib.import_module(module), name)(path, **options)
    if isinstance(within, int):
        opened.seek(within)
    return opened[within] if isinstance(within, str) else opened


def _plain_file(file: Any) -> Any:
    if type(getattr(file, "name", None)) is not str:
        return None
    if file.closed:
        return _closed_file, (file.name, file.mode)
    if getattr(file, "mode", "") not in ("r", "rb", "rt"):
        return None
    text = {"encoding": file.encoding, "errors": file.errors} if isinstance(file, io.TextIOBase) else {}
    return _reopen, ("io", "open", os.path.abspath(file.name), {"mode": file.mode, **text}, file.tell())


def _closed_file(name: str, mode: str) -> Any:
    with open(name, mode, opener=lambda *_: os.open(os.devnull, os.O_RDWR)) as file:
        return file


def _hdf5(item: Any) -> Any:
    if not (item.id.valid and item.file.mode == "r" and os.path.isfile(path := item.file.filename)):
        return None
    member = None if "h5py File" in class_names(type(item)) else item.name
    return _reopen, ("h5py", "File", os.path.abspath(path), {}, member)


def _lmdb(environment: Any) -> Any:
    options = {name: environment.flags()[name] for name in ("subdir", "readonly", "lock", "readahead")}
    path = os.path.abspath(environment.path())
    return (_reopen, ("lmdb", "open", path, options)) if options["readonly"] else None


def _mapped_array(array: Any) -> Any:
    """A large one that is the whole of its mapping. Others go by value, and so outlive their file."""
    return _mapping(array, "r") if array.mode == "r" and array.nbytes > LARGEST_COPY else None


def writable_mapping(array: Any) -> Any:
    """As `reduce`, for a result through which the caller may go on to write a file."""
    if "numpy memmap" not in class_names(type(array)) or array.mode not in ("r+", "w+") or not array.size:
        return None
    whole = array
    while type(whole.base) is type(array):
        whole = whole.base
    if (reduced := _mapping(whole, "r+")) is None or whole is array:
        return reduced
    return _part_of_mapping, (
        whole,
        array.shape,
        array.dtype,
        array.ctypes.data - whole.ctypes.data,
        array.strides,
    )


def _mapping(array: Any, mode: str) -> Any:
    if not isinstance(array.base, mmap.mmap) or not os.path.isfile(array.filename or ""):
        return None
    options = {"dtype": array.dtype, "mode": mode, "offset": array.offset, "shape": array.shape}
    options["order"] = "C" if array.flags.c_contiguous else "F"
    return _reopen, ("numpy", "memmap", str(array.filename), options)


def _part_of_mapping(whole: Any, shape: Any, dtype: Any, start: int, strides: Any) -> Any:
    part = importlib.import_module("numpy").ndarray.__new__(type(whole), shape, dtype, whole, start, strides)
    part.__array_finalize__(whole)
    return part


_OPEN_FILES: dict[str, Callable[[Any], Any]] = {
    **dict.fromkeys(("_io BufferedReader", "_io BufferedWriter", "_io TextIOWrapper"), _plain_file),
    "h5py HLObject": _hdf5,
    "builtins Environment": _lmdb,
    "numpy memmap": _mapped_array,
}
_GLOBAL_GENERATORS = {
    "numpy RandomState": "numpy.random.mtrand:_rand",
    "torch Generator": "torch:default_generator",
    "random Random": "random:_inst",
}
"""A scipy distribution, for one, holds numpy's. A copy would draw the same numbers under every seed."""
