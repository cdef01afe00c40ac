"""The `Properties` of a frame: which columns of its atom lines hold what."""

from dataclasses import dataclass, replace
from functools import lru_cache
from typing import NamedTuple

from rank0util.atoms.readers.bounds import MAX_COLUMNS
from rank0util.atoms.readers.text import excerpt

_NAMES = {
    "species": ("species", "symbols", "symbol", "element", "elements", "type"),
    "numbers": ("z", "numbers", "atomic_numbers"),
    "positions": ("pos", "positions", "position", "coords"),
    "move_mask": ("move_mask",),
}
"""For each role, the names that can have it, in lower case and best first."""

TRUTH = {"t": True, "true": True, ".true.": True, "1": True}
TRUTH |= {"f": False, "false": False, ".false.": False, "0": False}


class Property(NamedTuple):
    name: str
    kind: str
    start: int
    width: int


@dataclass(frozen=True, eq=False)
class Columns:
    properties: tuple[Property, ...]
    species: Property | None
    numbers: Property | None
    positions: Property
    forces: Property | None
    move_mask: Property | None
    declared: bool
    """False for plain xyz, whose lines may go on after the coordinates."""
    numbered_types: bool
    """True where a number in place of a symbol is a type, as LAMMPS writes it, and not an atomic number."""

    @property
    def width(self) -> int:
        return self.properties[-1].start + self.properties[-1].width

    @property
    def wanted(self) -> list[Property]:
        roles = (self.species, self.numbers, self.positions, self.forces, self.move_mask)
        return [column for column in roles if column]

    def is_text(self, column: Property) -> bool:
        return column in (self.species, self.move_mask)


@lru_cache(maxsize=256)
def parse_properties(text: str | None) -> tuple[Property, ...]:
    """Raises ValueError."""
    if text is None:
        text = "species:S:1:pos:R:3"
    fields = [field.strip() for field in text.strip().removesuffix(":").split(":", 3 * MAX_COLUMNS)]
    if len(fields) % 3:
        raise ValueError(f"Properties should be name:type:count for each column, not {excerpt(text)}")
    properties: dict[str, Property] = {}
    start = 0
    for name, kind, width in zip(fields[::3], fields[1::3], fields[2::3], strict=True):
        counted = width.isascii() and width.isdigit() and len(width) < 20 and int(width) > 0
        if kind.upper() not in ("S", "R", "I", "L") or not counted:
            raise ValueError(f"{excerpt(f'{name}:{kind}:{width}')} in Properties is not name:type:count")
        if name in properties:
            raise ValueError(f"Properties has {excerpt(name)} twice")
        properties[name] = Property(name, kind.upper(), start, int(width))
        start += int(width)
    if start > MAX_COLUMNS:
        raise ValueError(f"Properties has {start:,} columns, which is past the limit of {MAX_COLUMNS:,}")
    return tuple(properties.values())


@lru_cache(maxsize=256)
def choose_columns(text: str | None, forces_key: str | None, numbered_types: bool) -> Columns:
    """Raises ValueError."""
    properties = parse_properties(text)
    species, numbers, positions, move_mask = (_find(properties, names) for names in _NAMES.values())
    forces = next((column for column in properties if column.name == forces_key), None)
    if numbers and (numbers.width != 1 or numbers.kind != "I") and species:
        numbers = None
    if species and species.name.lower() == "type" and species.kind != "S":
        species, numbered_types = (None, False) if numbers else (species, True)
    if positions is None:
        raise ValueError("Properties has no column `pos`")
    if species is None and numbers is None:
        raise ValueError("Properties has neither a column `species` nor a column `Z`")
    for column, kinds, widths in (
        (species, "SIR", (1,)),  # ASE declares R for a frame without atoms.
        (numbers, "IR", (1,)),
        (positions, "RI", (3,)),
        (forces, "RI", (3,)),
        (move_mask, "LI", (1, 3)),
    ):
        if column and (column.kind not in kinds or column.width not in widths):
            found, wanted = f"{column.kind}:{column.width}", f"{kinds[0]}:{widths[0]}"
            raise ValueError(f"Properties has {column.name}:{found}, where {column.name}:{wanted} is needed")
    return Columns(
        properties, species, numbers, positions, forces, move_mask, text is not None, numbered_types
    )


@lru_cache(maxsize=256)
def without_forces(columns: Columns) -> Columns:
    return replace(columns, forces=None)


def _find(properties: tuple[Property, ...], names: tuple[str, ...]) -> Property | None:
    for name in names:
        found = [column for column in properties if column.name.lower() == name]
        if len(found) > 1:
            raise ValueError(f"Properties has both {found[0].name!r} and {found[1].name!r}")
        if found:
            return found[0]
    return None
