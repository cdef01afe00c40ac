"""npz files like those of MD17: `R`, `z`, `E` and `F`, or the names that rMD17 and its kin use."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rank0util.atoms.frames import PADDING
from rank0util.atoms.readers.bounds import check_atom_count
from rank0util.atoms.readers.chunks import Block, frames_per_block
from rank0util.atoms.readers.deepmd import take_rows
from rank0util.atoms.readers.elements import types_of
from rank0util.atoms.readers.keys import KeyChooser
from rank0util.atoms.readers.npy import Sliceable
from rank0util.atoms.readers.npz import Archive, open_npz
from rank0util.atoms.readers.options import ReadOptions
from rank0util.atoms.readers.selection import Indices, Selection, windows
from rank0util.atoms.readers.sources import Part, Source, check_start, even_parts, library_errors
from rank0util.atoms.readers.units import is_length_key, is_unit_key, length_factor
from rank0util.errors import DatasetError

MAGIC = (b"PK\x03\x04", b"PK\x05\x06")
_NAMES = {
    "positions": ("R", "coords", "positions", "pos"),
    "numbers": ("z", "Z", "nuclear_charges", "atomic_numbers", "numbers"),
    "cell": ("cell", "cells", "unit_cell", "box", "lattice"),
    "pbc": ("pbc",),
}


def count(source: Source) -> int:
    with _open(source) as archive:
        return _frames_and_atoms(archive, source.name)[0]


def split(source: Source, part_bytes: int) -> list[Part]:
    with _open(source) as archive:
        frames = _frames_and_atoms(archive, source.name)[0]
        return even_parts(source, frames, part_bytes) if archive.is_uncompressed else []


def read(source: Source, options: ReadOptions, select: Selection) -> Iterator[Block]:
    with _open(source) as archive:
        data = _Dataset(archive, source.name, options)
        for index in windows(select, 0, data.frames, frames_per_block(data.atoms)):
            yield data.block(index)


@contextmanager
def _open(source: Source) -> Iterator[Archive]:
    check_start(source, MAGIC, "an npz file")
    with library_errors(source.name), open_npz(source) as archive:
        yield archive


def _key(archive: Archive, role: str, name: str) -> str | None:
    names = [known.lower() for known in _NAMES[role]]
    found = [key for key in archive.keys if key.lower() in names]
    if len(found) > 1:
        raise DatasetError(f"{name}: both {found[0]!r} and {found[1]!r} could be the {role}; keep one")
    if not found and role in ("positions", "numbers"):
        raise DatasetError(
            f"{name} is not an MD17 dataset: it has no array {' or '.join(_NAMES[role][:3])}, "
            f"only {archive.keys[:20]}"
        )
    return found[0] if found else None


def _frames_and_atoms(archive: Archive, name: str) -> tuple[int, int]:
    key = str(_key(archive, "positions", name))
    shape = archive.array(key).shape
    if len(shape) != 3 or shape[2] != 3 or shape[1] == 0:
        raise DatasetError(f"{name}: {key} has shape {shape}, but should have (frames, atoms, 3)")
    check_atom_count(shape[1], name)
    return shape[0], shape[1]


class _Dataset:
    def __init__(self, archive: Archive, name: str, options: ReadOptions) -> None:
        self._name = name
        self.frames, self.atoms = _frames_and_atoms(archive, name)
        chooser = KeyChooser(options, energy=("e", "energies"), forces=("f",))
        self._choice = chooser.choose(archive.keys, archive.keys, name)
        self._keys = {role: _key(archive, role, name) for role in _NAMES}
        self._keys |= {"energy": self._choice.energy, "forces": self._choice.forces}
        self._per_frame: dict[str, Sliceable] = {}
        self._shared: dict[str, NDArray[Any]] = {}
        for role, key in self._keys.items():
            if key is not None:
                self._add(role, key, archive.array(key, "biu" if role == "pbc" else "fiu"))
        if (
            self._keys["cell"] is None
            and self._keys["pbc"]
            and archive.array(self._keys["pbc"], "biu")[:].any()
        ):
            raise DatasetError(f"{name}: pbc marks a periodic axis, but there is no cell")
        self._notes: list[str] = []
        self._length = self._read_units(archive)
        self._in_columns = str(self._keys["cell"]).lower() == "lattice"
        if self._in_columns:
            self._notes.append("the columns of lattice are read as the cell vectors, as sGDML has them")

    def _add(self, role: str, key: str, array: Sliceable) -> None:
        vectors = (self.atoms, 3)
        one = {"numbers": (self.atoms,), "cell": (3, 3), "pbc": (3,), "energy": ()}.get(role, vectors)
        found = array.shape
        if role in ("numbers", "cell", "pbc") and (
            found in (one, (1, *one)) or (role, found) == ("pbc", (1,))
        ):
            self._shared[role] = np.broadcast_to(array[:], (1, *one))
        elif found[0] == self.frames and found[1:] in (one, (*one, 1), (math.prod(one),)):
            self._per_frame[role] = array
        else:
            raise DatasetError(
                f"{self._name}: {key} has shape {found}, but should have {(self.frames, *one)}"
            )

    def _read_units(self, archive: Archive) -> float:
        """Labels stay as they are: the trainers that read these files take them as stored, too."""
        factor = 1.0
        for key in filter(is_unit_key, archive.keys):
            value = archive.array(key, "SU")[:1].ravel().tolist()[0]
            unit = value.decode() if isinstance(value, bytes) else value
            if not is_length_key(key):
                self._notes.append(f"{key} is {unit[:40]}; the labels are taken as stored, in that unit")
            elif (factor := length_factor(unit)) != 1.0:
                self._notes.append(f"{key} is {unit}; positions were converted to Å, and labels were not")
        return factor

    def block(self, index: Indices) -> Block:
        rows = {role: take_rows(array, self.frames, index) for role, array in self._per_frame.items()}
        rows |= {role: np.repeat(value, len(index), axis=0) for role, value in self._shared.items()}
        numbers, notes = rows["numbers"].ravel(), self._notes
        real = numbers != 0
        if not real.all():
            if "numbers" in self._shared and self.frames > 1:
                raise DatasetError(f"{self._name}: {self._keys['numbers']} has 0, which is no atomic number")
            notes = [*notes, "atoms with atomic number 0 are read as padding"]
        types = np.full(len(numbers), PADDING)
        types[real], names = types_of(numbers[real])
        cells = rows["cell"].reshape(-1, 3, 3) * np.float64(self._length) if "cell" in rows else None
        return Block(
            index,
            [self.atoms] * len(index),
            np.multiply(rows["positions"], self._length, dtype=np.float64),
            types,
            names,
            cells=cells.transpose(0, 2, 1) if cells is not None and self._in_columns else cells,
            pbc=rows["pbc"] != 0 if "pbc" in rows else None,
            energies=rows.get("energy"),
            forces=rows.get("forces"),
            notes=notes,
            keys=[self._choice],
        )
