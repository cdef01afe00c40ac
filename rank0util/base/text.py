"""Text as people save it: UTF-8, Latin-1, or UTF-16 with a byte-order mark, and any line ending."""

import codecs
import io
from collections.abc import Iterable, Iterator
from itertools import chain
from typing import Any


def _as_latin_1(error: Any) -> tuple[str, int]:
    return error.object[error.start : error.end].decode("latin-1"), error.end


codecs.register_error("rank0util.latin-1", _as_latin_1)


def decode_pieces(pieces: Iterable[bytes]) -> Iterator[str]:
    head = next(pieces := iter(pieces), b"")
    encoding = "utf-16" if head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig"
    return codecs.iterdecode(chain([head], pieces), encoding, "rank0util.latin-1")


def decode_stream(pieces: Iterable[bytes]) -> Iterator[str]:
    """The text of a file's consecutive pieces, in which every line ending is a newline."""
    newlines = io.IncrementalNewlineDecoder(None, translate=True)
    for text in decode_pieces(pieces):
        # CRLF that was written in text mode on Windows is still one line ending.
        yield newlines.decode(text.replace("\r\r\n", "\n") if "\r" in text else text)
    yield newlines.decode("", final=True)


def decode_text(data: bytes) -> str:
    return "".join(decode_stream([data]))


def printable(text: str) -> str:
    """With escapes for control characters, which a terminal would obey."""
    return text if text.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)
