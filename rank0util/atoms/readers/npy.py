"""The npy files of a dataset. There may be 100,000 small ones, so none is kept open."""

import math
import os
from dataclasses import dataclass, replace
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from rank0util.atoms.readers.names import describe_start
from rank0util.base.errors import DatasetError
from rank0util.base.files import READ_FLAGS
from rank0util.scan.npy import HEAD_BYTES, Header, NpyArray, parse_header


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
        with open(self.path, "rb") as file:
            if not self.header.fortran:
                return NpyArray(file, self.header)[rows]
            # Its rows are spread over the whole file, so they are taken from a few columns at a time.
            length, width = self.shape[0], math.prod(self.shape[1:])
            table = NpyArray(file, replace(self.header, shape=(length, width)))
            step = HEAD_BYTES // (length * self.header.dtype.itemsize) or 1
            columns = [table[rows, first : first + step].copy() for first in range(0, width, step)]
        return np.hstack(columns).reshape(len(columns[0]), *self.shape[1:], order="F")
