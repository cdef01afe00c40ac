"""The few things that a folder search must learn from a file's contents."""

import os
import re
from contextlib import suppress

from rank0util.atoms.readers import names, text
from rank0util.atoms.readers.formats import FORMATS, dataset_format
from rank0util.base.errors import DatasetError
from rank0util.base.text import decode_text
from rank0util.scan.npy import parse_header

_ASE_JSON = re.compile(rb'\s*\{\s*"\d+"\s*:\s*\{.*"positions"', re.DOTALL)


_MARKS = {".cfg": rb"BEGIN_CFG|Number of particles", ".res": rb"(?m)^CELL\b"}
"""For suffixes that settings and results have too."""

_HEAD_BYTES = 4096
_UNMISTAKABLE = ("xyz", "lammps-dump", "xdatcar", "outcar", "ase-traj")
"""Formats whose first bytes mean structures. An HDF5, zip or SQLite file may hold anything."""
_NAME_IT = "seems to hold structures, but is not read from a folder. Name it"
_REMEDIES = {
    "an array": "Save it as an npz file or a DeePMD system",
    "a pickle": "Load it yourself and pass its items",
    "an archive": "Unpack it and move it away",
    "a database": "Name it",
}


def kind_of(entry: os.DirEntry[str]) -> str | None:
    """What sort of structures a table or a simulation's own file holds. None for a log or for settings."""
    kind = names.structure_kind(entry.name)
    if names.table_suffix(entry.name):
        return _table_kind(entry.path) if entry.is_file() else kind or _lost_table(entry.name)
    if (
        kind in _MARKS
        and entry.is_file()
        and not re.search(_MARKS[kind], next(text.stored_bytes(entry.path), b""))
    ):
        return None
    return kind


def _lost_table(name: str) -> str | None:
    """A link to nothing may have been data, unless it is named like settings."""
    return None if (suffix := names.table_suffix(name)) in (".json", ".xml") else suffix


def _table_kind(path: str) -> str | None:
    suffix = names.table_suffix(path)
    if suffix in (".parquet", ".pq"):
        if text.is_compressed(path):
            return "Parquet"
        from rank0util.atoms.readers.parquet import holds_structures

        return "Parquet" if holds_structures(path) else None
    stored = next(text.stored_bytes(path), b"")
    head = decode_text(stored).encode()
    if suffix == ".xml":
        return "vasprun" if b"<modeling>" in head[:4096] else None
    is_data = (
        FORMATS["pymatgen"].matches(head)
        or _ASE_JSON.match(head)
        or stored.startswith(tuple(names.KNOWN_STARTS))
    )
    return str(suffix) if is_data else None


def unread_data(entry: os.DirEntry[str]) -> str | None:
    """What is wrong with passing over a file whose name stands for no format that is read from folders."""
    name = names.original_of(entry.name) or entry.name
    if kind := names.opaque_kind(name):
        is_split = kind == "an array" and _is_list_of_integers(entry)
        return (
            None if is_split else f"is {kind}, which may hold structures but is not read. {_REMEDIES[kind]}"
        )
    is_backup_of_data = name != entry.name and (dataset_format(name) or names.structure_kind(name))
    if is_backup_of_data or names.holds_unread_structures(name):
        return _NAME_IT
    head = b"" if names.is_no_data(name) else _head(entry)
    return _NAME_IT if any(FORMATS[form].matches(head) for form in _UNMISTAKABLE) else None


def _head(entry: os.DirEntry[str]) -> bytes:
    """Empty for what cannot be read."""
    with suppress(OSError, DatasetError):
        if entry.is_file():
            if entry.name != names.without_compression(entry.name):
                return next(text.stored_bytes(entry.path), b"")[:_HEAD_BYTES]
            with open(entry.path, "rb") as file:
                return file.read(_HEAD_BYTES)
    return b""


def _is_list_of_integers(entry: os.DirEntry[str]) -> bool:
    """As the indices or the mask of a split are."""
    with suppress(DatasetError):
        header = parse_header(_head(entry), entry.path)
        return len(header.shape) == 1 and header.dtype.kind in "biu"
    return False


def is_packed_copy(packed: str, plain: str) -> bool:
    """By their starts and their lengths. gzip stores the length, and the others must be unpacked for it."""
    start = next(text.stored_bytes(packed), b"")
    with open(plain, "rb") as file:
        if not start or file.read(len(start)) != start:
            return False
    size = os.path.getsize(plain)
    with open(packed, "rb") as file:
        is_gzip = file.read(2) == b"\x1f\x8b"
        file.seek(-4, os.SEEK_END)
        if is_gzip and int.from_bytes(file.read(), "little") == size % 2**32:
            return True
    return sum(map(len, text.stored_bytes(packed))) == size
