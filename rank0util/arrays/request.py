"""Which statistics are asked for, and what that means for one array."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rank0util.arrays.blocks import REAL_KINDS, Index, everything
from rank0util.arrays.coordinates import Bounds, Labels, parse_bounds, selected
from rank0util.arrays.fields import Field
from rank0util.arrays.labelled import check_bounds
from rank0util.arrays.moments import Axis, channel_axes
from rank0util.arrays.weights import COSLAT, Weights, cosine_of_latitude
from rank0util.base.errors import DatasetError


@dataclass(frozen=True)
class Request:
    keys: tuple[str, ...]
    """With none, every array that suits the rest."""
    axis: int | tuple[int, ...] | None
    keep: tuple[str, ...] | None
    select: dict[str, Bounds]
    diff: str | None
    weights: Weights | str | None

    @classmethod
    def of(
        cls,
        keys: Iterable[object],
        axis: Axis,
        keep: str | Iterable[str] | None,
        select: Mapping[str, Any] | None,
        diff: str | None,
        weights: Any,
    ) -> "Request":
        """In one spelling, so that the command and the function share cache entries."""
        if keep is not None:
            keep, axis = tuple(dict.fromkeys([keep] if isinstance(keep, str) else keep)), None
            if diff in keep:
                raise DatasetError(f"{diff!r} cannot be both kept and differenced")
        return cls(
            tuple(sorted({str(key).strip("/") for key in keys})),
            axis
            if axis is None or isinstance(axis, int)
            else tuple(axis)
            if isinstance(axis, Iterable)
            else int(axis),
            keep,
            {dim: parse_bounds(given) for dim, given in sorted((select or {}).items())},
            diff,
            None,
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
        return tuple(dict.fromkeys([*(self.keep or ()), *self.select, *filter(None, [self.diff])]))

    def identity(self) -> dict[str, Any]:
        weights = self.weights.identity() if isinstance(self.weights, Weights) else self.weights
        return vars(self) | {"weights": weights}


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
    units: str | None

    @property
    def channels(self) -> tuple[int, ...]:
        return tuple(len(self.index[axis]) for axis in self.axes) or (1,)

    @property
    def channel_dims(self) -> tuple[str, ...] | None:
        return None if self.dims is None else tuple(self.dims[axis] for axis in self.axes)


def selection_of(source: int, name: str | None, field: Field, request: Request) -> Selection:
    """Raises `DatasetError` for an array that does not suit the request."""
    if field.dtype.hasobject and field.dims is None:
        raise DatasetError("it holds Python objects, which are never unpickled")
    if field.dtype.kind not in REAL_KINDS:
        raise DatasetError(f"statistics need real numbers, not {field.dtype}")
    if field.dims is None and (request.dims or request.weights == COSLAT):
        raise DatasetError(
            "its dimensions have no names. Choose the channels by axis, and give weights as numbers"
        )
    dims = field.dims or ()
    if request.diff is not None and request.diff not in dims:
        raise DatasetError(f"it has no dimension {request.diff!r}, only {dims}")
    index, labels = list(everything(field.shape)), list(map(field.labels, dims))
    for axis, dim in enumerate(dims):
        if dim in request.select:
            check_bounds(field, dim, request.select[dim])
            found = labels[axis]
            index[axis] = selected(dim, found, field.shape[axis], request.select[dim])
            labels[axis] = None if found is None else found[np.array(index[axis], np.intp)]
    if request.keep is None:
        axes = channel_axes(request.axis, field.shape)
    else:
        axes = tuple(dims.index(dim) for dim in request.keep if dim in dims)
    if request.diff is not None and dims.index(request.diff) in axes:
        raise DatasetError(f"{request.diff!r} cannot be both the channels and differenced; name the channels")
    weights = cosine_of_latitude(field) if isinstance(request.weights, str) else request.weights
    return Selection(
        source,
        name,
        field.dims,
        tuple(index),
        tuple(labels) or (None,) * len(index),
        axes,
        None if weights is None else weights.aligned(field, tuple(index)),
        field.chunks,
        not (field.streamed or field.fortran),
        field.units,
    )
