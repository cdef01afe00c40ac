"""Arrays with named dimensions. xarray opens and decodes them."""

import contextlib
import functools
import re
import sys
from collections.abc import Callable, Hashable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from rank0util.arrays.decoding import PACKING, Decoder, as_decoded_by_xarray, quietly, unpacked
from rank0util.arrays.fields import Coordinate, Field
from rank0util.base.errors import DatasetError
from rank0util.base.extras import require

_NAMES_NON_DATA = ("bounds", "climatology", "grid_mapping")
_POSITION_UNITS = re.compile(r"degrees?_?(?:north|east|N|E)")
_DEFAULT_FILLS = {
    "f4": 9.969209968386869e36,
    "f8": 9.969209968386869e36,
    "i2": -32767,
    "u2": 65535,
    "i4": -2147483647,
    "u4": 4294967295,
    "i8": -9223372036854775806,
    "u8": 18446744073709551614,
}
"""What netCDF puts where nothing was written. Bytes have none, since any of their values may be data."""


def is_labelled(value: object) -> bool:
    xarray = sys.modules.get("xarray")
    return xarray is not None and isinstance(value, xarray.DataArray | xarray.Dataset)


def open_with_xarray(
    path: str,
    engine: str | None,
    stack: contextlib.ExitStack,
    zero_fill: Callable[[str], Mapping[str, Any]] | None = None,
) -> dict[str | None, Field]:
    """The variables of every group, which stay readable until `stack` closes.

    `zero_fill` gives the attributes that stand for a fill value of 0, for a variable's name.
    """
    xarray = require("xarray", extra="formats", purpose=f"Reading {path}")
    if engine:
        require({"netcdf4": "netCDF4"}.get(engine, engine), extra="formats", purpose=f"Reading {path}")
    elif not any(backend.guess_can_open(path) for backend in xarray.backends.list_engines().values()):
        raise DatasetError(
            "this is not an npy, npz or HDF5 file, nor netCDF or any other that xarray can read here"
        )
    # Values are decoded a block at a time, and each coordinate when it is needed.
    options = {"engine": engine, "mask_and_scale": False, "decode_times": False, "decode_timedelta": False}
    with quietly():
        if engine == "zarr":
            # Consolidated metadata may be out of date.
            options["consolidated"] = False
        groups = (
            xarray.open_groups(path, **options) if engine else {"/": xarray.open_dataset(path, **options)}
        )
    fields: dict[str | None, Field] = {}
    for group, dataset in groups.items():
        stack.callback(dataset.close)
        prefix = f"{group.strip('/')}/".lstrip("/")
        for name, variable in dataset.variables.items():
            if zero_fill and np.array_equal(variable.attrs.get("_FillValue"), 0):
                del variable.attrs["_FillValue"]
                variable.attrs.update({} if name in dataset.coords else zero_fill(f"{prefix}{name}"))
        inherited = {
            name: variable
            for parent, outer in sorted(groups.items())
            if prefix.startswith(f"{parent.strip('/')}/".lstrip("/"))
            for name, variable in outer.coords.variables.items()
        }
        for name, field in _fields(dataset, inherited, netcdf=engine == "netcdf4").items():
            fields[f"{prefix}{name}"] = field
    return fields


def fields_of(data: Any) -> dict[str | None, Field]:
    """Those of a Dataset, or the one of a DataArray, which has no name."""
    if hasattr(data, "data_vars"):
        return {str(name): field for name, field in _fields(data, {}, netcdf=False).items()}
    coordinates = dict(data.coords.variables)
    return {None: _field(data.variable, coordinates, _decoder(coordinates), netcdf=False)}


def with_dimensions(field: Field, dims: tuple[str, ...]) -> Field:
    """Those of `dims` that are scalar coordinates, as in a file of one time step, become axes of length 1."""
    new = tuple(
        dim
        for dim in dims
        if dim in field.coordinates and field.coordinate and not field.coordinate(dim).dims
    )
    if not new or field.dims is None:
        return field
    ones = (1,) * len(new)
    return replace(
        field,
        dims=new + field.dims,
        shape=ones + field.shape,
        chunks=field.chunks and ones + field.chunks,
        read=lambda region: field.read(region[len(new) :])[(None,) * len(new)],
    )


def _fields(dataset: Any, inherited: Mapping[Hashable, Any], *, netcdf: bool) -> dict[Hashable, Field]:
    variables = dataset.variables
    described = " ".join(
        str({**variable.encoding, **variable.attrs}.get(name, ""))
        for variable in variables.values()
        for name in _NAMES_NON_DATA
    )
    auxiliary = set(described.replace(":", " ").split())
    coordinates = {**inherited, **dataset.coords.variables} | {
        name: variable
        for name, variable in variables.items()
        if _POSITION_UNITS.fullmatch(str(variable.attrs.get("units")))
        and re.search("lat|lon", f"{name} {variable.attrs.get('standard_name')}".lower())
    }
    decode = _decoder(coordinates)
    return {
        name: replace(
            _field(variable, coordinates, decode, netcdf=netcdf),
            is_data=not (
                name in coordinates
                or name in auxiliary
                or "grid_mapping_name" in variable.attrs
                or str(name).endswith(("_bnds", "_bounds"))
            ),
        )
        for name, variable in variables.items()
    }


def _field(
    variable: Any, coordinates: Mapping[Hashable, Any], decode: Callable[[str], Any], *, netcdf: bool
) -> Field:
    attributes = as_decoded_by_xarray(variable.attrs, variable.encoding)
    decoder = Decoder(attributes, variable.dtype, _default_fill(variable, netcdf=netcdf))

    own = (name for name, each in coordinates.items() if each.sizes.items() <= variable.sizes.items())
    return Field(
        variable.dtype,
        variable.shape,
        lambda region: decoder(np.asarray(variable[region].values)),
        _chunks(variable),
        dims=tuple(map(str, variable.dims)),
        coordinates=tuple(map(str, own)),
        coordinate=decode,
        units=str(variable.attrs["units"]) if "units" in variable.attrs else None,
    )


def _default_fill(variable: Any, *, netcdf: bool) -> Any:
    """netCDF4 masks it where a variable declares no fill value, but xarray does not."""
    encoding = variable.encoding
    declared = {**encoding, **variable.attrs}
    stored = np.dtype(encoding.get("dtype", variable.dtype))
    # The caller's own xarray may have opened the file, and unpacked the value along with the others.
    netcdf = netcdf or "original_shape" in encoding or stored.kind == "f"
    if not netcdf or "_FillValue" in declared or stored.str[1:] not in _DEFAULT_FILLS:
        return None
    applied = {name: encoding[name] for name in PACKING if name in encoding and name != "missing_value"}
    fill = np.array([_DEFAULT_FILLS[stored.str[1:]]], stored)
    return unpacked(fill, applied).astype(variable.dtype)[0] if variable.dtype.kind in "iuf" else None


def _chunks(variable: Any) -> tuple[int, ...] | None:
    if variable.chunks:
        return tuple(max(1, sizes[0]) for sizes in variable.chunks)
    preferred = variable.encoding.get("preferred_chunks")
    return tuple(int(preferred.get(dim, 1)) for dim in variable.dims) if preferred else None


def _decoder(coordinates: Mapping[Hashable, Any]) -> Callable[[str], Any]:
    by_name = {str(name): variable for name, variable in coordinates.items()}

    @functools.cache
    def coordinate(name: str) -> Coordinate:
        variable = decode(name)
        return Coordinate(tuple(map(str, variable.dims)), variable.values, variable.attrs)

    def decode(name: str) -> Any:
        xarray = sys.modules["xarray"]
        variable = by_name[name].to_base_variable()
        gap = _default_fill(variable, netcdf=False) if _is_time(variable) else None
        if gap is not None and (variable.values == gap).any():  # A step whose time is not written yet.
            variable = variable.copy(data=np.where(variable.values == gap, np.nan, variable.values))
        raw = xarray.Dataset({"coordinate": variable})
        with quietly():
            # Such as "months since", which stay numbers.
            with contextlib.suppress(ValueError, OverflowError):
                return xarray.decode_cf(raw, decode_timedelta=False)["coordinate"].variable.load()
            return xarray.decode_cf(raw, decode_times=False)["coordinate"].variable.load()

    return coordinate


def _is_time(variable: Any) -> bool:
    """Whether it holds times as numbers."""
    return variable.dtype.kind in "iuf" and " since " in str(variable.attrs.get("units"))
