"""Match and select positions along a dimension by their labels."""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rank0util.base.errors import DatasetError
from rank0util.base.extras import require

Labels = NDArray[Any]
Bounds = tuple[str, str]
"""The first label and the last, as text. An empty one is open."""
_ISO_TIME = re.compile(r"(\d{4}(-\d\d(-\d\d([T ]\d\d(:\d\d){0,2})?)?)?)?")


def positions(wanted: Labels, available: Labels) -> Sequence[int] | None:
    """Where each of `wanted` is in `available`; None if one is not there, or is there twice."""
    if (
        wanted.dtype.kind in "iuf"
        and available.dtype.kind in "iuf"
        and "f" in (wanted.dtype.kind + available.dtype.kind)
    ):
        # One file may have in float32 the grid that another has in float64.
        rounded = [labels.astype(np.float32) for labels in (wanted, available)]
        if all(len(set(labels.tolist())) == len(labels) and np.all(abs(labels) < 1e6) for labels in rounded):
            wanted, available = rounded
    mine, theirs = plain(wanted), plain(available)
    if mine == theirs:
        return range(len(mine))
    place = {label: position for position, label in enumerate(theirs)}
    found = [place.get(label, -1) for label in mine]
    return None if -1 in found or len(place) < len(theirs) or len(set(found)) < len(found) else tuple(found)


def permutation(dim: str, own: Labels | None, theirs: Labels | None, size: int, other: str) -> Sequence[int]:
    """Where each of `own` is in `theirs`, the labels of `other`. Without labels the order is kept."""
    if own is None or theirs is None:
        return range(size)
    order = positions(own, theirs) if len(own) == len(theirs) else None
    if order is None:
        raise DatasetError(
            f"its coordinate {dim!r} is {_shown(own)}, but that of {other} is {_shown(theirs)}. "
            "Select the part that they share, or take their statistics apart"
        )
    return order


def plain(labels: Labels) -> list[Any]:
    """As numbers or strings. Times are in ISO format."""
    if labels.dtype.kind == "M":
        return [re.sub(r"\.0*$", "", text) for text in np.datetime_as_string(labels, unit="us").tolist()]
    if labels.dtype.kind == "m":
        return [f"PT{seconds:.12g}S" for seconds in (labels / np.timedelta64(1, "s")).tolist()]
    if labels.dtype == np.float32:
        return [float(str(label)) for label in labels]  # 0.1, not 0.10000000149
    return [_plain(label) for label in labels.tolist()]


def parse_bounds(given: Any) -> Bounds:
    """From a slice, a pair, one label, or the text FIRST:LAST."""
    if isinstance(given, slice) and given.step is None:
        given = (given.start, given.stop)
    if isinstance(given, str):
        # A time has colons of its own.
        is_time = re.match(r":?\d{4}-\d\d-\d\d[T ]\d|.*:\d{4}-", given)
        given = tuple(re.split(r"^:|:(?=\d{4}|$)" if is_time else ":", given))
    ends = given if isinstance(given, tuple) else (given,)
    if len(ends) not in (1, 2) or any(np.ndim(end) or isinstance(end, slice) for end in ends):
        raise DatasetError(f"a selection is one label, or the first and the last, not {given!r}")
    texts = ["" if end is None else str(end).strip().removesuffix(".0") for end in ends]
    return texts[0], texts[-1]


def selected(
    dim: str, labels: Labels | None, size: int, bounds: Bounds, *, longitude: bool = False
) -> Sequence[int]:
    """The positions from the first label to the last, both included. Without labels, they count from 0."""
    labels = np.arange(size) if labels is None else labels
    try:
        found = _eastwards(labels, *bounds) if longitude and all(bounds) else _between(labels, *bounds)
    except (ValueError, TypeError, KeyError):
        raise DatasetError(
            f"{':'.join(bounds)} does not select from {dim!r}, which is {_shown(labels)}"
        ) from None
    if not found:
        return range(0)
    return range(found[0], found[-1] + 1) if found[-1] - found[0] < len(found) else tuple(found)


def _eastwards(labels: Labels, first: str, last: str) -> list[int]:
    """One file counts from 0 to 360 degrees, and another from -180 to 180."""
    if float(first) > float(last):
        raise DatasetError(
            f"the longitudes {first}:{last} may go either way round. Give the western end first, as in -10:10"
        )
    turns = (
        _between(labels, *(repr(round(float(end) + turn, 9)) for end in (first, last)))
        for turn in (-360, 0, 360)
    )
    return sorted(set().union(*turns))


def _between(labels: Labels, first: str, last: str) -> list[int]:
    if labels.dtype.kind in "iuf":
        # In the coordinate's own precision, so that 0.1 is found among float32 labels.
        ends = np.array([first or "-inf", last or "inf"], labels.dtype if labels.dtype.kind == "f" else float)
        chosen = (labels >= ends.min()) & (labels <= ends.max())
        return np.flatnonzero(chosen).tolist()
    if labels.dtype.kind == "M" and _ISO_TIME.fullmatch(first) and _ISO_TIME.fullmatch(last):
        # Importing pandas for this would take as long as scanning a gigabyte.
        times = labels.astype("M8[us]")
        # A time in 2001, in the unit of "2001", is no later than that.
        start, stop = np.datetime64(first or "-9999"), np.datetime64(last or "9999")
        return np.flatnonzero((times >= start) & (times.astype(stop.dtype) <= stop)).tolist()
    if labels.dtype.kind in "Mm" or hasattr(labels[:1].tolist()[0], "calendar"):
        # The index knows that "2001" means all of that year.
        order = np.argsort(labels, kind="stable")
        order = order[labels[order] == labels[order]]  # not NaT
        index = (
            require("xarray", extra="formats", purpose="Selecting times")
            .IndexVariable("time", labels[order])
            .to_index()
        )
        return sorted(order[index.slice_indexer(first or None, last or None)].tolist())
    names = plain(labels)
    return list(range(names.index(first) if first else 0, names.index(last) + 1 if last else len(names)))


def _plain(label: Any) -> Any:
    if isinstance(label, bytes):
        return label.decode(errors="replace").strip()
    if isinstance(label, int | float | str):
        return label
    return label.isoformat() if hasattr(label, "isoformat") else str(label)


def _shown(labels: Labels) -> str:
    texts = list(map(str, plain(labels if len(labels) <= 8 else labels[[0, 1, -1]])))
    return (
        f"[{', '.join(texts)}]"
        if len(labels) <= 8
        else f"[{texts[0]}, {texts[1]}, ... {texts[2]}] ({len(labels)})"
    )
