"""One pass over sources, or over objects in memory, in chunks."""

import os
import sys
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import chain, islice
from typing import TYPE_CHECKING, Any

from rank0util.atoms.frames import Frames
from rank0util.atoms.readers.chunks import Block, Chunk, join_blocks
from rank0util.atoms.readers.discovery import find_sources
from rank0util.atoms.readers.formats import FORMATS, reader_of
from rank0util.atoms.readers.names import describe_start
from rank0util.atoms.readers.objects import items_of, object_blocks
from rank0util.atoms.readers.options import ReadOptions
from rank0util.atoms.readers.selection import Selection, within
from rank0util.atoms.readers.sources import Reader, Source, stored_size
from rank0util.base.errors import DatasetError
from rank0util.base.log import logger
from rank0util.base.text import printable

if TYPE_CHECKING:
    from typing_extensions import Unpack

    from rank0util.atoms.readers.options import Reading


_PATHS = (str, bytes, os.PathLike)
_HEAD_BYTES = 2**14


def _reader(source: Source) -> Reader:
    form = FORMATS[source.format]
    if form.start and not form.is_text:
        with open(source.files[0], "rb") as file:
            head = file.read(_HEAD_BYTES)
        if not form.matches(head):
            raise DatasetError(f"{source.name} is not {form.description}{describe_start(head)}")
    return reader_of(form.name)


def split_source(source: Source, part_bytes: int, threads: int = 1) -> list[Source]:
    """Consecutive parts of about `part_bytes` stored bytes, which separate processes can read.

    A part's frames and lines keep the numbers that they have in the whole. A source that is small, or that
    can only be read from its start, is returned as it is. `threads` may search for the cuts, which do not
    depend on their number.
    """
    try:
        if source.part is not None or stored_size(source) < 1.5 * part_bytes:
            return [source]
        parts = _reader(source).split(source, part_bytes, threads)
    except OSError as error:
        raise _unreadable(source, error) from None
    return [replace(source, part=part) for part in parts] if len(parts) > 1 else [source]


def count_frames(source: Source) -> int:
    if source.part is not None and source.part.stop is not None:
        return source.part.stop - source.part.first
    try:
        return _reader(source).count(source)
    except OSError as error:
        raise _unreadable(source, error) from None


def read_chunks(
    sources: Sequence[Source], options: ReadOptions, select: Sequence[Selection] | None = None
) -> Iterator[Chunk]:
    """The frames of `sources` in order; or, with one selection for each source, those that it names.

    Selected indices past a source's last frame, or outside its `part`, are ignored.
    """
    return join_blocks(_blocks(sources, options, [None] * len(sources) if select is None else select))


def _blocks(
    sources: Sequence[Source], options: ReadOptions, select: Sequence[Selection]
) -> Iterator[tuple[int, Block]]:
    for number, (source, selection) in enumerate(zip(sources, select, strict=True)):
        if source.part is not None:
            selection = within(selection, source.part.first, source.part.stop or sys.maxsize)
        if selection is not None and len(selection) == 0:
            continue
        block = None
        try:
            for block in _reader(source).read(source, options, selection):
                yield number, block
        except OSError as error:
            raise _unreadable(source, error) from None
        if block is None and selection is None:
            raise DatasetError(f"{source.name} holds no frames")


def _unreadable(source: Source, error: OSError) -> DatasetError:
    return DatasetError(f"{error.filename or source.name} cannot be read: {error.strerror or error}")


def read_objects(objects: Iterable[Any], options: ReadOptions) -> Iterator[Chunk]:
    """The frames of objects in memory, in one pass, numbered as those of source 0."""
    return join_blocks((0, block) for block in object_blocks(objects, options))


def read_frames(
    data: str | os.PathLike[str] | Frames | Iterable[Any],
    *,
    type_map: Sequence[str] | None = None,
    energy_key: str | None = None,
    forces_key: str | None = None,
    **reading: "Unpack[Reading]",
) -> Iterator[Frames]:
    """Stream a dataset in chunks of about 100,000 atoms.

    `data` is a path, several paths, or any dataset or iterable of `ase.Atoms`, `Frames`, or dicts or objects
    with the usual field names, such as `pos` and `z`. Each chunk has its own `type_names`. `type_map` names
    the types of sources that only number them. The other keywords are those of `dataset_stats`. Unit
    conversions are logged.
    A missing, malformed or ambiguous file raises `DatasetError`.
    """
    options = ReadOptions(type_map, energy_key, forces_key, **reading)
    paths, objects = paths_or_objects(data)
    if paths is None:
        return _logged(read_objects(objects, options), ["data"])
    sources = find_sources(paths, options)
    return _logged(read_chunks(sources, options), [source.name for source in sources])


def paths_or_objects(data: Any) -> tuple[list[str] | None, Iterable[Any]]:
    """(paths, nothing) or (None, objects). Only the first item of an iterator of objects is drawn."""
    items = iter([data]) if isinstance(data, _PATHS) else items_of(data)
    head = list(islice(items, 1))
    if not (head and isinstance(head[0], _PATHS)):
        return None, chain(head, items)
    paths = [*head, *items]
    if not all(isinstance(path, _PATHS) for path in paths):
        raise DatasetError("give either paths or objects in memory, not both")
    return list(map(os.fsdecode, paths)), ()


def _logged(chunks: Iterator[Chunk], names: list[str]) -> Iterator[Frames]:
    said = set()
    for chunk in chunks:
        for source, note in chunk.notes:
            if (source, note) not in said:
                said.add((source, note))
                logger.info("%s: %s", printable(names[source]), printable(note))
        yield chunk.frames
