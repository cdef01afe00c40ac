"""Where an xyz file can be cut, found by jumping from one atom count to the next.

Only regular frames are followed: a count, a comment and the atom lines. Anything else ends the search, so it
lies in the last part, whose reader treats it as the reader of the whole file would.
"""

import codecs
from collections.abc import Iterator

import numpy as np

from rank0util.atoms.readers.bounds import MAX_LINE_BYTES
from rank0util.atoms.readers.sources import Part, Source, stored_size
from rank0util.atoms.readers.text import Lines, is_compressed
from rank0util.atoms.readers.xyz.framing import Scanner

_PIECE_BYTES = 2**18
"""Small enough to stay in the CPU's cache."""


def split(source: Source, part_bytes: int) -> list[Part]:
    """`seek` is the byte offset of the part's first line, and the number of lines before it."""
    size = stored_size(source)
    step = size // round(size / part_bytes)
    cuts = [(0, 0, 0), *_cuts(source.files[0], step, size - step // 2)]
    stops = [frame for frame, _, _ in cuts[1:]]
    return [Part(frame, stop, tuple(seek)) for (frame, *seek), stop in zip(cuts, [*stops, None], strict=True)]


def _cuts(path: str, step: int, limit: int) -> Iterator[tuple[int, int, int]]:
    """(frame, offset, lines before it) for the first frame past every `step` bytes, up to `limit`."""
    if is_compressed(path):
        return
    lines = Lines(path)
    Scanner(lines)  # passes over a title
    line = lines.number - 1
    frame = offset = before = 0
    due = step
    with open(path, "rb", buffering=0) as file:
        while offset < limit:
            file.seek(offset)
            text = file.read(_PIECE_BYTES)
            if b"\n" not in text:
                text += file.read(MAX_LINE_BYTES)
            ends = np.flatnonzero(np.frombuffer(text, np.uint8) == ord("\n")).data
            if not (count := len(ends)):
                return
            while line < count:
                start = ends[line - 1] + 1 if line else 0
                word = (
                    text[start : ends[line]].removesuffix(b"\r").strip(b" \t").removeprefix(codecs.BOM_UTF8)
                )
                if word.isdigit() and len(word) < 10:
                    if due <= offset + start < limit and frame:
                        yield frame, offset + start, before + line
                        due = (offset + start) // step * step + step
                    frame += 1
                    line += int(word) + 2
                elif word[:1] in b"#":  # or a blank line
                    line += 1
                else:
                    return
            offset, before, line = offset + ends[-1] + 1, before + count, line - count
