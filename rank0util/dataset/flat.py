"""The usual item, a dict or a PyG graph of tensors, which is too small to repay a pickler's callbacks.

Its bytes are `MARK`, a pickle of Python's own types, and then the bytes of each tensor. The pickle holds the
encoded graph without its fields, if it is one, and a list of the fields.
"""

import copy
import copyreg
import math
import pickle
import sys
from collections.abc import Callable
from typing import Any

from rank0util.base.origins import class_names, per_class
from rank0util.codec import slots_of
from rank0util.dataset.raw import DTYPES, array_of, from_numpy, raw_tensor

MARK = b"F"
_SCALARS = {type(None), bool, int, float, str}
_GRAPH_CLASSES = {"torch_geometric Data", "torch_geometric BaseData"}
_GRAPH_ATTRIBUTES = "_edge_attr_cls", "_tensor_attr_cls", "_store", "_mapping", "_parent"
"""Those of a `Data` and then of its store, if nothing has been added to either."""
_PICKLING = {"__getstate__", "__setstate__", "__reduce__", "__reduce_ex__", "__copy__", "__new__"}


class FlatEncoder:
    def __init__(self, encode: Callable[[Any], bytes]) -> None:
        """`encode` takes any item."""
        self._encode = encode
        self._empty_graphs: dict[tuple[type, ...], bytes] = {}

    def encode(self, item: Any) -> bytes | None:
        """None if it holds anything but scalars and plain tensors, or one tensor twice."""
        if type(item) is dict:
            empty, fields = None, item
        elif type(item) in copyreg.dispatch_table:
            return None
        elif _is_graph(type(item)) and (*vars(item), *vars(store := item._store)) == _GRAPH_ATTRIBUTES:
            empty, fields = self._empty(item), store._mapping
        else:
            return None
        tensor = getattr(sys.modules.get("torch"), "Tensor", None)
        layout: list[tuple[str, str | None, Any]] = []
        memory = {}
        for name, value in fields.items():
            if type(name) is not str:
                return None
            if type(value) is tensor and id(value) not in memory and (raw := raw_tensor(value)):
                code, shape, memory[id(value)] = raw
                layout.append((name, code, shape))
            elif type(value) in _SCALARS:
                layout.append((name, None, value))
            else:
                return None
        return b"".join((MARK, pickle.dumps((empty, layout), 5), *memory.values()))

    def _empty(self, graph: Any) -> bytes:
        classes = type(graph), type(graph._store), graph._edge_attr_cls, graph._tensor_attr_cls
        if classes not in self._empty_graphs:
            (empty := copy.copy(graph))._store._mapping.clear()
            self._empty_graphs[classes] = self._encode(empty)
        return self._empty_graphs[classes]


def assembled(empty: Any, layout: list[tuple[str, str | None, Any]], memory: memoryview) -> Any:
    """`empty` is a dict or the decoded graph."""
    fields, start = empty if type(empty) is dict else empty._store._mapping, 0
    for name, code, value in layout:
        if code is not None:
            stop = start + math.prod(value) * DTYPES[code].itemsize
            value, start = from_numpy()(array_of(code, value, memory[start:stop])), stop
        fields[name] = value
    return empty


@per_class
def _is_graph(cls: type) -> bool:
    """Whether it is pickled as PyG 2's `Data` is."""
    names = class_names(cls)
    others = (base for base, name in zip(cls.__mro__[:-1], names, strict=False) if name not in _GRAPH_CLASSES)
    has_own_ways = slots_of(cls) or any(_PICKLING & vars(base).keys() for base in others)
    return set(names) >= _GRAPH_CLASSES and not has_own_ways
