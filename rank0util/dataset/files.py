"""A file of items, open for reading. Its name is the checksum of its bytes, so it never changes.

Items are read with `pread`, not from a mapping: the page cache is shared just the same, and a file that is
cut short, or lost by a network file system, is then an error and not a SIGBUS.
"""

import contextlib
import errno
import os
import weakref
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import xxhash

from rank0util.base.context import unobserved
from rank0util.base.errors import DatasetError
from rank0util.base.files import READ_FLAGS
from rank0util.cache.item_files import FileRef, mark_in_use, status_of
from rank0util.ranks import Handle

BLOCK_BYTES = 8 << 20
_LOW_DESCRIPTORS, _SELECT_LIMIT = 256, 1024

_open_files: "weakref.WeakValueDictionary[str, ItemFile]" = weakref.WeakValueDictionary()


class ItemFile:
    """Stays readable when its name is removed. It is pickled as the ways to open it again."""

    def __init__(self, ref: FileRef, descriptor: int | None, path: Path | None = None) -> None:
        """`descriptor` becomes this object's. None stands for a file that could not be found."""
        self.ref, self.path, self._descriptor = ref, path, descriptor
        if descriptor is not None:
            self._descriptor = _out_of_the_way(descriptor)
            weakref.finalize(self, os.close, self._descriptor).atexit = False
            mark_in_use(self._descriptor)
            _open_files[ref.name] = self

    @classmethod
    def found(cls, ref: FileRef, folders: Iterable[Path]) -> "ItemFile | None":
        for folder in folders:
            if status := status_of(ref, folder):
                known = _open_files.get(ref.name)
                if known is not None and known.path == folder / ref.name and known._is(status):
                    return known
                if (descriptor := _opened(folder / ref.name)) is not None:
                    return cls(ref, descriptor, folder / ref.name)
        return None

    @classmethod
    def held_by(cls, ref: FileRef, handle: Handle | None) -> "ItemFile | None":
        """The file that another process on this machine has open."""
        descriptor = _opened(Path(handle.path)) if handle and handle.is_reachable() else None
        return None if descriptor is None else cls(ref, descriptor)

    def handle(self) -> Handle | None:
        return None if self._descriptor is None else Handle.of(self._descriptor)

    def folder(self) -> Path | None:
        """Where the file still has its name."""
        return self.path.parent if self.path and status_of(self.ref, self.path.parent) else None

    def read(self, start: int, size: int) -> bytes:
        if self._descriptor is None:
            raise DatasetError(
                f"the items of this SharedDataset are gone ({self.ref.name}). Its pickle holds only a "
                "reference to them: call the function that made it again."
            )
        try:
            data = os.pread(self._descriptor, size, start)
        except OSError as error:
            raise DatasetError(f"cannot read the items in {self._title}: {error.strerror}") from error
        if len(data) == size:
            return data
        if not data:
            raise self.damaged("it has been cut short")
        return data + self.read(start + len(data), size - len(data))  # One read gives at most 2 GiB.

    def blocks(self) -> Iterator[bytes]:
        """The whole file. Raises at the end if it is damaged."""
        state = xxhash.xxh3_128()
        for start in range(0, self.ref.size, BLOCK_BYTES):
            state.update(block := self.read(start, min(BLOCK_BYTES, self.ref.size - start)))
            yield block
        if not self.ref.name.startswith(state.hexdigest()):
            raise self.damaged("its checksum does not match")

    def damaged(self, how: str) -> DatasetError:
        """Take the file out of the cache, so that the next call builds it again, and return the error."""
        _open_files.pop(self.ref.name, None)
        advice = "Run again, and the dataset is built anew."
        try:
            if self.path is not None and self._is(self.path.stat()):
                self.path.unlink()
        except FileNotFoundError:
            pass
        except OSError:
            advice = "Have its owner remove it, or call the function's .refresh(...)."
        return DatasetError(f"{self._title} is damaged: {how}. {advice}")

    def __reduce__(self) -> tuple[Any, ...]:
        folder = str(self.path.parent) if self.path else None
        return reopened, (self.ref._replace(folder=folder), self.handle())

    @property
    def _title(self) -> str:
        return str(self.path or "a temporary file of items")

    def _is(self, status: os.stat_result) -> bool:
        return self._descriptor is not None and os.path.samestat(os.fstat(self._descriptor), status)


def reopened(ref: FileRef, handle: Handle | None = None) -> ItemFile:
    """Stored pickles name this function. A file that is gone is an error only once an item is asked for."""
    return (
        ItemFile.found(ref, [Path(ref.folder)] if ref.folder else [])
        or _open_files.get(ref.name)
        or ItemFile.held_by(ref, handle)
        or ItemFile(ref, None)
    )


def most_open_files() -> int:
    """How many files one dataset may keep open."""
    import resource

    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    return min(hard if hard > 0 else 1 << 14, 1 << 18) // 4


@unobserved()
def _opened(path: Path) -> int | None:
    try:
        return os.open(path, READ_FLAGS)
    except OSError as error:
        if error.errno == errno.EMFILE:
            raise DatasetError(f"cannot open {path}: too many files are open. Raise `ulimit -n`.") from None
        return None


def _out_of_the_way(descriptor: int) -> int:
    """Many shards must not use up the usual limit of 1,024, below which `select` needs its descriptors."""
    import fcntl
    import resource

    if _LOW_DESCRIPTORS <= descriptor < _SELECT_LIMIT:
        with contextlib.suppress(OSError, ValueError):
            soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
            if 0 < soft < 4 * most_open_files():
                resource.setrlimit(resource.RLIMIT_NOFILE, (4 * most_open_files(), hard))
            high = fcntl.fcntl(descriptor, fcntl.F_DUPFD_CLOEXEC, _SELECT_LIMIT)
            os.close(descriptor)
            return high
    return descriptor
