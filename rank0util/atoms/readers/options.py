"""The user's choices that decide what is read from a source."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypedDict

from rank0util.atoms.readers.cells import given_cell
from rank0util.atoms.readers.units import given_units
from rank0util.base.errors import DatasetError


class Reading(TypedDict, total=False):
    """The keywords that settle what a file leaves open. `ReadOptions` says what each means."""

    cell: Any
    units: Mapping[str, str] | str | None
    exclude: Sequence[str]
    unfinished: bool


@dataclass(frozen=True)
class ReadOptions:
    type_map: Sequence[str] | None = None
    """Names for the types of sources that only number them. It never reorders or filters."""
    energy_key: str | None = None
    forces_key: str | None = None
    cell: Any = None
    """For xyz and cube files without one: 3 lengths, 3 lengths and 3 angles, or 3 vectors; or "none"."""
    units: Any = None
    """For files that declare none, as in {"length": "bohr"}; or "stored", to convert nothing."""
    exclude: Sequence[str] = ()
    """Patterns for the files and folders that a search leaves out."""
    unfinished: bool = False
    """Take the whole steps of a VASP or LAMMPS run that ends within one."""

    def __post_init__(self) -> None:
        if self.type_map is not None:
            names = tuple(self.type_map)
            if isinstance(self.type_map, str) or not all(isinstance(name, str) for name in names):
                raise DatasetError(f"type_map must be a list of names like ['O', 'H'], not {self.type_map!r}")
            object.__setattr__(self, "type_map", tuple(map(str, names)))
        object.__setattr__(self, "cell", given_cell(self.cell))
        object.__setattr__(self, "units", given_units(self.units))
        object.__setattr__(
            self, "exclude", (self.exclude,) if isinstance(self.exclude, str) else tuple(self.exclude)
        )
