"""DeePMD systems as groups of an HDF5 file."""

import math
from collections.abc import Iterator

from rank0util.atoms.readers import deepmd
from rank0util.atoms.readers.bounds import MAX_TYPES, check_atom_count
from rank0util.atoms.readers.chunks import Block
from rank0util.atoms.readers.hdf5.nodes import Group
from rank0util.atoms.readers.keys import KeyChooser
from rank0util.atoms.readers.options import ReadOptions
from rank0util.atoms.readers.selection import Selection
from rank0util.base.errors import DatasetError


class DeepmdSystems:
    def __init__(self, root: Group, options: ReadOptions) -> None:
        self._options, self._chooser = options, KeyChooser(options)

    def holds(self, group: Group) -> bool:
        return any(name.startswith("set.") for name in group.names)

    def count(self, group: Group) -> int:
        atoms = math.prod(group.array("type.raw").shape)
        return sum(math.prod(each.array("coord.npy").shape) // (3 * atoms or 1) for _, each in _sets(group))

    def read(self, group: Group, first: int, select: Selection) -> Iterator[Block]:
        system = self._system(group)
        for folder, each in _sets(group):
            stems = [name.removesuffix(".npy") for name in each.names if name.endswith(".npy")]
            roles = deepmd.choose_roles(stems, "nopbc" not in group.names, self._chooser, each.where)
            arrays = {role: each.array(f"{stem}.npy") for role, stem in roles.stems.items()}
            frames = system.count_set(arrays, roles, folder)
            yield from system.read_set(arrays, roles, first, frames, select)
            first += frames

    def _system(self, group: Group) -> deepmd.System:
        numbers, names = group.array("type.raw"), None
        check_atom_count(math.prod(numbers.shape), numbers.where)
        if "type_map.raw" in group.names:
            stored = group.array("type_map.raw", "SO")
            if math.prod(stored.shape) > MAX_TYPES:
                raise DatasetError(f"{stored.where} has more names than the limit of {MAX_TYPES:,}")
            names = tuple(b" ".join(stored[:].ravel()).decode().split())
        return deepmd.System(
            group.where, deepmd.check_system_types(numbers[:], numbers.where), names, self._options
        )


def _sets(group: Group) -> list[tuple[str, Group]]:
    return [(name, group.at(name)) for name in group.sorted_names() if name.startswith("set.")]
