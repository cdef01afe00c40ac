"""Split a batch by row, whatever holds its arrays: mappings, tuples, dataclasses or a batch of graphs."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from rank0util.batching import graphs
from rank0util.batching.records import fields_of, rebuilt

Take = Callable[[int | slice], Any]

_MOST_FIELDS = 8
"""A longer sequence of arrays that all have as many axes holds items, not the fields of a batch."""


def is_array(items: object) -> bool:
    """Whether `items` is an array or a tensor of any library, including one on disk."""
    return hasattr(items, "shape") and (hasattr(items, "dtype") or hasattr(items, "__array__"))


def length(items: Any) -> int:
    """Along axis 0. SciPy's sparse arrays refuse `len`."""
    return int(items.shape[0]) if is_array(items) and len(items.shape) else len(items)


def is_batch(items: object) -> bool:
    """Whether an iterable is split by row, as opposed to being iterated."""
    if isinstance(items, list | tuple):
        return _holds_fields(items, collated=False)
    if is_array(items) or graphs.is_graph_batch(items):
        return True
    if not _is_record(items) or (dataclasses.is_dataclass(items) and _iterates_items(items)):
        return False
    # Iterating a mapping of ragged arrays, or of anything else, gives its keys.
    return len(set(_array_rows(items))) == 1


class Rows:
    """Batches with one number of rows.

    With `collated`, a list of arrays of one length is a DataLoader's `[inputs, targets]`. Without, it holds
    one item for each entry, unless the entries differ in kind.
    """

    def __init__(self, batches: Sequence[Any], *, collated: bool = False) -> None:
        self.shapes: list[tuple[int, ...]] = []
        """Of one row of each array."""
        self._ambiguity: str | None = None
        """Why the batch must not be split, where its layout can be read in two ways."""
        self._collated = collated
        counts = [_count(batch, collated) for batch in batches]
        if len(set(counts)) != 1:
            raise ValueError(f"BatchExecutor needs arrays of one length along axis 0, not {counts}")
        self._count = counts[0]
        self._takes = [self._plan_top(batch, collated) for batch in batches]

    def __len__(self) -> int:
        return self._count

    def row(self, index: int) -> list[Any]:
        """One row of each batch."""
        return [take(index) for take in self._takes]

    def part(self, span: range) -> list[Any]:
        """Each batch, with only the rows in `span`."""
        # A step that is split the wrong way fails its own check.
        if self._ambiguity and len(span) < self._count and not self._collated:
            raise ValueError(f"BatchExecutor cannot tell how to split this batch: {self._ambiguity}")
        return [take(slice(span.start, span.stop)) for take in self._takes]

    def _plan_top(self, batch: Any, collated: bool) -> Take:
        if isinstance(batch, list | tuple):
            as_fields = _holds_fields(batch, collated)
            if isinstance(batch, list) and _may_hold_fields(batch) and len(set(map(_kind, batch))) == 1:
                same_shape = len({getattr(entry, "shape", None) for entry in batch}) == 1
                if same_shape == as_fields:
                    self._ambiguity = (
                        "it is a list of arrays of one length. If they are fields, to be split by row, make "
                        "it a tuple. If they are items, put the list in a dict"
                    )
            return self._plan_fields(batch, "batch") if as_fields else partial(_sliced, batch)
        if _has_rows(batch) or _is_record(batch):
            return self._plan(batch, "batch")
        return partial(_sliced, batch)

    def _plan(self, value: Any, where: str) -> Take:
        if _has_rows(value):
            self._check(_rows_of(value), where)
            if graphs.is_graph_batch(value):
                return partial(graphs.take, value)
            self.shapes.append(tuple(value.shape[1:]))
            return partial(_sliced, value)
        if _is_record(value):
            return self._plan_fields(value, where)
        if isinstance(value, list | tuple | range) and len(value):
            nested = all(_first_rows(entry) == self._count for entry in value)
            if nested and (len(value) != self._count or isinstance(value, tuple)):
                if len(value) == self._count > 1 and len(set(map(_kind, value))) == 1:
                    self._ambiguity = (
                        f"{where} is a tuple of as many arrays as there are rows. If they are fields, make "
                        "it a dict. If there is one for each row, stack them"
                    )
                return self._plan_fields(value, where)
            if nested and self._count > 1:
                self._ambiguity = (
                    f"{where} is a list of as many arrays as there are rows. If they are fields, make it a "
                    "dict. If there is one for each row, stack them"
                )
            if len(value) != self._count and all(_is_column(entry, self._count) for entry in value):
                return self._plan_fields(value, where)
            self._check(len(value), where)
            return partial(_sliced, value)
        return lambda index: value

    def _plan_fields(self, record: Any, where: str) -> Take:
        takes = {key: self._plan(value, f"{where}[{key!r}]") for key, value in fields_of(record).items()}
        return lambda index: rebuilt(record, {key: take(index) for key, take in takes.items()})

    def _check(self, count: int, where: str) -> None:
        if count != self._count:
            raise ValueError(
                f"BatchExecutor needs arrays of one length along axis 0, but {where} has {count} rows and "
                f"the batch {self._count}. Keep what all rows share out of the batch, or pass a list of "
                "items"
            )


def _sliced(values: Any, index: int | slice) -> Any:
    return values[index]


def _has_rows(value: Any) -> bool:
    return graphs.is_graph_batch(value) or (is_array(value) and len(value.shape) > 0)


def _rows_of(value: Any) -> int:
    return int(value.num_graphs) if graphs.is_graph_batch(value) else length(value)


def _is_record(value: object) -> bool:
    if isinstance(value, Mapping) or (isinstance(value, tuple) and hasattr(value, "_fields")):
        return True
    is_dataset = hasattr(value, "__len__") and hasattr(value, "__getitem__")
    return dataclasses.is_dataclass(value) and not isinstance(value, type) and not is_dataset


def _iterates_items(value: object) -> bool:
    return hasattr(value, "__iter__") and not isinstance(value, Mapping)


def _is_column(value: Any, count: int) -> bool:
    return _first_rows(value) == count or (isinstance(value, list | tuple) and len(value) == count)


def _array_rows(value: Any) -> list[int]:
    """The rows of each array in `value` that is not inside a sequence."""
    if _has_rows(value):
        return [_rows_of(value)]
    return (
        [rows for field in fields_of(value).values() for rows in _array_rows(field)]
        if _is_record(value)
        else []
    )


def _first_rows(value: Any) -> int | None:
    if isinstance(value, list | tuple) and not _is_record(value):
        return _first_rows(value[0]) if value else None
    return next(iter(_array_rows(value)), None)


def _kind(value: Any) -> object:
    return len(value.shape) if is_array(value) else type(value)


def _may_hold_fields(entries: Sequence[Any]) -> bool:
    """Whether all the entries have one number of rows, and are too few or too different to be items."""
    if len(entries) > _MOST_FIELDS and len(set(map(_kind, entries))) == 1:
        return False
    count = next((rows[0] for rows in map(_array_rows, entries) if rows), None)
    return count is not None and all(_is_column(entry, count) for entry in entries)


def _holds_fields(entries: Sequence[Any], collated: bool) -> bool:
    if _is_record(entries):
        return bool(_array_rows(entries)) or collated
    if collated and 1 < len(entries) <= _MOST_FIELDS and all(isinstance(entry, tuple) for entry in entries):
        # What `tuple(zip(*samples))` collates: a tuple of items for each field.
        return isinstance(entries, tuple) and len(set(map(len, entries))) == 1
    return _may_hold_fields(entries) and (
        collated or isinstance(entries, tuple) or len(set(map(_kind, entries))) > 1
    )


def _count(batch: Any, collated: bool) -> int:
    if _has_rows(batch):
        return _rows_of(batch)
    if not (_holds_fields(batch, collated) if isinstance(batch, list | tuple) else _is_record(batch)):
        if not (hasattr(batch, "__len__") and hasattr(batch, "__getitem__")) or hasattr(batch, "num_nodes"):
            raise TypeError(
                f"BatchExecutor cannot split a {type(batch).__name__} by row. Pass arrays or lists, alone "
                "or in a mapping, a tuple or a dataclass, or a Batch of graphs"
            )
        return len(batch)
    counts = _array_rows(fields_of(batch)) or _sequence_lengths(batch)
    if not counts:
        raise ValueError(f"BatchExecutor finds no array or list to split in this {type(batch).__name__}")
    return counts[0]


def _sequence_lengths(record: Any) -> list[int]:
    found = []
    for field in fields_of(record).values():
        if _is_record(field):
            found += _sequence_lengths(field)
        elif isinstance(field, list | tuple | range):
            found.append(len(field))
    return found
