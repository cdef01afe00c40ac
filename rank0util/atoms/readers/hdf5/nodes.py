"""The groups and arrays of one HDF5 file. Whatever would be read from another file is refused.

They wrap h5py's low-level objects: its `Group` and `Dataset` take longer to open than a molecule to count.
"""

import math
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache, cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rank0util.atoms.readers.bounds import check_expansion
from rank0util.atoms.readers.sources import Source
from rank0util.base.errors import DatasetError
from rank0util.base.extras import require
from rank0util.scan.hdf5 import open_checked, unwritten

h5py = require("h5py", extra="formats", purpose="Reading HDF5")
_number_type = cache(h5py.h5t.py_create)
_ONE_NUMBER = h5py.h5s.create(h5py.h5s.SCALAR)
_NUMBERED = re.compile(r"(config_(?:batch_)?)(\d+)")


class Node:
    def __init__(self, handle: Any, file: str, path: str) -> None:
        self.handle, self.file, self.path = handle, file, path

    @property
    def where(self) -> str:
        return f"{self.file}#{self.path}"

    def attributes(self, wanted: Callable[[str], object]) -> dict[str, str]:
        """The attributes whose names `wanted` accepts, as text."""
        names: list[bytes] = []
        h5py.h5a.iterate(self.handle, names.append)
        found = {}
        for name in names:
            if wanted(key := name.decode(errors="replace")):
                attribute = h5py.h5a.open(self.handle, name)
                value = np.empty(attribute.shape, attribute.dtype)
                attribute.read(value)
                text = value.flat[0]
                found[key] = text.decode(errors="replace") if isinstance(text, bytes) else str(text)
        return found


class Array(Node):
    """A dataset, with at least one axis."""

    def __init__(self, handle: Any, file: str, path: str) -> None:
        super().__init__(handle, file, path)
        self.shape: tuple[int, ...] = handle.shape or (1,)
        if handle.get_offset() is None:  # It is not one run of this file's bytes.
            self._check_storage()

    @cached_property
    def dtype(self) -> np.dtype[Any]:
        dtype: np.dtype[Any] = self.handle.dtype
        return dtype

    def _check_storage(self) -> None:
        layout, stored = self.handle.get_create_plist(), self.handle.get_storage_size()
        if layout.get_layout() == h5py.h5d.VIRTUAL or layout.get_external_count():
            raise DatasetError(f"{self.where} keeps its numbers in other files, which are not read")
        if fault := unwritten(self.handle):
            raise DatasetError(f"{self.where} {fault}")
        check_expansion(math.prod(self.shape) * self.dtype.itemsize, stored, self.where)

    def __getitem__(self, rows: slice, /) -> NDArray[Any]:
        if rows.indices(self.shape[0])[:2] != (0, self.shape[0]):
            return np.asarray(h5py.Dataset(self.handle)[rows])
        whole = np.empty(self.shape, self.dtype)
        self.handle.read(
            h5py.h5s.ALL, h5py.h5s.ALL, whole, _number_type(self.dtype) if self.dtype.kind in "fiu" else None
        )
        return whole


class Group(Node):
    def __init__(self, handle: Any, file: str, path: str, checked: Any = None) -> None:
        """`checked` is the file from `open_checked`, if `handle` is not of that."""
        super().__init__(handle, file, path)
        self._checked = checked
        self._arrays: dict[str, Array] = {}

    @cached_property
    def _links(self) -> dict[str, int]:
        """Each member's kind of link."""
        links: dict[str, int] = {}
        self.handle.links.iterate(
            lambda name, link: links.__setitem__(name.decode(errors="surrogateescape"), link.type), info=True
        )
        return links

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(self._links)

    def sorted_names(self) -> list[str]:
        """By name, but MACE's `config_10` after `config_9`, as MACE numbers them."""
        return sorted(
            self._links, key=lambda name: (m[1], int(m[2])) if (m := _NUMBERED.fullmatch(name)) else (name, 0)
        )

    def _open(self, name: str, link: int | None) -> Any:
        if link is None:
            raise DatasetError(f"{self.where}/{name} does not exist")
        encoded = name.encode(errors="surrogateescape")
        if link == h5py.h5l.TYPE_EXTERNAL:
            target = self.handle.links.get_val(encoded)[0].decode(errors="replace")
            raise DatasetError(f"{self.where}/{name} is a link to {target}; give that file instead")
        return h5py.h5o.open(self.handle, encoded)

    def group(self, name: str) -> "Group | None":
        """None if the member is no group. The other members, which may be many, are not listed."""
        links, encoded = self.handle.links, name.encode(errors="surrogateescape")
        handle = self._open(name, links.get_info(encoded).type if links.exists(encoded) else None)
        return (
            Group(handle, self.file, f"{self.path}/{name}", self._checked)
            if isinstance(handle, h5py.h5g.GroupID)
            else None
        )

    def at(self, path: str) -> "Group":
        group = self
        for name in filter(None, path.split("/")):
            if (child := group.group(name)) is None:
                raise DatasetError(f"{group.where}/{name} is not a group")
            group = child
        return group

    def array(self, name: str, kinds: str = "fiu") -> Array:
        array = self._array(name)
        if array.dtype.kind not in kinds:
            raise DatasetError(f"{array.where} is not an array of the right type")
        return array

    def _array(self, name: str) -> Array:
        if name not in self._arrays:
            handle = self._open(name, self._links.get(name))
            if not isinstance(handle, h5py.h5d.DatasetID):
                raise DatasetError(f"{self.where}/{name} is not an array")
            self._arrays[name] = Array(handle, self.file, f"{self.path}/{name}")
        return self._arrays[name]

    def numbers(self, name: str) -> NDArray[np.float64] | None:
        """A small array as float64, in half the time of `array`. None if it is absent, or is text."""
        if name not in self._links:
            return None
        array = self._array(name)
        values = np.empty(array.shape)
        try:
            array.handle.read(h5py.h5s.ALL, h5py.h5s.ALL, values, h5py.h5t.NATIVE_DOUBLE)
        except (OSError, TypeError):
            return None if array.dtype.kind in "SO" else array[:].astype(np.float64)
        return values

    def text(self, name: str) -> str:
        array = self.array(name, "SO")
        if self._checked is not None:
            array = Array(self._checked[array.path].id, self.file, array.path)
        return str(array[:][0].decode())

    def is_zero(self, path: str) -> bool:
        """Whether there is a number at `path`, and it is 0; in a third of the time of `numbers`."""
        value = np.ones(1)
        with suppress(KeyError, OSError, TypeError):  # It may be absent, the word None, or one for each atom.
            array = h5py.h5d.open(self.handle, path.encode(errors="surrogateescape"))
            array.read(_ONE_NUMBER, h5py.h5s.ALL, value, h5py.h5t.NATIVE_DOUBLE)
        return not value[0]

    @property
    def address(self) -> tuple[int, int]:
        """The same for all links to one group."""
        address: tuple[int, int] = h5py.h5g.get_objinfo(self.handle).objno
        return address

    def contents(self) -> list[str]:
        """The first few arrays below, with their shapes, for a message."""
        found: list[str] = []

        def note(name: str, member: Any) -> bool | None:
            if isinstance(member, h5py.Dataset):
                found.append(f"{name} {member.shape}")
            return len(found) > 30 or None

        h5py.Group(self.handle).visititems(note)
        return found


@contextmanager
def open_root(source: Source) -> Iterator[Group]:
    name = source.name.removesuffix(f"#{source.detail}")
    with open_checked(source.files[0]) as file:
        if "config_batch_0" not in file:
            yield Group(file["/"].id, name, "")
            return
        # The checks would add a quarter to MACE's many small reads, so they are kept for its few strings.
        with h5py.File(source.files[0], "r", driver="stdio", locking=False) as quick:
            yield Group(quick["/"].id, name, "", checked=file)
