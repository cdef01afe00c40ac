"""Frames of one xyz file, collected until there are enough for a block."""

from collections.abc import Iterable
from itertools import chain
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rank0util.atoms.readers.bounds import MAX_TYPES
from rank0util.atoms.readers.cells import ASK_FOR_CELL
from rank0util.atoms.readers.chunks import BLOCK_ATOMS, Block
from rank0util.atoms.readers.labels import gathered
from rank0util.atoms.readers.sources import library_errors
from rank0util.atoms.readers.units import LabelUnit
from rank0util.atoms.readers.xyz.atom_lines import DISAGREE, AtomLines
from rank0util.atoms.readers.xyz.columns import Columns
from rank0util.atoms.readers.xyz.comments import Comment
from rank0util.base.errors import DatasetError

_SPECIES = "the species, and take the elements of the Z column"
_LONE_MOLECULE = 3.0
"""Å, along the diagonal of its bounding box. Such a frame is one small molecule, which needs no cell."""


class Batch:
    def __init__(self, name: str) -> None:
        self._name = name
        self._groups: dict[Columns, AtomLines] = {}
        self._sizes: list[int] = []
        self._comments: list[Comment] = []
        self._weight = 0
        self.index: list[int] = []

    @property
    def is_full(self) -> bool:
        return self._weight >= BLOCK_ATOMS

    def atom_lines(self, columns: Columns) -> AtomLines:
        """Where a frame with these columns puts its lines."""
        if columns not in self._groups:
            self._groups[columns] = AtomLines(self._name, columns)
        return self._groups[columns]

    def add(self, frame: int, atoms: int, comment: Comment) -> None:
        self.index.append(frame)
        self._sizes.append(atoms)
        self._comments.append(comment)
        self._weight += atoms + 1

    def check(self) -> None:
        """Raise for a fault in the atom lines so far."""
        for lines in self._groups.values():
            lines.parsed()

    def block(self, file_notes: Iterable[str]) -> Block:
        comments, sizes = self._comments, self._sizes
        atoms, names = self._atoms()
        positions, forces = atoms["positions"], atoms.get("forces")
        units = list({id(comment.units): comment.units for comment in comments}.values())
        if any(unit.length != 1.0 or unit.force != 1.0 for unit in units):
            positions *= np.repeat([comment.units.length for comment in comments], sizes)[:, None]
            if forces is not None:
                forces *= np.repeat([comment.units.force for comment in comments], sizes)[:, None]
        remarks = dict.fromkeys(comment.remarks for comment in comments)
        if any(remark.lacks_cell for remark in remarks):
            self._require_cells(positions)
        energies, has_energy = gathered([comment.energy for comment in comments], 0.0)
        stress, has_stress = gathered([comment.stress for comment in comments], [0.0] * 9)
        virial, has_virial = gathered([comment.virial for comment in comments], [0.0] * 9)
        isolated = np.array([comment.isolated for comment in comments]) & (np.array(sizes) == 1)
        notes = dict.fromkeys(
            chain(
                file_notes,
                *(remark.notes for remark in remarks),
                *(unit.notes for unit in units),
                *(lines.notes for lines in self._groups.values()),
            )
        )
        return Block(
            np.array(self.index),
            sizes,
            positions,
            atoms["types"],
            names,
            cells=np.fromiter(chain.from_iterable(comment.cell for comment in comments), np.float64),
            pbc=np.fromiter(chain.from_iterable(comment.pbc for comment in comments), np.bool_),
            energies=energies,
            forces=forces,
            has_energy=has_energy,
            has_forces=np.array([comment.columns.forces is not None for comment in comments]),
            fixed=atoms.get("fixed"),
            isolated=isolated if isolated.any() else None,
            stress=stress,
            virial=virial,
            has_stress=has_stress,
            has_virial=has_virial,
            notes=tuple(notes),
            keys=[remark.keys for remark in remarks],
            units=self._label_units(),
            unseen=[*filter(None, (remark.unseen for remark in remarks)), *[_SPECIES] * (DISAGREE in notes)],
        )

    def _label_units(self) -> set[LabelUnit]:
        kinds = {(id(each.units), each.energy is None, each.columns): each for each in self._comments}
        with library_errors(self._name):
            return {
                unit
                for each in kinds.values()
                for unit in each.units.of_labels(
                    energy=each.energy is not None, forces=bool(each.columns.forces)
                )
            }

    def _require_cells(self, positions: NDArray[np.float64]) -> None:
        frames = np.split(positions, np.cumsum(self._sizes)[:-1])
        for frame, comment, atoms in zip(self.index, self._comments, frames, strict=True):
            if (
                (sign := comment.remarks.lacks_cell)
                and len(atoms)
                and np.linalg.norm(np.ptp(atoms, axis=0)) > _LONE_MOLECULE
            ):
                raise DatasetError(
                    f"{self._name}, frame {frame} has no Lattice, but seems to have a cell: {sign}. "
                    f"{ASK_FOR_CELL}"
                )

    def _atoms(self) -> tuple[dict[str, NDArray[Any]], tuple[str, ...]]:
        """Every group's parts, put back in the order of the file."""
        total = sum(self._sizes)
        numbers = {columns: number for number, columns in enumerate(self._groups)}
        group_of_atom = np.repeat([numbers[comment.columns] for comment in self._comments], self._sizes)
        names: dict[str, int] = {}
        atoms: dict[str, NDArray[Any]] = {
            "positions": np.empty((total, 3)),
            "types": np.empty(total, np.int32),
        }
        if any(columns.forces for columns in self._groups):
            atoms["forces"] = np.zeros((total, 3))
        if any(columns.move_mask for columns in self._groups):
            atoms["fixed"] = np.zeros(total, np.bool_)
        for number, lines in enumerate(self._groups.values()):
            places, start = np.flatnonzero(group_of_atom == number), 0
            for part in lines.parsed():
                stop = start + len(part.types)
                rows = slice(start, stop) if len(numbers) == 1 else places[start:stop]
                renumbered = np.array([names.setdefault(name, len(names)) for name in part.type_names])
                atoms["types"][rows] = renumbered[part.types]
                for field in ("positions", "forces", "fixed"):
                    if getattr(part, field) is not None:
                        atoms[field][rows] = getattr(part, field)
                start = stop
        if len(names) > MAX_TYPES:
            raise DatasetError(f"{self._name} has more different species than the limit of {MAX_TYPES:,}")
        return atoms, tuple(names)
