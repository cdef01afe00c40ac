"""Plain data as a JSON tree and a list of buffers.

None, booleans, strings, 64-bit integers and finite floats stand for themselves. Anything else is a list: the
name of its kind, then its fields, which are nodes again. Finished values are numbered, and `["same", n]`
repeats one, so what was one object stays one object. Rebuilding calls no constructor of the user's.
"""

import math
from collections.abc import Sequence
from typing import Any

from rank0util.codec.classes import Names
from rank0util.codec.kinds import BUILDERS, Bytes, ClassName, NotData, describe

__all__ = ["NotData", "flatten", "rebuild"]


def flatten(value: Any, names: Names) -> tuple[Any, list[memoryview]]:
    """The tree and its buffers. Raises `NotData` if any part of `value` is not data, or holds itself."""
    flattener = _Flattener(names)
    return flattener.visit(value), flattener.buffers


class _Flattener:
    def __init__(self, names: Names) -> None:
        self.buffers: list[memoryview] = []
        self._names = names
        self._finished: dict[int, tuple[int, Any]] = {}  # Holding the value keeps its id from being reused.
        self._unfinished: set[int] = set()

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
        if id(value) in self._finished:
            return ["same", self._finished[id(value)][0]]
        if id(value) in self._unfinished:
            raise NotData
        self._unfinished.add(id(value))
        kind, fields = describe(value, self._names)
        node = [kind, *map(self.visit, fields)]
        self._unfinished.remove(id(value))
        self._finished[id(value)] = len(self._finished), value
        return node


def rebuild(node: Any, buffers: Sequence[memoryview], names: Names) -> Any:
    return _rebuild(node, buffers, names, [])


def _rebuild(node: Any, buffers: Sequence[memoryview], names: Names, finished: list[Any]) -> Any:
    if type(node) is not list:
        return node
    kind, *fields = node
    if kind == "same":
        return finished[fields[0]]
    if kind == "buffer":
        return buffers[fields[0]]
    if kind == "class":
        return names.require(*fields)
    finished.append(BUILDERS[kind](*[_rebuild(field, buffers, names, finished) for field in fields]))
    return finished[-1]
