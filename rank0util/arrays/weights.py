"""Weights, given by position or by name, as numbers that broadcast to an array."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rank0util.arrays.blocks import Index, as_numpy, everything
from rank0util.arrays.coordinates import Labels, plain, positions
from rank0util.arrays.fields import Field
from rank0util.arrays.labelled import fields_of, is_labelled
from rank0util.base.errors import DatasetError

COSLAT = "coslat"

_LATITUDES = ("lat", "latitude", "lats", "rlat", "grid_latitude", "nav_lat", "xlat")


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

    def aligned(self, array: Field, index: Index) -> NDArray[np.float64]:
        """Numbers that broadcast to the positions `index` of `array`."""
        if self.dims is None or array.dims is None:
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
    if array.coordinate is None:
        return None
    # A rotated grid's own latitude, not the true one, gives the areas of its cells.
    for name in sorted(array.coordinates, key=lambda name: name not in (array.dims or ())):
        latitude = array.coordinate(name)
        units = str(latitude.attrs.get("units", "")).lower()
        names = (name.lower(), latitude.attrs.get("standard_name"))
        if latitude.dims and (units.endswith(("north", "_n")) or any(each in _LATITUDES for each in names)):
            angles = np.asarray(latitude.values, np.float64)
            angles = angles if units.startswith("rad") else np.radians(angles)
            if not np.all(abs(angles) < np.pi / 2 + 1e-5):
                raise DatasetError(f"its coordinate {name!r} is not between -90 and 90 degrees everywhere")
            return Weights(abs(np.cos(angles)), tuple(map(str, latitude.dims)))
    return None
