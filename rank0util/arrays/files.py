"""The arrays in npy, npz and HDF5 files, read a block at a time. Nothing is ever unpickled."""

import contextlib
import math
import os
import stat
import tokenize
import zipfile
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy

from rank0util.arrays.blocks import Block, Blocks, as_float64, regions
from rank0util.errors import DatasetError
from rank0util.extras import require
from rank0util.log import logger

_HDF5_MAGIC = b"\x89HDF\r\n\x1a\n"
_HDF5_OFFSETS = (0, 512, 1024, 2048, 4096)  # MATLAB, for one, puts a block of its own first.
_DAMAGE = (
    OSError,
    ValueError,
    EOFError,
    KeyError,
    TypeError,
    RuntimeError,
    SyntaxError,
    OverflowError,
    tokenize.TokenError,
    zipfile.BadZipFile,
    zlib.error,
)


@dataclass(frozen=True)
class StoredArray:
    name: str | None
    """None for the one array of an npy file."""
    dtype: np.dtype[Any]
    content: Blocks
    """Readable until the file's next array is asked for."""


def arrays_in(path: str) -> Iterator[StoredArray]:
    """The format is told by the file's first bytes. Iterate inside `naming(path)`."""
    status = os.stat(path)
    if not stat.S_ISREG(status.st_mode):
        raise DatasetError("this is not a file; name the npy, npz or HDF5 files themselves")
    with open(path, "rb") as file:
        start = file.read(_HDF5_OFFSETS[-1] + len(_HDF5_MAGIC))
        file.seek(0)
        if start.startswith(npy.MAGIC_PREFIX):
            yield _npy(None, file, status.st_size)
        elif start.startswith(b"PK"):
            yield from _npz(file)
        elif any(start.startswith(_HDF5_MAGIC, offset) for offset in _HDF5_OFFSETS):
            yield from _hdf5(path)
        else:
            raise DatasetError("this is not an npy, npz or HDF5 file")


@contextlib.contextmanager
def naming(place: str) -> Iterator[None]:
    """Turn whatever a bad file raises into a `DatasetError` that names it."""
    try:
        yield
    except DatasetError as error:
        raise DatasetError(f"{place}: {error}") from None
    except _DAMAGE as error:
        raise DatasetError(f"{place}: cannot be read: {getattr(error, 'strerror', None) or error}") from None


def _npz(file: IO[bytes]) -> Iterator[StoredArray]:
    with zipfile.ZipFile(file) as archive:
        for member in archive.infolist():
            if member.filename.endswith(".npy"):
                with archive.open(member) as stream:
                    yield _npy(member.filename.removesuffix(".npy"), stream, member.file_size)


def _npy(name: str | None, stream: IO[bytes], size: int) -> StoredArray:
    # Version 3 differs from 2 only in how it encodes the names of fields.
    read_header = npy.read_array_header_1_0 if npy.read_magic(stream)[0] == 1 else npy.read_array_header_2_0
    shape, fortran_order, dtype = read_header(stream)
    needed, held = math.prod(shape) * dtype.itemsize, size - stream.tell()
    if not dtype.hasobject and (needed != held or min(shape, default=0) < 0):
        raise DatasetError(
            f"{name or 'the array'} has shape {shape} of {dtype}, which takes {needed:,} bytes, "
            f"but {held:,} follow; the file is {'truncated' if held < needed else 'damaged or appended to'}"
        )
    return StoredArray(name, dtype, Blocks(shape, _npy_blocks(stream, shape, fortran_order, dtype)))


def _npy_blocks(
    stream: IO[bytes], shape: tuple[int, ...], fortran_order: bool, dtype: Any
) -> Iterator[Block]:
    for region in regions(shape[::-1] if fortran_order else shape):
        sizes = [part.stop - part.start for part in region]
        raw = stream.read(math.prod(sizes) * dtype.itemsize)
        block = as_float64(np.frombuffer(raw, dtype).reshape(sizes))
        yield (region[::-1], block.T) if fortran_order else (region, block)


def _hdf5(path: str) -> Iterator[StoredArray]:
    h5py = require("h5py", extra="formats", purpose=f"Reading {path}")
    with h5py.File(path, "r", locking=False) as file:
        names: list[str] = []
        file.visit(names.append)
        for name in names:
            dataset = file[name]
            if isinstance(dataset, h5py.Dataset) and dataset.shape is not None:
                yield StoredArray(name, dataset.dtype, Blocks(dataset.shape, _hdf5_blocks(dataset)))


def _hdf5_blocks(dataset: Any) -> Iterator[Block]:
    """netCDF-4 files mark gaps and pack values with attributes. The stored numbers would mislead."""
    if dataset.size and not dataset.is_virtual and dataset.id.get_storage_size() == 0:
        raise DatasetError("it was created but never written")
    attributes = dataset.attrs
    marks = [np.ravel(attributes[name]) for name in ("_FillValue", "missing_value") if name in attributes]
    gaps = np.concatenate(marks).astype(dataset.dtype) if marks else None
    scale = float(np.ravel(attributes.get("scale_factor", 1))[0])
    offset = float(np.ravel(attributes.get("add_offset", 0))[0])
    if (scale, offset) != (1, 0):
        logger.info("%s: applying scale_factor and add_offset", dataset.name)
    for region in regions(dataset.shape, dataset.chunks):
        stored = dataset[region]
        block = as_float64(stored) * scale + offset
        yield region, block if gaps is None else np.where(np.isin(stored, gaps), np.nan, block)
