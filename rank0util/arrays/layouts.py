"""Files that say in their own way what their axes are: the Well's HDF5, and anemoi's zarr stores."""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from rank0util.arrays.fields import Coordinate, Field
from rank0util.base.errors import DatasetError

WELL_FIELD = re.compile(r"t([012])_fields/([^/]+)")
"""A scalar, a vector or a tensor, and its name."""
WELL_COMPONENTS = ("component", "second_component")


def with_well_dimensions(name: str, field: Field, attributes: Mapping[str, Any]) -> Field:
    """An array of any other HDF5 file stays as it is."""
    if not (match := WELL_FIELD.fullmatch(name)) or "time_varying" not in attributes:
        return field
    outer = [dim for dim in ("sample", "time") if attributes.get(f"{dim}_varying")]
    inner = WELL_COMPONENTS[: int(match[1])]
    if (spatial := len(field.shape) - len(outer) - len(inner)) < 0:
        raise DatasetError(f"{name} has the shape {field.shape}, but should have {(*outer, ..., *inner)}")
    return replace(
        field, dims=(*outer, *(f"space_{axis}" for axis in range(spatial)), *inner), continued=False
    )


def is_anemoi(root: Any) -> bool:
    named = "variables" in root.attrs or "name_to_index" in root.attrs
    return named and "dates" in root and "data" in root and root["data"].ndim == 4


def with_anemoi_dimensions(root: Any, data: Field) -> Field:
    numbers = root.attrs.get("name_to_index", {})
    labels = {
        "time": root["dates"][:],
        "variable": np.array(root.attrs.get("variables") or sorted(numbers, key=numbers.get)),
    }
    if tuple(map(len, labels.values())) != data.shape[:2]:
        raise DatasetError(f"its data has the shape {data.shape}, which does not fit its dates and variables")

    def coordinate(name: str) -> Coordinate:
        return Coordinate((name,), labels[name]) if name in labels else Coordinate(("cell",), root[name][:])

    places = (name for name in ("latitudes", "longitudes") if name in root)
    return replace(
        data,
        dims=("time", "variable", "ensemble", "cell"),
        coordinates=(*labels, *places),
        coordinate=coordinate,
    )
