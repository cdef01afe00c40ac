"""Groups of arrays with a frame a row, as in ANI, SPICE and AIMNet2."""

import re
from collections.abc import Iterator

from rank0util.atoms.readers.array_groups import ArrayGroup, frames_and_atoms
from rank0util.atoms.readers.chunks import Block
from rank0util.atoms.readers.fields import Fields, find_fields, has_positions, role_of
from rank0util.atoms.readers.hdf5.nodes import Array, Group
from rank0util.atoms.readers.keys import KeyChooser, LabelKeys
from rank0util.atoms.readers.options import ReadOptions
from rank0util.atoms.readers.selection import Selection
from rank0util.atoms.readers.sources import library_errors
from rank0util.atoms.readers.units import declared_units, is_unit_key
from rank0util.base.errors import DatasetError

_FORCES = ("f", "totfor", "gradient", "gradients", "dft_total_gradient")
_QUANTITIES = {"positions": "length", "cell": "length", "energy": "energy", "forces": "force"}
_NUMBER = re.compile(r"[-\[\s]*\d")
_NOT_PACKED = {"scale_factor": 1.0, "add_offset": 0.0}
_OF_AN_ARRAY = re.compile("(?i:units?|u)|scale_factor|add_offset")


class Conformers:
    def __init__(self, root: Group, options: ReadOptions) -> None:
        self._chooser = KeyChooser(options, energy=("e", "energies"), forces=_FORCES)
        self._labels: dict[tuple[str, ...], LabelKeys] = {}
        self._root, self._units = root, options.units
        self._inherited: dict[str, dict[str, str]] = {}

    def holds(self, group: Group) -> bool:
        return has_positions(group.names)

    def count(self, group: Group) -> int:
        key = _fields(group).positions
        shape = group.array(key).shape
        return frames_and_atoms(key, shape, group.where)[0] if shape[0] else 0

    def read(self, group: Group, first: int, select: Selection) -> Iterator[Block]:
        names = group.names
        if names not in self._labels:
            self._labels[names] = self._chooser.choose(names, names, group.where)
        arrays = ArrayGroup(group.where, _fields(group), self._labels[names], group.array)
        attributes = self._attributes_at(group.path.rpartition("/")[0]) | group.attributes(_matters)
        declared = [(key, value) for key, value in attributes.items() if is_unit_key(key)]
        if "cell" not in arrays.arrays and (cell := _cell_among(attributes)):
            raise DatasetError(f"{group.where}: {cell} is an attribute; store the cell as an array")
        for role, quantity in _QUANTITIES.items():
            if isinstance(array := arrays.arrays.get(role), Array):
                for key, value in array.attributes(_OF_AN_ARRAY.fullmatch).items():
                    if key not in _NOT_PACKED:
                        declared.append((f"{quantity}_unit", value))
                    elif float(value) != _NOT_PACKED[key]:
                        raise DatasetError(f"{array.where} is packed with {key}; store the plain numbers")
        with library_errors(group.where):
            yield from arrays.blocks(first, select, declared_units(tuple(declared), self._units))

    def _attributes_at(self, path: str) -> dict[str, str]:
        """Those of a group and of all above it. The nearest counts."""
        if path not in self._inherited:
            own = self._root.at(path).attributes(_matters)
            self._inherited[path] = (self._attributes_at(path.rpartition("/")[0]) if path else {}) | own
        return self._inherited[path]


def _matters(key: str) -> bool:
    return is_unit_key(key) or role_of(key) == "cell"


def _cell_among(attributes: dict[str, str]) -> str | None:
    """A word, such as "fcc", is no cell."""
    return next(
        (key for key, value in attributes.items() if not is_unit_key(key) and _NUMBER.match(value)), None
    )


def _fields(group: Group) -> Fields:
    with library_errors(group.where):
        return find_fields(group.names)
