"""Arrays in npy format, read a slice at a time: never unpickled, and never all resident.

`np.load` takes ten times as long as this for a small file, and cannot read part of an npz member.
"""

import math
import os
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from rank0util.atoms.readers.names import describe_start
from rank0util.base.errors import DatasetError
from rank0util.base.files import READ_FLAGS
from rank0util.scan.npy_header import HEAD_BYTES, Header, parse_header


class Sliceable(Protocol):
    """An array in memory or on disk that can be sliced along its first axis."""

    @property
    def shape(self) -> tuple[int, ...]: ...
    def __getitem__(self, rows: slice, /) -> NDArray[Any]: ...


def read_header(head: bytes, name: str, kinds: str = "fiu") -> Header:
    """The header at the start of `head`, for an array whose dtype is of one of the `kinds`."""
    header = parse_header(head, name, describe_start)
    if header.dtype.kind not in kinds or header.dtype.hasobject:
        held = "pickled objects, which are never loaded" if header.dtype.hasobject else header.dtype
        raise DatasetError(f"{name} holds {held}; save it as an array of real numbers")
    return header


def open_npy(path: str) -> Sliceable:
    """A small file's array, or a large file's stand-in that reads rows on demand."""
    descriptor = os.open(path, READ_FLAGS)
    try:
        head = os.read(descriptor, HEAD_BYTES)
        header = read_header(head, path)
        if len(head) == header.end < HEAD_BYTES:
            return header.whole(head)
        header.check_size(os.fstat(descriptor).st_size, path)
    finally:
        os.close(descriptor)
    return LargeFile(path, header)


@dataclass(frozen=True)
class LargeFile:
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
