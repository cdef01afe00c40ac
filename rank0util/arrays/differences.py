"""Pair each step with the one a lag before it, which may be in another file."""

import itertools
from collections.abc import Iterator, Sequence
from datetime import timedelta
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from rank0util.arrays.blocks import Region
from rank0util.arrays.coordinates import Labels, permutation, plain
from rank0util.arrays.fields import naming
from rank0util.arrays.lags import Lag, lag_text
from rank0util.arrays.pieces import Pairs, Part
from rank0util.arrays.request import Selection
from rank0util.base.errors import DatasetError

_EVEN, _EVEN_MONTHS = 0.02, 0.12
"""How much steps may differ from the usual one: through rounding, and from 28 days to 31."""
_MONTH = 28 * 86_400 * 10**6
_Steps = NDArray[np.intp]


class _Sequence(NamedTuple):
    selections: list[Selection]
    labels: Labels | None
    """Of all their steps."""


def paired(selections: list[Selection], lags: Sequence[Lag], places: Sequence[str]) -> dict[int, list[Pairs]]:
    """For each source, its differences at each lag. The selections are those of one array."""
    found: dict[int, list[Pairs]] = {each.source: [] for each in selections}
    along = [each for each in selections if each.diff is not None]
    groups = [along] if along and all(each.continued for each in along) else [[each] for each in along]
    for sequence in (_in_order(group, places) for group in groups):
        for slot, lag in enumerate(lags):
            if lag:
                with naming(
                    places[sequence.selections[0].source]
                    + " and the others" * (len(along) > 1 and len(groups) == 1)
                ):
                    later, earlier = _steps(sequence, lag)
                for source, pairs in _runs(sequence.selections, slot, later, earlier, places):
                    found[source].append(pairs)
    return found


def within(pairs: Pairs, region: Region, axis: int) -> Pairs | None:
    """Those whose later step is in `region` of their selection."""
    start, stop = max(pairs.later.start, region[axis].start), min(pairs.later.stop, region[axis].stop)
    if start >= stop:
        return None
    later = range(start - region[axis].start, stop - region[axis].start)
    before = pairs.before_of(region, axis, slice(start - pairs.later.start, stop - pairs.later.start))
    return Pairs(pairs.slot, later, before, pairs.before_axes)


def _in_order(selections: list[Selection], places: Sequence[str]) -> _Sequence:
    """By their labels, or as given if they have none."""
    labels: dict[int, Any] = {each.source: each.labels[each.diff or 0] for each in selections}
    if any(found is None or isinstance(found[0], str | bytes) for found in labels.values()):
        return _Sequence(selections, None)
    dim = (selections[0].dims or ())[selections[0].diff or 0]
    try:
        descending = any(found[0] > found[-1] for found in labels.values())
        ordered = sorted(selections, key=lambda each: labels[each.source][0], reverse=descending)
        joined = np.concatenate([labels[each.source] for each in ordered])
    except TypeError:
        raise DatasetError(f"the files have different calendars or kinds of label for {dim!r}") from None
    for one, other in itertools.pairwise(each.source for each in ordered):
        last, first = labels[one][-1], labels[other][0]
        if not (last > first if descending else last < first):
            raise DatasetError(
                f"{places[other]}: its coordinate {dim!r} overlaps that of {places[one]}, so they do not "
                "form one sequence to take differences along. To take them within each file, give "
                "the axis's number"
            )
    return _Sequence(ordered, joined)


def _steps(sequence: _Sequence, lag: Lag) -> tuple[_Steps, _Steps]:
    """The later and the earlier step of each difference, numbered through the sequence."""
    labels = sequence.labels
    if isinstance(lag, int):
        if labels is not None and sequence.selections[0].is_time:  # Levels need not be evenly spaced.
            _require_even(labels)
        later = np.arange(lag, sum(len(each.index[each.diff or 0]) for each in sequence.selections))
        return later, later - lag
    if labels is None or labels.dtype.kind in "iuf":
        raise DatasetError(f"a lag of {lag_text(lag)} needs a coordinate of times. Give a number of steps")
    times = _microseconds(labels)
    if len(np.unique(times[~np.isnan(times)])) < np.count_nonzero(~np.isnan(times)):
        raise DatasetError("a time occurs twice, so it is not clear which step lies a lag before another")
    _, later, earlier = np.intersect1d(times - lag / timedelta(microseconds=1), times, return_indices=True)
    if not len(later):
        raise DatasetError(f"no two of the selected times are {lag_text(lag)} apart")
    return np.sort(later), earlier[np.argsort(later)]


def _microseconds(labels: Labels) -> NDArray[np.float64]:
    """Since the first of some times, in any calendar."""
    since = (labels - labels[np.argmax(labels == labels)]).astype("m8[us]")
    return np.asarray(since / np.timedelta64(1, "us"))


def _require_even(labels: Labels) -> None:
    are_times = labels.dtype.kind not in "iuf"
    steps = np.diff(_microseconds(labels) if are_times else labels.astype(np.float64))
    if not len(steps):
        return
    usual = abs(steps[np.argsort(abs(steps))[(len(steps) - 1) // 2]])
    monthly = usual >= _MONTH if are_times else 28 <= usual <= 31
    rounding = np.spacing(abs(labels).max()) if labels.dtype.kind == "f" else 0
    allowed = usual * (_EVEN_MONTHS if monthly else _EVEN) + 2 * rounding
    if len(odd := np.flatnonzero(~(abs(steps - np.copysign(usual, steps[0])) <= allowed))):
        start, end = plain(labels[odd[0] : odd[0] + 2])
        advice = "Select a stretch without gaps"
        if are_times and usual > 0 and not monthly:
            advice = (
                f"Say --lag {lag_text(timedelta(microseconds=usual))} to take only steps that far apart "
                "(lag= in Python)"
            )
        raise DatasetError(
            f"the time has {len(odd):,} uneven steps, the first from {start} to {end}. {advice}, or "
            "give --diff "
            "the axis's number to take every step within each file"
        )


def _runs(
    selections: list[Selection], slot: int, later: _Steps, earlier: _Steps, places: Sequence[str]
) -> Iterator[tuple[int, Pairs]]:
    """The differences in runs, each of consecutive steps of one file less consecutive steps of one file."""
    stored = [np.asarray(each.index[each.diff or 0]) for each in selections]
    owner, position = np.repeat(np.arange(len(stored)), list(map(len, stored))), np.concatenate(stored)
    firsts = np.cumsum([0, *map(len, stored)]).tolist()
    breaks = np.any(
        [
            np.diff(later) != 1,
            np.diff(position[earlier]) != 1,
            np.diff(owner[later]),
            np.diff(owner[earlier]),
        ],
        axis=0,
    )
    for start, stop in itertools.pairwise(
        [0, *(np.flatnonzero(breaks) + 1).tolist(), len(later)] if len(later) else []
    ):
        own, other = selections[owner[later[start]]], selections[owner[earlier[start]]]
        first, first_before = int(later[start]) - firsts[owner[later[start]]], int(position[earlier[start]])
        with naming(places[own.source]):
            before = _before(
                own, other, range(first_before, first_before + stop - start), places[other.source]
            )
        yield own.source, Pairs(slot, range(first, first + stop - start), *before)


def _before(
    selection: Selection, earlier: Selection, steps: range, place: str
) -> tuple[Part, tuple[int, ...]]:
    """Those steps of `earlier`, ordered by the labels of `selection`; and its axis for each of theirs."""
    dims, theirs = selection.dims or (), earlier.dims or ()
    if set(dims) != set(theirs):
        raise DatasetError(f"its dimensions are {dims}, but those of {place} are {theirs}")
    index = [steps if axis == earlier.diff else chosen for axis, chosen in enumerate(earlier.index)]
    if earlier is selection:
        return Part(earlier.source, earlier.name, tuple(index)), tuple(range(len(index)))
    for axis, name in enumerate(theirs):
        if axis != earlier.diff:
            size, own = len(selection.index[dims.index(name)]), selection.labels[dims.index(name)]
            order = permutation(name, own, earlier.labels[axis], size, place)
            if len(index[axis]) != size:
                raise DatasetError(
                    f"its dimension {name!r} has a length of {size}, but that of {place} {len(index[axis])}"
                )
            if not isinstance(order, range):
                index[axis] = tuple(index[axis][each] for each in order)
    return Part(earlier.source, earlier.name, tuple(index)), tuple(map(theirs.index, dims))
