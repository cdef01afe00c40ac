"""A part: the items of one generator, and then their index. A file holds one part, or many small ones.

The index has two little-endian 64-bit numbers for each item, its offset in the part and its checksum, and
ends with the offset of the index itself. A checksum is the XXH3 of the item's bytes, seeded with its number,
XOR the start of the part's digest. So each read proves by itself that it got that item of that part, and
opening a part reads nothing. Every later release must read this layout.
"""

import contextlib
import struct
from array import array
from collections.abc import Generator, Sequence
from typing import Any, NamedTuple

import xxhash

from rank0util.base.errors import ComputeError, also_a
from rank0util.base.progress import Progress
from rank0util.cache.item_files import FileRef
from rank0util.dataset.files import ItemFile, most_open_files
from rank0util.dataset.staging import FileWriter, Staging

_SPAN = struct.Struct("<3Q")
_INDEX_BYTES_AN_ITEM = 16
_FEW_FILES = 64
_SMALL_FILE_BYTES = 4 << 20


class Part(NamedTuple):
    """Stored entries hold this, by its module and its fields."""

    file: FileRef
    start: int
    size: int
    length: int
    digest: str
    """Of the items' bytes."""
    definitions: list[Any]
    """The classes and functions that the items name."""


class Items(NamedTuple):
    """Stands for a dataset in a result. Stored entries hold this, by its module and its fields."""

    parts: list[Part]
    returned: Any = None
    """The generator's return value."""

    def files(self) -> list[FileRef]:
        return list(dict.fromkeys(part.file for part in self.parts))


def write_items(generator: Generator[Any, None, Any], writer: FileWriter, progress: Progress) -> Items:
    """Run the generator to its end. Each item is encoded before the next is asked for."""
    from rank0util.dataset.encoding import ItemEncoder

    encoder, index = ItemEncoder(), array("Q")
    with contextlib.closing(generator), contextlib.closing(progress), writer:
        while True:
            try:
                item = next(generator)
            except StopIteration as end:
                return Items([_finished(writer, index, encoder.definitions)] if index else [], end.value)
            number = len(index) // 2
            try:
                data = encoder.encode(item)
            except Exception as error:
                raise also_a(ComputeError, error, f"item {number} cannot be stored: {error}") from error
            index.extend((writer.size, xxhash.xxh3_64_intdigest(data, number)))
            writer.write(data)
            del item, data
            progress.advance(1)


def _finished(writer: FileWriter, index: "array[int]", definitions: list[Any]) -> Part:
    import numpy as np

    digest, length = writer.checksum(), len(index) // 2
    index.append(writer.size)
    numbers = np.frombuffer(index, np.uint64)
    numbers[1::2] ^= np.uint64(_salt(digest))
    writer.write(numbers.astype("<u8", copy=False).data.cast("B"))
    file = writer.finish(writer.name(pickled=bool(definitions)))
    return Part(file, 0, file.size, length, digest, definitions)


def _salt(digest: str) -> int:
    return int(digest[:16], 16)


def read_item(part: Part, file: ItemFile, number: int) -> bytes:
    """The verified bytes of one of the part's items."""
    index = part.size - _INDEX_BYTES_AN_ITEM * part.length - 8
    span = file.read(part.start + index + _INDEX_BYTES_AN_ITEM * number, _SPAN.size)
    start, checksum, stop = _SPAN.unpack(span)
    if not start < stop <= index:
        raise file.damaged("its index is wrong")
    data = file.read(part.start + start, stop - start)
    if xxhash.xxh3_64_intdigest(data, number) ^ _salt(part.digest) != checksum:
        raise file.damaged("the checksum of an item does not match")
    return data


def packed(parts: Sequence[Part], staging: Staging) -> list[Part]:
    """The same parts in few enough files to keep open: of many, the small ones are copied into one."""
    files = sorted({part.file for part in parts}, key=lambda file: (-file.size, file.name))
    if len(files) <= _FEW_FILES:
        return list(parts)
    large = {file for file in files[: most_open_files()] if file.size >= _SMALL_FILE_BYTES}
    starts: dict[FileRef, int] = {}
    with FileWriter(staging) as writer:
        for part in parts:
            if part.file not in large and part.file not in starts:
                starts[part.file] = writer.size
                for block in staging.open(part.file).blocks():
                    writer.write(block)
        if not starts:
            return list(parts)
        pack = writer.finish(writer.name(pickled=any(part.definitions for part in parts)))
    return [
        part if part.file in large else part._replace(file=pack, start=starts[part.file] + part.start)
        for part in parts
    ]
