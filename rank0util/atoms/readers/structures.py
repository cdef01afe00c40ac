"""One structure with its named values, as ASE and the databases hold them, turned into a block."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rank0util.atoms.readers.chunks import Block
from rank0util.atoms.readers.elements import types_of
from rank0util.atoms.readers.keys import KeyChooser
from rank0util.atoms.readers.sources import ReadOptions
from rank0util.atoms.readers.units import declared_units, is_unit_key
from rank0util.errors import DatasetError

_FIXING = ("FixAtoms", "FixCartesian", "FixScaled")


@dataclass(frozen=True)
class Structure:
    numbers: Any
    positions: Any
    cell: Any
    pbc: Any
    values: list[Mapping[Any, Any]]
    """Where labels may be: the calculator's results first, and then what the user attached."""
    constraints: Iterable[Mapping[str, Any]] = ()
    """In the form of ASE's `todict`."""


def from_atoms(atoms: Any) -> Structure:
    """Only stored results are taken from the calculator, so nothing is computed and no constraint applied."""
    constraints = [
        {"name": base.__name__, "kwargs": {"a": constraint.index, "mask": getattr(constraint, "mask", True)}}
        for constraint in atoms.constraints
        for base in type(constraint).__mro__
        if base.__name__ in _FIXING
    ]
    values = [_results(atoms), atoms.info, atoms.arrays]
    return Structure(atoms.numbers, atoms.positions, atoms.cell[:], atoms.pbc, values, constraints)


def _results(atoms: Any) -> Mapping[str, Any]:
    """A working calculator may be shared by many structures, and holds the results of the last one only."""
    calculator = atoms.calc
    last = getattr(calculator, "atoms", None)
    if last is not None and not type(calculator).__name__.startswith("SinglePoint"):
        fields = ("numbers", "positions", "cell")
        if not all(np.array_equal(getattr(last, name), getattr(atoms, name)) for name in fields):
            return {}
    return getattr(calculator, "results", None) or {}


def from_row(row: Mapping[str, Any], data: Mapping[str, Any]) -> Structure:
    """A row of an ASE database."""
    results = {key: row.get(key) for key in ("energy", "free_energy", "forces")}
    values = [results, row.get("key_value_pairs") or {}, data]
    return Structure(
        row["numbers"], row["positions"], row["cell"], row["pbc"], values, row.get("constraints") or ()
    )


class StructureReader:
    """Makes the blocks of one source. It copies every array, since an iterator may reuse its objects."""

    def __init__(self, name: str, options: ReadOptions) -> None:
        self._name = name
        self._chooser = KeyChooser(options)

    def block(self, frame: int, structure: Structure) -> Block:
        where = f"{self._name}, frame {frame}"
        try:
            return self._block(frame, structure, where)
        except (ValueError, TypeError, LookupError) as error:
            raise DatasetError(f"{where}: {error}") from None

    def _block(self, frame: int, structure: Structure, where: str) -> Block:
        values: dict[str, Any] = {}
        for mapping in reversed(structure.values):
            values |= {
                key: value for key, value in mapping.items() if isinstance(key, str) and value is not None
            }
        per_frame = [key for key, value in values.items() if getattr(value, "ndim", 0) < 2 or value.size == 1]
        choice = self._chooser.choose(per_frame, values, where)
        units = declared_units(tuple((key, str(values[key])) for key in values if is_unit_key(key)))
        types, names = types_of(np.asarray(structure.numbers))
        atoms = len(types)
        notes = [*units.notes]
        energies = forces = None
        if choice.energy is not None:
            energies = real_numbers(choice.energy, values[choice.energy], ()) * units.energy
        if choice.forces is not None:
            forces = real_numbers(choice.forces, values[choice.forces], (atoms, 3)) * units.force
        for key in filter(None, (choice.energy, choice.forces)):
            stored = [mapping[key] for mapping in structure.values if mapping.get(key) is not None]
            if not all(np.array_equal(stored[0], other) for other in stored[1:]):
                notes.append(f"{key} is stored twice with different values; the calculator's is preferred")
        isolated = atoms == 1 and str(values.get("config_type")) == "IsolatedAtom"
        return Block(
            range(frame, frame + 1),
            [atoms],
            real_numbers("positions", structure.positions, (atoms, 3)) * units.length,
            types,
            names,
            cells=real_numbers("cell", structure.cell, (3, 3)) * units.length,
            pbc=np.full(3, structure.pbc, np.bool_),
            energies=energies,
            forces=forces,
            fixed=_fixed(structure.constraints, atoms),
            isolated=np.ones(1, np.bool_) if isolated else None,
            notes=notes,
            label_keys=choice.lookalikes,
        )


def real_numbers(key: str, value: Any, shape: tuple[int, ...]) -> NDArray[np.float64]:
    """`value` as a float64 array: of that shape, or the same numbers in a row. Raises ValueError."""
    array = np.asarray(value)
    if array.dtype.kind not in "fiu":
        raise ValueError(f"{key} should be numbers, not {str(value)[:40]!r}")
    found, wanted = ([length for length in lengths if length != 1] for lengths in (array.shape, shape))
    if found != wanted and (len(found) > 1 or array.size != np.prod(shape)):
        raise ValueError(
            f"{key} has shape {array.shape}, but should {f'have {shape}' if shape else 'be one number'}"
        )
    return array.astype(np.float64, copy=False).reshape(shape or 1)


def _fixed(constraints: Iterable[Mapping[str, Any]], atoms: int) -> NDArray[np.bool_] | None:
    """The atoms that are held along all three axes."""
    held = None
    for constraint in constraints:
        if constraint["name"] in _FIXING:
            held = np.zeros((atoms, 3), np.bool_) if held is None else held
            arguments = constraint["kwargs"]
            indices = np.asarray(arguments["indices" if "indices" in arguments else "a"], np.int64)
            held[indices] |= np.asarray(arguments.get("mask", True), np.bool_)
    return None if held is None else np.asarray(held.all(axis=1))
