"""Arrays in npy format, read a slice at a time: never unpickled, and never all resident.

`np.load` takes ten times as long as this for a small file, and cannot read part of an npz member.
"""

import io
import math
import os
import warnings
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from rank0util.atoms.readers.names import describe_start
from rank0util.errors import DatasetError

_MAGIC = b"\x93NUMPY"
HEAD_BYTES = 65_536
"""A file's first read. It holds the header, and all of a small file."""


class Sliceable(Protocol):
    """An array in memory or on disk that can be sliced along its first axis."""

    @property
    def shape(self) -> tuple[int, ...]: ...
    def __getitem__(self, rows: slice, /) -> NDArray[Any]: ...


@dataclass(frozen=True)
class Header:
    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    """With at least one axis."""
    fortran: bool
    start: int
    end: int
    """Where the numbers start and end in the file."""

    @property
    def row_bytes(self) -> int:
        return math.prod(self.shape[1:]) * self.dtype.itemsize

    def whole(self, data: bytes) -> NDArray[Any]:
        return np.ndarray(self.shape, self.dtype, data, self.start, None, "F" if self.fortran else "C")

    def rows(self, data: bytes, count: int, name: str) -> NDArray[Any]:
        if len(data) != count * self.row_bytes:
            raise DatasetError(f"{name} is truncated, or changed while it was read")
        return np.frombuffer(data, self.dtype).reshape(count, *self.shape[1:])

    def check_size(self, size: int, name: str) -> None:
        if size != self.end:
            fault = "is truncated" if size < self.end else "has data after its array"
            raise DatasetError(
                f"{name} {fault}: it has {size:,} bytes, but its header (shape {self.shape}, {self.dtype}) "
                f"calls for {self.end:,}"
            )


def read_header(head: bytes, name: str, kinds: str = "fiu") -> Header:
    """The header at the start of `head`, for an array whose dtype is of one of the `kinds`."""
    try:
        length_end = 10 if head[6] == 1 else 12
        header = _parsed(head[: length_end + int.from_bytes(head[8:length_end], "little")])
    except Exception as error:  # numpy evaluates the header as a Python literal, which fails in many ways
        if not _MAGIC.startswith(head[:6]):
            raise DatasetError(f"{name} is not an npy file{describe_start(head)}") from None
        raise DatasetError(f"{name} is truncated or damaged: its npy header cannot be read") from error
    if header.dtype.kind not in kinds:
        held = "pickled objects, which are never loaded" if header.dtype.hasobject else header.dtype
        raise DatasetError(f"{name} holds {held}; save it as an array of real numbers")
    return header


@lru_cache(maxsize=4096)
def _parsed(text: bytes) -> Header:
    stream = io.BytesIO(text)
    major, _ = np.lib.format.read_magic(stream)
    read = np.lib.format.read_array_header_1_0 if major == 1 else np.lib.format.read_array_header_2_0
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # of headers that Python 2 wrote
        shape, fortran, dtype = read(stream)
    if major > 3 or len(shape) > 8 or not all(0 <= length < 2**48 for length in shape):
        raise ValueError(f"version {major}, shape {shape}")
    shape = tuple(map(int, shape)) or (1,)
    np.broadcast_to(np.zeros((), dtype), shape)  # refuses a shape that no array can have
    end = len(text) + math.prod(shape) * dtype.itemsize
    return Header(dtype, shape, fortran and len(shape) > 1, len(text), end)


def open_npy(path: str) -> Sliceable:
    """A small file's array, or a large file's stand-in that reads rows on demand."""
    descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
    try:
        head = os.read(descriptor, HEAD_BYTES)
        header = read_header(head, path)
        if len(head) == header.end < HEAD_BYTES:
            return header.whole(head)
        header.check_size(os.fstat(descriptor).st_size, path)
    finally:
        os.close(descriptor)
    return _LargeFile(path, header)


@dataclass(frozen=True)
class _LargeFile:
    path: str
    header: Header

    @property
    def shape(self) -> tuple[int, ...]:
        return self.header.shape

    def __getitem__(self, rows: slice, /) -> NDArray[Any]:
        header = self.header
        start, stop, _ = rows.indices(header.shape[0])
        if header.fortran:
            return self._fortran_rows(start, stop)
        with open(self.path, "rb") as file:
            file.seek(header.start + start * header.row_bytes)
            return header.rows(file.read((stop - start) * header.row_bytes), stop - start, self.path)

    def _fortran_rows(self, start: int, stop: int) -> NDArray[Any]:
        """Rows of an array stored column by column, taken from a few columns at a time."""
        header, length, size = self.header, self.shape[0], self.header.dtype.itemsize
        columns = np.empty((math.prod(self.shape[1:]), stop - start), header.dtype)
        step = HEAD_BYTES // (length * size) or 1
        with open(self.path, "rb") as file:
            for first in range(0, len(columns), step):
                part = columns[first : first + step]
                wanted = ((len(part) - 1) * length + stop - start) * size
                file.seek(header.start + (first * length + start) * size)
                data = file.read(wanted)
                if len(data) != wanted:
                    raise DatasetError(f"{self.path} changed while it was read")
                part[:] = np.ndarray(part.shape, header.dtype, data, strides=(length * size, size))
        return columns.reshape(*self.shape[:0:-1], stop - start).T
