"""What a call does besides returning a value: stored with it, and repeated on every rank and every hit.

The encoded value is then a triple: the value, a marker, and the steps. Objects that existed before the call
are stored as numbers in a table of paths, which is in the header under "effects".
"""

import contextlib
import functools
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from rank0util import codec
from rank0util.base.errors import ComputeError
from rank0util.base.origins import class_names
from rank0util.codec.views import Views, is_plain, views_among
from rank0util.observe import draws
from rank0util.state import Invocation, shapes
from rank0util.state.arguments import variable_of
from rank0util.state.changes import WAYS, Change, is_generator
from rank0util.state.introspection import set_switch, set_torch_modes
from rank0util.state.shapes import Shape, shape_of
from rank0util.state.snapshot import Seen, Snapshot, child_at
from rank0util.state.variables import Variable
from rank0util.state.walk import Walk

_NOT_HERE = object()
"""In place of an object that this rank was given None for."""


class Step(NamedTuple):
    how: str
    """As in `Change`, or one of the process's own settings."""
    target: Any
    """An object's number, a variable's label, or a setting's name."""
    name: Any
    payload: Any
    label: str = ""


class Recording:
    """Encodes a value with the changes since `snapshot`. `referents` are then the objects in its table."""

    def __init__(self, title: str, snapshot: Snapshot, changes: Sequence[Change]) -> None:
        self._title, self._snapshot, self._changes = title, snapshot, changes
        self.referents: list[Any] = []
        self._paths: list[tuple[int, Any, str]] = []
        self._numbers: dict[int, int] = {}
        self._used: dict[int, bool] = {}
        """The numbers that stand in the value or in a step, each with whether the ranks compare the
        object."""
        self._views_of_old: dict[int, Seen] = {}
        self._marker: list[None] = []
        self._in_value = True
        self._changed = {
            id(seen) for change in changes if change.how != "assign" for seen in change.target.ancestry()
        }

    def encode(
        self, value: Any, settings: Sequence[Step], home: Any
    ) -> tuple[codec.Body, dict[str, Any] | None]:
        """The body, and what the header must hold under "effects"."""
        steps = [*map(self._step, self._changes), *map(tuple, settings)]
        self._whole = (value, self._marker, steps) if steps else value
        try:
            body = codec.Body(self._whole, home, self._refer if self._snapshot.ids else None)
        except Exception as error:
            for change, step in zip(self._changes, steps, strict=False):
                with self._blaming(change):
                    codec.Body(step, home, self._refer)
            raise error
        pairs = zip(self._changes, steps, strict=False)
        contents = {id(step[3]): change for change, step in pairs if change.is_of_content}
        if (views := self._views(body.objects, contents)) or self._views_of_old:
            body = codec.Body(self._whole, home, self._refer, views)
        if not steps and not self._used:
            return body, None
        compared = [number for number, compares in self._used.items() if compares]
        on_objects = bool(self._changes or self._used)
        return body, {
            "paths": self._paths,
            "used": list(self._used),
            "compared": compared,
            "steps": bool(steps),
            "on_objects": on_objects,
        }

    def _views(self, objects: Iterable[Any], contents: Mapping[int, Change]) -> Views:
        """The `objects` that are views of new ones. A view of an old one is noted, to be referred to by path.

        `contents` are the changes to arrays, by their payloads' ids.
        """
        replaced = {id(change.target.value) for change in contents.values() if change.how == "replace"}
        new = {id(it): it for it in objects if is_plain(it) and id(it) not in self._snapshot.ids}
        for number, change in contents.items():
            if change.how == "write":
                new.pop(number, None)
        old = [
            seen.value
            for seen in (self._snapshot if new else ())
            if seen.content is not None and id(seen.value) not in replaced and seen.has_path
        ]
        views = {}
        for view, base, place in views_among(old, new):
            if id(base) in new:
                views[id(view)] = base, *place
            elif getattr(view, "is_cpu", True) or id(view) in contents:
                seen = self._views_of_old[id(view)] = Seen(view, self._snapshot[id(base)], place)
                if id(view) in contents or id(seen.parent) in self._changed:
                    self._changed.add(id(seen))
        return views

    def _step(self, change: Change) -> tuple[Any, ...]:
        with self._blaming(change):
            if change.how != "assign" and not change.target.has_path:
                raise TypeError("it lies in a set, or is a dict's key")
            target = change.target if change.how == "assign" else self._number(change.target)
            return change.how, target, change.name, change.payload(), change.label

    @contextlib.contextmanager
    def _blaming(self, change: Change) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            field = change.label.partition("[")[0]
            raise ComputeError(
                f"{self._title} changed {change.label}, and that cannot be repeated on the other ranks or on "
                f"a cache hit ({error}). Make that change outside the function. If only the process that "
                f"computes needs it, pass key={{{field!r}: None}}."
            ) from error

    def _refer(self, value: Any) -> int | None:
        if value is self._whole or value is self._marker:
            self._in_value = value is self._whole
        is_old = id(value) in self._snapshot.ids
        seen = self._snapshot[id(value)] if is_old else self._views_of_old.get(id(value))
        if seen is None or seen.cls in shapes.HOLDERS or not seen.has_path:
            return None
        if issubclass(seen.cls, tuple | frozenset) and self._snapshot.ids.isdisjoint(map(id, value)):
            return None
        shape = shape_of(seen.cls)
        is_data = shape is Shape.SEALED or (
            shape is Shape.ARRAY and not getattr(value, "requires_grad", False)
        )
        is_returned = self._in_value and shape is Shape.OPEN and seen.step != "self"
        number = self._number(seen)
        self._used[number] = self._used.get(number) or (
            (is_data or is_returned) and id(seen) not in self._changed
        )
        return number

    def _number(self, seen: Seen) -> int:
        unnumbered = (
            []
            if id(seen) in self._numbers
            else [one for one in seen.ancestry() if id(one) not in self._numbers]
        )
        for one in reversed(unnumbered):
            self._numbers[id(one)] = len(self._paths)
            self._paths.append(
                (self._numbers[id(one.parent)] if one.parent else -1, one.step, one.cls.__name__)
            )
            self.referents.append(one.value)
        return self._numbers[id(seen)]


class Replay:
    """Finds this process's own objects for a table of paths. Raises `ComputeError` if it has none for one."""

    def __init__(
        self, title: str, call: Invocation, effects: Mapping[str, Any], referents: list[Any] | None = None
    ) -> None:
        self._title, self._call, self._effects = title, call, effects
        self._borrowed: set[int] = set()
        self.referents = [] if referents is None else referents
        for parent, step, cls in effects["paths"] if referents is None else ():
            self.referents.append(self._find(parent, step, cls))

    def digests(self) -> list[str]:
        """Of the objects that the call hands back unchanged, which must be the same on all ranks."""
        walk = Walk(between_ranks=True)
        return [walk.token(self.referents[number]).hex() for number in self._effects["compared"]]

    def borrow(self, digests: Sequence[str], ask: Callable[[list[int]], Iterable[Any]] | None) -> None:
        """Get copies of the first rank's objects, where this rank has none or has other data."""
        pairs = zip(self._effects["compared"], self.digests(), digests, strict=False)
        wanted = {number for number, own, first in pairs if own != first}
        self._borrowed = wanted | {
            number for number in self._effects["used"] if self.referents[number] is _NOT_HERE
        }
        if self._borrowed and ask is None:
            raise self._differs(min(self._borrowed))
        if self._borrowed and ask is not None:
            for number, copy in zip(sorted(self._borrowed), ask(sorted(self._borrowed)), strict=True):
                self.referents[number] = copy

    def is_whole(self) -> bool:
        return all(referent is not _NOT_HERE for referent in self.referents)

    def apply(
        self, decoded: Any, generators: Mapping[str, str] | None = None, *, has_run: bool = False
    ) -> Any:
        """Take the steps, and return the value. `generators` are the first rank's, on any other rank.

        Where the work `has_run`, only its new objects are replaced, by those that the value shares.
        """
        if not self._effects["steps"]:
            return decoded
        own = draws.digests()
        for step in map(Step._make, decoded[2]):
            if has_run and step.how not in ("assign", "attribute", "item", "items", "order"):
                continue
            is_draw = step.how in ("generator", "loader seeds") and not step.name
            if is_draw and generators and own.get(step.target) != generators.get(step.target):
                continue  # This rank has a seed of its own.
            try:
                self._take(step, is_first=generators is None)
            except Exception as error:
                raise ComputeError(
                    f"{self._title} changed {step.label}, and that cannot be repeated here ({error})"
                ) from error
        for referent in self.referents:
            if "torch_geometric InMemoryDataset" in class_names(type(referent)):
                referent._data_list = (
                    None  # Its cache of items, which it clears itself when its data is changed.
                )
        return decoded[0]

    def _take(self, step: Step, *, is_first: bool) -> None:
        if step.how in _SETTINGS:
            _SETTINGS[step.how](step.target, step.name, step.payload)
        elif step.how == "assign":
            self._reached[step.target].assign(step.payload, step.name)
        elif (target := self.referents[step.target]) is not _NOT_HERE and step.target not in self._borrowed:
            has_own_seed = not is_first and step.how == "restore" and is_generator(target)
            if not (has_own_seed and Walk().content(target).hex() != step.name):
                WAYS[step.how](target, step.name, step.payload)

    def _find(self, parent: int, step: Any, cls: str) -> Any:
        holder = self.referents[parent] if parent >= 0 else None
        try:
            found = (
                _NOT_HERE
                if holder is _NOT_HERE
                else child_at(holder, step)
                if parent >= 0
                else self._root(step)
            )
        except LookupError:
            raise self._differs(len(self.referents)) from None
        if found is None or found is _NOT_HERE:
            return _NOT_HERE
        if type(found).__name__ != cls:
            raise self._differs(len(self.referents))
        return found

    def _root(self, label: str) -> Any:
        if label in self._arguments:
            return self._arguments[label]
        holders = (
            value for other, value in self._arguments.items() if label.startswith((f"{other}.", f"{other}["))
        )
        return None if any(holder is None for holder in holders) else self._reached[label].value

    @functools.cached_property
    def _arguments(self) -> dict[str, Any]:
        return {label: variable_of(value).value for label, value in self._call.fields()}

    @functools.cached_property
    def _reached(self) -> dict[str, Variable]:
        return self._call.reach(skim=True).variables

    def _differs(self, number: int) -> ComputeError:
        label = path_labels(self._effects)[number]
        return ComputeError(
            f"{self._title} changed or returned {label}, and this rank has no such object. Give every rank "
            "the same. If only the process that computes needs it, pass "
            f"key={{{label.partition('[')[0]!r}: None}}."
        )


def path_labels(effects: Mapping[str, Any]) -> list[str]:
    labels: list[str] = []
    for parent, step, _ in effects["paths"]:
        labels.append(
            step if parent < 0 else labels[parent] + (f".{step[1:]}" if type(step) is str else f"[{step}]")
        )
    return labels


def _extend_import_path(added: Iterable[tuple[int | None, str]]) -> None:
    for place, folder in added:
        if folder not in sys.path[: None if place is None else place + 1]:
            sys.path.insert(len(sys.path) if place is None else place, folder)


def _skip_hook_ids(number: int) -> None:
    from torch.utils.hooks import RemovableHandle

    RemovableHandle.next_id = max(RemovableHandle.next_id, number)


_SETTINGS: dict[str, Callable[[Any, Any, Any], object]] = {
    "generator": lambda name, seeded, state: draws.set_state(name, state, seeded),
    "loader seeds": lambda name, _, count: draws.set_state(
        name, draws.after_loader_seeds(draws.states()[name], count)
    ),
    "variable": lambda name, _, text: (
        os.environ.pop(name, None) if text is None else os.environ.update({name: text})
    ),
    "shared memory": lambda _, __, tensors: [tensor.share_memory_() for tensor in tensors],
    "switch": lambda name, _, state: set_switch(name, state),
    "import path": lambda _, __, added: _extend_import_path(added),
    "hook ids": lambda _, __, number: _skip_hook_ids(number),
    "folder": lambda _, __, path: os.chdir(path),
    "modes": lambda _, __, modes: set_torch_modes({"torch's default dtype": None, **modes}),
}
