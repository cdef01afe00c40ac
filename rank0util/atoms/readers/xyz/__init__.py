"""xyz and extended xyz.

The `extxyz` package is fast, but it refuses or misreads the comment lines of common dialects, and its cost
for each call outweighs a small frame. So `framing` finds the frames, `comments` reads their second lines,
and `atom_lines` hands the atom lines of many frames to that package at once.
"""

import itertools
from collections.abc import Iterator

from rank0util.atoms.readers.chunks import Block
from rank0util.atoms.readers.options import ReadOptions
from rank0util.atoms.readers.selection import Selection
from rank0util.atoms.readers.sources import Source
from rank0util.atoms.readers.text import Lines
from rank0util.atoms.readers.xyz.batch import Batch
from rank0util.atoms.readers.xyz.comments import CommentReader
from rank0util.atoms.readers.xyz.cuts import split as split
from rank0util.atoms.readers.xyz.framing import Scanner
from rank0util.base.errors import DatasetError


def count(source: Source) -> int:
    scanner = _scanner(source)
    frames = 0
    while scanner.next_frame():
        scanner.pass_atoms(None)
        frames += 1
    return frames


def read(source: Source, options: ReadOptions, select: Selection) -> Iterator[Block]:
    scanner = _scanner(source)
    comments = CommentReader(source, options)
    batch = Batch(source.name)
    first = source.part.first if source.part else 0
    if select is not None and select[0]:  # So that all who read parts of a file agree on its label keys.
        head = Scanner(Lines(source.files[0]))
        if head.next_frame():
            comments.read(head.comment, head.comment_line)
    try:
        for frame in _selected(scanner, first, select):
            comment = comments.read(scanner.comment, scanner.comment_line)
            vectors = scanner.pass_atoms(batch.atom_lines(comment.columns))
            batch.add(frame, scanner.atoms, comment.with_vectors(vectors) if vectors else comment)
            if batch.is_full:
                yield batch.block(scanner.notes)
                batch = Batch(source.name)
    except DatasetError:
        batch.check()  # Atom lines are parsed late, and a fault among them is the likely cause.
        raise
    if batch.index:
        yield batch.block(scanner.notes)


def _scanner(source: Source) -> Scanner:
    offset, before = map(int, source.part.seek) if source.part else (0, 0)
    return Scanner(Lines(source.files[0], offset=offset, before=before))


def _selected(scanner: Scanner, frame: int, select: Selection) -> Iterator[int]:
    """Stop the scanner at the atoms of each selected frame. It starts before `frame`."""
    for wanted in itertools.count() if select is None else select:
        while frame < wanted and scanner.next_frame():
            scanner.pass_atoms(None)
            frame += 1
        if not scanner.next_frame():
            return
        yield frame
        frame += 1
