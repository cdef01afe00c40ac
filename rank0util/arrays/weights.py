"""Weights, given by position or by name, as numbers that broadcast to an array."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rank0util.arrays.blocks import Index, as_numpy, everything
from rank0util.arrays.coordinates import Labels, plain, positions
from rank0util.arrays.dimensions import kind_of
from rank0util.arrays.fields import Coordinate, Field
from rank0util.arrays.labelled import fields_of, is_labelled
from rank0util.base.errors import DatasetError

COSLAT = "coslat"

_EVEN = 0.05
"""How much a grid's spacing may vary. That of Gaussian latitudes varies by 1%."""


@dataclass(frozen=True, eq=False)
class Weights:
    values: NDArray[np.float64]
    dims: tuple[str, ...] | None = None
    """None for weights that broadcast by position."""
    labels: dict[str, Labels] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if not np.all(np.isfinite(self.values) & (self.values >= 0)):
            raise DatasetError("weights must be finite and not negative")

    @classmethod
    def of(cls, given: Any) -> "Weights":
        """From a DataArray, a `Field`, or anything that numpy takes."""
        if isinstance(given, Weights):
            return given
        if is_labelled(given) and hasattr(given, "shape"):
            given = fields_of(given)[None]
        if isinstance(given, Field):
            labels = {dim: found for dim in given.dims or () if (found := given.labels(dim)) is not None}
            return cls(np.asarray(given.take(everything(given.shape)), np.float64), given.dims, labels)
        try:
            return cls(np.asarray(as_numpy(given), np.float64))
        except (TypeError, ValueError):
            raise DatasetError(
                f"the weights, {type(given).__name__}, do not broadcast: they are not numbers"
            ) from None

    def identity(self) -> object:
        return self.values, self.dims, {dim: plain(labels) for dim, labels in self.labels.items()}

    def by_position(self, shape: tuple[int, ...]) -> NDArray[np.float64]:
        """With as many axes as `shape`."""
        try:
            np.broadcast_to(self.values, shape)
        except ValueError:
            raise DatasetError(
                f"the weights, {self.values.shape}, do not broadcast to the array's shape {shape}"
            ) from None
        return self.values[(None,) * (len(shape) - self.values.ndim) + (...,)]

    def check_axis(self, shape: tuple[int, ...], *, named: bool = False) -> None:
        """Weights by latitude would broadcast along the longitude of a square grid."""
        if (
            self.values.ndim == 1
            and len(shape) > (1 if named else 2)
            and shape[-2] == shape[-1] == len(self.values) > 1
        ):
            raise DatasetError(
                f"the {shape[-1]} weights fit either of the last two axes of {shape}. Give them the shape "
                f"({shape[-1]}, 1) or (1, {shape[-1]}), or names, as a DataArray or a netCDF file has"
            )

    def aligned(self, array: Field, index: Index) -> NDArray[np.float64]:
        """Numbers that broadcast to the positions `index` of `array`."""
        if self.dims is None or array.dims is None:
            self.check_axis(array.shape, named=array.dims is not None)
            values = self.by_position(array.shape)
            for axis, chosen in enumerate(index):
                if values.shape[axis] > 1 and chosen != range(array.shape[axis]):
                    values = values.take(chosen, axis)
            return values
        values = self.values
        for axis, dim in enumerate(self.dims):
            if dim not in array.dims:
                raise DatasetError(f"the weights have the dimension {dim!r}, and it has only {array.dims}")
            values = values.take(self._positions(dim, array, index[array.dims.index(dim)]), axis)
        order = [self.dims.index(dim) for dim in array.dims if dim in self.dims]
        return values.transpose(order)[
            (*(slice(None) if dim in self.dims else None for dim in array.dims), ...)
        ]

    def _positions(self, dim: str, array: Field, chosen: Any) -> NDArray[np.intp]:
        assert self.dims is not None and array.dims is not None
        labels = array.labels(dim)
        if labels is not None and dim in self.labels:
            found = positions(labels[np.array(chosen, np.intp)], self.labels[dim])
        else:
            same_size = self.values.shape[self.dims.index(dim)] == array.shape[array.dims.index(dim)]
            found = chosen if same_size else None
        if found is None:
            raise DatasetError(f"the weights do not cover its coordinate {dim!r}")
        return np.array(found, np.intp)


def cosine_of_latitude(array: Field) -> Weights | None:
    """None if `array` has no latitude."""
    if (latitude := _angle(array, "latitude")) is None:
        return None
    if not np.all(abs(latitude.values) < np.pi / 2 + 1e-5):
        raise DatasetError("its latitude is not between -90 and 90 degrees everywhere")
    return Weights(abs(np.cos(latitude.values)), latitude.dims)


def check_regular_grid(array: Field) -> None:
    """Only there is the cosine of the latitude a cell's area."""
    latitude, longitude = _angle(array, "latitude"), _angle(array, "longitude")
    if latitude is None:
        return
    rings, cells = np.unique(latitude.values.round(6), return_counts=True)
    steps = np.diff(rings)
    if len(rings) > 3 and min(-rings[0], rings[-1]) > np.radians(85):  # Some models halve the polar cells.
        steps = steps[1:-1]
    regular = _is_even(steps) and np.ptp(cells) == 0
    if longitude is not None:
        meridians = np.unique((longitude.values % (2 * np.pi)).round(6))
        gaps = np.sort(np.diff(meridians, append=meridians[0] + 2 * np.pi))[:-1]  # One lies outside a region.
        product = longitude.dims != latitude.dims or len(rings) * len(meridians) == latitude.values.size
        regular = regular and product and _is_even(gaps[gaps > 1e-5])
    if not regular:
        raise DatasetError(
            f"its grid is not regular in latitude and longitude, so {COSLAT} is not the area of its cells. "
            "Give the areas with --weights FILE (weights= in Python)"
        )


def _is_even(steps: NDArray[np.float64]) -> bool:
    return not len(steps) or bool(np.ptp(steps) <= _EVEN * steps.max())


def _angle(array: Field, kind: str) -> Coordinate | None:
    """In radians. A rotated grid's own latitude, not the true one, gives the areas of its cells."""
    for name in sorted(array.coordinates, key=lambda name: name not in (array.dims or ())):
        if array.coordinate and kind_of(array, name) == kind and (found := array.coordinate(name)).dims:
            angles = np.asarray(found.values, np.float64)
            return Coordinate(
                found.dims,
                angles if (array.units_of(name) or "").lower().startswith("rad") else np.radians(angles),
            )
    return None
