"""From the metadata of all the sources to pieces of work, and from their results to the statistics."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from rank0util.arrays.blocks import broadcast_part, narrowed, runs
from rank0util.arrays.coordinates import permutation, plain, positions
from rank0util.arrays.differences import in_sequence, step_before
from rank0util.arrays.fields import Field, listed, naming
from rank0util.arrays.labelled import with_dimensions
from rank0util.arrays.moments import LabelledMoments, Moments, check_channels
from rank0util.arrays.pieces import Part, Piece
from rank0util.arrays.request import Request, Selection, selection_of
from rank0util.arrays.weights import COSLAT, Weights
from rank0util.base.errors import DatasetError

PIECE_VALUES = 1 << 26


@dataclass(frozen=True)
class Planned:
    piece: Piece
    channels: tuple[Sequence[int], ...]
    """For each channel axis, where the piece's channels are among those of the result."""


class Plan:
    """`add` each source, then measure each of `pieces()` and hand the results to `merged`."""

    def __init__(self, request: Request, places: Sequence[str]) -> None:
        self.notes: dict[str, str] = {}
        """Warnings, by topic."""
        self.ambiguity: str | None = None
        """The error for a caller who expects one array and has named none."""
        self.external: list[str] = []
        """The arrays whose values are in files other than the sources."""
        self._request, self._places = request, places
        self._selections: dict[str | None, list[Selection]] = {}
        self._known_dims: set[str] = set()
        self._sources: Counter[str | None] = Counter()

    def add(self, source: int, fields: Mapping[str | None, Field]) -> None:
        """Call inside `naming` the source."""
        request = self._request
        names = [name for name, field in fields.items() if field.is_data]
        if missing := [key for key in request.keys if key not in fields]:
            raise DatasetError(f"no array is named {missing[0]!r}; it holds {listed(names)}")
        if len(names) > 1 and not request.keys:
            self.ambiguity = self.ambiguity or f"{self._places[source]}: it holds {listed(names)}"
        if fields and not (names or request.keys):
            raise DatasetError(f"it holds only the coordinates {listed(list(fields))}; name one as the key")
        reasons = {}
        for name in request.keys or names:
            field = with_dimensions(fields[name], request.dims)
            try:
                selection = selection_of(source, name, field, request)
            except DatasetError as error:
                reasons[name] = f"{name}: {error}" if name else str(error)
                continue
            if field.flaw:
                raise DatasetError(f"{name}: {field.flaw}")
            self._selections.setdefault(name, []).append(selection)
            self._sources[name] += 1
            self.external += [f"the files behind {name} in {self._places[source]}"] * field.external
        if len(reasons) == len(request.keys or names) or (request.keys and reasons):
            raise DatasetError(next(iter(reasons.values()), "it holds no array"))
        for name, reason in reasons.items():
            self.notes.setdefault(f"leaving out {name}", f"{self._places[source]}: leaving out {reason}")
        known = {dim for field in fields.values() for dim in (*(field.dims or ()), *field.coordinates)}
        self._known_dims |= known

    def pieces(self) -> Iterator[Planned]:
        """Raises `DatasetError` if the sources do not fit together."""
        self._check_request()
        for name, selections in self._selections.items():
            first, used = _first(selections), [each for each in selections if all(map(len, each.index))]
            aligned = {each.source: self._aligned(each, first) for each in used}
            earlier = None
            for selection, channels in (aligned[each.source] for each in self._ordered(used)):
                with naming(self._places[selection.source]), naming(name or "the array"):
                    yield from self._cut(selection, channels, earlier)
                earlier = selection

    def merged(self, results: Iterable[tuple[Planned, Moments]]) -> dict[str | None, Moments]:
        totals = {name: self._empty(_first(selections)) for name, selections in self._selections.items()}
        for planned, moments in results:
            totals[planned.piece.part.name]._merge_at(planned.channels, moments)
        return totals

    def in_some_sources_only(self) -> list[str | None]:
        return [name for name, count in self._sources.items() if count < len(self._places)]

    def _empty(self, first: Selection) -> Moments:
        moments = Moments(self._request.axis)
        if (dims := first.channel_dims) is not None:
            labels = {dim: first.labels[axis] for dim, axis in zip(dims, first.axes, strict=True)}
            coords = {dim: plain(each) for dim, each in labels.items() if each is not None}
            moments = LabelledMoments(
                first.axes if self._request.keep is not None else moments.axis, dims, coords
            )
        moments._state_for(first.channels)
        return moments

    def _check_request(self) -> None:
        request, every = self._request, [each for found in self._selections.values() for each in found]
        dims = list(dict.fromkeys(dim for each in every for dim in each.dims or ()))
        for dim in request.dims:
            # A variable that was asked for by name may lack a dimension that the others of its file have.
            if dim not in dims and not (request.keys and dim in self._known_dims):
                raise DatasetError(f"no variable has the dimension {dim!r}; there are {listed(dims)}")
        if request.weights == COSLAT:
            bare = list(dict.fromkeys(each.name for each in every if each.weights is None))
            if all(each.weights is None for each in every):
                raise DatasetError(f"{COSLAT} needs a latitude, and no coordinate is named or marked as one")
            if bare:
                self.notes[COSLAT] = f"not weighted, for lack of a latitude: {listed(bare)}"

    def _aligned(self, selection: Selection, first: Selection) -> tuple[Selection, list[Sequence[int]]]:
        """With the channel dimensions of `first`, and where its channels are among those of `first`."""
        other = self._places[first.source]
        with naming(self._places[selection.source]), naming(selection.name or "the array"):
            dims = first.channel_dims
            if dims and selection.dims and set(dims) <= set(selection.dims):
                selection = replace(selection, axes=tuple(map(selection.dims.index, dims)))
            elif dims is not None and selection.channel_dims not in (None, dims):
                raise DatasetError(
                    f"its channels are along {selection.channel_dims}, but those of {other} along {dims}"
                )
            channels = [
                permutation(
                    dim, selection.labels[own], first.labels[theirs], len(selection.index[own]), other
                )
                for dim, theirs, own in zip(dims or (), first.axes, selection.axes, strict=False)
            ]
            check_channels(dims or self._request.axis, selection.channels, first.channels)
            self._check_positional_weights(selection, first)
        if None not in (selection.units, first.units) and selection.units != first.units:
            self.notes[f"units of {first.name}"] = (
                f"{first.name} is in {first.units!r} in {other}, but in {selection.units!r} in "
                f"{self._places[selection.source]}. Its values are pooled as they are"
            )
        return selection, channels or [range(size) for size in selection.channels]

    def _check_positional_weights(self, selection: Selection, first: Selection) -> None:
        weights, dims = self._request.weights, selection.dims
        if not isinstance(weights, Weights) or weights.dims is not None or not dims or first.dims is None:
            return
        advice = "The weights have no names, so give them as a DataArray or in a netCDF file"
        shape = (1,) * (len(dims) - weights.values.ndim) + weights.values.shape
        for axis in (axis for axis, size in enumerate(shape) if size > 1):
            theirs, own = first.labels[axis - len(dims)], selection.labels[axis]
            reordered = theirs is not None and own is not None and isinstance(positions(theirs, own), tuple)
            if reordered or (dims != first.dims and set(dims) == set(first.dims)):
                raise DatasetError(
                    f"{dims[axis]!r} is not in the order of {self._places[first.source]}. {advice}"
                )
        if weights.values.ndim == 1 and len(dims) > 1 and len(selection.index[-2]) == shape[-1] > 1:
            self.notes["weights"] = f"weighting along {dims[-1]!r}, though {dims[-2]!r} is as long. {advice}"

    def _ordered(self, selections: list[Selection]) -> list[Selection]:
        if self._request.diff is None:
            return selections
        ordered, note = in_sequence(selections, self._request.diff, self._places)
        if note:
            self.notes.setdefault("steps", note)
        return ordered

    def _cut(
        self, whole: Selection, channels: list[Sequence[int]], earlier: Selection | None
    ) -> Iterator[Planned]:
        dim = self._request.diff
        diff = None if dim is None or whole.dims is None else whole.dims.index(dim)
        before, before_axes = None, tuple(range(len(whole.index)))
        if dim is not None and earlier is not None:
            before, before_axes = step_before(whole, earlier, dim, self._places[earlier.source])
        for region in _blocks(whole):
            piece = Piece(
                Part(whole.source, whole.name, narrowed(whole.index, region)),
                whole.axes,
                None if whole.weights is None else broadcast_part(whole.weights, region),
                diff,
            )
            if diff is not None and (start := region[diff].start):
                step = (*region[:diff], slice(start - 1, start), *region[diff + 1 :])
                own = Part(whole.source, whole.name, narrowed(whole.index, step))
                piece = replace(piece, before=own, before_axes=tuple(range(len(region))))
            elif before is not None:
                theirs = [region[before_axes.index(axis)] for axis in range(len(region))]
                theirs[before_axes[diff or 0]] = slice(None)
                index = narrowed(before.index, tuple(theirs))
                piece = replace(piece, before=replace(before, index=index), before_axes=before_axes)
            placed = [each[region[axis]] for each, axis in zip(channels, whole.axes, strict=False)]
            yield Planned(piece, tuple(placed or channels))


def _blocks(selection: Selection) -> Iterator[tuple[slice, ...]]:
    """Runs of whole chunks along the first axis that has several. Appending changes only the last run."""
    index = selection.index
    chunks = selection.chunks or (1,) * len(index)
    whole = [slice(0, len(each)) for each in index]
    axis = next(
        (axis for axis, each in enumerate(index) if each[0] // chunks[axis] < each[-1] // chunks[axis]), None
    )
    if axis is None or not selection.divisible:
        yield tuple(whole)
        return
    per_chunk = chunks[axis] * math.prod(map(len, index)) // len(index[axis])
    for run in runs(index[axis], chunks[axis] * max(1, PIECE_VALUES // per_chunk)):
        yield (*whole[:axis], run, *whole[axis + 1 :])


def _first(selections: list[Selection]) -> Selection:
    """It decides the order of the channels, even if none of its time steps is selected."""
    return next((each for each in selections if all(each.channels)), selections[0])
