"""Plain data as a JSON tree and a list of buffers.

None, booleans, strings, 64-bit integers and finite floats stand for themselves. Anything else is a list: the
name of its kind, then its fields, which are nodes again. Finished values are numbered, and `["same", n]`
repeats one, so what was one object stays one object. Rebuilding calls no constructor of the user's.
`["like", n, ...]` is a dataclass with the class and attribute names of value n, and lists only its values.
`["reference", n]` is an object that the reader has.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from rank0util.codec.classes import Names
from rank0util.codec.kinds import BUILDERS, Bytes, ClassName, NotData, attributes_of, describe, maker_like
from rank0util.codec.views import Views

__all__ = ["NotData", "flatten", "rebuild"]

_DEEPEST = 100
"""Reading a tree takes several frames of the stack for each level. Reading a pickle takes none."""


def flatten(value: Any, names: Names, views: Views) -> tuple[Any, list[memoryview], list[Any]]:
    """The tree, its buffers, and the objects in it.

    Raises `NotData` if a part is not data, holds itself or lies too deep.
    """
    flattener = _Flattener(names, views)
    return flattener.visit(value), flattener.buffers, [item for _, item in flattener._finished.values()]


class _Flattener:
    def __init__(self, names: Names, views: Views) -> None:
        self.buffers: list[memoryview] = []
        self._names, self._views = names, views
        self._finished: dict[int, tuple[int, Any]] = {}  # Holding the value keeps its id from being reused.
        self._unfinished: set[int] = set()
        self._models: dict[type, tuple[int, list[str]]] = {}
        """For each dataclass, the number and the attribute names of its first instance."""

    def visit(self, value: Any) -> Any:
        cls = type(value)
        if (
            value is None
            or cls is str
            or cls is bool
            or (cls is float and math.isfinite(value))
            or (cls is int and value.bit_length() < 64)
        ):
            return value
        if cls is Bytes:
            self.buffers.append(value.view)
            return ["buffer", len(self.buffers) - 1]
        if cls is ClassName:
            return ["class", value.module, value.qualname]
        if self._names.refer and (number := self._names.refer(value)) is not None:
            return ["reference", number]
        if id(value) in self._finished:
            return ["same", self._finished[id(value)][0]]
        if id(value) in self._unfinished or len(self._unfinished) > _DEEPEST:
            raise NotData
        self._unfinished.add(id(value))
        model = self._models.get(cls)
        if model is not None and list(attributes := attributes_of(value)) == model[1]:
            node = ["like", model[0], *map(self.visit, attributes.values())]
        elif id(value) in self._views:
            node = ["view", *map(self.visit, self._views[id(value)])]
        else:
            kind, fields = describe(value, self._names)
            node = [kind, *map(self.visit, fields)]
            if kind == "dataclass":
                self._models[cls] = len(self._finished), list(attributes_of(value))
        self._unfinished.remove(id(value))
        self._finished[id(value)] = len(self._finished), value
        return node


def rebuild(node: Any, buffers: Sequence[memoryview], names: Names) -> Any:
    return _Builder(buffers, names).build(node) if type(node) is list else node


class _Builder:
    def __init__(self, buffers: Sequence[memoryview], names: Names) -> None:
        self._buffers, self._names = buffers, names
        self._finished: list[Any] = []
        self._makers: dict[int, Callable[[Iterable[Any]], Any]] = {}

    def build(self, node: list[Any]) -> Any:
        kind = node[0]
        if kind == "same":
            return self._finished[node[1]]
        if kind == "reference":
            return self._names.referents[node[1]]
        if kind == "buffer":
            return self._buffers[node[1]]
        if kind == "class":
            return self._names.require(*node[1:])
        fields = [self.build(field) if type(field) is list else field for field in node[1:]]
        if kind == "like":
            model = fields.pop(0)
            if model not in self._makers:
                self._makers[model] = maker_like(self._finished[model])
            value = self._makers[model](fields)
        else:
            value = BUILDERS[kind](*fields)
        self._finished.append(value)
        return value
