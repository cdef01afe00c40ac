"""What a DeePMD system means, whether it is stored as npy files, as raw text or in HDF5."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rank0util.atoms.frames import PADDING
from rank0util.atoms.readers.bounds import MAX_TYPES, check_atom_count
from rank0util.atoms.readers.chunks import Block, frames_per_block
from rank0util.atoms.readers.keys import KeyChooser, LabelKeys, looks_like
from rank0util.atoms.readers.npy import Sliceable
from rank0util.atoms.readers.options import ReadOptions
from rank0util.atoms.readers.selection import Indices, Selection, as_array, windows
from rank0util.atoms.readers.units import FIXED, LabelUnit, declared_units
from rank0util.atoms.readers.unwritten import check_written
from rank0util.base.errors import DatasetError


@lru_cache(maxsize=256)
def may_be_read(stem: str) -> bool:
    """Whether the array called `stem` is always read, or may be a label under some option."""
    structure = stem in ("coord", "box", "real_atom_types", "virial")
    return structure or looks_like("energy", stem) or looks_like("forces", stem)


@dataclass(frozen=True)
class Roles:
    """The arrays to read from one set."""

    stems: Mapping[str, str]
    """From coord, box, types, energy, forces and virial, as far as they are there, to the array's name."""
    keys: LabelKeys


def choose_roles(stems: Sequence[str], periodic: bool, keys: KeyChooser, where: str) -> Roles:
    if "coord" not in stems:
        raise DatasetError(f"{where} has no coord.npy")
    if periodic and "box" not in stems:
        raise DatasetError(
            f"{where} has no box. If the system is not periodic, put an empty file `nopbc` beside type.raw"
        )
    choice = keys.choose(stems, stems, where)
    roles = {
        "coord": "coord",
        "box": "box" if periodic else None,
        "types": "real_atom_types" if "real_atom_types" in stems else None,
        "energy": choice.energy,
        "forces": choice.forces,
        "virial": "virial" if "virial" in stems else None,
    }
    return Roles({role: stem for role, stem in roles.items() if stem}, choice)


@dataclass(frozen=True)
class TypeList:
    """Type numbers that are known to be whole, and to lie between padding and the limit."""

    numbers: NDArray[np.int32]
    count: int
    """The highest number plus one."""


def check_types(numbers: NDArray[Any], where: str) -> TypeList:
    if numbers.size == 0:
        return TypeList(numbers.astype(np.int32), 0)
    highest = numbers.max()
    whole = numbers.dtype.kind != "f" or bool((numbers == np.floor(numbers)).all())
    if not (whole and numbers.min() >= PADDING and highest < MAX_TYPES):
        raise DatasetError(f"{where}: types must be whole numbers from -1 (padding) to {MAX_TYPES - 1:,}")
    return TypeList(numbers.astype(np.int32), int(highest) + 1)


def name_types(count: int, own: tuple[str, ...] | None, options: ReadOptions, where: str) -> tuple[str, ...]:
    """Names for `count` types: the source's own, else the user's, else the numbers."""
    names = own or options.type_map
    if not names:
        return tuple(map(str, range(count)))
    if count > len(names):
        origin = "its type map" if own else "--type-map"
        raise DatasetError(f"{where} has atoms of type {count - 1}, but {origin} names only {list(names)}")
    return tuple(names)


@dataclass(slots=True)
class System:
    name: str
    types: TypeList
    """From type.raw. In a mixed-type system only its length matters."""
    type_names: tuple[str, ...] | None
    options: ReadOptions

    def widths(self) -> dict[str, int]:
        """The numbers that a frame has in each role."""
        atoms = len(self.types.numbers)
        return {"coord": 3 * atoms, "box": 9, "types": atoms, "energy": 1, "forces": 3 * atoms, "virial": 9}

    def block(self, index: Indices, rows: Mapping[str, NDArray[Any]], roles: Roles) -> Block:
        """The frames `index`, whose numbers are `rows`."""
        types, frames = self.types, len(index)
        if "types" in rows:
            types = check_types(rows["types"], f"{self.name}: real_atom_types")
            numbers = types.numbers
        else:
            numbers = types.numbers if frames == 1 else np.tile(types.numbers, frames)
        return Block(
            index,
            [len(self.types.numbers)] * frames,
            rows["coord"],
            numbers,
            name_types(types.count, self.type_names, self.options, self.name),
            cells=rows.get("box"),
            energies=rows.get("energy"),
            forces=rows.get("forces"),
            virial=rows.get("virial"),
            declares_types=True,
            keys=[roles.keys],
            units=label_units(roles.keys),
        )

    def count_set(self, arrays: Mapping[str, Sliceable], roles: Roles, folder: str) -> int:
        """The frames in a set, once all its arrays are seen to agree on that."""
        widths = self.widths()
        shape = arrays["coord"].shape
        frames = math.prod(shape) // widths["coord"]
        for role, array in arrays.items():
            if not _fits(array.shape, frames, widths[role], role == "coord"):
                wanted = f"{widths[role]} numbers a frame (type.raw lists {widths['types']} atoms)"
                if role != "coord":
                    wanted = f"{frames} frames, as in coord.npy, of {wanted}"
                file = f"{self.name}/{folder}/{roles.stems[role]}.npy"
                raise DatasetError(f"{file} has shape {array.shape}, but should hold {wanted}")
        return frames

    def read_set(
        self, arrays: Mapping[str, Sliceable], roles: Roles, first: int, frames: int, select: Selection
    ) -> Iterator[Block]:
        """The selected ones of a set's `frames` frames, which are numbered from `first`."""
        for index in windows(select, first, first + frames, frames_per_block(len(self.types.numbers))):
            rows = {role: take_rows(array, frames, index, first) for role, array in arrays.items()}
            if frames > 1:
                check_written(self.name, index, len(self.types.numbers), _as_fields(rows), _as_fields(arrays))
            yield self.block(index, rows, roles)


@lru_cache(maxsize=256)
def label_units(keys: LabelKeys) -> list[LabelUnit]:
    return declared_units(FIXED, None).of_labels(energy=bool(keys.energy), forces=bool(keys.forces))


def _as_fields(by_role: Mapping[str, Any]) -> dict[str, Any]:
    return {{"coord": "positions", "box": "cell"}.get(role, role): each for role, each in by_role.items()}


def check_system_types(numbers: NDArray[Any], where: str) -> TypeList:
    """The contents of type.raw."""
    if numbers.size == 0:
        raise DatasetError(f"{where} lists no atoms")
    check_atom_count(numbers.size, where)
    return check_types(numbers.ravel(), where)


def take_rows(array: Sliceable, frames: int, index: Indices, first: int = 0) -> NDArray[Any]:
    """The numbers of the frames `index`, from an array of `frames` frames that are numbered from `first`."""
    if len(index) == frames:
        return array[:]
    start, stop = int(index[0]) - first, int(index[-1]) + 1 - first
    rows_per_frame = array.shape[0] // frames
    rows = array[start * rows_per_frame : stop * rows_per_frame]
    if len(index) == stop - start:
        return rows
    return rows.reshape(stop - start, -1)[as_array(index) - index[0]]


@lru_cache(maxsize=4096)
def _fits(shape: tuple[int, ...], frames: int, width: int, strict: bool) -> bool:
    """Whether frames follow one another along the first axis. A strict array has one frame a row."""
    if math.prod(shape) != frames * width:
        return False
    if frames == 0 or shape[0] == frames:
        return len(shape) < 3 or shape[-1] in (1, 3, width)
    if strict and frames > 1:
        return False
    # Flat, or a vector a row. With three frames the latter could as well be a frame a column.
    return len(shape) == 1 or (shape[1:] == (3,) and width % 3 == 0 and frames != 3)
