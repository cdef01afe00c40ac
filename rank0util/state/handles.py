"""Handles that are opened on first use, and that no other process can be given.

Such a handle stays in its process, and so does the flag that says it is open.
"""

import dis
import types
from collections.abc import Collection, Iterable
from typing import Any

from rank0util.base.origins import class_names, per_class
from rank0util.codec import faithful
from rank0util.state import shapes
from rank0util.state.changes import Change
from rank0util.state.references import code_of, stored_names, touched_attributes
from rank0util.state.shapes import Shape, shape_of
from rank0util.state.snapshot import Snapshot
from rank0util.state.source import nested_code

_ACCESSORS = ("__getitem__", "__getitems__", "__iter__", "__len__", "__call__", "get")
_FLAGS = (bool, int, type(None))


def without_first_use(
    changes: list[Change], snapshot: Snapshot, helpers: Iterable[types.FunctionType], root: Any = None
) -> list[Change]:
    """The changes that another process will not make by itself, when it first uses the object or a helper.

    No first use sets a field that the decorated function, `root`, names itself.
    """
    named = {
        name
        for code in filter(None, [code_of(root)])
        for inner in nested_code(code)
        for name in inner.co_names
    }
    groups: dict[object, list[Change]] = {}
    lazy = [names for helper in helpers if (names := _lazy_globals(helper.__code__))]
    for change in changes:
        if not named.isdisjoint(change.label.split(".")[1:2]):
            continue
        if (group := _owner(change, snapshot) or _helper(change, snapshot, lazy)) is not None:
            groups.setdefault(group, []).append(change)
    dropped = set[int]()
    for kind, members in groups.items():
        holders = {id(change.target) for change in members if holds_handle(change.new, snapshot.ids)}
        members = [change for change in members if _goes_with_handle(change, kind, holders, snapshot)]
        others = [change for change in members if not holds_handle(change.new, snapshot.ids)]
        if len(others) < len(members) and (type(kind) is int or all(type(c.new) in _FLAGS for c in others)):
            dropped.update(map(id, members))
    return [change for change in changes if id(change) not in dropped]


def _goes_with_handle(change: Change, owner: object, holders: set[int], snapshot: Snapshot) -> bool:
    """Deeper inside the owner, only the handle and its flags do. The rest may be what the work has fitted."""
    if change.how == "assign" or id(change.target.value) == owner or holds_handle(change.new, snapshot.ids):
        return True
    return change.target.cls is set or (id(change.target) in holders and type(change.new) in _FLAGS)


def holds_handle(value: Any, known: Collection[int]) -> bool:
    pending, seen = [value], set()
    while pending:
        cls = type(value := pending.pop())
        if id(value) in known or id(value) in seen or shape_of(cls) is Shape.VALUE:
            continue
        seen.add(id(value))
        if shape_of(cls) is Shape.OPEN:
            items = shapes.items_of(value) or []
            pending += [
                *shapes.attributes_of(value).values(),
                *(items.values() if type(items) is dict else items),
            ]
        elif _cannot_be_sent(value):
            return True
    return False


def _cannot_be_sent(value: Any) -> bool:
    names = class_names(type(value))
    if shape_of(type(value)) is Shape.ARRAY:
        return "numpy memmap" in names and value.nbytes > faithful.LARGEST_COPY and not faithful.reduce(value)
    try:
        faithful.reduce(value) or value.__reduce_ex__(4)
    except Exception:
        return True
    return "numpy NpzFile" in names


def _owner(change: Change, snapshot: Snapshot) -> int | None:
    """The id of the nearest object whose accessors make such a change."""
    if change.how == "assign":
        return None
    name, is_inside = (change.name, False) if change.how == "attribute" else (None, True)
    for seen in change.target.ancestry():
        holder = seen.value
        if name is not None:
            assigned, mentioned = _touched_by_accessors(type(holder))
            is_private = name.startswith("_") or holds_handle(change.new, snapshot.ids)
            if name in mentioned and is_private if is_inside else name in assigned:
                return id(holder)
        name, is_inside = seen.step[1:] if type(seen.step) is str and seen.step[0] == "." else None, True
    # A field that is a variable of its own, such as `self._files`.
    owner, _, name = str(seen.step).rpartition(".")
    holder = snapshot.variables[owner].value if owner in snapshot.variables else None
    return id(holder) if name.startswith("_") and name in _touched_by_accessors(type(holder))[1] else None


@per_class
def _touched_by_accessors(cls: type) -> tuple[set[str], set[str]]:
    """The attributes that its accessors and properties assign, and those that they name, with their
    helpers."""
    members = {name: member for base in reversed(cls.__mro__) for name, member in vars(base).items()}
    accessors = [
        member for name, member in members.items() if name in _ACCESSORS or isinstance(member, property)
    ]
    assigned, mentioned = touched_attributes(cls, filter(None, map(code_of, accessors)))
    return assigned | shapes.cached_properties(cls), mentioned


def _helper(change: Change, snapshot: Snapshot, lazy: list[frozenset[str]]) -> frozenset[str] | None:
    name = snapshot.variables[change.target].name if change.how == "assign" else None
    return next((names for names in lazy if name in names), None)


def _lazy_globals(code: types.CodeType) -> frozenset[str]:
    """Those that it assigns, if it also looks at one of them, and branches."""
    assigned = frozenset(stored_names(code, "STORE_GLOBAL"))
    branches = (
        any(step.opname.startswith("POP_JUMP") for step in dis.get_instructions(code)) if assigned else False
    )
    return (
        assigned if branches and not assigned.isdisjoint(stored_names(code, "LOAD_GLOBAL")) else frozenset()
    )
