"""The comment line of i-PI: `# CELL(abcABC): a b c alpha beta gamma ... positions{unit} cell{unit}`."""

import re
from itertools import takewhile
from typing import Any

from rank0util.atoms.readers.cells import from_lengths_and_angles
from rank0util.atoms.readers.text import parse_numbers
from rank0util.atoms.readers.units import STORED, Declarations, declared_units

CELL = re.compile(r"CELL[(\[{](abcABC|GENH|H)[)\]}]:?", re.IGNORECASE)
_QUANTITY = re.compile(r"\b(\w{1,30})\{ ?([^{}]{0,30})\}")
_POSITIONS = ("positions", "position", "x_centroid", "x_centroid_even", "x_centroid_odd")


def read_comment(text: str, marker: re.Match[str], given: Any) -> tuple[list[float], Declarations]:
    """The cell in the unit of the atom lines, and that unit. Raises ValueError."""
    form = marker[1].upper()
    wanted = 6 if form == "ABCABC" else 9
    words = text[marker.end() :].split(None, wanted)[:wanted]
    numbers = parse_numbers(" ".join(takewhile(lambda word: word[0] in "+-.0123456789", words)))
    if len(numbers) != wanted:
        raise ValueError(f"{marker[0]} should be followed by {wanted} numbers, not {len(numbers)}")
    if form == "ABCABC":
        numbers = from_lengths_and_angles(*numbers)
    elif form == "H":  # a cell vector a column
        numbers = numbers[0::3] + numbers[1::3] + numbers[2::3]
    cell_factor, units = _units({name.lower(): unit for name, unit in _QUANTITY.findall(text)}, given)
    return [number * cell_factor for number in numbers], units


def leftover_units(text: str) -> Declarations:
    """Those in a comment whose cell is not i-PI's. Whoever rewrote it may or may not have converted."""
    return tuple(
        ("cell_unit", unit)
        for name, unit in _QUANTITY.findall(text)
        if name in (*_POSITIONS, "cell") and unit not in ("angstrom", "ase")
    )


def _units(declared: dict[str, str], given: Any) -> tuple[float, Declarations]:
    cell = declared.pop("cell", None)
    positions = next((declared[name] for name in _POSITIONS if name in declared), None)
    if positions is None and declared:
        raise ValueError(f"this i-PI trajectory holds {next(iter(declared))}, not positions")
    if cell is None and positions is None:
        if given == STORED or "length" in dict(given or ()):
            return 1.0, ()
        raise ValueError(
            "the i-PI comment names no unit, so it may be in bohr or Å. "
            "Say which with --units length=bohr or length=angstrom (units= in Python)"
        )
    if cell is None or positions is None:
        missing = "cell" if cell is None else "positions"
        raise ValueError(
            f"the i-PI comment has no unit for the {missing}, which may be bohr or Å. "
            f"Add {missing}{{angstrom}} or {missing}{{atomic_unit}}"
        )
    of_cell, of_positions = (
        declared_units((("length_unit", unit),), None).length for unit in (cell, positions)
    )
    return of_cell / of_positions, (("length_unit", positions),)
