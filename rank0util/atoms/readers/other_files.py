"""Files whose names do not say enough: told by their first bytes, and otherwise left to ASE."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import chain

from rank0util.atoms.readers import names, text
from rank0util.atoms.readers.ase_formats import ase_format, ase_reader
from rank0util.atoms.readers.chunks import Block
from rank0util.atoms.readers.formats import FORMATS, reader_of
from rank0util.atoms.readers.options import ReadOptions
from rank0util.atoms.readers.selection import Selection
from rank0util.atoms.readers.sources import Part, Reader, Source
from rank0util.base.errors import DatasetError
from rank0util.base.text import decode_text


def count(source: Source) -> int:
    with _identified(source) as (reader, plain):
        return reader.count(plain)


def split(source: Source, part_bytes: int, threads: int) -> list[Part]:
    if text.is_compressed(source.files[0]):
        return []
    with _identified(source) as (reader, plain):
        return reader.split(plain, part_bytes, threads)


def read(source: Source, options: ReadOptions, select: Selection) -> Iterator[Block]:
    with _identified(source) as (reader, plain):
        yield from reader.read(plain, options, select)


@contextmanager
def _identified(source: Source) -> Iterator[tuple[Reader, Source]]:
    """The source's reader, and the source as a plain file in a folder of its own.

    Some of ASE's readers look into neighboring files. In that folder they find only `source.files`, so that
    nothing decides the result that the cache does not know of. Nor can the path be taken for an address.
    """
    head = next(text.stored_bytes(source.files[0]), b"")
    if not head or head.lstrip().startswith(tuple(names.KNOWN_STARTS)):
        raise DatasetError(f"{source.name} cannot be read{names.describe_start(head)}")
    if head[257:262] == b"ustar":
        raise DatasetError(f"{source.name} is a tar archive. Unpack it, and give the folder")
    form = next((row for row in FORMATS.values() if not row.is_text and row.matches(head)), None)
    if form is None:
        head = decode_text(head).encode()
        by_name = (
            row
            for row in FORMATS.values()
            if row.file_name and row.file_name in os.path.basename(source.files[0])
        )
        by_start = (row for row in FORMATS.values() if row.is_text and row.matches(head))
        if form := next(chain(by_start, by_name), None):
            yield reader_of(form.name), source
            return
    with tempfile.TemporaryDirectory(prefix="rank0util-") as folder:
        path = os.path.join(folder, names.without_compression(os.path.basename(source.files[0])))
        if form is None and b"\0" not in head[:256]:
            head = _copy_as_plain_text(source, path)
        elif text.is_compressed(source.files[0]):
            with open(path, "wb") as file:
                file.writelines(text.stored_bytes(source.files[0]))
        else:
            os.symlink(os.path.realpath(source.files[0]), path)
        for companion in source.files[1:]:
            os.symlink(os.path.realpath(companion), os.path.join(folder, os.path.basename(companion)))
        plain = replace(source, files=(path,), layout="other:/")
        if form:
            yield reader_of(form.name), plain
        elif (name := ase_format(plain, head)) in ("xyz", "extxyz"):
            yield reader_of("xyz"), source
        else:
            yield ase_reader(name, head), plain


def _copy_as_plain_text(source: Source, path: str) -> bytes:
    """In UTF-8, with plain newlines and no space at the end of a line. Returns the copy's start."""
    with open(path, "x+b") as file:
        file.writelines(line.rstrip() + b"\n" for line in text.Lines(source.files[0]))
        file.seek(0)
        return file.read(text.PIECE_BYTES)
