"""The cell of a CP2K trajectory, which is in the files beside it: `md-1.cell` or `md-1.restart`."""

import re
from collections.abc import Sequence

import numpy as np

from rank0util.atoms.readers.cells import ASK_FOR_CELL
from rank0util.atoms.readers.text import Lines, parse_numbers, utf8_pieces

_SECTION = re.compile(r"(?ims)^\s*&SUBSYS\b.*?^\s*&CELL\s(.*?)^\s*&(?:END|CELL_REF)")
_CHANGING = re.compile(r"(?im)^\s*(ENSEMBLE\s+(NP|MSST|HYDRO)|RUN_TYPE\s+(CELL_OPT|MC|MONTECARLO|TMC))")


class Cp2kCells:
    def __init__(self, companions: Sequence[str]) -> None:
        self.pbc: tuple[bool, ...] = (True,) * 3
        self._by_step: dict[int, list[float]] = {}
        self._constant: list[float] | None = None
        for path in sorted(companions, reverse=True):
            read = self._read_table if path.endswith(".cell") else self._read_restart
            read(path)

    def at(self, step: int) -> list[float] | None:
        """None if no file has a cell. Raises ValueError."""
        cell = self._by_step.get(step, self._constant)
        if cell is None and self._by_step:
            raise ValueError(
                f"the cell changes, and the .cell file beside it has none for step {step}. {ASK_FOR_CELL}"
            )
        return cell

    def _read_table(self, path: str) -> None:
        """A line is the step, the time, three vectors and the volume."""
        lines = Lines(path)
        for line in iter(lines.line, None):
            try:
                numbers = parse_numbers(line.decode())
            except ValueError as error:
                raise lines.error(str(error)) from None
            if len(numbers) != 12:
                raise lines.error(f"expected CP2K's 12 numbers, but found {len(numbers)}")
            cell = self._by_step.setdefault(int(numbers[0]), numbers[2:11])
            if cell != numbers[2:11] and not np.allclose(cell, numbers[2:11], atol=1e-4):
                raise lines.error(
                    f"step {numbers[0]:.0f} has two cells. Split the runs that were appended here"
                )
        if cells := set(map(tuple, self._by_step.values())):
            self._constant = list(cells.pop()) if len(cells) == 1 else None

    def _read_restart(self, path: str) -> None:
        text = b"".join(utf8_pieces(path)).decode()
        section = _SECTION.search(text)
        keywords = dict(re.findall(r"(?m)^\s*(\w+)[ \t]+(.*)", section[1].upper())) if section else {}
        axes = keywords.get("PERIODIC", "XYZ")
        self.pbc = ("X" in axes, "Y" in axes, "Z" in axes)
        vectors = " ".join(keywords.get(name, "") for name in "ABC")
        if not (_CHANGING.search(text) or "[" in vectors) and len(vectors.split()) == 9:
            self._constant = parse_numbers(vectors)
