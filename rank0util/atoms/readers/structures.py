"""Single structures with their named values, as ASE and the databases hold them, gathered into blocks."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from rank0util.atoms.readers.chunks import BLOCK_ATOMS, Block, joined
from rank0util.atoms.readers.elements import padded_types_of
from rank0util.atoms.readers.keys import KeyChooser, LabelKeys, is_tensor_key, weight_keys
from rank0util.atoms.readers.labels import gathered, real_numbers, tensor
from rank0util.atoms.readers.options import ReadOptions
from rank0util.atoms.readers.sources import library_errors
from rank0util.atoms.readers.units import Declarations, LabelUnit, declared_units, is_unit_key
from rank0util.base.errors import DatasetError

_FIXING = ("FixAtoms", "FixCartesian", "FixScaled")
_FRAME_WEIGHT = 4
"""Added to a frame's atoms, so that a block of tiny frames does not hold too many objects."""


class Structure(NamedTuple):
    numbers: Any
    """Atomic numbers, or in all frames of a source the atoms' type names."""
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


def from_row(row: Mapping[str, Any]) -> Structure:
    """A row of an ASE database."""
    results = {key: row.get(key) for key in ("energy", "free_energy", "forces", "stress")}
    values = [results, row.get("key_value_pairs") or {}, row.get("data") or {}]
    return Structure(
        row["numbers"], row["positions"], row["cell"], row["pbc"], values, row.get("constraints") or ()
    )


class _Frame(NamedTuple):
    """A structure's checked numbers, in Å and eV. They are copies: an iterator may reuse its objects."""

    number: int
    numbers: NDArray[Any]
    positions: NDArray[np.float64]
    cell: NDArray[np.float64]
    pbc: NDArray[np.bool_]
    energy: float | None
    forces: NDArray[np.float64] | None
    stress: NDArray[np.float64] | None
    virial: NDArray[np.float64] | None
    fixed: NDArray[np.bool_] | None
    isolated: bool


class _Plan(NamedTuple):
    labels: LabelKeys
    units: list[str]
    weights: dict[str, str]


class StructureReader:
    """Makes the blocks of one source."""

    def __init__(
        self, name: str, options: ReadOptions, last_resort: Mapping[str, tuple[str, ...]] = {}
    ) -> None:
        self._name, self._options = name, options
        self._chooser = KeyChooser(options, last_resort=last_resort)
        self._units: dict[tuple[Declarations, bool, bool], list[LabelUnit]] = {}
        self._notes: dict[str, None] = {}
        self._plans: dict[tuple[Any, ...], _Plan] = {}
        """For the keys of a frame and the types of their values."""

    def blocks(self, structures: Iterable[tuple[int, Structure]]) -> Iterator[Block]:
        """From (frame number, structure) pairs."""
        frames, weight = [], 0
        for number, structure in structures:
            try:
                frames.append(self._frame(number, structure))
            except (ValueError, TypeError, LookupError) as error:
                raise DatasetError(f"{self._name}, frame {number}: {error}") from None
            weight += len(frames[-1].numbers) + _FRAME_WEIGHT
            if weight >= BLOCK_ATOMS:
                yield self._block(frames)
                frames, weight = [], 0
        if frames:
            yield self._block(frames)

    def _plan(self, number: int, values: dict[Any, Any]) -> _Plan:
        signature = (*values, *map(type, values.values()))
        if (plan := self._plans.get(signature)) is None:
            # ASE reads the word `Energy` in a title as `Energy=True`.
            keys = [k for k, v in values.items() if isinstance(k, str) and not isinstance(v, bool | np.bool_)]
            per_frame = [key for key in keys if not _is_per_atom(key, values[key])]
            chosen = self._chooser.choose(per_frame, keys, f"{self._name}, frame {number}")
            plan = self._plans[signature] = _Plan(chosen, list(filter(is_unit_key, keys)), weight_keys(keys))
        return plan

    def _frame(self, number: int, structure: Structure) -> _Frame:
        mappings = structure.values
        values = {k: v for mapping in reversed(mappings) for k, v in mapping.items() if v is not None}
        keys, unit_keys, weights = self._plan(number, values)
        if weights:
            unused: dict[str, Any] = {
                label: None for label, key in weights.items() if np.all(values[key] == 0)
            }
            keys = keys._replace(**unused)
        self._require_one_value(keys, mappings)
        numbers = np.array(structure.numbers).ravel()
        atoms = len(numbers)
        positions = real_numbers("positions", structure.positions, (atoms, 3))
        cell = real_numbers("cell", structure.cell, (3, 3))
        energy = forces = None
        if keys.energy is not None:
            energy = values[keys.energy]
            energy = energy if type(energy) is float else float(real_numbers(keys.energy, energy, ()))
        if keys.forces is not None:
            forces = real_numbers(keys.forces, values[keys.forces], (atoms, 3))
        declarations = tuple((key, str(values[key])) for key in unit_keys) if unit_keys else ()
        units = declared_units(declarations, self._options.units)
        if (kind := (declarations, energy is not None, forces is not None)) not in self._units:
            self._units[kind] = units.of_labels(energy=kind[1], forces=kind[2])
            self._notes |= dict.fromkeys(units.notes)
        if units.notes:
            positions, cell = positions * units.length, cell * units.length
            energy = None if energy is None else energy * units.energy
            forces = None if forces is None else forces * units.force
        pbc = np.empty(3, np.bool_)
        pbc[:] = structure.pbc
        return _Frame(
            number,
            numbers,
            positions,
            cell,
            pbc,
            energy,
            forces,
            tensor(values[keys.stress]) if keys.stress else None,
            tensor(values[keys.virial]) if keys.virial else None,
            _fixed(structure.constraints, atoms),
            atoms == 1 and str(values.get("config_type")) == "IsolatedAtom",
        )

    def _require_one_value(self, keys: LabelKeys, mappings: list[Mapping[Any, Any]]) -> None:
        """A user who names the key takes the first of its values."""
        for label, key, given in (
            ("energy", keys.energy, self._options.energy_key),
            ("forces", keys.forces, self._options.forces_key),
        ):
            if key is None or given is not None:
                continue
            first, *others = [value for mapping in mappings if (value := mapping.get(key)) is not None]
            for other in others:
                if np.size(other) == np.size(first) and not np.allclose(
                    np.ravel(other), np.ravel(first), rtol=1e-6, atol=1e-6, equal_nan=True
                ):
                    raise ValueError(
                        f"{key} is stored twice, with different values. --{label}-key {key} takes the "
                        "calculator's, or the outermost of a record. To take the other, rename it"
                    )

    def _block(self, frames: list[_Frame]) -> Block:
        index, numbers, positions, cells, pbc, energy, forces, stress, virial, fixed, isolated = zip(
            *frames, strict=True
        )
        sizes = list(map(len, numbers))
        try:
            types, names = _types(np.concatenate(numbers))
        except (ValueError, TypeError):
            for frame in frames:
                with library_errors(f"{self._name}, frame {frame.number}"):
                    _types(frame.numbers)
            raise
        block = Block(
            np.array(index),
            sizes,
            np.concatenate(positions),
            types,
            names,
            np.array(cells),
            np.array(pbc),
            forces=joined(forces, sizes, np.float64, 3),
            has_forces=np.array([each is not None for each in forces]),
            fixed=joined(fixed, sizes, np.bool_),
            isolated=np.array(isolated) if any(isolated) else None,
            notes=list(self._notes),
            keys=[plan.labels for plan in self._plans.values()],
            units=[unit for units in self._units.values() for unit in units],
        )
        block.energies, block.has_energy = gathered(energy, 0.0)
        block.stress, block.has_stress = gathered(stress, np.zeros(9))
        block.virial, block.has_virial = gathered(virial, np.zeros(9))
        self._plans.clear()
        return block


def _types(numbers: NDArray[Any]) -> tuple[NDArray[np.int64], tuple[str, ...]]:
    if numbers.dtype.kind != "U":
        return padded_types_of(numbers)
    names, types = np.unique(numbers, return_inverse=True)
    return types, tuple(names.tolist())


def _is_per_atom(key: str, value: Any) -> bool:
    return getattr(value, "ndim", 0) > 1 and np.size(value) > 1 and not is_tensor_key(key)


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
