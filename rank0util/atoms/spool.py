"""A list that is written once and read in order many times, and that leaves memory once it is large."""

import pickle
import tempfile
import threading
from collections.abc import Callable, Iterator
from typing import Generic, TypeVar

from rank0util.base.errors import DatasetError
from rank0util.base.threads import map_ahead

T = TypeVar("T")
R = TypeVar("R")
_BYTES_IN_MEMORY = 8 << 20
_MOST_THREADS = 8
"""Each holds an item, and they take turns at the one file."""


class Spool(Generic[T]):
    def __init__(self, threads: int = 1) -> None:
        self._threads = min(threads, _MOST_THREADS)
        self._file = tempfile.SpooledTemporaryFile(_BYTES_IN_MEMORY)  # noqa: SIM115
        self._reading = threading.Lock()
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
        return map(self._load, self._starts)

    def map(self, function: Callable[[T], R]) -> Iterator[R]:
        """In order. The threads stay only a few items ahead."""
        if self._threads == 1 or len(self) == 1:
            yield from map(function, self)
            return
        yield from map_ahead(lambda start: function(self._load(start)), self._starts, self._threads)

    def __len__(self) -> int:
        return len(self._starts)

    def close(self) -> None:
        self._file.close()

    def _load(self, start: int) -> T:
        with self._reading:
            self._file.seek(start)
            item: T = pickle.load(self._file)
        return item
