"""Text files as people save them: compressed or not, with any byte-order mark and any line ending."""

import bz2
import gzip
import io
import lzma
import os
import re
import zlib
from collections.abc import Callable, Iterator
from functools import partial
from itertools import chain, takewhile
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rank0util.atoms.readers.bounds import MAX_GAP_LINES, MAX_LINE_BYTES, check_expansion
from rank0util.atoms.readers.names import KNOWN_STARTS, describe_start
from rank0util.base.errors import DatasetError
from rank0util.base.text import decode_stream

PIECE_BYTES = 2**20
_CONTEXT_BYTES = 4096
_DECIMALS = re.compile(rb"[-+]?\d*\.(\d+(?:[eEdD][-+]\d+)?)")


def _gzip_pieces(file: io.BufferedReader) -> Iterator[bytes]:
    with gzip.open(file) as stream:
        yield from iter(lambda: stream.read(PIECE_BYTES), b"")


def _stream_pieces(decompressor_type: Any, file: io.BufferedReader) -> Iterator[bytes]:
    """`bz2.open` and `lzma.open` would end silently at padding, or at a damaged stream after the first."""
    data = b""
    while data := data or file.read(PIECE_BYTES):
        if data := data.lstrip(b"\0"):
            decompressor = decompressor_type()
            while not decompressor.eof:
                if decompressor.needs_input and not (data := data or file.read(PIECE_BYTES)):
                    raise EOFError("it ends within a stream")
                yield decompressor.decompress(data, PIECE_BYTES)
                data = b""
            data = decompressor.unused_data


_DECOMPRESSORS: dict[bytes, Callable[[io.BufferedReader], Iterator[bytes]]] = {
    b"\x1f\x8b": _gzip_pieces,
    b"BZh": partial(_stream_pieces, bz2.BZ2Decompressor),
    b"\xfd7zXZ\0": partial(_stream_pieces, lzma.LZMADecompressor),
    b"\x5d\0\0": partial(_stream_pieces, lzma.LZMADecompressor),
}
_FORTRAN = str.maketrans("dD_", "ee?")


def parse_number(word: str) -> float:
    """A float as C, Fortran or Mathematica prints it. Raises ValueError."""
    if not word.isascii():
        raise ValueError(word)
    return float(word.translate(_FORTRAN).replace("*^", "e"))


def parse_numbers(text: str) -> list[float]:
    """The numbers between the white space. Raises ValueError, with the offending word."""
    words = text.split()
    if "_" not in text and text.isascii():
        try:
            return list(map(float, words))
        except ValueError:
            pass
    numbers = []
    for word in words:
        try:
            numbers.append(parse_number(word))
        except ValueError:
            raise ValueError(f"{excerpt(word)} is not a number") from None
    return numbers


def excerpt(text: str | bytes) -> str:
    start = text[:200].decode(errors="ignore") if isinstance(text, bytes) else text[:200]
    start = " ".join(start.split())
    return repr(start if len(start) <= 60 else start[:57] + "...")


def stored_bytes(path: str, offset: int = 0) -> Iterator[bytes]:
    """A file's bytes, decompressed if its first bytes (not its name) say so.

    `offset` is for files that are not compressed.
    """
    with open(path, "rb") as file:
        head, size = file.peek(8), os.fstat(file.fileno()).st_size
        opener = next((opener for magic, opener in _DECOMPRESSORS.items() if head.startswith(magic)), None)
        if opener is None:
            file.seek(offset)
            yield from iter(lambda: file.read(PIECE_BYTES), b"")
            return
        expanded = 0
        try:
            for data in filter(None, opener(file)):
                expanded += len(data)
                check_expansion(expanded, size, path)
                yield data
        except (EOFError, OSError, zlib.error, lzma.LZMAError) as error:
            raise DatasetError(
                f"{path} is truncated or damaged, and cannot be decompressed: {error}"
            ) from None


def is_compressed(path: str) -> bool:
    with open(path, "rb") as file:
        return file.read(8).startswith(tuple(_DECOMPRESSORS))


def utf8_pieces(path: str, offset: int = 0) -> Iterator[bytes]:
    """A text file as UTF-8 with plain newlines."""
    pieces = stored_bytes(path, offset)
    head = next(pieces, b"")
    if head.startswith(tuple(KNOWN_STARTS)) or b"\0\0" in head[:16]:
        raise DatasetError(f"{path} is not a text file{describe_start(head)}")
    for text in decode_stream(chain([head], pieces)):
        if "\0" in text and ("\0\0" in text or text.endswith("\0")):  # One is found much faster.
            raise DatasetError(
                f"{path} is damaged: part of it is zero bytes, as a crash or a full disk leaves them"
            )
        # Files that were joined have a byte-order mark in the middle.
        yield (text if text.isascii() else text.replace("\ufeff", "").replace("\xa0", " ")).encode()


class CutError(DatasetError):
    """A file ends within a frame."""


class Lines:
    """A cursor over a file's lines. It passes over blank lines and `#` comments unless asked for them.

    Line ends are found a megabyte at a time, so that taking or skipping many lines costs no more than one.
    """

    def __init__(
        self, path: str, max_line_bytes: int = MAX_LINE_BYTES, offset: int = 0, before: int = 0
    ) -> None:
        """Start at the byte `offset`, which `before` lines precede."""
        self.path = path
        self._max_line_bytes = max_line_bytes
        self._pieces = utf8_pieces(path, offset)
        self._rest = b""
        self._text = b""
        self._starts = np.zeros(1, np.int64).data
        """Where each line of `_text` starts, and where the last one ends."""
        self._next_gap = self._starts
        """For each line, the first blank or comment line from there on; else the number of lines."""
        self._count = 0
        self._next = 0
        self._before = before

    @property
    def number(self) -> int:
        """That of the last line that was passed, from 1."""
        return self._before + self._next

    def error(
        self, message: str, line: int | None = None, kind: type[DatasetError] | None = None
    ) -> DatasetError:
        return (kind or DatasetError)(f"{self.path}, line {line or self.number or 1}: {message}")

    def any_line(self) -> bytes | None:
        """The next line, whatever it holds; None at the end."""
        if self._next == self._count and not self._load():
            return None
        line = self._next
        self._next = line + 1
        return self._text[self._starts[line] : self._starts[line + 1]]

    def line(self) -> bytes | None:
        """The next line that holds something; None at the end."""
        return self.any_line() if self._next_gap[self._next] > self._next or self._pass_gap() else None

    def __iter__(self) -> Iterator[bytes]:
        """All the lines that are left, whatever they hold."""
        return iter(self.any_line, None)

    def take(self, count: int) -> list[bytes]:
        """The next `count` lines that hold something, or as many as there are."""
        taken: list[bytes] = []
        while len(taken) < count and (text := self.run(count - len(taken))[0]):
            taken += text.split(b"\n")[:-1]
        return taken

    def step_back(self) -> None:
        """Undo `line` or `any_line`."""
        self._next -= 1

    def run(self, most: int) -> tuple[bytes, int]:
        """The next lines that follow one another, up to `most`, and how many they are: 0 at the end."""
        if self._next_gap[self._next] == self._next and not self._pass_gap():
            return b"", 0
        first = self._next
        self._next = stop = min(first + most, self._next_gap[first])
        return self._text[self._starts[first] : self._starts[stop]], stop - first

    def _pass_gap(self) -> bool:
        passed = 0
        while self._next_gap[self._next] == self._next:
            if self._next < self._count:
                self._next += 1
                passed += 1
                if passed > MAX_GAP_LINES:
                    raise self.error(f"over {MAX_GAP_LINES:,} blank or comment lines in a row")
            elif not self._load():
                return False
        return True

    def _load(self) -> bool:
        text = self._whole_lines()
        if not text:
            return False
        starts = _line_starts(text)
        count = len(starts) - 1
        first = np.frombuffer(text, np.uint8)[starts[:-1]]
        if ((first == ord(" ")) | (first == ord("\t"))).any():
            packed = text.translate(None, b" \t")
            first = np.frombuffer(packed, np.uint8)[_line_starts(packed)[:-1]]
        gaps = np.append((first == ord("\n")) | (first == ord("#")), True)
        next_gap = np.minimum.accumulate(np.where(gaps, np.arange(count + 1), count)[::-1])[::-1]
        self._before += self._count
        self._text, self._count, self._next = text, count, 0
        self._starts, self._next_gap = starts.data, next_gap.data
        return True

    def _whole_lines(self) -> bytes:
        """More text, which ends with a newline."""
        parts: list[bytes | memoryview] = [self._rest]
        size = len(self._rest)
        self._rest = b""
        for data in self._pieces:
            cut = data.rfind(b"\n") + 1
            size += max(data.find(b"\n"), 0) if cut else len(data)
            if size > self._max_line_bytes:
                message = f"the line is longer than the limit of {self._max_line_bytes:,} bytes"
                raise self.error(message, self._before + self._count + 1)
            if cut:
                parts.append(memoryview(data)[:cut])
                self._rest = data[cut:]
                break
            parts.append(data)
        text = b"".join(parts)
        if text and not text.endswith(b"\n"):
            if _is_cut(text, self._text[-_CONTEXT_BYTES:]):
                raise CutError(
                    f"{self.path}, line {self._before + self._count + 1}: the file seems to end within a "
                    f"number, in {excerpt(text)}. If it is whole, end it with a newline"
                )
            text += b"\n"
        return text


def _line_starts(text: bytes) -> NDArray[np.int64]:
    return np.append(0, np.flatnonzero(np.frombuffer(text, np.uint8) == ord("\n")) + 1)


def _is_cut(last: bytes, before: bytes) -> bool:
    """Whether the last number is shorter than those around it, which a program printed all alike."""
    *others, word = last.split() or [b""]
    above = takewhile(
        lambda words: len(words) == len(others) + 1, map(bytes.split, before.split(b"\n")[-2:0:-1])
    )
    column = list(takewhile(bool, (_DECIMALS.fullmatch(words[-1]) for words in above)))
    peers = column + [match for each in others[-2:] if (match := _DECIMALS.fullmatch(each))]
    lengths = {len(match[1]) for match in peers if match}
    if not column or len(peers) < 3 or len(lengths) > 1 or not re.fullmatch(rb"[-+.\deEdD]+", word):
        return False
    return len(word.partition(b".")[2]) < min(lengths) and min(lengths) > 2
