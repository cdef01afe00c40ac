"""Frames of equal size as a group of named arrays, a frame a row: an npz file, or a group of an HDF5 file."""

import math
from collections.abc import Callable, Iterator
from contextlib import nullcontext, suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rank0util.atoms.frames import PADDING
from rank0util.atoms.readers.bounds import check_atom_count
from rank0util.atoms.readers.chunks import Block, frames_per_block
from rank0util.atoms.readers.deepmd import take_rows
from rank0util.atoms.readers.elements import padded_types_of
from rank0util.atoms.readers.fields import Fields, atomic_numbers
from rank0util.atoms.readers.keys import LabelKeys, is_gradient
from rank0util.atoms.readers.labels import VOIGT
from rank0util.atoms.readers.npy import Sliceable
from rank0util.atoms.readers.selection import Indices, Selection, windows
from rank0util.atoms.readers.units import Units
from rank0util.atoms.readers.unwritten import check_written
from rank0util.base.errors import DatasetError

_TENSORS = {"stress", "virial"}
_KINDS = {"numbers": "fiuSUO", "pbc": "biu"}


def frames_and_atoms(key: str, shape: tuple[int, ...], where: str) -> tuple[int, int]:
    """From the shape of the positions. A single frame may lack the first axis."""
    if len(shape) not in (2, 3) or shape[-1] != 3 or shape[-2] == 0:
        raise DatasetError(f"{where}: {key} has shape {shape}, but should have (frames, atoms, 3)")
    check_atom_count(shape[-2], where)
    return shape[0] if len(shape) == 3 else 1, shape[-2]


class ArrayGroup:
    def __init__(
        self, where: str, fields: Fields, labels: LabelKeys, array: Callable[[str, str], Sliceable]
    ) -> None:
        """`array` opens a key, whose dtype must be of one of the kinds that it is given."""
        self._where, self._fields, self._labels = where, fields, labels
        keys = fields._asdict() | labels._asdict()
        del keys["others"]
        self.arrays: dict[str, Sliceable] = {}
        for role, key in keys.items():
            # Under the name of a stress there may be anything, and no option could pass it over.
            with suppress(DatasetError) if role in _TENSORS else nullcontext():
                if key:
                    self.arrays[role] = array(key, _KINDS.get(role, "fiu"))
        self.frames, self._atoms = frames_and_atoms(fields.positions, self.arrays["positions"].shape, where)
        self._per_frame: dict[str, Sliceable] = {}
        self._shared: dict[str, NDArray[Any]] = {}
        for role, each in self.arrays.items():
            self._add(role, keys[role], each)
        if fields.cell is None and fields.pbc and array(fields.pbc, "biu")[:].any():
            raise DatasetError(f"{where}: pbc marks a periodic axis, but there is no cell")

    def _add(self, role: str, key: str, array: Sliceable) -> None:
        found, frames = array.shape, self.frames
        shapes = {"numbers": (self._atoms,), "cell": (3, 3), "pbc": (3,), "energy": ()}
        one = shapes.get(role, (self._atoms, 3))
        if role in _TENSORS:
            if found[0] == frames and found[1:] in ((6,), (9,), (3, 3)):
                self._per_frame[role] = array
            elif frames == 1 and found in ((6,), (9,), (3, 3)):
                self._shared[role] = array[:][None]
        elif (role, found) == ("pbc", (1,)):
            self._shared[role] = np.repeat(array[:], 3)[None]
        elif found in (one, (1, *one), (*one, 1)) and (frames == 1 or role in ("numbers", "cell", "pbc")):
            self._shared[role] = array[:].reshape(1, *one)
        elif found[0] == frames and found[1:] in (one, (*one, 1), (math.prod(one),)):
            self._per_frame[role] = array
        else:
            raise DatasetError(f"{self._where}: {key} has shape {found}, but should have {(frames, *one)}")

    def blocks(self, first: int, select: Selection, units: Units) -> Iterator[Block]:
        """The selected frames, which are numbered from `first`."""
        for index in windows(select, first, first + self.frames, frames_per_block(self._atoms)):
            try:
                yield self._block(index, first, units)
            except ValueError as error:
                raise DatasetError(f"{self._where}: {error}") from None

    def _block(self, index: Indices, first: int, units: Units) -> Block:
        frames, notes = len(index), [*units.notes]
        rows = {role: take_rows(array, self.frames, index, first) for role, array in self._per_frame.items()}
        check_written(self._where, index, self._atoms, rows, self._per_frame)
        numbers = atomic_numbers(self._fields.numbers, (self._shared | rows)["numbers"])
        types, names = padded_types_of(numbers)
        if types.min() == PADDING:
            if "numbers" in self._shared and self.frames > 1:
                raise ValueError(f"{self._fields.numbers} has 0, which is no atomic number")
            notes.append("atoms with atomic number 0 or -1 are read as padding")
        rows |= {role: value.repeat(frames, axis=0) for role, value in self._shared.items()}
        sign = 1.0
        if self._labels.forces and is_gradient(self._labels.forces):
            sign = -1.0
            notes.append(f"the forces are minus {self._labels.forces}")
        factors = {"positions": units.length, "cell": units.length, "energy": units.energy}
        for role, factor in (factors | {"forces": sign * units.force}).items():
            if role in rows and factor != 1.0:
                rows[role] = np.multiply(rows[role], factor, dtype=np.float64)
        for role in _TENSORS & rows.keys():
            rows[role] = rows[role][:, VOIGT] if rows[role].size == 6 * frames else rows[role]
        pbc = rows["pbc"] != 0 if "pbc" in rows else None
        if pbc is None and "cell" in rows:
            pbc = rows["cell"].reshape(frames, 9).any(axis=1).repeat(3)
        return Block(
            index,
            [self._atoms] * frames,
            rows["positions"],
            np.tile(types, frames) if "numbers" in self._shared else types,
            names,
            cells=rows.get("cell"),
            pbc=pbc,
            energies=rows.get("energy"),
            forces=rows.get("forces"),
            stress=rows.get("stress"),
            virial=rows.get("virial"),
            notes=notes,
            keys=[self._labels],
            units=units.of_labels(energy="energy" in rows, forces="forces" in rows),
        )
