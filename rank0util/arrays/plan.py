"""From the metadata of all the sources to pieces of work, and from their results to the statistics."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from rank0util.arrays.blocks import REAL_KINDS, broadcast_part, narrowed, runs
from rank0util.arrays.coordinates import permutation, plain, positions
from rank0util.arrays.differences import paired, within
from rank0util.arrays.dimensions import kind_of_name
from rank0util.arrays.fields import Field, listed, naming
from rank0util.arrays.moments import LabelledMoments, Moments, check_channels
from rank0util.arrays.pieces import Pairs, Part, Piece
from rank0util.arrays.request import Request, Selection, check_meaning, selection_of
from rank0util.arrays.units import require_same_units
from rank0util.arrays.weights import COSLAT, Weights
from rank0util.base.errors import DatasetError

PIECE_VALUES = 1 << 26


@dataclass(frozen=True)
class Planned:
    piece: Piece
    channels: tuple[Sequence[int], ...]
    """For each channel axis, where the piece's channels are among those of the result."""


class Plan:
    """`add` each source, then measure each of `pieces()` and hand the results to `merged`.

    With `single`, a source of several arrays is refused unless the request names them.
    """

    def __init__(self, request: Request, places: Sequence[str], *, single: bool) -> None:
        self.notes: dict[str, str] = {}
        """Warnings, by topic."""
        self.ambiguity: str | None = None
        """The error for a caller who expects one array and has named none."""
        self.external: list[str] = []
        """The arrays whose values are in files other than the sources."""
        self._request, self._places, self._single = request, places, single
        self._selections: dict[str | None, list[Selection]] = {}
        self._known_dims: set[str] = set()
        self._sources: Counter[str | None] = Counter()
        self._unsuited: dict[str | None, str] = {}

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
        if self._single and self.ambiguity:
            raise DatasetError(f"it holds {listed(names)}; choose one with key=")
        reasons = {}
        for name in request.keys or names:
            field = request.view.of(fields[name])
            self._known_dims |= {*(field.dims or ()), *field.coordinates}
            if field.dtype.kind in REAL_KINDS:
                with naming(name or "the array"):
                    check_meaning(field, request)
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
            self._unsuited.setdefault(name, f"{self._places[source]}: {reason}")
            self.notes.setdefault(f"leaving out {name}", f"{self._places[source]}: leaving out {reason}")
        self._known_dims |= {
            request.rename.get(dim, dim) for each in fields.values() for dim in each.dims or ()
        }

    def pieces(self) -> Iterator[Planned]:
        """Raises `DatasetError` if the sources do not fit together."""
        self._check_request()
        for name, selections in self._selections.items():
            self._check_alike(selections)
            first, used = _first(selections), [each for each in selections if all(map(len, each.index))]
            aligned = [self._aligned(each, first) for each in used]
            with naming(name or "the array"):
                pairs = paired([each for each, _ in aligned], self._request.lags, self._places)
            for selection, channels in aligned:
                yield from self._cut(selection, channels, pairs[selection.source])

    def merged(self, results: Iterable[tuple[Planned, list[Moments]]]) -> list[dict[str | None, Moments]]:
        """For each lag, the arrays that have it."""
        totals = [
            {
                name: self._empty(_first(found))
                for name, found in self._selections.items()
                if not lag or found[0].diff is not None
            }
            for lag in self._request.lags
        ]
        for planned, by_lag in results:
            for arrays, moments in zip(totals, by_lag, strict=True):
                if planned.piece.part.name in arrays:
                    arrays[planned.piece.part.name]._merge_at(planned.channels, moments)
        return totals

    def units(self) -> dict[str | None, str | None]:
        return {
            name: next(filter(None, (each.units[""] for each in found)), None)
            for name, found in self._selections.items()
        }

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
            if all(each.weights is None for each in every):
                raise DatasetError(f"{COSLAT} needs a latitude, and no coordinate is named or marked as one")
            weighted = {dim for each in every if each.weights is not None for dim in each.dims or ()}
            names = {each.name for each in every if each.weights is not None}
            for each in (each for each in every if each.weights is None):
                # A series in time alone needs no weights. One on a grid of its own does.
                if (
                    each.name in names
                    or len(set(each.dims or ()) - weighted) > 1
                    or any(kind_of_name(dim) == "latitude" for dim in each.dims or ())
                ):
                    raise DatasetError(
                        f"{self._places[each.source]}: {each.name} has no latitude, so {COSLAT} "
                        "cannot weight it. "
                        "Leave it out with --key, or give the areas with --weights FILE"
                    )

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

    def _check_alike(self, selections: list[Selection]) -> None:
        """What the request means for an array must not change from one file to the next."""
        first, name = selections[0], selections[0].name or "the array"
        if first.name in self._unsuited:
            raise DatasetError(f"{self._unsuited[first.name]}, unlike in {self._places[first.source]}")
        declared: dict[str, tuple[str | None, str]] = {}
        for each in selections:
            place = self._places[each.source]
            for dim in self._request.dims:
                if (dim in (each.dims or ())) != (dim in (first.dims or ())):
                    raise DatasetError(
                        f"{name} has the dimensions {each.dims} in {place}, but {first.dims} in "
                        f"{self._places[first.source]}. "
                        f"If one has {dim!r} under another name, say --rename NAME={dim} (rename= in Python)"
                    )
            for dim, unit in each.units.items():
                if unit and not self._request.same_units:
                    require_same_units(dim or name, declared.setdefault(dim, (unit, place)), (unit, place))

    def _cut(self, whole: Selection, channels: list[Sequence[int]], pairs: list[Pairs]) -> Iterator[Planned]:
        for region in _blocks(whole):
            piece = Piece(
                Part(whole.source, whole.name, narrowed(whole.index, region)),
                whole.axes,
                None if whole.weights is None else broadcast_part(whole.weights, region),
                tuple(map(bool, self._request.lags)),
                whole.diff,
                tuple(filter(None, (within(each, region, whole.diff or 0) for each in pairs))),
            )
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
