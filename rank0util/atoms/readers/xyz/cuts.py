"""Where an xyz file can be cut, found by jumping from one atom count to the next.

Only regular frames are followed: a count, a comment and the atom lines. Anything else ends the search, so it
lies in the last part, whose reader treats it as the reader of the whole file would.
"""

from collections.abc import Iterator

import numpy as np

from rank0util.atoms.readers.sources import Part, Source, stored_size
from rank0util.atoms.readers.text import Lines, is_compressed
from rank0util.atoms.readers.xyz.framing import Scanner
from rank0util.machine_code import Kernel

_walk = Kernel("search for xyz frames", "rank0util.atoms.readers.xyz.kernel:walk")
_FEWEST_PARTS = 4
"""Finding the cuts reads the whole file on one CPU, which a smaller file does not repay."""
_PIECE_BYTES = 2**19
"""Small enough to stay in the CPU's cache."""


def split(source: Source, part_bytes: int) -> list[Part]:
    """`seek` is the byte offset of the part's first line, and the number of lines before it."""
    size = stored_size(source)
    if size < _FEWEST_PARTS * part_bytes:
        return [Part(0, None, (0, 0))]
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
    state, offset, due = np.array([0, 0, lines.number - 1, 0], np.int64), 0, step
    piece = np.empty(_PIECE_BYTES, np.uint8)
    with open(path, "rb", buffering=0) as file:
        while offset < limit:
            file.seek(offset)
            walked = _walk(piece[: file.readinto(piece.data)], due - offset, state)
            offset, (frame, before, _, at_a_frame) = offset + walked, state.tolist()
            if at_a_frame:
                if frame and offset < limit:
                    yield frame, offset, before
                due = offset // step * step + step
            elif not walked:
                return
