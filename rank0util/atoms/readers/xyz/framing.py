"""Where the frames of an xyz file are: a count line, a comment line, and that many atom lines."""

import re

from rank0util.atoms.readers.bounds import MAX_ATOMS, check_atom_count
from rank0util.atoms.readers.text import Lines, excerpt, parse_numbers
from rank0util.atoms.readers.xyz.atom_lines import AtomLines
from rank0util.base.errors import DatasetError

_COUNT = re.compile(rb"\s*\+?(\d{1,100})(?:\s+atoms?)?\s*(?:#.*\s*)?", re.IGNORECASE)
_ATOM_LINE = re.compile(rb"\s*[^\s=#]+(?:\s+[-+.\d][-+.\deEdD]*){3}\s")
_VECTOR = re.compile(rb"\s*VEC([123])\s(.*)")
_FREQUENCIES = re.compile(rb"\s*-?\d+\.[-+.\d\s]+")
_MAX_TITLE_LINES = 10


class Scanner:
    """Call `next_frame`, and then `pass_atoms`, for each frame."""

    def __init__(self, lines: Lines) -> None:
        self._lines = lines
        self._count_line = 0
        self._next: bytes | None = None
        self.atoms = 0
        self.comment = b""
        self.comment_line = 0
        self.notes: list[str] = []
        self._pass_title()

    def next_frame(self) -> bool:
        """Read a count and a comment; false at the end of the file."""
        lines, line = self._lines, self._next
        if line is None:
            return False
        self.atoms = int(line) if len(line) < 9 and line[:-1].isdigit() else self._count(line)
        self._count_line = lines.number
        comment = lines.any_line()
        if comment is None:
            raise lines.error("the file ends after an atom count")
        if self.atoms and comment.isspace():
            comment = self._comment_after_gap()
        self.comment, self.comment_line = comment, lines.number
        return True

    def pass_atoms(self, into: AtomLines | None) -> list[float]:
        """Move past the atom lines, and keep them `into`. Return any cell vectors that follow them."""
        lines, missing = self._lines, self.atoms
        while missing:
            text, found = lines.run(missing)
            if not found:
                raise lines.error(
                    f"the file ends after {self.atoms - missing:,} of the {self.atoms:,} atoms "
                    f"that line {self._count_line} announces"
                )
            if into is not None:
                into.add(text, lines.number - found + 1, found)
            missing -= found
        self._next = line = lines.line()
        if line and self.comment.startswith(b"gdb") and _FREQUENCIES.fullmatch(line):
            lines.line()  # QM9 goes on with its SMILES and its InChI.
            if not (lines.line() or b"").lstrip().startswith(b"InChI"):
                raise lines.error("expected the frequencies, SMILES and InChI of a QM9 molecule to end here")
            self._next = line = lines.line()
        return self._vectors() if line and b"VEC" in line else []

    def _count(self, line: bytes) -> int:
        match = _COUNT.fullmatch(line) if len(line) < 1000 else None
        if match is None:
            raise self._not_a_count(line)
        atoms = int(match[1])
        if atoms > MAX_ATOMS:
            check_atom_count(atoms, f"{self._lines.path}, line {self._lines.number}")
        return atoms

    def _not_a_count(self, line: bytes) -> DatasetError:
        after = f" after the {self.atoms:,} atoms that line {self._count_line} announces"
        return self._lines.error(
            f"expected a frame's atom count{after if self._count_line else ''}, but found {excerpt(line)}"
        )

    def _pass_title(self) -> None:
        """Find the first count, below any few lines of prose that cannot be part of a frame."""
        self._next = line = self._lines.line()
        if line is None or _COUNT.fullmatch(line[:1000]):
            return
        fault = self._not_a_count(line)
        for _ in range(_MAX_TITLE_LINES):
            if line is None or b"=" in line or _ATOM_LINE.match(line):
                break
            self._next = line = self._lines.line()
            if line and _COUNT.fullmatch(line[:1000]):
                self.notes.append(f"the text above line {self._lines.number} was skipped")
                return
        raise fault

    def _comment_after_gap(self) -> bytes:
        """A blank line after the count is an empty comment, unless the real one comes next."""
        for _ in range(_MAX_TITLE_LINES):
            line = self._lines.any_line()
            if line is None:
                break
            if _ATOM_LINE.match(line) or (b"=" not in line and b"#" not in line and len(line.split()) == 4):
                self._lines.step_back()
                break
            if not line.isspace():
                return line
        return b""

    def _vectors(self) -> list[float]:
        """The `VEC1` to `VEC3` lines of AMS."""
        numbers: list[float] = []
        while self._next and (match := _VECTOR.match(self._next)):
            try:
                numbers += parse_numbers(match[2].decode(errors="replace"))
            except ValueError as error:
                raise self._lines.error(str(error)) from None
            if len(numbers) != 3 * int(match[1]):
                raise self._lines.error("expected VEC1, VEC2 and VEC3 in turn, each with three numbers")
            self._next = self._lines.line()
        return numbers
