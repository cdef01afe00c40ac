"""ASE's SQLite databases, opened so that nothing is locked, created or written."""

import os
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from rank0util.atoms.readers.chunks import Block
from rank0util.atoms.readers.selection import Selection, pick
from rank0util.atoms.readers.sources import Part, ReadOptions, Source, check_start, even_parts, library_errors
from rank0util.atoms.readers.structures import StructureReader, from_row
from rank0util.errors import DatasetError
from rank0util.extras import require

MAGIC = (b"SQLite format 3\0",)


def count(source: Source) -> int:
    with _connect(source) as connection:
        return int(connection.execute("SELECT COUNT(*) FROM systems").fetchone()[0])


def split(source: Source, part_bytes: int) -> list[Part]:
    with _connect(source) as connection:
        # Without ORDER BY, SQLite answers from a small index and leaves the rows unread.
        ids = np.sort(np.fromiter((row[0] for row in connection.execute("SELECT id FROM systems")), np.int64))
    parts = even_parts(source, len(ids), part_bytes)
    return [part._replace(seek=(int(ids[part.first]),)) for part in parts if len(ids)]


def read(source: Source, options: ReadOptions, select: Selection) -> Iterator[Block]:
    module = require("ase.db.sqlite", extra="formats", purpose=f"Reading {source.name}")
    reader = StructureReader(source.name, options)
    with _connect(source) as connection:
        # Unless it is serial, ASE broadcasts every row over MPI.
        database = module.SQLite3Database(":memory:", use_lock_file=False, serial=True)
        database.connection, database.change_count = connection, 0
        # Row by row, since ASE fetches the whole of a selection at once.
        first, _, seek = source.part or Part(0, None, (-(2**63),))
        ids = connection.execute("SELECT id FROM systems WHERE id >= ? ORDER BY id", seek)
        for frame, (number,) in pick(ids, select, first):
            row = database.get(id=number)
            fields = {key: row.get(key) for key in ("numbers", "positions", "cell", "pbc", "key_value_pairs")}
            fields |= {key: row.get(key) for key in ("energy", "free_energy", "forces")}
            fields["constraints"] = [constraint.todict() for constraint in row.constraints]
            yield reader.block(frame, from_row(fields, row.data))


@contextmanager
def _connect(source: Source) -> Iterator[Any]:
    import sqlite3

    check_start(source, MAGIC, "an ASE database")
    address = Path(os.path.realpath(source.files[0])).as_uri() + "?mode=ro&immutable=1"
    with (
        library_errors(source.name),
        closing(sqlite3.connect(address, uri=True, check_same_thread=False)) as connection,
    ):
        kinds = dict(connection.execute("SELECT name, type FROM sqlite_master"))
        if kinds.get("systems") != "table" or "view" in kinds.values():
            raise DatasetError(f"{source.name} is an SQLite database, but not one that ASE wrote")
        yield connection
