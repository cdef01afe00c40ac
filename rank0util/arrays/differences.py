"""Put files in sequence along a dimension, so that differences can cross from one to the next."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from rank0util.arrays.coordinates import permutation, plain
from rank0util.arrays.pieces import Part
from rank0util.arrays.request import Selection
from rank0util.base.errors import DatasetError

_UNEVEN = 1.5
"""A step this many times the usual one is a gap. Months of different lengths are not."""


def in_sequence(
    selections: list[Selection], dim: str, places: Sequence[str]
) -> tuple[list[Selection], str | None]:
    """In the order of their labels, or as given if they have none; and a warning if the steps are uneven."""
    labels: dict[int, Any] = {each.source: each.labels[(each.dims or ()).index(dim)] for each in selections}
    if any(
        found is None or found.dtype.kind in "SU" or not len(found) or isinstance(found[0], str)
        for found in labels.values()
    ):
        return selections, None
    try:
        descending = any(found[0] > found[-1] for found in labels.values())
        ordered = sorted(selections, key=lambda each: labels[each.source][0], reverse=descending)
        steps = np.diff(joined := np.concatenate([labels[each.source] for each in ordered]))
    except TypeError:
        raise DatasetError(f"the files have different calendars or kinds of label for {dim!r}") from None
    for one, other in itertools.pairwise(each.source for each in ordered):
        last, first = labels[one][-1], labels[other][0]
        if not (last > first if descending else last < first):
            raise DatasetError(
                f"{places[other]}: its coordinate {dim!r} overlaps that of {places[one]}, so they do not "
                "form one sequence to take differences along"
            )
    if joined.dtype.kind not in "MO" and dim != "time":  # Levels, for one, need not be evenly spaced.
        return ordered, None
    if not len(steps):
        return ordered, None
    usual = np.sort(steps)[(len(steps) - 1) // 2]
    odd = np.flatnonzero(abs(steps - usual) > abs(usual) * (_UNEVEN - 1))
    if not len(odd):
        return ordered, None
    start, end = plain(joined[odd[0] : odd[0] + 2])
    return (
        ordered,
        f"{dim!r} has {len(odd)} uneven steps, the first from {start} to {end}. Their differences count too",
    )


def step_before(
    selection: Selection, earlier: Selection, dim: str, place: str
) -> tuple[Part, tuple[int, ...]]:
    """The last step of `earlier`, ordered by the labels of `selection`; and its axis for each of theirs."""
    dims, theirs = selection.dims or (), earlier.dims or ()
    if set(dims) != set(theirs):
        raise DatasetError(f"its dimensions are {dims}, but those of {place} are {theirs}")
    index = []
    for name, chosen, labels in zip(theirs, earlier.index, earlier.labels, strict=True):
        if name == dim:
            index.append(chosen[-1:])
            continue
        size, own = len(selection.index[dims.index(name)]), selection.labels[dims.index(name)]
        order = permutation(name, own, labels, size, place)
        if len(chosen) != size:
            raise DatasetError(
                f"its dimension {name!r} has a length of {size}, but that of {place} {len(chosen)}"
            )
        index.append(chosen if isinstance(order, range) else tuple(chosen[each] for each in order))
    return Part(earlier.source, earlier.name, tuple(index)), tuple(map(theirs.index, dims))
