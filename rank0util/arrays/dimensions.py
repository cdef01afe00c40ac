"""What a dimension stands for, and the requests that could be taken in two ways."""

import re
from collections.abc import Collection, Mapping
from dataclasses import replace

from rank0util.arrays.coordinates import Bounds
from rank0util.arrays.fields import Coordinate, Field
from rank0util.base.errors import DatasetError

_NAMES = {
    "time": r"t|dates?|datetime|(valid|init|analysis|forecast_reference|ocean|x)?_?times?(_?\d+|_counter)?",
    "level": r"z|k|.*lev(el)?s?(_?\d+)?|.*layers?|pres(sure)?|isobaric.*|height.*|depth.*|alt(itude)?|hybrid"
    r"|sigma|bottom_top",
    "latitude": r"[rsx]?lats?(_?\d+)?|(grid_)?latitudes?|nav_lat",
    "longitude": r"[rsx]?long?s?(_?\d+)?|(grid_)?longitudes?|nav_lon",
    "channel": r"c|ch|.*(chan(nel)?|band|var(iable)?|feature|component|field|param(eter)?)s?|species|tracer",
}
_MOST_LAST_CHANNELS = 4
"""A last axis this short, after longer ones, is more likely the colours or components than a width."""
_SMALLEST_IMAGE = 8


def kind_of_name(name: str) -> str | None:
    return next((kind for kind, pattern in _NAMES.items() if re.fullmatch(pattern, name.lower())), None)


def kind_of(field: Field, name: str) -> str | None:
    """Of a dimension or a coordinate: by its labels and CF's attributes, or else by its name."""
    if field.coordinate is None or name not in field.coordinates:
        return kind_of_name(name)
    coordinate = field.coordinate(name)
    units, first = str(coordinate.attrs.get("units", "")).lower(), coordinate.values.flat[:1]
    signs = {
        "time": first.dtype.kind == "M"
        or " since " in units
        or any(hasattr(each, "calendar") for each in first),
        "level": coordinate.attrs.get("axis") == "Z" or "positive" in coordinate.attrs,
        "latitude": units.endswith(("north", "_n")),
        "longitude": units.endswith(("east", "_e")),
    }
    by_name = kind_of_name(name) or kind_of_name(str(coordinate.attrs.get("standard_name")))
    return next((kind for kind, shown in signs.items() if shown), by_name)


def renamed(field: Field, new_names: Mapping[str, str]) -> Field:
    """A name is left alone where the variable already has a dimension of the new one."""
    dims, decode = field.dims or (), field.coordinate
    new = {
        old: name
        for old, name in new_names.items()
        if old in (*dims, *field.coordinates) and name not in dims
    }
    if not new:
        return field
    old = {name: former for former, name in new.items()}

    def coordinate(name: str) -> Coordinate:
        found = decode(old.get(name, name))  # type: ignore[misc]
        return Coordinate(tuple(new.get(dim, dim) for dim in found.dims), found.values, found.attrs)

    kept = (new.get(name, name) for name in field.coordinates if name not in old)
    return replace(
        field, dims=tuple(new.get(dim, dim) for dim in dims), coordinates=tuple(kept), coordinate=coordinate
    )


def check_missing(field: Field, wanted: Collection[str]) -> None:
    """A variable may lack a dimension, as a surface field lacks levels, but not have it by another name."""
    dims = field.dims or ()
    for name in (name for name in wanted if name not in dims):
        if field.coordinate and name in field.coordinates:
            raise DatasetError(
                f"{name!r} is a coordinate along {field.coordinate(name).dims}; name that dimension"
            )
        kind = kind_of_name(name)
        for dim, size in zip(dims, field.shape, strict=False):
            if kind and dim not in wanted and kind_of(field, dim) == kind and (size > 1 or kind == "time"):
                raise DatasetError(
                    f"it has no dimension {name!r}, but has {dim!r}. If they are the same, say --rename "
                    f"{dim}={name} (rename= in Python). If not, name both, or leave it out with --key"
                )


def check_default_axis(field: Field) -> None:
    """The default is for arrays laid out as [N, C, ...]."""
    shape, advice = field.shape, "with --axis, or say --axis none for one channel in all (axis= in Python)"
    if len(shape) < 2 or shape[1] == 1:
        return
    if field.dims is None:
        channels_last = len(shape) > 3 and shape[-1] <= _MOST_LAST_CHANNELS < min(shape[-3:-1])
        if channels_last or (len(shape) == 3 and shape[1] == shape[2] >= _SMALLEST_IMAGE):
            raise DatasetError(
                f"its shape {shape} does not look like [N, C, ...]. Choose the channels {advice}"
            )
    elif kind_of(field, field.dims[1]) not in ("level", "channel") and not field.dims[1].startswith("dim_"):
        raise DatasetError(
            f"its second dimension, {field.dims[1]!r}, does not look like channels. Choose them among "
            f"{field.dims} with --keep or {advice}"
        )


def check_bounds(field: Field, dim: str, bounds: Bounds) -> None:
    """A year must not be compared with a count of months, or taken for a position."""
    if not any(re.match(r"\d{4}($|-)", end) for end in bounds) or kind_of(field, dim) != "time":
        return
    if field.labels(dim) is None:
        fault = "has no coordinate, and so no dates. Select by positions"
    elif " since " in (units := field.units_of(dim) or ""):
        fault = f"is in {units}, and cannot be read as dates. Select by its stored numbers"
    else:
        return
    raise DatasetError(f"{dim!r} {fault}, with a sign before one of four digits: +1548")
