"""The arrays in a file or a zarr store. Nothing is ever unpickled."""

import base64
import contextlib
import functools
import math
import os
import stat
import zipfile
from collections.abc import Iterator
from dataclasses import replace
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from rank0util.arrays import labelled
from rank0util.arrays.blocks import Region
from rank0util.arrays.fields import Field
from rank0util.base.errors import DatasetError
from rank0util.base.extras import require
from rank0util.scan.hdf5_storage import unwritten
from rank0util.scan.npy_header import HEAD_BYTES, MAGIC, Header, parse_header
from rank0util.state import missing_sources

ZARR_METADATA = ("zarr.json", ".zarray", ".zgroup", ".zattrs", ".zmetadata")

_HDF5_MAGIC = b"\x89HDF\r\n\x1a\n"
_HDF5_OFFSETS = (0, 512, 1024, 2048, 4096)  # MATLAB, for one, puts a block of its own first.

Fields = dict[str | None, Field]
"""By name. The one array of an npy file has none."""


@contextlib.contextmanager
def open_fields(path: str) -> Iterator[Fields]:
    """The format is told by the file's first bytes. Use inside `naming(path)`."""
    status = os.stat(path)
    with contextlib.ExitStack() as stack:
        if is_zarr_store(path):
            yield _zarr(path, stack)
            return
        if not stat.S_ISREG(status.st_mode):
            raise DatasetError("this is not a file or a zarr store; name the files themselves")
        file = stack.enter_context(open(path, "rb"))
        start = file.read(_HDF5_OFFSETS[-1] + len(_HDF5_MAGIC))
        file.seek(0)
        if start.startswith(MAGIC):
            yield {None: _npy("the array", file, status.st_size)}
        elif start.startswith(b"PK"):
            yield _npz(stack.enter_context(zipfile.ZipFile(file)), stack)
        elif any(start.startswith(_HDF5_MAGIC, offset) for offset in _HDF5_OFFSETS):
            yield _hdf5(path, stack)
        elif start.startswith(b"CDF"):
            yield _netcdf3(path, status.st_size, stack)
        else:
            yield labelled.open_with_xarray(path, None, stack)


def is_zarr_store(path: str) -> bool:
    return any(os.path.isfile(os.path.join(path, name)) for name in ZARR_METADATA)


def _npz(archive: zipfile.ZipFile, stack: contextlib.ExitStack) -> Fields:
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
    read = functools.partial(_read_npy, stream, header)
    return Field(header.dtype, header.shape, read, fortran=header.fortran, streamed=streamed)


def _read_npy(stream: IO[bytes], header: Header, region: Region) -> NDArray[Any]:
    """`region` is one run of the file."""
    order: Any = "F" if header.fortran else "C"
    first = np.ravel_multi_index([part.start for part in region], header.shape, order=order)
    sizes = [part.stop - part.start for part in region]
    stream.seek(header.start + int(first) * header.dtype.itemsize)
    raw = stream.read(math.prod(sizes) * header.dtype.itemsize)
    return np.frombuffer(raw, header.dtype).reshape(sizes, order=order)


def _zarr(path: str, stack: contextlib.ExitStack) -> Fields:
    """xarray opens only groups whose arrays all have dimension names. The others are read as plain arrays."""
    zarr = require("zarr", extra="formats", purpose=f"Reading {path}")
    root = zarr.open(path, mode="r")
    if isinstance(root, zarr.Array):
        return {None: _zarr_field(root)}
    try:
        return labelled.open_with_xarray(path, "zarr", stack)
    except KeyError:
        return {array.path: _zarr_field(array) for array in _zarr_arrays(root)}


def _zarr_arrays(group: Any) -> Iterator[Any]:
    yield from (array for _, array in sorted(group.arrays()))
    for _, inner in sorted(group.groups()):
        yield from _zarr_arrays(inner)


def _netcdf3(path: str, size: int, stack: contextlib.ExitStack) -> Fields:
    fields = labelled.open_with_xarray(path, "netcdf4", stack)
    # The netCDF library reads zeros past the end of the file.
    least = sum(
        math.prod(field.shape) * field.dtype.itemsize
        for field in fields.values()
        if not field.dtype.hasobject
    )
    if size < least:
        raise DatasetError(f"it is truncated: it has {size:,} bytes, but its variables take {least:,}")
    return fields


def _hdf5(path: str, stack: contextlib.ExitStack) -> Fields:
    h5py = require("h5py", extra="formats", purpose=f"Reading {path}")
    with contextlib.ExitStack() as plain:
        file = plain.enter_context(h5py.File(path, "r", locking=False))
        if "_NCProperties" not in file.attrs:
            names: list[str] = []
            file.visit(names.append)
            datasets = {name: item for name in names if isinstance(item := file[name], h5py.Dataset)}
            if not any(_is_from_netcdf(path, dataset.attrs) for dataset in datasets.values()):
                stack.push(plain.pop_all())
                return {name: _hdf5_field(item) for name, item in datasets.items() if item.shape is not None}
    return labelled.open_with_xarray(path, "netcdf4", stack)


def _is_from_netcdf(path: str, attributes: Any) -> bool:
    """Older releases of the library do not sign their files."""
    if "_Netcdf4Dimid" in attributes or "_Netcdf4Coordinates" in attributes:
        return True
    return "DIMENSION_LIST" in attributes and path.lower().endswith((".nc", ".nc4"))


def _hdf5_field(dataset: Any) -> Field:
    external = bool(dataset.is_virtual or dataset.external)
    packing = labelled.packing_in(dataset.attrs, dataset.dtype)
    missing = [value for name in labelled.FILLS for value in np.ravel(packing.get(name, ()))]
    flaw = _lost_source(dataset) if external else unwritten(dataset.id, missing)
    return replace(_plain_field(dataset, packing), flaw=flaw and f"it {flaw}", external=external)


def _lost_source(dataset: Any) -> str | None:
    lost = missing_sources(dataset) if dataset.is_virtual else []
    return f"is virtual, and its source {lost[0]} is missing" if lost else None


def _zarr_field(array: Any) -> Field:
    """xarray keeps `_FillValue` as zarr 2's own fill value, and in zarr 3 a float's as base64."""
    attributes = dict(array.attrs)
    if "_ARRAY_DIMENSIONS" in attributes and array.fill_value is not None:
        attributes.setdefault("_FillValue", array.fill_value)
    if isinstance(text := attributes.get("_FillValue"), str) and np.dtype(array.dtype).kind == "f":
        is_base64 = text.endswith("=")
        attributes["_FillValue"] = (
            np.frombuffer(base64.b64decode(text), "<f8")[0] if is_base64 else float(text)
        )
    return _plain_field(array, labelled.packing_in(attributes, np.dtype(array.dtype)))


def _plain_field(array: Any, packing: dict[str, Any]) -> Field:
    """Of h5py or zarr."""
    return Field(
        np.dtype(array.dtype),
        array.shape,
        lambda region: labelled.unpacked(np.asarray(array[region]), packing),
        array.chunks,
    )
