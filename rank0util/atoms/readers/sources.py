"""What is to be read, and how."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from rank0util.atoms.readers.chunks import Block
from rank0util.atoms.readers.options import ReadOptions
from rank0util.atoms.readers.selection import Selection
from rank0util.base.errors import DatasetError, Rank0Error


class Part(NamedTuple):
    """The frames of a source from `first` up to `stop`, or to the end if that is None."""

    first: int
    stop: int | None
    seek: tuple[int | str, ...] = ()
    """Where the format's reader finds them without reading what precedes, such as a byte offset."""


@dataclass(frozen=True)
class Source:
    """One unit that can be read alone: a file, a DeePMD system, an HDF5 group or an LMDB.

    The contents of `files`, with `layout`, `part` and the `ReadOptions`, decide everything that is read.
    """

    argument: int
    """The index of the user's path that it came from."""
    relative: str
    """Its location below that path; empty if it is the path itself."""
    name: str
    """What messages call it."""
    files: tuple[str, ...]
    layout: str
    """`format:detail`, free of location. The detail is the roles of the files, an HDF5 group or a suffix."""
    needs_type_names: bool = False
    """True where `ReadOptions.type_map` can change what is read."""
    part: Part | None = None
    """Set by `split_source`. None stands for the whole."""
    unfinished: bool = False
    """As in `ReadOptions`. It also decides how many frames there are."""

    @property
    def format(self) -> str:
        return self.layout.partition(":")[0]

    @property
    def detail(self) -> str:
        return self.layout.partition(":")[2]


class Reader(Protocol):
    """What each format's module defines."""

    def count(self, source: Source) -> int: ...
    def split(self, source: Source, part_bytes: int, threads: int) -> list[Part]: ...
    def read(self, source: Source, options: ReadOptions, select: Selection) -> Iterator[Block]: ...


def stored_size(source: Source) -> int:
    return sum(map(os.path.getsize, source.files))


def even_parts(source: Source, frames: int, part_bytes: int) -> list[Part]:
    """Parts with equal numbers of frames, for a format in which any frame can be looked up."""
    parts = max(1, min(frames, round(stored_size(source) / part_bytes)))
    return [Part(frames * number // parts, frames * (number + 1) // parts) for number in range(parts)]


def source_name(path: str, relative: str) -> str:
    """What messages call the source at `relative` below the user's `path`."""
    return os.path.join(path, relative) if relative else path


@contextmanager
def library_errors(where: str) -> Iterator[None]:
    """Other packages meet a damaged file with exceptions of every kind. Make them say which file it is."""
    try:
        yield
    except Rank0Error:
        raise
    except Exception as error:
        raise unreadable(where, error) from error


def unreadable(where: str, error: Exception) -> DatasetError:
    cause = " ".join(str(error).split())[:300]
    if type(error) is not ValueError:
        cause = f"{type(error).__name__}: {cause}" if cause else type(error).__name__
    return DatasetError(f"{where} cannot be read: {cause}")
