"""The few things that a folder search must learn from a file's contents."""

import os
import re

from rank0util.atoms.readers import names, text
from rank0util.atoms.readers.formats import FORMATS
from rank0util.base.text import decode_text

_ASE_JSON = re.compile(rb'\s*\{\s*"\d+"\s*:\s*\{.*"positions"', re.DOTALL)


def table_kind(path: str) -> str | None:
    """What sort of structures a Parquet, JSON or XML file holds. None for a log or for settings."""
    suffix = names.table_suffix(path)
    if suffix in (".parquet", ".pq"):
        if text.is_compressed(path):
            return "Parquet"
        from rank0util.atoms.readers.parquet import holds_structures

        return "Parquet" if holds_structures(path) else None
    head = decode_text(next(text.stored_bytes(path), b"")).encode()
    if suffix == ".xml":
        return "vasprun" if b"<modeling>" in head[:4096] else None
    is_data = (
        FORMATS["pymatgen"].matches(head)
        or _ASE_JSON.match(head)
        or head.startswith(tuple(names.KNOWN_STARTS))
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
