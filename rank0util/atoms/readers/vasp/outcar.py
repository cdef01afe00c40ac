"""OUTCAR: the ionic steps that were computed with DFT. Labels are those that ASE would give."""

import os
import re
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from rank0util.atoms.readers.bounds import check_atom_count
from rank0util.atoms.readers.options import ReadOptions
from rank0util.atoms.readers.runs import RunReader
from rank0util.atoms.readers.sources import Source
from rank0util.atoms.readers.structures import Structure
from rank0util.atoms.readers.text import CutError, Lines, parse_number, utf8_pieces
from rank0util.atoms.readers.units import FIXED
from rank0util.atoms.readers.vasp.rows import element, numbers_in, rows

_LINE = re.compile(
    rb"""\s*(?:
      POTCAR:\s+(?:\S+\s+)??(?P<potential>[A-Z][a-z]?(?:[_.\d]\S*)?)\s
    | ions\ per\ type\s*=(?P<counts>.*)
    | (?P<cell>direct\ lattice\ vectors)
    | (?P<iteration>-+\ *Iteration)
    | in\ kB(?P<stress>.*)
    | (?P<atoms>POSITION\s+TOTAL-FORCE(?P<ml>.*\(ML\))?)
    | free\ \ energy\s+TOTEN\s*=\s*(?P<free_energy>\S+)
    | energy\ \ without\ entropy.*\(sigma->0\)\s*=\s*(?P<energy>\S+)
    | (?P<learned>ML\ energy\s+without\ entropy)
    | (?P<end>General\ timing)
    )""",
    re.VERBOSE,
)
_KILOBAR = 0.1 / 160.21766208
"""In eV/Å³."""
_FLAGS = re.compile(rb"(?m)^\s*(?:\S+[ \t]+){3}([TF])[ \t]+([TF])[ \t]+([TF])\b")


class _Run:
    """Files that were joined hold several runs, each with its own header."""

    def __init__(self, source: Source) -> None:
        self._source, self._lines = source, Lines(source.files[0])
        self._potentials: list[str] = []
        self._types: Any = None
        self._cell: Any = None
        self._constraints: list[dict[str, Any]] = []
        self._step: dict[str, Any] | None = None
        """What is known so far of the step that has begun."""

    def structures(self) -> Iterator[Structure]:
        learned = computed = 0
        for match in filter(None, map(_LINE.match, self._lines)):
            learned += match.lastgroup == "learned"
            try:
                self._take(str(match.lastgroup), match)
            except ValueError as error:
                raise self._lines.error(str(error)) from None
            if (step := self._step) and "positions" in step and "energy" in step:
                self._step, computed = None, computed + 1
                yield Structure(
                    self._types,
                    step.pop("positions"),
                    self._cell,
                    True,
                    [step, dict(FIXED)],
                    self._constraints,
                )
        if self._step is not None or self._potentials:
            raise self._lines.error("the file ends within an ionic step", kind=CutError)
        if learned and not computed:
            raise ValueError(
                "all its steps are from a machine-learned force field. For their positions, give the XDATCAR"
            )

    def _take(self, kind: str, match: re.Match[bytes]) -> None:
        if kind == "potential":
            if self._step is not None and not self._source.unfinished:
                raise self._lines.error("a run ends within an ionic step, and another begins", kind=CutError)
            self._step = None
            self._potentials.append(element(match[kind]))
        elif kind == "counts":
            self._start(list(map(int, match[kind].split())))
        elif kind == "cell":
            self._cell = rows(self._lines, 3, 3)
        elif kind in ("learned", "end"):
            self._step = None
        elif kind == "iteration":
            self._step = {}
        elif self._step is not None or kind == "atoms":
            self._step = (self._step or {}) | self._values(kind, match)

    def _values(self, kind: str, match: re.Match[bytes]) -> dict[str, Any]:
        if kind == "stress":
            if b"*" in match[kind] or len(stress := numbers_in(match[kind], 6)) < 6:
                return {kind: np.full(6, np.nan)}
            return {kind: -_KILOBAR * np.take(stress, [0, 1, 2, 4, 5, 3])}
        if kind != "atoms":
            return {kind: np.nan if b"*" in match[kind] else parse_number(match[kind].decode())}
        if self._types is None or self._cell is None:
            raise ValueError("the positions come before the header's ions per type and lattice vectors")
        self._lines.line()
        table = rows(self._lines, len(self._types), 6)
        return {} if match["ml"] else {"positions": table[:, :3], "forces": table[:, 3:]}

    def _start(self, counts: list[int]) -> None:
        """The header lists every potential twice."""
        names, self._potentials, self._step = self._potentials[: len(counts)], [], {}
        if len(names) < len(counts):
            raise ValueError(f"there are {len(counts)} types of ion, but {len(names)} POTCAR lines")
        check_atom_count(sum(counts), self._source.name)
        self._types = np.repeat(names, counts)
        self._constraints = _constraints(self._source.files[1:], sum(counts))


def _constraints(companions: Sequence[str], atoms: int) -> list[dict[str, Any]]:
    """The selective dynamics of a CONTCAR or POSCAR beside it."""
    for path in companions:
        if os.path.basename(path) in ("POSCAR", "CONTCAR"):
            flags = _FLAGS.findall(b"".join(utf8_pieces(path)))
            if len(flags) == atoms:
                return [
                    {
                        "name": "FixAtoms",
                        "kwargs": {"a": np.flatnonzero([b"T" not in each for each in flags])},
                    }
                ]
    return []


def _structures(source: Source, options: ReadOptions) -> Iterator[Structure]:
    return _Run(source).structures()


_READER = RunReader(_structures)
count, split, read = _READER.count, _READER.split, _READER.read
