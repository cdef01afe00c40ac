"""The records of a JSON or JSON Lines file of any size, found without parsing it.

A record is an object that holds a pymatgen structure, or else the structure itself. All records lie at the
same depth of braces, whatever lists and objects are around them, so matching the braces finds them.
"""

import re
from collections.abc import Iterable, Iterator

import numpy as np
from numpy.typing import NDArray

from rank0util.atoms.readers.bounds import MAX_RECORD_BYTES

MARK = b'"sites"'
_ESCAPE = re.compile(rb"\\.", re.DOTALL)
_STRUCTURE_KEY = re.compile(rb'"[^"]*(?:struct|molecule|crystal|atoms|geometry)[^"]*"\s*:\s*$', re.IGNORECASE)


class _Braces:
    """Finds the braces that are outside strings, in consecutive pieces of text."""

    def __init__(self, depth: int) -> None:
        self.depth = depth
        self.in_string = False
        self._escaped = False

    def find(self, text: bytes) -> tuple[NDArray[np.int64], NDArray[np.bool_], NDArray[np.int64]]:
        """Their places, which of them open an object, and the depth of their objects from 1."""
        if self._escaped or b"\\" in text:
            text = _ESCAPE.sub(b"__", b"_" + text[1:] if self._escaped else text)
            self._escaped = text.endswith(b"\\")
        codes = np.frombuffer(text, np.uint8)
        places = np.flatnonzero(codes >= ord("{"))
        # A bit for each byte, which becomes the parity of the quotes up to there.
        packed = np.packbits(codes == ord('"'), bitorder="little")
        quoted = np.append(packed, np.zeros(-len(packed) % 8, np.uint8)).view("<u8")
        for shift in (1, 2, 4, 8, 16, 32):
            quoted ^= quoted << np.uint64(shift)
        odd = np.logical_xor.accumulate(np.append(self.in_string, quoted.view("<i8") < 0))
        inside = (quoted.view(np.uint8)[places >> 3] >> (places & 7) & 1) != odd[places >> 6]
        found = codes[places]
        places = places[~inside & ((found == ord("{")) | (found == ord("}")))]
        opens = codes[places] == ord("{")
        depths = self.depth + np.cumsum(np.where(opens, 1, -1))
        self.in_string, self.depth = bool(odd[-1]), int(depths[-1]) if len(depths) else self.depth
        return places, opens, depths + ~opens


def record_depth(head: bytes) -> int | None:
    """The depth of the records, judging by the first structure; None if `head` has none."""
    mark = re.search(MARK + rb"\s*:\s*\[\s*\{", head)
    if mark is None:
        return None
    braces = _Braces(0)
    places, opens, depths = braces.find(head[: mark.start()])
    if braces.depth < 1:
        return None
    start = places[opens & (depths == braces.depth)][-1]
    return braces.depth - bool(_STRUCTURE_KEY.search(head[max(start - 200, 0) : start]))


def records(pieces: Iterable[bytes], depth: int, outer: int = 0) -> Iterator[tuple[int, bytes]]:
    """(offset, text) for each object at `depth`. The text starts at the depth `outer`. Raises ValueError."""
    braces, offset = _Braces(outer), 0
    held: list[bytes] = []
    """The text since the last record's start or end, which is at `start`."""
    start, first, last = 0, b"", b""
    for piece in filter(None, pieces):
        places, opens, depths = braces.find(piece)
        bounds, done = depths == depth, 0
        for place, is_open in zip(places[bounds].tolist(), opens[bounds].tolist(), strict=True):
            end = place + (not is_open)
            text, held = b"".join([*held, piece[done:end]]), []
            if is_open:
                _check_gap(text)
            else:
                yield start, text
            start, done = offset + end, end
        held.append(piece[done:])
        offset += len(piece)
        if offset - start > MAX_RECORD_BYTES:
            raise ValueError(f"a record is past the limit of {MAX_RECORD_BYTES:,} bytes. Is a brace missing?")
        first, last = first or piece[:64].strip()[:1], piece[-4096:].strip()[-1:] or last
    if braces.depth or braces.in_string or (first == b"[" and last != b"]"):
        raise ValueError("the file is truncated, or its braces or quotes do not match")
    _check_gap(b"".join(held))


def _check_gap(text: bytes) -> None:
    if b"\0" in text:
        raise ValueError("it is damaged: there are zero bytes between its records")
    if MARK in text:
        raise ValueError("it holds structures at different depths, so it is not clear which are the frames")
