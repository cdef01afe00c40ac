"""Groups of arrays with a frame a row, as in ANI, SPICE and AIMNet2."""

from collections.abc import Iterator

from rank0util.atoms.readers.array_groups import ArrayGroup, frames_and_atoms
from rank0util.atoms.readers.chunks import Block
from rank0util.atoms.readers.fields import Fields, find_fields, has_positions
from rank0util.atoms.readers.hdf5.nodes import Array, Group
from rank0util.atoms.readers.keys import KeyChooser, LabelKeys
from rank0util.atoms.readers.options import ReadOptions
from rank0util.atoms.readers.selection import Selection
from rank0util.atoms.readers.sources import library_errors
from rank0util.atoms.readers.units import declared_units, is_unit_key

_FORCES = ("f", "totfor", "gradient", "gradients", "dft_total_gradient")
_QUANTITIES = {"positions": "length", "cell": "length", "energy": "energy", "forces": "force"}


class Conformers:
    def __init__(self, root: Group, options: ReadOptions) -> None:
        self._chooser = KeyChooser(options, energy=("e", "energies"), forces=_FORCES)
        self._labels: dict[tuple[str, ...], LabelKeys] = {}
        self._file_units = root.attributes(is_unit_key)

    def holds(self, group: Group) -> bool:
        return has_positions(group.names)

    def count(self, group: Group) -> int:
        key = _fields(group).positions
        return frames_and_atoms(key, group.array(key).shape, group.where)[0]

    def read(self, group: Group, first: int, select: Selection) -> Iterator[Block]:
        names = group.names
        if names not in self._labels:
            self._labels[names] = self._chooser.choose(names, names, group.where)
        arrays = ArrayGroup(group.where, _fields(group), self._labels[names], group.array)
        declared = list((self._file_units | group.attributes(is_unit_key)).items())
        for role, quantity in _QUANTITIES.items():
            if isinstance(array := arrays.arrays.get(role), Array):
                units = array.attributes(lambda key: key.lower() in ("units", "unit", "u"))
                declared += [(f"{quantity}_unit", unit) for unit in units.values()]
        with library_errors(group.where):
            yield from arrays.blocks(first, select, declared_units(tuple(declared)))


def _fields(group: Group) -> Fields:
    with library_errors(group.where):
        return find_fields(group.names)
