"""What a forward pass can change in a model and in its batch, saved so that it can be put back.

That is the buffers and plain attributes of every module, with the lists, dicts and small records. Parameters,
and whatever lies outside the model and the batch, are not covered.
"""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, is_dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.nn.parameter import is_lazy

from rank0util.base.errors import InexactSplitError
from rank0util.batching.records import fields_of, rebuilt

_ALWAYS_COPIED = 2**20
"""A tensor with more elements is only watched, until a step has been seen to change it."""
_SAMPLES = 509
_LONGEST_COPIED = 1024
"""Longer lists are taken to change only by growing, and larger dicts not at all."""
_DEPTH = 6
_MOST_ATTRIBUTES = 16
_MODULE_INTERNALS = frozenset(vars(nn.Module()))
_PLAIN = frozenset({int, float, bool, str, bytes, type(None)})


@dataclass(frozen=True)
class Change:
    """One buffer or attribute after a forward pass."""

    value: Any
    """For a list that has grown, the new entries."""
    before: Any
    assign: Callable[[Any], object]
    """A function that puts another value in its place."""
    matters: bool
    """False for what looks like a cache or a scratch value, which may stay as the last part left it."""


class Snapshot:
    """`volatile` has the names of the large tensors to copy, and is added to. With None, all are copied."""

    def __init__(self, volatile: set[str] | None) -> None:
        self._copies_all = volatile is None
        self._volatile = set() if volatile is None else volatile
        self._dicts: list[tuple[str, Any, dict[Any, Any]]] = []
        self._lists: list[tuple[str, Any, int, list[Any] | None]] = []
        self._tensors: dict[int, _SavedTensor] = {}
        self._buffers: set[int] = set()

    def add_modules(self, modules: Iterable[tuple[str, nn.Module]]) -> "Snapshot":
        for name, module in modules:
            if isinstance(module, DistributedDataParallel):
                continue
            prefix, attributes = f"{name}." if name else "", vars(module)
            self._dicts.append((prefix, attributes, attributes.copy()))
            for key in attributes.keys() - _MODULE_INTERNALS:
                if type(value := attributes[key]) not in _PLAIN:
                    self._add(value, prefix + key, _DEPTH, objects=False)
            if len(module._buffers):
                self._buffers.add(id(module._buffers))
                self._add_dict(module._buffers, prefix, _DEPTH, objects=False)
        return self

    def add_batch(self, batch: object) -> "Snapshot":
        self._add(batch, "batch", _DEPTH, objects=True)
        return self

    def restore(self) -> None:
        for _, mapping, saved in self._dicts:
            for key in [key for key in mapping.keys() if key not in saved]:  # noqa: SIM118 (TorchScript's)
                del mapping[key]
            for key, value in saved.items():
                if key not in mapping or mapping[key] is not value:
                    mapping[key] = value
        for _, entries, length, copied in self._lists:
            _truncate(entries, length if copied is None else 0)
            entries.extend(copied or ())
        for tensor in self._tensors.values():
            tensor.restore(self._volatile)

    def note_volatile(self) -> None:
        """Have later snapshots copy the large tensors that have changed."""
        self._volatile.update(
            saved.name for saved in self._tensors.values() if saved.copy is None and saved.has_changed()
        )

    def changes(self) -> dict[str, Change]:
        """By name."""
        return dict([*self._changes_in_place(), *self._assignments(), *self._additions()])

    def changed_statistics(self) -> list[str]:
        """The names of the floating-point buffers, and the like, that have other values."""
        return [
            name
            for name, change in self.changes().items()
            if change.matters and isinstance(change.before, Tensor) and change.before.is_floating_point()
        ]

    def _changes_in_place(self) -> Iterator[tuple[str, Change]]:
        for saved in self._tensors.values():
            if saved.has_changed():
                yield saved.name, Change(saved.tensor.detach().clone(), saved.copy, saved.assign, True)

    def _assignments(self) -> Iterator[tuple[str, Change]]:
        for prefix, mapping, saved in self._dicts:
            for key, value in mapping.items():
                if key not in saved or value is not saved[key]:
                    before = saved.get(key)
                    is_figure = isinstance(before, int | float) or getattr(before, "ndim", None) == 0
                    matters = is_figure or id(mapping) in self._buffers
                    assign = partial(mapping.__setitem__, key)
                    yield f"{prefix}{key}", Change(detached(value), before, assign, matters)

    def _additions(self) -> Iterator[tuple[str, Change]]:
        for name, entries, length, _ in self._lists:
            if len(entries) > length:
                added = [detached(entries[at]) for at in range(length, len(entries))]
                yield f"{name}[{length}:]", Change(added, None, entries.extend, True)

    def _add(self, value: Any, name: str, depth: int, objects: bool) -> None:
        if isinstance(value, Tensor):
            self._add_tensor(value, name)
        elif isinstance(value, np.ndarray):
            with suppress(TypeError, ValueError):  # torch lacks some of NumPy's types and strides.
                self._add_tensor(torch.from_numpy(value) if value.flags.writeable else None, name)
        elif not depth:
            return
        elif isinstance(value, dict):
            if len(value) <= _LONGEST_COPIED:
                self._add_dict(value, f"{name}.", depth, objects)
        elif isinstance(value, list | deque | tuple):
            self._add_sequence(value, name, depth, objects)
        elif _holds_plain_data(value) or (objects and _is_container(value)):
            self._add_dict(vars(value), f"{name}.", depth, objects)

    def _add_dict(self, mapping: Any, prefix: str, depth: int, objects: bool) -> None:
        saved = dict(mapping.items())
        self._dicts.append((prefix, mapping, saved))
        for key, value in saved.items():
            if type(value) not in _PLAIN:
                self._add(value, f"{prefix}{key}", depth - 1, objects)

    def _add_sequence(self, entries: Any, name: str, depth: int, objects: bool) -> None:
        if not isinstance(entries, tuple):
            copied = len(entries) <= _LONGEST_COPIED or getattr(entries, "maxlen", None)
            self._lists.append((name, entries, len(entries), list(entries) if copied else None))
        # A module's lists hold the results of earlier steps, which are many and do not change.
        for at, value in enumerate(entries if objects else ()):
            if type(value) not in _PLAIN:
                self._add(value, f"{name}[{at}]", depth - 1, objects)

    def _add_tensor(self, tensor: Tensor | None, name: str) -> None:
        if (
            tensor is None
            or isinstance(tensor, nn.Parameter)
            or is_lazy(tensor)
            or id(tensor) in self._tensors
        ):
            return
        if tensor.layout == torch.strided and not (tensor.is_meta or tensor.is_nested):
            copied = self._copies_all or tensor.numel() <= _ALWAYS_COPIED or name in self._volatile
            self._tensors[id(tensor)] = _SavedTensor(name, tensor, copied)


class _SavedTensor:
    def __init__(self, name: str, tensor: Tensor, copied: bool) -> None:
        self.name, self.tensor = name, tensor
        self.copy = tensor.detach().clone() if copied else None
        self._requires_grad = tensor.requires_grad
        self._marks = None if copied else self._read_marks()

    def has_changed(self) -> bool:
        if self._marks is None:
            return not _identical(self.tensor, self.copy)
        version, sample = self._read_marks()
        return version != self._marks[0] or not _identical(sample, self._marks[1])

    def restore(self, volatile: set[str]) -> None:
        if self.tensor.requires_grad and not self._requires_grad:
            self.tensor.requires_grad_(False) if self.tensor.is_leaf else self.tensor.detach_()
        if not self.has_changed():
            return
        if self.copy is None:
            volatile.add(self.name)
            raise InexactSplitError(
                f"the step changes {self.name} in place, and no copy of so large a tensor was kept, so the "
                "step cannot be run again in parts. Change a copy of it"
            )
        self.assign(self.copy)

    def assign(self, value: Tensor) -> None:
        if value.shape == self.tensor.shape:
            self.tensor.data.copy_(value)
        else:
            self.tensor.data = value.clone()

    def _read_marks(self) -> tuple[int, Tensor]:
        """A write through `.data` or NumPy does not raise the version, so some elements are kept too."""
        tensor = self.tensor.detach()
        flat = tensor.view(-1) if tensor.is_contiguous() else tensor[(0,) * (tensor.ndim - 1)]
        return 0 if tensor.is_inference() else tensor._version, flat[:: len(flat) // _SAMPLES + 1].clone()


def _holds_plain_data(value: object) -> bool:
    """As a meter of the average loss does. A trainer, a logger or a dataset is no part of the step."""
    attributes = getattr(value, "__dict__", None)
    if not isinstance(attributes, dict) or callable(value) or len(attributes) > _MOST_ATTRIBUTES:
        return False
    return all(
        type(each) in _PLAIN or isinstance(each, Tensor | np.ndarray | np.generic)
        for each in attributes.values()
    )


def _is_container(value: object) -> bool:
    """A dataclass, a graph or a mapping of the batch."""
    is_record = is_dataclass(value) or hasattr(type(value), "keys")
    return is_record and isinstance(getattr(value, "__dict__", None), dict)


def mapped(value: Any, function: Callable[[Any], Any]) -> Any:
    """`value`, with `function` applied to whatever its lists, tuples, mappings and dataclasses hold."""
    if isinstance(value, Mapping | list | tuple) or (is_dataclass(value) and not isinstance(value, type)):
        fields = fields_of(value)
        changed = {key: mapped(field, function) for key, field in fields.items()}
        return (
            value if all(changed[key] is field for key, field in fields.items()) else rebuilt(value, changed)
        )
    return function(value)


def detached(value: Any) -> Any:
    """`value` without the graphs of its tensors, which would keep a part's memory."""
    return mapped(value, lambda leaf: leaf.detach() if isinstance(leaf, Tensor) and leaf.grad_fn else leaf)


def _identical(first: Tensor, second: Any) -> bool:
    if first.shape != second.shape or first.dtype != second.dtype:
        return False
    return torch.equal(first, second) or bool(((first == second) | (first.isnan() & second.isnan())).all())


def _truncate(entries: Any, length: int) -> None:
    while len(entries) > length:
        entries.pop()
