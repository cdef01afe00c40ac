"""Which statistics are asked for, and what that means for one array."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from types import EllipsisType
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from rank0util.arrays.blocks import REAL_KINDS, Index, everything
from rank0util.arrays.coordinates import Bounds, Labels, parse_bounds, selected
from rank0util.arrays.dimensions import check_bounds, check_default_axis, check_missing, kind_of, renamed
from rank0util.arrays.fields import Field
from rank0util.arrays.labelled import with_dimensions
from rank0util.arrays.lags import Lag, parse_lag
from rank0util.arrays.moments import Axis, channel_axes
from rank0util.arrays.weights import COSLAT, Weights, check_regular_grid, cosine_of_latitude
from rank0util.base.errors import DatasetError


@dataclass(frozen=True)
class Request:
    keys: tuple[str, ...] = ()
    """With none, every array that suits the rest."""
    axis: int | tuple[int, ...] | None = None
    keep: tuple[str, ...] | None = None
    select: dict[str, Bounds] = field(default_factory=dict)
    """By a dimension's name, or by an axis's number as text."""
    diff: str | int | None = None
    lags: tuple[Lag, ...] = (0,)
    """One result for each. Lag 0 stands for the values themselves."""
    weights: Weights | str | None = None
    rename: dict[str, str] = field(default_factory=dict)
    zeros: str | None = None
    same_units: bool = False
    axis_is_default: bool = False

    @classmethod
    def of(
        cls,
        keys: Iterable[object],
        axis: Axis | EllipsisType,
        *,
        keep: str | Iterable[str] | None = None,
        select: Mapping[Any, Any] | None = None,
        diff: str | int | None = None,
        lag: Any = None,
        weights: Any = None,
        rename: Mapping[str, str] | None = None,
        zeros: str | None = None,
        same_units: bool = False,
    ) -> "Request":
        """In one spelling, so that the command and the function share cache entries."""
        if keep is not None:
            if axis is not ...:
                raise DatasetError("give the channels by axis or by keep, not both")
            keep, axis = tuple(dict.fromkeys([keep] if isinstance(keep, str) else keep)), None
        if diff is None and lag is not None:
            raise DatasetError("a lag needs --diff, the dimension to take differences along")
        if zeros not in (None, "data", "missing"):
            raise DatasetError(f'zeros are "data" or "missing", not {zeros!r}')
        return cls(
            tuple(sorted({str(key).strip("/") for key in keys})),
            1
            if axis is ...
            else tuple(axis)
            if isinstance(axis, Iterable)
            else None
            if axis is None
            else int(axis),
            keep,
            dict(sorted((str(dim), parse_bounds(given)) for dim, given in (select or {}).items())),
            int(diff) if diff is not None and _is_number(str(diff)) else diff,
            (0,) if diff is None else (parse_lag(1 if lag is None else lag),),
            None,
            dict(sorted((rename or {}).items())),
            zeros,
            bool(same_units),
            axis is ...,
        ).with_weights(weights)

    def with_weights(self, weights: Any) -> "Request":
        if isinstance(weights, str) and weights != COSLAT:
            raise DatasetError(f"weights are numbers or {COSLAT!r}, not {weights!r}")
        return replace(
            self, weights=weights if weights is None or isinstance(weights, str) else Weights.of(weights)
        )

    @property
    def dims(self) -> tuple[str, ...]:
        """All that it names."""
        given = [*(self.keep or ()), *self.select, self.diff]
        return tuple(dict.fromkeys(dim for dim in given if isinstance(dim, str) and not _is_number(dim)))

    @property
    def view(self) -> "View":
        return View(self.dims, self.rename, self.zeros)

    def identity(self) -> dict[str, Any]:
        weights = self.weights.identity() if isinstance(self.weights, Weights) else self.weights
        return vars(self) | {"weights": weights, "lags": repr(self.lags)}


class View(NamedTuple):
    """How a request sees the arrays of a file."""

    dims: tuple[str, ...]
    rename: dict[str, str]
    zeros: str | None

    def of(self, array: Field) -> Field:
        return with_dimensions(renamed(array, self.rename), self.dims)


@dataclass(frozen=True)
class Selection:
    """The requested values of one array."""

    source: int
    name: str | None
    dims: tuple[str, ...] | None
    index: Index
    labels: tuple[Labels | None, ...]
    """For each axis, of the chosen positions."""
    axes: tuple[int, ...]
    """Those of the channels."""
    weights: NDArray[np.float64] | None
    chunks: tuple[int, ...] | None
    divisible: bool
    units: dict[str, str | None]
    """Of the values, under no name, and of each coordinate that selects."""
    diff: int | None
    """The axis of the differences."""
    is_time: bool
    """Whether that is a dimension of time, whose steps must be even."""
    continued: bool
    """Whether differences go on into the next file."""

    @property
    def channels(self) -> tuple[int, ...]:
        return tuple(len(self.index[axis]) for axis in self.axes) or (1,)

    @property
    def channel_dims(self) -> tuple[str, ...] | None:
        return None if self.dims is None else tuple(self.dims[axis] for axis in self.axes)


def check_meaning(array: Field, request: Request) -> None:
    """Raises `DatasetError` where the request could mean two things for this array."""
    check_missing(array, request.dims if array.dims else ())
    if request.axis_is_default:
        check_default_axis(array)
    if isinstance(request.weights, str):
        check_regular_grid(array)


def selection_of(source: int, name: str | None, array: Field, request: Request) -> Selection:
    """Raises `DatasetError` for an array that does not suit the request."""
    if array.dtype.hasobject and array.dims is None:
        raise DatasetError("it holds Python objects, which are never unpickled")
    if array.dtype.kind not in REAL_KINDS:
        raise DatasetError(f"statistics need real numbers, not {array.dtype}")
    if array.dims is None and (request.dims or request.weights == COSLAT):
        raise DatasetError(
            "its dimensions have no names. Choose the channels by axis, and give the axes and "
            "weights as numbers"
        )
    dims = array.dims or ()
    index, labels = _selected(array, request.select)
    if request.keep is None:
        axes = channel_axes(request.axis, array.shape)
    else:
        axes = tuple(dims.index(dim) for dim in request.keep if dim in dims)
    diff = None if request.diff is None else _axis(array, request.diff)
    if diff is None and 0 not in request.lags:
        raise DatasetError(f"it has no dimension {request.diff!r}, only {dims}")
    if diff in axes:
        raise DatasetError(f"{request.diff!r} cannot be both the channels and differenced; name the channels")
    weights = cosine_of_latitude(array) if isinstance(request.weights, str) else request.weights
    return Selection(
        source,
        name,
        array.dims,
        index,
        labels,
        axes,
        None if weights is None else weights.aligned(array, index),
        array.chunks,
        not (array.streamed or array.fortran),
        {"": array.units} | {dim: array.units_of(dim) for dim in request.select},
        diff,
        isinstance(request.diff, str) and kind_of(array, request.diff) == "time",
        isinstance(request.diff, str) and array.continued,
    )


def _selected(array: Field, select: Mapping[str, Bounds]) -> tuple[Index, tuple[Labels | None, ...]]:
    index = list(everything(array.shape))
    labels = list(map(array.labels, array.dims or ())) or [None] * len(index)
    for dim, bounds in select.items():
        if (axis := _axis(array, dim)) is None:
            continue
        check_bounds(array, dim, bounds)
        found = None if _is_number(dim) else labels[axis]
        longitude = found is not None and kind_of(array, dim) == "longitude"
        index[axis] = selected(dim, found, array.shape[axis], bounds, longitude=longitude)
        if (own := labels[axis]) is not None:
            labels[axis] = own[np.array(index[axis], np.intp)]
    return tuple(index), tuple(labels)


def _axis(array: Field, dim: str | int) -> int | None:
    if _is_number(str(dim)):
        return channel_axes((int(dim),), array.shape)[0]
    return array.dims.index(str(dim)) if array.dims and dim in array.dims else None


def _is_number(text: str) -> bool:
    return text.removeprefix("-").isdecimal()
