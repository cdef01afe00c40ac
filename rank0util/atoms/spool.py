"""A list that is written once and read in order many times, and that leaves memory once it is large."""

import pickle
import tempfile
from collections.abc import Iterator
from typing import Generic, TypeVar

from rank0util.errors import DatasetError

T = TypeVar("T")
_BYTES_IN_MEMORY = 8 << 20


class Spool(Generic[T]):
    def __init__(self) -> None:
        self._file = tempfile.SpooledTemporaryFile(_BYTES_IN_MEMORY)  # noqa: SIM115
        self._starts: list[int] = []

    def append(self, item: T) -> None:
        try:
            self._starts.append(self._file.seek(0, 2))
            pickle.dump(item, self._file, protocol=5)
        except OSError as error:
            raise DatasetError(
                f"cannot keep the frames' results in {tempfile.gettempdir()} ({error.strerror}); "
                "set TMPDIR to a folder with room for about 120 bytes a frame"
            ) from None

    def __iter__(self) -> Iterator[T]:
        for start in self._starts:
            self._file.seek(start)
            yield pickle.load(self._file)

    def __len__(self) -> int:
        return len(self._starts)

    def close(self) -> None:
        self._file.close()
