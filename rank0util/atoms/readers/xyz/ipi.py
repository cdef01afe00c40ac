"""The comment line of i-PI: `# CELL(abcABC): a b c alpha beta gamma ... positions{unit} cell{unit}`."""

import math
import re
from itertools import takewhile

from rank0util.atoms.readers.text import parse_numbers
from rank0util.atoms.readers.units import Units, length_factor

CELL = re.compile(r"CELL[(\[{](abcABC|GENH|H)[)\]}]:?", re.IGNORECASE)
_QUANTITY = re.compile(r"\b(\w{1,30})\{ ?([^{}]{0,30})\}")
_POSITIONS = ("positions", "position", "x_centroid", "x_centroid_even", "x_centroid_odd")


def read_comment(text: str, marker: re.Match[str]) -> tuple[list[float], Units]:
    """The cell in Å, and the units of the atom lines. Raises ValueError."""
    form = marker[1].upper()
    wanted = 6 if form == "ABCABC" else 9
    words = text[marker.end() :].split(None, wanted)[:wanted]
    numbers = parse_numbers(" ".join(takewhile(lambda word: word[0] in "+-.0123456789", words)))
    if len(numbers) != wanted:
        raise ValueError(f"{marker[0]} should be followed by {wanted} numbers, not {len(numbers)}")
    if form == "ABCABC":
        numbers = _from_lengths_and_angles(*numbers)
    elif form == "H":  # a cell vector a column
        numbers = numbers[0::3] + numbers[1::3] + numbers[2::3]
    cell_factor, units = _units({name.lower(): unit for name, unit in _QUANTITY.findall(text)})
    return [number * cell_factor for number in numbers], units


def unapplied_units(text: str) -> tuple[str, ...]:
    """Notes on the units that are left in a comment whose cell is not i-PI's."""
    return tuple(
        f"{name}{{{unit}}} is declared, but not applied, since the comment is not i-PI's own"
        for name, unit in _QUANTITY.findall(text)
        if name in (*_POSITIONS, "cell") and unit not in ("angstrom", "ase")
    )


def _units(declared: dict[str, str]) -> tuple[float, Units]:
    cell = declared.pop("cell", None)
    positions = next((declared[name] for name in _POSITIONS if name in declared), None)
    if positions is None and declared:
        raise ValueError(f"this i-PI trajectory holds {next(iter(declared))}, not positions")
    if cell is None and positions is None:
        return 1.0, Units(notes=("the i-PI comment names no unit; Å is assumed, though i-PI's own is bohr",))
    if cell is None or positions is None:
        missing = "cell" if cell is None else "positions"
        raise ValueError(
            f"the i-PI comment has no unit for the {missing}, which may be bohr or Å. "
            f"Add {missing}{{angstrom}} or {missing}{{atomic_unit}}"
        )
    notes = tuple(
        f"{name}{{{unit}}}: converted to Å"
        for name, unit in (("positions", positions), ("cell", cell))
        if length_factor(unit) != 1.0
    )
    return length_factor(cell), Units(length=length_factor(positions), notes=notes)


def _from_lengths_and_angles(a: float, b: float, c: float, *degrees: float) -> list[float]:
    """The first vector along x and the second in the xy plane, as i-PI has them."""
    if min(a, b, c) > 0 and all(0 < angle < 180 for angle in degrees):
        cos_a, cos_b, cos_c = (0.0 if angle == 90 else math.cos(math.radians(angle)) for angle in degrees)
        sin_c = math.sqrt(1 - cos_c**2)
        y = (cos_a - cos_b * cos_c) / sin_c if sin_c else math.inf
        height_squared = 1 - cos_b**2 - y * y
        if height_squared > 0:
            return [a, 0.0, 0.0, b * cos_c, b * sin_c, 0.0, c * cos_b, c * y, c * math.sqrt(height_squared)]
    raise ValueError(f"no cell has the lengths {a:g}, {b:g}, {c:g} and the angles {list(degrees)}")
