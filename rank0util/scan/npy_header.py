"""The header of an array in npy format, checked before anything is allocated for it."""

import io
import math
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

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
