"""Where an xyz file can be cut, found by jumping from one atom count to the next.

Only regular frames are followed: a count, a comment and the atom lines. Anything else ends the search, so it
lies in the last part, whose reader treats it as the reader of the whole file would.
"""

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from rank0util.atoms.readers.sources import Part, Source, stored_size
from rank0util.atoms.readers.text import Lines, is_compressed
from rank0util.atoms.readers.xyz.framing import Scanner
from rank0util.base.threads import ThreadPool
from rank0util.scan.machine_code import Call, Kernel


def _walks(walk: Call) -> bool:
    text, state = (
        np.frombuffer(bytearray((b"40\n\n" + b"H 0 0 0\n" * 40) * 3), np.uint8),
        np.zeros(4, np.int64),
    )
    return walk(text, 400, state) == 648 and state.tolist() == [2, 84, 0, 1]


_walk = Kernel("search for xyz frames", "rank0util.atoms.readers.xyz.kernel:walk", check=_walks)
_LIKELY_COUNT = re.compile(rb"\n[ \t]*\d+[ \t]*\r?\n")
_FEWEST_PARTS = 4
"""Finding the cuts reads the whole file, which a smaller file does not repay."""
_PIECE_BYTES = 2**19
"""Small enough to stay in the CPU's cache."""


class _Stretch(NamedTuple):
    """Whole frames, between two byte offsets."""

    start: int
    end: int
    frames: int
    lines: int


def split(source: Source, part_bytes: int, threads: int) -> list[Part]:
    """`seek` is the byte offset of the part's first line, and the number of lines before it."""
    size, path = stored_size(source), source.files[0]
    if size < _FEWEST_PARTS * part_bytes or is_compressed(path):
        return []
    # The last parts are a quarter as long, so that the workers end at nearly the same time.
    quarters = 4 * round(size / part_bytes)
    dues = [size * n // quarters for n in range(1, quarters) if n % 4 == 0 or n > quarters - 4]
    cuts = [(0, 0, 0), *_cuts(path, dues, threads)]
    stops = [frame for frame, _, _ in cuts[1:]]
    return [Part(frame, stop, tuple(seek)) for (frame, *seek), stop in zip(cuts, [*stops, None], strict=True)]


def _cuts(path: str, dues: Sequence[int], threads: int) -> Iterator[tuple[int, int, int]]:
    """(frame, offset, lines before it) for the first frame at or past each of the offsets `dues`.

    Threads walk ahead from guessed frames. A guess counts only if the walk from the file's start arrives
    exactly there, so the cuts do not depend on `threads`.
    """
    Scanner(lines := Lines(path))  # passes over a title
    ahead: dict[int, _Stretch | None] = {}
    if threads > 1:
        with ThreadPool(threads) as pool:
            guessed = pool.map(lambda start, due: _guessed_stretch(path, start, due), dues, dues[1:])
            ahead = dict(zip(dues[1:], guessed, strict=True))
    frame = offset = before = 0
    for due in dues:
        if due <= offset:
            continue
        if (stretch := ahead.get(due)) is None or stretch.start != offset:
            stretch = _stretch(path, offset, due, title_lines=0 if offset else lines.number - 1)
        if stretch is None:
            return
        frame, offset, before = frame + stretch.frames, stretch.end, before + stretch.lines
        if frame:
            yield frame, offset, before


def _guessed_stretch(path: str, near: int, due: int) -> _Stretch | None:
    with open(path, "rb", buffering=0) as file:
        file.seek(near - 1)
        count = _LIKELY_COUNT.search(file.read(_PIECE_BYTES))
    return count and _stretch(path, near + count.start(), due, give_up=due + _PIECE_BYTES)


def _stretch(path: str, start: int, due: int, title_lines: int = 0, give_up: int = 2**62) -> _Stretch | None:
    """Up to the first frame at or past `due`; None if the end or something irregular comes first."""
    state, offset = np.array([0, 0, title_lines, 0], np.int64), start
    piece = np.empty(_PIECE_BYTES, np.uint8)
    with open(path, "rb", buffering=0) as file:
        while offset < give_up:
            file.seek(offset)
            walked = _walk(piece[: file.readinto(piece.data)], due - offset, state)
            offset, (frames, lines, _, at_a_frame) = offset + walked, state.tolist()
            if at_a_frame:
                return _Stretch(start, offset, frames, lines)
            if not walked:
                break
    return None
