"""The length that a classic netCDF file declares. The library reads zeros past a file's real end."""

import math
import os
from typing import IO

MAGIC = b"CDF"
_BYTES_OF_TYPE = (0, 1, 1, 2, 4, 4, 8, 1, 2, 4, 8, 8)


def check_length(path: str) -> None:
    """Raises ValueError for a file that is cut, joined to another, or still being written."""
    with open(path, "rb") as file:
        size = os.fstat(file.fileno()).st_size
        end, record = _Header(file, size).data_end()
        if size < end:
            raise ValueError(f"it is truncated: it has {size:,} bytes, but its variables take {end:,}")
        file.seek(end)
        if MAGIC in file.read(3 + len(MAGIC)):
            raise ValueError("it is several netCDF files end to end. Give them as separate files")
        if record and size >= end + record + 4 and any(file.read(record)):
            raise ValueError("it holds more records than its header counts. Was it closed after writing?")


class _Header:
    """Lists of dimensions, attributes and variables. Every item is padded to four bytes."""

    def __init__(self, file: IO[bytes], size: int) -> None:
        self._file, self._size = file, size
        self._version = file.read(4)[-1]

    def data_end(self) -> tuple[int, int]:
        """With the bytes of one record."""
        records = self._number()
        lengths = [self._dimension() for _ in self._items()]
        self._attributes()
        ends, per_record = [0], []
        for _ in self._items():
            self._name()
            shape = [lengths[self._number()] for _ in range(self._number())]
            self._attributes()
            size = _BYTES_OF_TYPE[self._number(4)] * math.prod(filter(None, shape))
            self._number()
            end = self._number(4 if self._version == 1 else 8) + size
            if 0 in shape:
                per_record.append((size, end))
            else:
                ends.append(end)
        record = sum(size if len(per_record) == 1 else size + -size % 4 for size, _ in per_record)
        ends += [end + (records - 1) * record for _, end in per_record]
        return max(self._file.tell(), *ends), record

    def _number(self, width: int = 0) -> int:
        width = width or (8 if self._version == 5 else 4)
        if self._file.tell() + width > self._size:
            raise ValueError("it is truncated or damaged: it ends within its header")
        return int.from_bytes(self._file.read(width), "big")

    def _items(self) -> range:
        self._number(4)
        return range(self._number())

    def _dimension(self) -> int:
        self._name()
        return self._number()

    def _name(self) -> None:
        self._skip(self._number())

    def _attributes(self) -> None:
        for _ in self._items():
            self._name()
            self._skip(_BYTES_OF_TYPE[self._number(4)] * self._number())

    def _skip(self, size: int) -> None:
        self._file.seek(min(size + -size % 4, self._size), os.SEEK_CUR)
