"""Where one call on one rank writes its files of items. They enter the cache only with their entry."""

import contextlib
import os
import shutil
import tempfile
from collections.abc import Iterator
from concurrent.futures import Future
from dataclasses import dataclass
from pathlib import Path
from types import TracebackType

import xxhash

from rank0util.base.context import unobserved
from rank0util.base.errors import DatasetError
from rank0util.base.files import user_id
from rank0util.base.threads import ThreadPool
from rank0util.cache.directory import ITEMS, STAGING
from rank0util.cache.item_files import LOCK, FileRef, abandoned_folders, mark_in_use, staging_name, status_of
from rank0util.dataset.files import ItemFile

_BUFFER_BYTES, _HANDED_OVER_BYTES = 1 << 17, 1 << 22
"""The first stays in the CPU's cache, and the second repays waking a thread."""

_locks: dict[Path, int] = {}
"""For each staging folder that this process uses, the descriptor that says so."""


@dataclass(frozen=True)
class Staging:
    """A folder that is made when first needed: in the cache, or where that cannot be written, in TMPDIR.

    It may be pickled, for the rank's workers.
    """

    cache: Path | None
    folders: tuple[Path, ...]

    @classmethod
    @unobserved()
    def new(cls, cache: Path | None) -> "Staging":
        parents = [cache] if cache else []
        with contextlib.suppress(OSError):
            parents.append(Path(tempfile.gettempdir()))
        name = staging_name()
        return cls(cache, tuple(parent / name for parent in parents))

    @unobserved()
    def folder(self) -> Path:
        """Made if it is not there, and marked as in use."""
        problem = "there is no folder for temporary files"
        for folder in self.folders:
            try:
                if not folder.is_dir():
                    folder.parent.mkdir(parents=True, exist_ok=True)
                    for abandoned in abandoned_folders(folder.parent):
                        shutil.rmtree(abandoned, ignore_errors=True)
                    folder.mkdir(0o700, exist_ok=True)
                if folder not in _locks:
                    _locks[folder] = os.open(folder / LOCK, os.O_RDWR | os.O_CREAT, 0o600)
                    mark_in_use(_locks[folder])
                return folder
            except OSError as error:
                problem = f"{folder.parent}: {error.strerror}"
        raise DatasetError(f"cannot write a dataset's items ({problem}). Set TMPDIR to a writable folder.")

    def places(self, ref: FileRef) -> list[Path]:
        """Where the file may be, the cache first."""
        home = Path(ref.folder) if ref.folder else self.cache
        return [*([home] if home else []), *self.folders]

    @unobserved()
    def has(self, ref: FileRef) -> bool:
        return any(status_of(ref, place) for place in self.places(ref))

    @unobserved()
    def open(self, ref: FileRef) -> ItemFile:
        """Under its name in the cache, unless this call wrote it and the cache's is another, older file."""
        places = [(place, status) for place in self.places(ref) if (status := status_of(ref, place))]
        newest = [place for place, status in places if os.path.samestat(status, places[-1][1])]
        if file := ItemFile.found(ref, newest):
            return file
        raise DatasetError(
            f"{self.places(ref)[0] / ref.name} was removed while the dataset was being built. Run again."
        )

    def finished(self) -> list[Path]:
        paths: list[Path] = []
        for folder in self.folders:
            with contextlib.suppress(OSError):
                paths += [folder / name for name in os.listdir(folder) if ITEMS.fullmatch(name)]
        return paths

    @unobserved()
    def kept(self, file: ItemFile) -> FileRef:
        """How an entry lists a file of a dataset that its value holds. One without a name is copied here."""
        if (folder := file.folder()) is None:
            with FileWriter(self) as writer:
                for block in file.blocks():
                    writer.write(block)
                return writer.finish(file.ref.name)
        return file.ref._replace(folder=None if folder in (self.cache, *self.folders) else str(folder))

    @unobserved()
    def remove(self) -> None:
        """Files that are open stay readable."""
        for folder in self.folders:
            if folder in _locks:
                os.close(_locks.pop(folder))
            if (name := STAGING.fullmatch(folder.name)) and int(name["pid"]) == os.getpid():
                shutil.rmtree(folder, ignore_errors=True)


class FileWriter:
    """A new file in a staging folder. It gets its name at `finish`, and is removed if that is not reached.

    With `write_behind`, a thread hashes and writes one block while the caller makes the next.
    """

    @unobserved()
    def __init__(self, staging: Staging, *, write_behind: bool = False) -> None:
        self._helper = ThreadPool(1) if write_behind else None
        self._behind: Future[None] | None = None
        self._staging, self._folder = staging, staging.folder()
        self._path, self._pid = self._folder / os.urandom(16).hex(), os.getpid()
        self._pending: list[bytes | memoryview] = []
        self._state = xxhash.xxh3_128()
        self.size = self._written = 0
        with self._explained():
            # Unbuffered, or a process that the work forks would write the buffer's bytes once more.
            self._file = open(self._path, "xb", 0, opener=lambda name, flags: os.open(name, flags, 0o644))  # noqa: SIM115

    def write(self, data: bytes | memoryview) -> None:
        self.size += len(data)
        self._pending.append(data)
        if self.size - self._written > (_HANDED_OVER_BYTES if self._helper else _BUFFER_BYTES):
            self._flush(self._helper)

    def checksum(self) -> str:
        """Of the bytes so far."""
        self._flush()
        return self._state.hexdigest()

    def name(self, *, pickled: bool) -> str:
        """A pickle is read only by its owner, so each user needs a file of their own."""
        return f"{self.checksum()}{f'-u{user_id()}' if pickled else ''}.r0items"

    @unobserved()
    def finish(self, name: str) -> FileRef:
        self._flush()
        with self._explained():
            self._file.close()  # NFS reports a full disk here.
            os.replace(self._path, self._folder / name)
        return FileRef(name, self.size)

    def __enter__(self) -> "FileWriter":
        return self

    @unobserved()
    def __exit__(self, kind: object, error: object, traceback: TracebackType | None) -> None:
        if self._helper is not None:
            self._helper.shutdown()
        with contextlib.suppress(OSError):
            self._file.close()
        if os.getpid() == self._pid:
            with contextlib.suppress(OSError):
                self._path.unlink()

    def _flush(self, helper: ThreadPool | None = None) -> None:
        if self._behind is not None:
            self._behind.result()
        pieces, self._pending, self._written = self._pending, [], self.size
        if helper is None:
            self._put(pieces)
        else:
            self._behind = helper.submit(self._put, pieces)

    def _put(self, pieces: list[bytes | memoryview]) -> None:
        view = memoryview(b"".join(pieces))
        self._state.update(view)
        with self._explained():
            while view:
                view = view[self._file.write(view) :]

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            variable = "RANK0UTIL_CACHE_DIR" if self._folder.parent == self._staging.cache else "TMPDIR"
            raise DatasetError(
                f"cannot write the dataset's items to {self._folder.parent}: {error.strerror}, after "
                f"{self.size / 2**20:,.0f} MiB. Make room there, or set {variable} to another folder."
            ) from error
