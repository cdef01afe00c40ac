"""The arrays in a file or a zarr store. Nothing is ever unpickled."""

import base64
import contextlib
import os
import stat
import zipfile
from collections.abc import Iterator
from dataclasses import replace
from typing import IO, Any

import numpy as np

from rank0util.arrays import labelled
from rank0util.arrays.decoding import FILLS, ZERO_IN_DOUBT, Decoder
from rank0util.arrays.fields import Field
from rank0util.arrays.layouts import is_anemoi, with_anemoi_dimensions, with_well_dimensions
from rank0util.base.errors import DatasetError
from rank0util.base.extras import require
from rank0util.scan import hdf5, netcdf3
from rank0util.scan.npy import HEAD_BYTES, MAGIC, NpyArray, check_archive, parse_header
from rank0util.state import missing_sources

ZARR_METADATA = ("zarr.json", ".zarray", ".zgroup", ".zattrs", ".zmetadata")


Fields = dict[str | None, Field]
"""By name. The one array of an npy file has none."""


@contextlib.contextmanager
def open_fields(path: str, zeros: str | None = None) -> Iterator[Fields]:
    """The format is told by the file's first bytes. Use inside `naming(path)`."""
    status = os.stat(path)
    with contextlib.ExitStack() as stack:
        if is_zarr_store(path):
            yield _zarr(path, zeros, stack)
            return
        if not stat.S_ISREG(status.st_mode):
            raise DatasetError("this is not a file or a zarr store; name the files themselves")
        file = stack.enter_context(open(path, "rb"))
        start = file.read(hdf5.OFFSETS[-1] + len(hdf5.MAGIC))
        file.seek(0)
        if start.startswith(MAGIC):
            yield {None: _npy("the array", file, status.st_size)}
        elif start.startswith(b"PK"):
            yield _npz(stack.enter_context(zipfile.ZipFile(file)), stack)
        elif any(start.startswith(hdf5.MAGIC, offset) for offset in hdf5.OFFSETS):
            yield _hdf5(path, stack)
        elif start.startswith(netcdf3.MAGIC):
            netcdf3.check_length(path)
            yield labelled.open_with_xarray(path, "netcdf4", stack)
        else:
            yield labelled.open_with_xarray(path, None, stack)


def is_zarr_store(path: str) -> bool:
    return any(os.path.isfile(os.path.join(path, name)) for name in ZARR_METADATA)


def _npz(archive: zipfile.ZipFile, stack: contextlib.ExitStack) -> Fields:
    check_archive(archive)
    fields: Fields = {}
    for member in archive.infolist():
        if member.filename.endswith(".npy"):
            name, stream = member.filename.removesuffix(".npy"), stack.enter_context(archive.open(member))
            fields[name] = _npy(name, stream, member.file_size, streamed=True)
    return fields


def _npy(name: str, stream: IO[bytes], size: int, *, streamed: bool = False) -> Field:
    header = parse_header(stream.read(HEAD_BYTES), name)
    if not header.dtype.hasobject:
        header.check_size(size, name)
    read = NpyArray(stream, header).__getitem__
    return Field(header.dtype, header.shape, read, fortran=header.fortran, streamed=streamed)


def _zarr(path: str, zeros: str | None, stack: contextlib.ExitStack) -> Fields:
    """xarray opens only groups whose arrays all have dimension names. The others are read as plain arrays."""
    zarr = require("zarr", extra="formats", purpose=f"Reading {path}")
    root = open_zarr(path)
    if isinstance(root, zarr.Array):
        return {None: _zarr_field(root, zeros)}
    if is_anemoi(root):
        others = {
            array.path: replace(_zarr_field(array, "data"), is_data=False) for array in _zarr_arrays(root)
        }
        return {**others, "data": with_anemoi_dimensions(root, _zarr_field(root["data"], "data"))}
    try:
        return labelled.open_with_xarray(
            path, "zarr", stack, lambda name: _zarr_attributes(root[name], zeros)
        )
    except KeyError:
        return {array.path: _zarr_field(array, zeros) for array in _zarr_arrays(root)}


def open_zarr(path: str, mode: str = "r") -> Any:
    """Without its consolidated metadata, which may be out of date."""
    zarr = require("zarr", extra="formats", purpose=f"Reading {path}")
    root = zarr.open(path, mode=mode)
    if getattr(getattr(root, "metadata", None), "consolidated_metadata", None):
        return zarr.open_group(path, mode=mode, use_consolidated=False)
    return root


def _zarr_arrays(group: Any) -> Iterator[Any]:
    yield from (array for _, array in sorted(group.arrays()))
    for _, inner in sorted(group.groups()):
        yield from _zarr_arrays(inner)


def _hdf5(path: str, stack: contextlib.ExitStack) -> Fields:
    h5py = require("h5py", extra="formats", purpose=f"Reading {path}")
    hdf5.check_strings(path)
    with contextlib.ExitStack() as plain:
        file = plain.enter_context(h5py.File(path, "r", locking=False))
        names: list[str] = []
        file.visit(names.append)
        datasets = {
            name: item
            for name in names
            if isinstance(item := file[name], h5py.Dataset) and item.shape is not None
        }
        if "_NCProperties" not in file.attrs and not any(
            _is_from_netcdf(path, item.attrs) for item in datasets.values()
        ):
            stack.push(plain.pop_all())
            return {
                name: with_well_dimensions(name, _hdf5_field(item), item.attrs)
                for name, item in datasets.items()
            }
        # Without fill values, netCDF too reads what was never written as zeros.
        unfilled = (
            name
            for name, item in datasets.items()
            if item.id.get_create_plist().get_fill_time() == h5py.h5d.FILL_TIME_NEVER
        )
        flaws: dict[str | None, str | None] = {name: hdf5.unwritten(datasets[name].id) for name in unfilled}
    fields = labelled.open_with_xarray(path, "netcdf4", stack)
    return {
        name: replace(each, flaw=f"it {flaws[name]}") if flaws.get(name) else each
        for name, each in fields.items()
    }


def _is_from_netcdf(path: str, attributes: Any) -> bool:
    """Older releases of the library do not sign their files."""
    if "_Netcdf4Dimid" in attributes or "_Netcdf4Coordinates" in attributes:
        return True
    return "DIMENSION_LIST" in attributes and path.lower().endswith((".nc", ".nc4"))


def _hdf5_field(dataset: Any) -> Field:
    external = bool(dataset.is_virtual or dataset.external)
    packing = Decoder(dataset.attrs, dataset.dtype).packing
    missing = [value for name in FILLS for value in np.ravel(packing.get(name, ()))]
    flaw = _lost_source(dataset) if external else hdf5.unwritten(dataset.id, missing)
    return replace(_plain_field(dataset, dataset.attrs), flaw=flaw and f"it {flaw}", external=external)


def _lost_source(dataset: Any) -> str | None:
    lost = missing_sources(dataset) if dataset.is_virtual else []
    return f"is virtual, and its source {lost[0]} is missing" if lost else None


def _zarr_field(array: Any, zeros: str | None) -> Field:
    return _plain_field(array, _zarr_attributes(array, zeros))


def _zarr_attributes(array: Any, zeros: str | None) -> dict[str, Any]:
    """xarray keeps `_FillValue` as zarr 2's own fill value, and in zarr 3 a float's as base64."""
    attributes = dict(array.attrs)
    if "_ARRAY_DIMENSIONS" in attributes and "_FillValue" not in attributes and array.fill_value is not None:
        if not np.array_equal(array.fill_value, 0) or zeros == "missing":
            attributes["_FillValue"] = array.fill_value
        elif zeros is None and np.dtype(array.dtype).kind != "b":
            attributes[ZERO_IN_DOUBT] = True
    if isinstance(text := attributes.get("_FillValue"), str) and np.dtype(array.dtype).kind == "f":
        is_base64 = text.endswith("=")
        attributes["_FillValue"] = (
            np.frombuffer(base64.b64decode(text), "<f8")[0] if is_base64 else float(text)
        )
    return attributes


def _plain_field(array: Any, attributes: Any) -> Field:
    """Of h5py or zarr."""
    decoder, units = Decoder(attributes, np.dtype(array.dtype)), attributes.get("units")
    return Field(
        np.dtype(array.dtype),
        array.shape,
        lambda region: decoder(np.asarray(array[region])),
        array.chunks,
        units=units.decode(errors="replace")
        if isinstance(units, bytes)
        else None
        if units is None
        else str(units),
    )
