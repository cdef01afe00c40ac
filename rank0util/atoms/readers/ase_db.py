"""ASE's SQLite databases, opened so that nothing is locked, created or written."""

import os
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from rank0util.atoms.readers import json_values
from rank0util.atoms.readers.chunks import Block
from rank0util.atoms.readers.options import ReadOptions
from rank0util.atoms.readers.selection import Selection, pick
from rank0util.atoms.readers.sources import Part, Source, even_parts, library_errors, unreadable
from rank0util.atoms.readers.structures import Structure, StructureReader
from rank0util.base.errors import DatasetError
from rank0util.base.extras import require

_COLUMNS = (
    "numbers, pbc, energy, free_energy, key_value_pairs, constraints, data, positions, cell, forces, stress"
)


def count(source: Source) -> int:
    with _connect(source) as connection:
        return int(connection.execute("SELECT COUNT(*) FROM systems").fetchone()[0])


def split(source: Source, part_bytes: int, threads: int) -> list[Part]:
    with _connect(source) as connection:
        # Without ORDER BY, SQLite answers from a small index and leaves the rows unread.
        ids = np.sort(np.fromiter((row[0] for row in connection.execute("SELECT id FROM systems")), np.int64))
    parts = even_parts(source, len(ids), part_bytes)
    return [part._replace(seek=(int(ids[part.first]),)) for part in parts if len(ids)]


def read(source: Source, options: ReadOptions, select: Selection) -> Iterator[Block]:
    return StructureReader(source.name, options).blocks(_structures(source, select))


def _structures(source: Source, select: Selection) -> Iterator[tuple[int, Structure]]:
    """Straight from the table: ASE's own rows take longer to build than their neighbors take to count."""
    core = require("ase.db.core", extra="formats", purpose=f"Reading {source.name}")
    first, _, seek = source.part or Part(0, None, (-(2**63),))
    with _connect(source) as connection:
        rows = connection.execute(f"SELECT {_COLUMNS} FROM systems WHERE id >= ? ORDER BY id", seek)
        for frame, (numbers, pbc, energy, free_energy, pairs, constraints, data, *blobs) in pick(
            rows, select, first
        ):
            try:
                positions, cell, forces, stress = (
                    blob if blob is None else np.frombuffer(blob, "<f8") for blob in blobs
                )
                structure = Structure(
                    np.frombuffer(numbers, "<i4"),
                    positions,
                    cell,
                    (pbc & 1, pbc & 2, pbc & 4),
                    [
                        {"energy": energy, "free_energy": free_energy, "forces": forces, "stress": stress},
                        json_values.loads(pairs),
                        (
                            core.bytes_to_object(data)
                            if isinstance(data, bytes)
                            else json_values.loads(data or "{}")
                        )
                        or {},
                    ],
                    json_values.loads(constraints) if constraints else (),
                )
            except Exception as error:
                raise unreadable(f"{source.name}, frame {frame}", error) from error
            yield frame, structure


@contextmanager
def _connect(source: Source) -> Iterator[Any]:
    import sqlite3

    address = Path(os.path.realpath(source.files[0])).as_uri() + "?mode=ro&immutable=1"
    with (
        library_errors(source.name),
        closing(sqlite3.connect(address, uri=True, check_same_thread=False)) as connection,
    ):
        kinds = dict(connection.execute("SELECT name, type FROM sqlite_master"))
        if kinds.get("systems") != "table" or "view" in kinds.values():
            raise DatasetError(f"{source.name} is an SQLite database, but not one that ASE wrote")
        (pages,), (size,) = (connection.execute(f"PRAGMA page_{of}").fetchone() for of in ("count", "size"))
        with open(source.files[0], "rb") as file:
            file.seek(pages * size)
            if file.read(6) == b"SQLite":
                raise ValueError("it is several databases end to end. Give them as separate files")
        yield connection
