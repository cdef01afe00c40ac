"""DeePMD systems as groups of an HDF5 file."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import numpy as np

from rank0util.atoms.readers import deepmd
from rank0util.atoms.readers.bounds import MAX_TYPES, check_atom_count, check_expansion
from rank0util.atoms.readers.chunks import Block
from rank0util.atoms.readers.keys import NO_LABELS, KeyChooser
from rank0util.atoms.readers.names import describe_start
from rank0util.atoms.readers.npy import Sliceable
from rank0util.atoms.readers.options import ReadOptions
from rank0util.atoms.readers.selection import Selection, is_past
from rank0util.atoms.readers.sources import Part, Source, even_parts, first_bytes, library_errors
from rank0util.errors import DatasetError
from rank0util.extras import require

MAGIC = (b"\x89HDF\r\n\x1a\n",)


@dataclass(frozen=True)
class _Set:
    group: str
    system: deepmd.System
    arrays: dict[str, Sliceable]
    roles: deepmd.Roles
    frames: int


def count(source: Source) -> int:
    with library_errors(source.name):
        return sum(part.frames for part in _sets(source, NO_LABELS))


def split(source: Source, part_bytes: int) -> list[Part]:
    """`seek` is the number of the first group's first frame, and then the groups that hold the part."""
    frames: dict[str, int] = {}
    with library_errors(source.name):
        for part in _sets(source, NO_LABELS):
            frames[part.group] = frames.get(part.group, 0) + part.frames
    groups, starts = list(frames), [0, *accumulate(frames.values())]
    parts = []
    for first, stop, _ in even_parts(source, starts[-1], part_bytes):
        low, high = bisect_right(starts, first) - 1, bisect_left(starts, stop or 0)
        parts.append(Part(first, stop, (starts[low], *groups[low:high])))
    return parts


def read(source: Source, options: ReadOptions, select: Selection) -> Iterator[Block]:
    first = int(source.part.seek[0]) if source.part else 0
    with library_errors(source.name):
        for part in _sets(source, options):
            yield from part.system.read_set(part.arrays, part.roles, first, part.frames, select)
            first += part.frames
            if is_past(select, first):
                return


def _sets(source: Source, options: ReadOptions) -> Iterator[_Set]:
    h5py = require("h5py", extra="formats", purpose=f"Reading {source.name}")
    if not h5py.is_hdf5(source.files[0]):
        raise DatasetError(f"{source.name} is not an HDF5 file{describe_start(first_bytes(source))}")
    keys = KeyChooser(options)
    found = False
    # Through a file object HDF5 takes no lock, and does not clash with a trainer that has the file open.
    with open(source.files[0], "rb") as stream, h5py.File(stream, "r") as file:
        tree = _Tree(h5py, source.name.removesuffix(f"#{source.detail}"))
        listed = source.part and ((file[path], sorted(file[path])) for path in source.part.seek[1:])
        for group, members in listed or tree.groups(file, source.detail):
            if folders := [name for name in members if name.startswith("set.")]:
                found = True
                system = tree.system(group, members, options)
                for folder in folders:
                    yield tree.one_set(system, tree.child(group, folder), "nopbc" not in members, keys)
    if not found:
        raise DatasetError(f"{source.name} holds no DeePMD system: no group has type.raw and set.*")


@dataclass(frozen=True)
class _Tree:
    """Walks one file, and refuses whatever would be read from another."""

    h5py: Any
    name: str

    def where(self, node: Any) -> str:
        return f"{self.name}#{node.name.rstrip('/')}"

    def child(self, group: Any, name: str) -> Any:
        link = group.get(name, getlink=True)
        if link is None:
            raise DatasetError(f"{self.where(group)}/{name} does not exist")
        if isinstance(link, self.h5py.ExternalLink):
            raise DatasetError(
                f"{self.where(group)}/{name} is a link to {link.filename}; give that file instead"
            )
        return group[name]

    def groups(self, file: Any, start: str) -> Iterator[tuple[Any, list[str]]]:
        """Each group from `start` down, once, with the names of its members."""
        root = file
        for name in filter(None, start.split("/")):
            root = self.child(root, name)
        pending, seen = [(root, ".")], set()
        while pending:
            parent, name = pending.pop()
            group = parent if name == "." else self.child(parent, name)
            if isinstance(group, self.h5py.Group) and (address := self._address(group)) not in seen:
                seen.add(address)
                members = sorted(group)
                yield group, members
                pending += [(group, name) for name in reversed(members) if not name.startswith("set.")]

    def _address(self, node: Any) -> int:
        return int(self.h5py.h5o.get_info(node.id).addr)

    def array(self, group: Any, name: str, kinds: str = "fiu") -> Any:
        array = self.child(group, name)
        if not isinstance(array, self.h5py.Dataset) or array.shape is None or array.dtype.kind not in kinds:
            raise DatasetError(f"{self.where(group)}/{name} is not an array of the right type")
        if array.is_virtual or array.external:
            raise DatasetError(f"{self.where(array)} keeps its numbers in other files, which are not read")
        stored = array.id.get_storage_size()
        if array.size and not stored:
            raise DatasetError(f"{self.where(array)} was created, but never written")
        check_expansion(array.size * array.dtype.itemsize, stored, self.where(array))
        return array if array.shape else np.atleast_1d(array[()])

    def system(self, group: Any, members: list[str], options: ReadOptions) -> deepmd.System:
        where = self.where(group)
        numbers = self.array(group, "type.raw")
        check_atom_count(numbers.size, f"{where}/type.raw")
        names = None
        if "type_map.raw" in members:
            stored = self.array(group, "type_map.raw", "SO")
            if stored.size > MAX_TYPES:
                raise DatasetError(f"{where}/type_map.raw has more names than the limit of {MAX_TYPES:,}")
            names = tuple(b" ".join(stored[:].ravel()).decode().split())
        return deepmd.System(
            where, deepmd.check_system_types(numbers[:], f"{where}/type.raw"), names, options
        )

    def one_set(self, system: deepmd.System, group: Any, periodic: bool, keys: KeyChooser) -> _Set:
        stems = [name.removesuffix(".npy") for name in sorted(group) if name.endswith(".npy")]
        roles = deepmd.choose_roles(stems, periodic, keys, self.where(group))
        arrays = {role: self.array(group, f"{stem}.npy") for role, stem in roles.stems.items()}
        return _Set(
            group.parent.name,
            system,
            arrays,
            roles,
            system.count_set(arrays, roles, group.name.rpartition("/")[2]),
        )
