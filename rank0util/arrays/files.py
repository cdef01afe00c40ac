"""The arrays in npy, npz and HDF5 files, read a block at a time. Nothing is ever unpickled."""

import contextlib
import lzma
import math
import os
import stat
import zipfile
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import IO, Any

import numpy as np

from rank0util.arrays.blocks import Block, Blocks, as_float64, regions
from rank0util.arrays.npy_header import HEAD_BYTES, MAGIC, Header, parse_header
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
    OverflowError,
    zipfile.BadZipFile,
    zlib.error,
    lzma.LZMAError,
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
        if start.startswith(MAGIC):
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
    header = parse_header(stream.read(HEAD_BYTES), name or "the array")
    if not header.dtype.hasobject:
        header.check_size(size, name or "the array")
    return StoredArray(name, header.dtype, Blocks(header.shape, _npy_blocks(stream, header)))


def _npy_blocks(stream: IO[bytes], header: Header) -> Iterator[Block]:
    stream.seek(header.start)
    for region in regions(header.shape[::-1] if header.fortran else header.shape):
        sizes = [part.stop - part.start for part in region]
        raw = stream.read(math.prod(sizes) * header.dtype.itemsize)
        block = as_float64(np.frombuffer(raw, header.dtype).reshape(sizes))
        yield (region[::-1], block.T) if header.fortran else (region, block)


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
