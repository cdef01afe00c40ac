"""Damage to an HDF5 file that the library would read as zeros, pass over, or loop on for ever."""

import contextlib
import functools
import io
import math
import os
import sys
from collections.abc import Iterator
from typing import Any

import numpy as np

MAGIC = b"\x89HDF\r\n\x1a\n"
OFFSETS = (0, 512, 1024, 2048, 4096)
"""Where the magic may be. MATLAB, for one, puts a block of its own first."""
_HEAP = b"GCOL\x01"


@contextlib.contextmanager
def open_checked(path: str) -> Iterator[Any]:
    """An `h5py.File` that raises ValueError at damage. It does not clash with a trainer's open file."""
    with _CheckedFile(io.FileIO(path)) as raw:
        _check_length(raw)
        with sys.modules["h5py"].File(raw, "r") as file:
            yield file


def check_strings(path: str) -> None:
    """Read the file's names and labels through `open_checked`, before a library that has no such check."""
    status = os.stat(path)
    _check_strings(os.path.abspath(path), status.st_size, status.st_mtime_ns)


@functools.lru_cache(maxsize=256)
def _check_strings(path: str, *version: int) -> None:
    h5py = sys.modules["h5py"]

    def read(name: str, item: Any) -> None:
        with contextlib.suppress(TypeError):  # of a type that h5py cannot represent
            list(item.attrs.values())
            if isinstance(item, h5py.Dataset) and item.ndim < 2 and item.dtype.hasobject:
                item[()]

    with open_checked(path) as file:
        read("/", file)
        file.visititems(read)


class _CheckedFile(io.BufferedReader):
    """Looks at each heap of strings as the library loads it. An object of length 0 would hold it for ever."""

    def readinto(self, buffer: Any) -> int:
        size = super().readinto(buffer)
        if bytes(memoryview(buffer)[:5]) == _HEAP and not self._heap_is_sound(self.tell() - size):
            raise ValueError("it is damaged: part of a heap of its strings is zeros")
        return size

    def _heap_is_sound(self, start: int) -> bool:
        """Each object is its number, six more bytes, its length and its data. Number 0 is the free space."""
        with open(self.name, "rb") as file:
            file.seek(start + 8)
            place, end = 16, int.from_bytes(file.read(8), "little")
            while place + 16 <= end:
                file.seek(start + place)
                header = file.read(16)
                length = int.from_bytes(header[8:], "little")
                if not (step := 16 + -(-length // 8) * 8 if any(header[:2]) else length):
                    return False
                place += step
        return True


def _check_length(file: io.BufferedReader) -> None:
    """The superblock says where the file ends."""
    head = file.read(OFFSETS[-1] + 64)
    start = next((offset for offset in OFFSETS if head.startswith(MAGIC, offset)), None)
    if start is None or len(head) < start + 64:
        return
    version = head[start + 8]
    width, base = head[start + (13 if version < 2 else 9)], start + (24 + 4 * version if version < 2 else 12)
    file.seek(min(int.from_bytes(head[base + 2 * width : base + 3 * width], "little"), 2**62))
    if MAGIC in file.read(2 * OFFSETS[-1] + len(MAGIC)):
        raise ValueError("it is several HDF5 files end to end. Give them as separate files")


def unwritten(handle: Any, missing: Any = ()) -> str | None:
    """What a `DatasetID` lacks, in words. A gap that reads as NaN, or as one of `missing`, is no fault."""
    if not math.prod(handle.shape):
        return None
    if not handle.get_storage_size():
        return "was created, but never written"
    h5py, layout = sys.modules["h5py"], handle.get_create_plist()
    if layout.get_layout() != h5py.h5d.CHUNKED or handle.dtype.kind not in "biuf":
        return None
    chunks = math.prod(-(-size // step) for size, step in zip(handle.shape, layout.get_chunk(), strict=True))
    if chunks == 1 or (written := handle.get_num_chunks()) >= chunks:
        return None
    layout.get_fill_value(fill := np.zeros(1, handle.dtype))
    if np.isnan(fill[0]) or fill[0] in missing:
        return None
    return f"was written only in part: {chunks - written:,} of its {chunks:,} chunks would read as {fill[0]}"
