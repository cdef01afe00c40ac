"""Everything that a call can reach, as it was before the work, and what has changed since."""

import collections
import contextlib
import contextvars
import copy
import operator
import sys
import threading
import types
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Any

from rank0util.base.origins import class_names, is_library_class
from rank0util.base.patches import unpatched
from rank0util.codec.views import view_of
from rank0util.state import shapes, tables
from rank0util.state.changes import Change, can_be_restored, is_generator, memory_of, state_of
from rank0util.state.identities import is_database_file
from rank0util.state.shapes import Shape, elements_of, shape_of
from rank0util.state.tokens import NUMBER_KINDS, SCALARS, fingerprint
from rank0util.state.variables import ABSENT, Variable
from rank0util.state.walk import COPIED_BY_WRAPS, Walk, digest_of, is_for_writing

Step = str | int | list[Any]
""".name" for an attribute, "[name" for an item with that text as its key, an item's position, or the place
of a view, as `view_of` takes it."""
_INNER = {"_modules", "_buffers", "_parameters", "_content", "_val", "_store", "_mapping"}
"""Where libraries keep the fields that their users see as the object's own."""
_READ_ONLY = shapes.HOLDERS.keys() - {contextvars.ContextVar, threading.local}
_CONTAINER_MODULES = ("builtins", "collections", "types", "argparse")
_ATOMS = frozenset({*SCALARS, str})
_NOTES = ("_dynamo_", "_is_torch_compile", "__slotnames__", *COPIED_BY_WRAPS)


class Seen:
    """One object. Its path is that of its `parent` and then `step`; without a parent, `step` is a label."""

    __slots__ = (
        "attributes",
        "cls",
        "content",
        "is_writable",
        "items",
        "kept",
        "memory",
        "parent",
        "read",
        "step",
        "value",
    )

    def __init__(self, value: Any, parent: "Seen | None", step: Step | None) -> None:
        self.value, self.cls, self.parent, self.step = value, type(value), parent, step
        self.attributes: dict[str, Any] | None = None
        self.items: Any = None
        self.content: Any = None
        self.read: Callable[[Any], Any] = _token_of
        """Gives its `content`."""
        self.memory: Any = None
        self.kept: Any = None
        self.is_writable: bool | None = None

    def ancestry(self) -> Iterator["Seen"]:
        seen: Seen | None = self
        while seen is not None:
            yield seen
            seen = seen.parent

    @property
    def has_path(self) -> bool:
        """A set's members and a dict's keys have none that would hold in another process."""
        return all(seen.step is not None for seen in self.ancestry())

    def label(self, *further: Step) -> str:
        """As the user would write it, in `key` too."""
        first, *steps = [seen.step for seen in self.ancestry()][::-1] + list(further)
        names = [f"[{step}]" if type(step) is not str else f".{step[1:]}" for step in steps]
        return str(first) + "".join(name for name in names if name[1:] not in _INNER).replace(
            "._hparams", ".hparams"
        )


class Snapshot:
    """`ignored` are the labels of what `key` leaves out.

    Up to `keep_bytes` of arrays are copied, to take changes back.
    """

    def __init__(
        self, variables: Mapping[str, Variable], ignored: Collection[str] = (), keep_bytes: float = 0
    ):
        self._seen: dict[int, Any] = {}
        """By id. Until it is asked for, an array of numbers is only the arguments of `_seen_array`: a dataset
        may have a million, and a `Seen` for each costs more than hashing it."""
        self.variables, self.ids = variables, self._seen.keys()
        self._ignored, self._room = set(ignored), keep_bytes
        self._namespaces: dict[str, tuple[Any, set[str]]] = {}
        """The user's modules, classes and functions, each with the names that it had."""
        for label in self._ignored.intersection(variables):
            self._add(variables[label].value, None, label)
        roots = []
        for label, variable in variables.items():
            if _is_namespace(variable.value) and variable.holder is None and not variable.whole:
                self._namespaces[label] = variable.value, set(_names_in(variable.value))
            elif seen := self._add(variable.value, None, label):
                roots.append(seen)
        self._note_from(roots)

    def __iter__(self) -> Iterator[Seen]:
        return map(self.__getitem__, self.ids)

    def __getitem__(self, number: int) -> Seen:
        entry = self._seen[number]
        seen = self._seen[number] = entry if isinstance(entry, Seen) else _seen_array(*entry)
        return seen

    def changes(self) -> list[Change]:
        found = [
            Change("assign", label, label, variable.now(), variable.value)
            for label, variable in self.variables.items()
            if unpatched(variable.now()) is not unpatched(variable.value) and label not in self._ignored
        ]
        assigned = {(id(variable.holder), variable.name) for variable in self.variables.values()}
        for label, (holder, before) in self._namespaces.items():
            for name, new in list(_names_in(holder).items()):
                is_note = name.startswith(("__", "@", *_NOTES)) or type(new) is types.ModuleType
                if name not in before and not is_note and (id(holder), name) not in assigned:
                    found.append(Change("assign", label, f"{label}.{name}", new, ABSENT, name))
        locks, unlocks = list[Change](), list[Change]()
        for seen in self._seen.values():
            if type(seen) is tuple:
                if seen[0].flags.writeable and fingerprint(seen[0]) == seen[1]:
                    continue
                seen = self[id(seen[0])]
            if type(seen.value) is not seen.cls and shape_of(seen.cls) is not Shape.PLUMBING:
                found.append(Change("class", seen, seen.label(".__class__"), type(seen.value), seen.cls))
            if seen.is_writable is not None and seen.value.flags.writeable != seen.is_writable:
                flag = Change("flag", seen, seen.label(".flags"), not seen.is_writable, seen.is_writable)
                (locks if seen.is_writable else unlocks).append(flag)
                found += [_change_of_content(seen)] if seen.content is None and seen.items is None else []
            if seen.content is not None and seen.read(seen.value) != seen.content:
                found += [] if _was_closed(seen.value) else [_change_of_content(seen)]
            elif seen.cls is types.GeneratorType and memory_of(seen.value) != seen.memory:
                found.append(Change("restore", seen, seen.label(), ABSENT, None))
            if seen.attributes is not None and seen.cls not in _READ_ONLY:
                found += _changes_of(seen, seen.attributes)
        # A view can be unlocked only while its base is.
        found = [*sorted(unlocks, key=lambda it: it.target.value.base is not None), *found, *locks]
        prefixes = tuple(label + end for label in self._ignored for end in ".[")
        return [change for change in found if not (prefixes and f"{change.label}.".startswith(prefixes))]

    def written_to(self) -> list[str]:
        """The labels of the files that were open for writing, and have grown."""
        objects = (seen for seen in self._seen.values() if type(seen) is Seen)
        files = (seen for seen in objects if seen.content is None and seen.memory is not None)
        return [seen.label() for seen in files if _position_in(seen.value) != seen.memory]

    def _note_from(self, roots: list[Seen]) -> None:
        """Breadth first, so that each object gets its shortest path."""
        pending, unordered = collections.deque(roots), collections.deque[tuple[Any, Seen]]()
        whole = {id(variable.value) for variable in self.variables.values() if variable.whole}
        roots_in_part = {id(seen.value) for seen in roots} - whole
        ndarray = None if self._room else getattr(sys.modules.get("numpy"), "ndarray", None)
        while pending or unordered:
            if seen := pending.popleft() if pending else self._add(*unordered.popleft(), None):
                self._note(seen)
                is_leaf = not (seen.attributes or seen.items) or id(seen.value) in roots_in_part
                for step, child in () if is_leaf else _children(seen):
                    if (cls := type(child)) in _ATOMS:
                        continue
                    if (number := id(child)) in self._seen:
                        if number in roots_in_part:  # Through this reference, all of it can change.
                            roots_in_part.remove(number)
                            pending.append(self._seen[number])
                    elif step is None:
                        unordered.append((child, seen))
                    elif cls is ndarray and child.dtype.kind in NUMBER_KINDS and child.flags.writeable:
                        self._seen[number] = child, fingerprint(child), seen, step
                    elif new := self._add(child, seen, step):
                        pending.append(new)

    def _add(self, value: Any, parent: Seen | None, step: Step | None) -> Seen | None:
        if id(value) in self._seen or shape_of(type(value)) is Shape.VALUE:
            return None
        seen = self._seen[id(value)] = Seen(value, parent, step)
        return seen

    def _note(self, seen: Seen) -> None:
        value = seen.value
        if seen.cls is tuple:
            seen.items = value
            return
        is_ndarray = "numpy ndarray" in class_names(seen.cls)
        seen.is_writable = value.flags.writeable if is_ndarray else None
        # A read-only view may be of a huge file, and looking at its elements would read it.
        is_unread = is_ndarray and not (seen.is_writable or value.flags.owndata)
        shape = shape_of(seen.cls)
        if shape is Shape.SEALED and (is_for_writing(value) or is_database_file(value)):
            seen.memory = _position_in(value)
            return
        if shape is Shape.PLUMBING:
            if seen.cls is threading.Event and not _is_a_librarys(seen):
                seen.content, seen.read = value.is_set(), threading.Event.is_set
            return
        seen.items = shapes.items_of(value)
        if shape is not Shape.SEALED:
            seen.attributes = shapes.attributes_of(value)
        if shape is Shape.OPEN or (shape is Shape.ARRAY and (seen.items is not None or is_unread)):
            return
        seen.content, seen.memory = (walk := Walk()).content(value), memory_of(value)
        if self._room and walk.array_bytes <= self._room and (shape is Shape.ARRAY or can_be_restored(value)):
            self._room -= walk.array_bytes
            with contextlib.suppress(Exception):  # Then there is no undoing it.
                seen.kept = copy.deepcopy(elements_of(value) if shape is Shape.ARRAY else state_of(value))


def _seen_array(array: Any, content: bytes, parent: Seen, step: Step) -> Seen:
    seen = Seen(array, parent, step)
    seen.content, seen.read, seen.is_writable = content, fingerprint, True
    return seen


def _is_a_librarys(seen: Seen) -> bool:
    """Whether a library's object holds it, perhaps in containers."""
    holders = [it.cls for it in seen.ancestry() if it.cls.__module__ not in _CONTAINER_MODULES][1:]
    return bool(holders) and is_library_class(holders[0])


def _is_namespace(value: Any) -> bool:
    cls = type(value)
    return issubclass(cls, type | types.FunctionType) or (cls is dict and "__builtins__" in value)


def _names_in(holder: Any) -> Mapping[str, Any]:
    return holder if type(holder) is dict else vars(holder)


def child_at(value: Any, step: Step) -> Any:
    """Raises LookupError if it has none. None for a view that it has no room for, or lies otherwise."""
    cls = type(value)
    if type(step) is list:
        with contextlib.suppress(ValueError):
            return view_of(value, *step)
        return None
    if type(step) is int:
        items = value if issubclass(cls, list | tuple) else shapes.items_of(value)
        return list(items.values())[step] if type(items) is dict else (items or ())[step]
    if str(step)[0] == ".":
        return shapes.attributes_of(value)[str(step)[1:]]
    if not issubclass(cls, dict) or not dict.__contains__(value, str(step)[1:]):
        raise KeyError(step)
    return dict.__getitem__(value, str(step)[1:])


def _children(seen: Seen) -> Iterable[tuple[Step | None, Any]]:
    return enumerate(seen.items) if seen.cls in (tuple, list) else _attributes_and_items(seen)


def _attributes_and_items(seen: Seen) -> Iterator[tuple[Step | None, Any]]:
    for name, child in (seen.attributes or {}).items():
        yield f".{name}", child
    if type(seen.items) is dict:
        for position, (name, child) in enumerate(seen.items.items()):
            yield f"[{name}" if type(name) is str else position, child
            yield None, name
    elif issubclass(seen.cls, shapes.SETS):
        yield from ((None, child) for child in seen.items)
    elif seen.items:
        yield from enumerate(seen.items)


def _token_of(value: Any) -> bytes:
    return Walk().content(value)


def _change_of_content(seen: Seen) -> Change:
    if tables.is_table(seen.value):
        return Change(
            "restore", seen, seen.label(), ABSENT, seen.kept, tables.unmoved_columns(seen.memory, seen.value)
        )
    is_array = shape_of(seen.cls) is Shape.ARRAY
    how = "restore" if not is_array else "write" if memory_of(seen.value) == seen.memory else "replace"
    earlier = seen.content.hex() if is_generator(seen.value) else None
    return Change(how, seen, seen.label(), ABSENT, seen.kept, earlier)


def _changes_of(seen: Seen, before: dict[str, Any]) -> Iterator[Change]:
    """In its attributes and items."""
    value = seen.value
    if seen.cls is not list and not _are_same(before, attributes := shapes.attributes_of(value)):
        for name, new, old in _differences(before, attributes):
            if not name.startswith(_NOTES) and not _was_only_loaded(seen.cls, old, new):
                yield Change("attribute", seen, seen.label(f".{name}"), new, old, name)
    if seen.items is None or _are_same(seen.items, items := shapes.items_of(value)):
        return
    if type(items) is not dict:
        yield Change("items", seen, seen.label(), items, seen.items)
        return
    for name, new, old in _differences(seen.items, items):
        label = seen.label(f"[{name}" if type(name) is str else f"[{name!r:.40}")
        yield Change("item", seen, label, new, old, name)
    kept = [name for name in seen.items if name in items]
    if list(items)[: len(kept)] != kept:
        yield Change("order", seen, seen.label(), list(items), list(seen.items))


def _differences(before: dict[Any, Any], now: dict[Any, Any]) -> Iterator[tuple[Any, Any, Any]]:
    for name in {**before, **now}:
        if (new := now.get(name, ABSENT)) is not (old := before.get(name, ABSENT)):
            yield name, new, old


def _are_same(before: Any, now: Any) -> bool:
    if len(before) != len(now) or not all(map(operator.is_, before, now)):
        return False
    return type(now) is not dict or all(map(operator.is_, before.values(), now.values()))


def _was_closed(handle: Any) -> bool:
    """Closing what it was given is the work's courtesy. The other ranks' handles stay usable."""
    if not hasattr(type(handle), "close") and not hasattr(type(handle), "file"):
        return False
    (walk := Walk()).content(handle)
    return bool(walk.unreadable) and getattr(handle, "closed", True) is not False


def _was_only_loaded(cls: type, old: Any, new: Any) -> bool:
    """xarray keeps what it has read of a file. That is a change only if it has then been written to."""
    if class_names(cls)[0] != "xarray MemoryCachedArray" or old is ABSENT:
        return False
    return digest_of(old.get_duck_array()) == digest_of(new.get_duck_array())


def _position_in(file: Any) -> int | None:
    """Or how many rows a database has changed. None for a log: a standard stream, or what is appended to."""
    with contextlib.suppress(Exception):
        return int(file.total_changes)
    with contextlib.suppress(Exception):
        return (
            None
            if "a" in file.mode or file.fileno() < 3 or file in (sys.stdout, sys.stderr)
            else int(file.tell())
        )
    return None
