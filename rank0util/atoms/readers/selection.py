"""Which frames of a source to read: all (None), a rising range, or a sorted array of indices."""

import itertools
from bisect import bisect_left
from collections.abc import Iterable, Iterator
from typing import TypeAlias, TypeVar

import numpy as np
from numpy.typing import NDArray

Indices: TypeAlias = range | NDArray[np.int64]
Selection: TypeAlias = Indices | None
_Item = TypeVar("_Item")


def within(select: Selection, start: int, stop: int) -> Indices:
    """The selected frames from `start` up to `stop`."""
    if select is None:
        return range(start, stop)
    return select[bisect_left(select, start) : bisect_left(select, stop)]


def is_past(select: Selection, frame: int) -> bool:
    """Whether neither `frame` nor any later one is selected."""
    return select is not None and (len(select) == 0 or bool(select[-1] < frame))


def windows(select: Selection, start: int, stop: int, span: int) -> Iterator[Indices]:
    """The selected frames from `start` up to `stop`, in runs that each lie within `span` frames."""
    rest = within(select, start, stop)
    while len(rest):
        end = len(rest) if stop - start <= span else bisect_left(rest, rest[0] + span)
        yield rest[:end]
        rest = rest[end:]


def pick(items: Iterable[_Item], select: Selection, first: int = 0) -> Iterator[tuple[int, _Item]]:
    """The selected items with their numbers, from a source that can only be read in turn."""
    numbered = enumerate(items, first)
    for wanted in itertools.count(first) if select is None else select:
        found = next((pair for pair in numbered if pair[0] == wanted), None)
        if found is None:
            return
        yield found


def as_array(indices: Indices) -> NDArray[np.int64]:
    if isinstance(indices, range):
        return np.arange(indices.start, indices.stop, indices.step, dtype=np.int64)
    return indices
