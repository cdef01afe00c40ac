"""The few things that a folder search must learn from a file's contents."""

import os
import re

from rank0util.atoms.readers import names, text
from rank0util.atoms.readers.formats import FORMATS
from rank0util.base.text import decode_text

_ASE_JSON = re.compile(rb'\s*\{\s*"\d+"\s*:\s*\{.*"positions"', re.DOTALL)


_MARKS = {".cfg": rb"BEGIN_CFG|Number of particles", ".res": rb"(?m)^CELL\b"}
"""For suffixes that settings and results have too."""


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
