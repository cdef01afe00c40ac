"""Arrays in npy files and npz archives, read a region at a time: never unpickled, and never all resident.

`np.load` takes ten times as long as this for a small file, and cannot read part of an npz member.
"""

import io
import math
import warnings
import zipfile
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from rank0util.base.errors import DatasetError

MAGIC = b"\x93NUMPY"
HEAD_BYTES = 65_536
"""A file's first read. It holds the header, and all of a small file."""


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
    def order(self) -> Any:
        return "F" if self.fortran else "C"

    def whole(self, data: bytes) -> NDArray[Any]:
        return np.ndarray(self.shape, self.dtype, data, self.start, None, self.order)

    def check_size(self, size: int, name: str) -> None:
        if size != self.end:
            fault = "is truncated" if size < self.end else "has data after its array"
            raise DatasetError(
                f"{name} {fault}: it has {size:,} bytes, but its header (shape {self.shape}, {self.dtype}) "
                f"calls for {self.end:,}"
            )


@dataclass(frozen=True)
class NpyArray:
    """The numbers behind a header, in a file or in a stream that is cheap only while it moves forward."""

    stream: IO[bytes]
    header: Header

    @property
    def shape(self) -> tuple[int, ...]:
        return self.header.shape

    def __getitem__(self, region: slice | tuple[slice, ...], /) -> NDArray[Any]:
        """Reads all that lies between the region's first number and its last."""
        header, size = self.header, self.header.dtype.itemsize
        parts = region if isinstance(region, tuple) else (region, *[slice(None)] * (len(self.shape) - 1))
        spans = [range(length)[part] for length, part in zip(self.shape, parts, strict=True)]
        shape = tuple(map(len, spans))
        if not all(shape):
            return np.empty(shape, header.dtype)
        inner = (
            self.shape[:axis] if header.fortran else self.shape[axis + 1 :] for axis in range(len(shape))
        )
        strides = [size * math.prod(lengths) for lengths in inner]
        first, last = (
            sum(span[end] * stride for span, stride in zip(spans, strides, strict=True)) for end in (0, -1)
        )
        self.stream.seek(header.start + first)
        if len(data := self.stream.read(last + size - first)) != last + size - first:
            raise DatasetError("an array is truncated, or changed while it was read")
        return np.ndarray(shape, header.dtype, data, strides=strides)


def check_archive(archive: zipfile.ZipFile) -> None:
    """Of archives that were joined, `zipfile` would show the last alone."""
    if min((member.header_offset for member in archive.infolist()), default=0):
        raise ValueError("it is several archives end to end. Give them as separate files")


def parse_header(head: bytes, name: str, describe: Callable[[bytes], str] = lambda head: "") -> Header:
    """The header at the start of `head`. `describe` may say what a file of another kind is."""
    if not MAGIC.startswith(head[:6]):
        raise DatasetError(f"{name} is not an npy file{describe(head)}")
    try:
        length_end = 10 if head[6] == 1 else 12
        return _parsed(head[: length_end + int.from_bytes(head[8:length_end], "little")])
    except Exception as error:  # numpy evaluates the header as a Python literal, which fails in many ways
        raise DatasetError(f"{name} is truncated or damaged: its npy header cannot be read") from error


@lru_cache(maxsize=4096)
def _parsed(text: bytes) -> Header:
    stream = io.BytesIO(text)
    major, _ = np.lib.format.read_magic(stream)
    read = np.lib.format.read_array_header_1_0 if major == 1 else np.lib.format.read_array_header_2_0
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # of headers that Python 2 wrote
        shape, fortran, dtype = read(stream)
    if major > 3 or len(shape) > 32 or not all(0 <= length < 2**48 for length in shape):
        raise ValueError(f"version {major}, shape {shape}")
    shape = tuple(map(int, shape)) or (1,)
    np.broadcast_to(np.zeros((), dtype), shape)  # refuses a shape that no array can have
    end = len(text) + math.prod(shape) * dtype.itemsize
    return Header(dtype, shape, fortran and len(shape) > 1, len(text), end)
