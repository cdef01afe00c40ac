"""One item as bytes, and back.

The usual item is laid out by `flat`. Any other is a pickle in which arrays and tensors are their bare bytes.
Classes and functions stand in it as numbers: the `definitions` that they index go into the cache entry, where
the codec names them as it does for any result. Items of plain data have no definitions, and reading them can
call nothing but `_BUILDERS`.

Stored items name the functions in `_BUILDERS`: none may move or change its parameters.
"""

import io
import pickle
import sys
import types
from collections.abc import Callable, Sequence
from typing import Any

import cloudpickle
import numpy as np

from rank0util.codec import DecodeError, faithful, pickles, tensors
from rank0util.dataset import flat
from rank0util.dataset.raw import DTYPES, array_of, from_numpy, raw_array, raw_tensor

_BEFORE_BYTES = pickle.PROTO + b"\5" + pickle.BINBYTES8


def _array(code: str, shape: tuple[int, ...], data: bytes | bytearray) -> Any:
    return array_of(code, shape, data)


def _scalar(code: str, data: bytes) -> Any:
    return np.frombuffer(data, DTYPES[code])[0]


def _tensor(code: str, shape: tuple[int, ...], data: bytes | bytearray) -> Any:
    return from_numpy()(array_of(code, shape, data))


def _other_tensor(*fields: Any) -> Any:
    return tensors.assemble(*fields)


def _definition(number: int) -> Any:
    raise AssertionError("the reader looks definitions up itself")


_BUILDERS: dict[str, Any] = {
    builder.__name__: builder for builder in (_array, _scalar, _tensor, _other_tensor, _definition)
}


class ItemEncoder(cloudpickle.Pickler):  # type: ignore[misc]
    """Encodes the items of one part. `definitions` is empty for as long as all of them are plain data."""

    def __init__(self) -> None:
        self._pieces: list[Any] = []
        super().__init__(types.SimpleNamespace(write=self._pieces.append), protocol=5)
        self.definitions: list[Any] = []
        self._reducers: dict[type, Callable[[Any], Any] | None] = {}
        self._reduced: dict[int, Any] = dict.fromkeys(map(id, _BUILDERS.values()))
        self._flat = flat.FlatEncoder(self._pickled)

    def encode(self, item: Any) -> bytes:
        if type(item) is bytes:  # as `read_graphs` yields
            return b"".join((_BEFORE_BYTES, len(item).to_bytes(8, "little"), item, pickle.STOP))
        return self._flat.encode(item) or self._pickled(item)

    def _pickled(self, item: Any) -> bytes:
        try:
            self.dump(item)
            return b"".join(self._pieces)
        finally:
            self._pieces.clear()
            self.clear_memo()

    def reducer_override(self, target: Any) -> Any:
        """The pickler asks this about everything but Python's own numbers, strings and containers."""
        try:
            reducer = self._reducers[type(target)]
        except KeyError:
            reducer = self._reducers[type(target)] = self._reducer_for(type(target))
        return (reducer and reducer(target)) or NotImplemented

    def _reducer_for(self, cls: type) -> Callable[[Any], Any] | None:
        torch = sys.modules.get("torch")
        if torch and cls in (torch.Tensor, torch.nn.Parameter):
            return self._reduce_tensor if cls is torch.Tensor else self._reduce_other_tensor
        if cls is np.ndarray:
            return self._reduce_array
        if any(cls is dtype.type for dtype in DTYPES.values()):
            return lambda scalar: (_scalar, (scalar.dtype.char, scalar.tobytes()))
        if issubclass(cls, type) or cls is types.FunctionType:
            return self._reduce_definition
        if torch and issubclass(cls, torch.Tensor | torch.jit.ScriptModule):
            return self._reduce_object
        self._leave_plain_data()
        return faithful.reducer_for(cls)

    def _reduce_array(self, array: Any) -> Any:
        fields = raw_array(array) if array.flags.c_contiguous or not array.flags.f_contiguous else None
        if fields is None:
            self._leave_plain_data()
            return (array if array.flags.writeable else array.copy("K")).__reduce_ex__(5)
        return _array, fields

    def _reduce_tensor(self, tensor: Any) -> Any:
        if (raw := raw_tensor(tensor)) is None:
            return self._reduce_other_tensor(tensor)
        return _tensor, (*raw[:2], pickle.PickleBuffer(raw[2]))

    def _reduce_other_tensor(self, tensor: Any) -> Any:
        fields = None if tensor.__dict__ else tensors.take_apart(tensor)
        return self._reduce_object(tensor) if fields is None else (_other_tensor, fields)

    def _reduce_definition(self, target: Any) -> Any:
        if id(target) in self._reduced:
            return self._reduced[id(target)]
        self._leave_plain_data()
        if not isinstance(target, type) and "<" in target.__qualname__:  # A closure may hold the item's data.
            return super().reducer_override(target)
        self._reduced[id(target)] = _definition, (len(self.definitions),)
        self.definitions.append(target)
        return self._reduced[id(target)]

    def _reduce_object(self, target: Any) -> Any:
        self._leave_plain_data()
        return pickles.reduce_torch(target)

    def _leave_plain_data(self) -> None:
        """A class is no data to the codec, so the entry is then trusted only as far as a pickle is."""
        if not self.definitions:
            self.definitions.append(object)


class _ItemDecoder(pickle.Unpickler):
    definitions: Sequence[Any]

    def find_class(self, module: str, name: str) -> Any:
        if module == __name__:
            return self.definitions.__getitem__ if name == "_definition" else _BUILDERS[name]
        if not self.definitions:
            raise DecodeError(f"an item of plain data names {module}.{name}")
        return super().find_class(module, name)


def decode_item(data: bytes, definitions: Sequence[Any]) -> Any:
    """The item shares no memory with `data`, nor any of its arrays with another."""
    stream = io.BytesIO(data)
    stream.seek(is_flat := data.startswith(flat.MARK))
    decoder = _ItemDecoder(stream)
    decoder.definitions = definitions
    if not is_flat:
        return decoder.load()
    graph, layout = decoder.load()
    empty = decode_item(graph, definitions) if graph else {}
    return flat.assembled(empty, layout, memoryview(data)[stream.tell() :])
