"""Atom lines to arrays, for many frames at once.

The C parser of `extxyz` reads what is plain. What it would crash on, misread or refuse goes to a slow parser
that gives the same numbers, and that names the line of a fault.
"""

import ctypes
import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rank0util.atoms.readers.bounds import MAX_COLUMNS, MAX_TYPES
from rank0util.atoms.readers.elements import ATOMIC_NUMBERS, SYMBOLS, types_of
from rank0util.atoms.readers.text import PIECE_BYTES, excerpt, parse_numbers
from rank0util.atoms.readers.xyz.columns import TRUTH, Columns, Property
from rank0util.base.errors import DatasetError

_Table = dict[Property, NDArray[Any]]
"""The columns that matter: text for the species and the mask, float64 for the rest."""

_BLOCK = 32
"""The C parser gets no word that fills an aligned block of this size. One of 1 kB overflows its stack."""
_MAX_NAME = 100
_ATOM_NAMES = {"CA", "CD", "CE", "HE", "HG", "HO", "ND", "NE", "NH", "OG", "OS", "SG"}
"""Force fields' names for atoms of C, H, N, O and S that are also elements' symbols."""
_EXTRA_COLUMNS = "there is no Properties key, so the columns after the coordinates are not read"
DISAGREE = "the species and Z columns disagree; the species is used (ASE uses Z)"
_WORD = re.compile(r""""[^"]*"|'[^']*'|\S+""")


@dataclass(frozen=True)
class Atoms:
    positions: NDArray[np.float64]
    types: NDArray[np.int64]
    type_names: list[str]
    forces: NDArray[np.float64] | None
    fixed: NDArray[np.bool_] | None


class AtomLines:
    """Collects lines that share their columns, and parses them whenever a megabyte has come together."""

    def __init__(self, name: str, columns: Columns) -> None:
        self._name = name
        self._columns = columns
        self._texts: list[bytes] = []
        self._first_lines: list[int] = []
        self._size = self._lines = 0
        self._words_seen: set[str] = set()
        self._parsed: list[Atoms] = []
        self.notes: dict[str, None] = {}

    def add(self, text: bytes, first_line: int, lines: int) -> None:
        self._texts.append(text)
        self._first_lines.append(first_line)
        self._size += len(text)
        self._lines += lines
        if self._size > PIECE_BYTES:
            self.parsed()

    def parsed(self) -> list[Atoms]:
        """All the lines so far, in parts."""
        if self._texts:
            self._parsed.append(self._parse())
            self._texts, self._first_lines, self._size, self._lines = [], [], 0, 0
        return self._parsed

    def _parse(self) -> Atoms:
        columns, text = self._columns, b"".join(self._texts)
        table = _parse_quickly(text, self._lines, columns)
        if table is None:
            table = self._parse_slowly()
        elif not columns.declared and _first_width(text) > columns.width:
            self.notes[_EXTRA_COLUMNS] = None
        try:
            atoms = self._atoms(table)
        except ValueError:
            raise self._first_fault(table) from None
        if doubt := _doubtful_species(self._words_seen):
            raise DatasetError(f"{self._name}, line {self._first_lines[0]}: {doubt}")
        if _EXTRA_COLUMNS in self.notes and _x_is_atomic_number(atoms):
            raise DatasetError(
                f"{self._name}, line {self._first_lines[0]}: the column after the species may be x or the "
                "atomic number. Name the columns in the comment, as in Properties=species:S:1:Z:R:1:pos:R:3"
            )
        return atoms

    def _numbered_lines(self) -> Iterator[tuple[int, bytes]]:
        for text, first in zip(self._texts, self._first_lines, strict=True):
            yield from enumerate(text.split(b"\n")[:-1], first)

    def _parse_slowly(self) -> _Table:
        rows: dict[Property, list[Any]] = {column: [] for column in self._columns.wanted}
        for number, line in self._numbered_lines():
            try:
                words = self._words(line)
                for column, values in rows.items():
                    part = words[column.start : column.start + column.width]
                    if not self._columns.is_text(column):
                        values += parse_numbers(" ".join(part))
                    elif max(map(len, part)) > _MAX_NAME or not all(map(str.isprintable, part)):
                        raise ValueError(f"{excerpt(' '.join(part))} cannot be a value of {column.name}")
                    else:
                        values += part
            except ValueError as error:
                raise DatasetError(f"{self._name}, line {number}: {error}") from None
        return {column: np.array(values).reshape(-1, column.width) for column, values in rows.items()}

    def _words(self, line: bytes) -> list[str]:
        text = line.decode()
        width = self._columns.width
        words = text.split(None, width)
        if len(words) != width and ('"' in text or "'" in text):
            words = _WORD.findall(text)
        if len(words) > width and not words[width].startswith("#"):
            if self._columns.declared:
                raise ValueError(f"Properties declares {width} columns, but there are more: {excerpt(text)}")
            self.notes[_EXTRA_COLUMNS] = None
        if len(words) < width:
            raise ValueError(f"expected an atom line of {width} columns, but found {excerpt(text)}")
        return words

    def _atoms(self, table: _Table) -> Atoms:
        columns = self._columns
        if columns.species is None:
            assert columns.numbers is not None
            types, symbols = types_of(table[columns.numbers])
            names = list(symbols)
        else:
            words, types = _distinct(table[columns.species].ravel())
            names = [self._type_name(word) for word in words]
            if columns.numbers and _disagree(names, types, table[columns.numbers].ravel()):
                self.notes[DISAGREE] = None
            if not (columns.numbers or columns.numbered_types):
                self._words_seen.update(words)
        fixed = None
        if columns.move_mask:
            words, choices = _distinct(table[columns.move_mask].ravel())
            if not all(word.lower() in TRUTH for word in words):
                raise ValueError(f"move_mask should be T or F, not {excerpt(' '.join(words))}")
            moves = np.array([TRUTH[word.lower()] for word in words])[choices]
            fixed = moves.reshape(len(types), -1).sum(axis=1) == 0
        forces = table[columns.forces] if columns.forces else None
        return Atoms(table[columns.positions], types, names, forces, fixed)

    def _type_name(self, word: str) -> str:
        name = word.strip("\"'")
        if name in ATOMIC_NUMBERS:
            return name
        if name.capitalize() in ATOMIC_NUMBERS:
            self.notes[f"the species {name} is read as the element {name.capitalize()}"] = None
            return name.capitalize()
        if name.isascii() and name.isdigit():
            if self._columns.numbered_types:
                return name
            if 0 < int(name) < len(SYMBOLS):
                self.notes["numbers in place of species are read as atomic numbers"] = None
                return SYMBOLS[int(name)]
            raise ValueError(f"the species {name} is neither a name nor an atomic number")
        if name.upper() in ("TV", "VEC1", "VEC2", "VEC3"):
            raise ValueError(f"{name} is a cell vector, but it is counted among the atoms")
        if not name or name[0] in "+-." or "=" in name or name.replace(".", "").isdigit():
            raise ValueError(f"expected a species, but found {excerpt(word)}")
        return name

    def _first_fault(self, table: _Table) -> DatasetError:
        """Find by bisection the first line that `_atoms` refuses."""
        numbers = [number for number, _ in self._numbered_lines()]
        good, bad, fault = 0, len(numbers) + 1, ""
        while bad - good > 1:
            middle = (good + bad) // 2
            try:
                self._atoms({column: values[:middle] for column, values in table.items()})
                good = middle
            except ValueError as error:
                bad, fault = middle, str(error)
        return DatasetError(f"{self._name}, line {numbers[good]}: {fault}")


def _doubtful_species(words: set[str]) -> str | None:
    if len(words) > 1 and words == set(map(str, range(1, len(words) + 1))):
        return (
            f"the species 1 to {len(words)} may be types or atomic numbers. Say which in the comment, with "
            "Properties=type:I:1:pos:R:3 or Properties=Z:I:1:pos:R:3"
        )
    names = [word for word in words if word.capitalize() not in ATOMIC_NUMBERS and word[0].isalpha()]
    if names and (twofold := words & _ATOM_NAMES):
        return (
            f"{min(twofold)} may be the element {min(twofold).capitalize()}, or an atom's name as "
            f"{min(names)} is. Write the elements' symbols"
        )
    return None


def _disagree(names: list[str], types: NDArray[np.int64], numbers: NDArray[np.float64]) -> bool:
    expected = np.array([ATOMIC_NUMBERS.get(name, 0) for name in names])[types]
    return bool(((expected > 0) & (expected != numbers)).any())


def _x_is_atomic_number(atoms: Atoms) -> bool:
    """GAMESS and its kin write `O 8.0 x y z`."""
    numbers = np.array([ATOMIC_NUMBERS.get(name, np.nan) for name in atoms.type_names])
    return bool((numbers[atoms.types] == atoms.positions[:, 0]).all())


def _distinct(words: NDArray[np.str_]) -> tuple[list[str], NDArray[np.int64]]:
    """The different words, and which of them each one is. Integers sort far faster than text."""
    letters = np.ascontiguousarray(words).view(np.uint32).reshape(len(words), -1)
    keys: NDArray[Any] = words
    if letters.shape[1] == 8 and letters.max() < 256:
        keys = letters.astype(np.uint8).view(np.uint64).ravel()
    distinct, _ = np.unique(keys, return_counts=True)  # With counts it sorts, which is faster.
    if len(distinct) > MAX_TYPES:
        raise ValueError(f"there are more different species than the limit of {MAX_TYPES:,}")
    choices = np.searchsorted(distinct, keys)
    examples = np.empty(len(distinct), np.int64)
    examples[choices] = np.arange(len(words))
    return words[examples].tolist(), choices


def _parse_quickly(text: bytes, lines: int, columns: Columns) -> _Table | None:
    """None if the text is not safe for the C parser, or if that refuses it."""
    if not _is_plain(text, lines):
        return None
    from extxyz import cextxyz

    numeric = [column for column in columns.wanted if not columns.is_text(column)]
    declared = [f"c{c.start}:{'R' if c in numeric else 'S'}:{c.width}" for c in columns.properties]
    extra = _first_width(text) - columns.width
    if extra > 0 and not columns.declared:
        declared.append(f"extra:S:{extra}")
    # It would allocate for columns that cannot be there.
    if len(text) < 2 * lines * (columns.width + max(extra, 0)):
        return None
    frame = b"%d\nProperties=%b\n%b" % (lines, ":".join(declared).encode(), text)
    stream = cextxyz.FILE_ptr(_libc().fmemopen(frame, len(frame), b"r"))
    if not stream:
        return None
    try:
        _, _, arrays = cextxyz.read_frame_dicts(stream, use_cleri=False)
    except (cextxyz.ExtXYZError, EOFError):
        return None
    finally:
        cextxyz.cfclose(stream)
    return {column: arrays[f"c{column.start}"].reshape(lines, column.width) for column in columns.wanted}


def _first_width(text: bytes) -> int:
    return len(text[: text.index(b"\n")].split(None, MAX_COLUMNS))


def _is_plain(text: bytes, lines: int) -> bool:
    """Printable ASCII in short words, without quotes, comments or what C takes for hexadecimal."""
    if not text.isascii() or any(mark in text for mark in (b'"', b"'", b"#", b"\x7f")):
        return False
    if (b"x" in text and b"0x" in text) or (b"X" in text and b"0X" in text):
        return False
    codes = np.frombuffer(text, np.uint8)
    controls = np.count_nonzero(codes < ord(" ")) - lines
    if controls and controls != np.count_nonzero(codes == ord("\t")):
        return False
    filled = np.packbits(codes[: len(codes) // _BLOCK * _BLOCK] > ord(" ")).view(np.uint32)
    return not (filled == 2**_BLOCK - 1).any()


@cache
def _libc() -> ctypes.CDLL:
    libc = ctypes.CDLL(None)
    libc.fmemopen.argtypes = [ctypes.c_char_p, ctypes.c_size_t, ctypes.c_char_p]
    libc.fmemopen.restype = ctypes.c_void_p
    return libc
