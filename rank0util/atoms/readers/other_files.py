"""Files whose names do not say enough: told by their first bytes, and otherwise left to ASE."""

import os
import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from rank0util.atoms.readers import ase_db, ase_traj, deepmd_hdf5, lmdb_files, md17, names, text, xyz
from rank0util.atoms.readers.chunks import Block
from rank0util.atoms.readers.options import ReadOptions
from rank0util.atoms.readers.selection import Selection, pick
from rank0util.atoms.readers.sources import Part, Reader, Source, first_bytes, library_errors
from rank0util.atoms.readers.structures import StructureReader, from_atoms
from rank0util.errors import DatasetError
from rank0util.extras import require

_BY_MAGIC: dict[tuple[bytes, ...], Reader] = {
    ase_db.MAGIC: ase_db,
    ase_traj.MAGIC: ase_traj,
    deepmd_hdf5.MAGIC: deepmd_hdf5,
    md17.MAGIC: md17,
}
_XYZ = re.compile(
    rb"(?:\xef\xbb\xbf)?\s*(?:#.*\n\s*){0,20}\d+[ \t\r]*\n"  # a count,
    rb"(?:.*\bproperties=|.*\n[ \t]*\w+(?:[ \t]+[-+.\d]\S*){3}\s)",  # then Properties or an atom
    re.IGNORECASE,
)
_LAMMPS_NOTE = "ASE takes LAMMPS types for atomic numbers unless it finds elements, and assumes metal units"
_NEVER = ("bundletrajectory", "db", "mysql", "postgresql", "traj")
"""ASE formats that may unpickle, write or connect. Real databases and trajectories were told by magic."""


def count(source: Source) -> int:
    with _identified(source) as (reader, plain):
        return reader.count(plain)


def split(source: Source, part_bytes: int) -> list[Part]:
    return []


def read(source: Source, options: ReadOptions, select: Selection) -> Iterator[Block]:
    with _identified(source) as (reader, plain):
        yield from reader.read(plain, options, select)


@contextmanager
def _identified(source: Source) -> Iterator[tuple[Reader, Source]]:
    """The source's reader, and the source as an uncompressed file in a folder of its own.

    Some of ASE's readers look into neighboring files. In that folder they find only `source.files`, so that
    nothing decides the result that the cache does not know of. Nor can the path be taken for an address.
    """
    head = next(text.stored_bytes(source.files[0]), b"")[:4096]
    if not head or head.startswith(tuple(names.KNOWN_STARTS)):
        raise DatasetError(f"{source.name} cannot be read{names.describe_start(head)}")
    if head[257:262] == b"ustar":
        raise DatasetError(f"{source.name} is a tar archive. Unpack it, and give the folder")
    if _XYZ.match(head):
        yield xyz, source
        return
    reader = next((reader for magic, reader in _BY_MAGIC.items() if head.startswith(magic)), None)
    with tempfile.TemporaryDirectory(prefix="rank0util-") as folder:
        path = os.path.join(folder, names.without_compression(os.path.basename(source.files[0])))
        if head.startswith(first_bytes(source)):
            os.symlink(os.path.realpath(source.files[0]), path)
        else:
            with open(path, "wb") as file:
                file.writelines(text.stored_bytes(source.files[0]))
        for companion in source.files[1:]:
            os.symlink(os.path.realpath(companion), os.path.join(folder, os.path.basename(companion)))
        plain = replace(source, files=(path,), layout="other:/")
        if reader or lmdb_files.has_magic(head):
            yield reader or lmdb_files, plain
        elif (form := _ase_format(plain, head)) in ("xyz", "extxyz"):
            yield xyz, source
        else:
            yield _AseReader(form), plain


def _ase_format(source: Source, head: bytes) -> str:
    formats = require("ase.io.formats", extra="formats", purpose=f"Reading {source.name}")
    try:
        form = formats.filetype(source.files[0])
    except formats.UnknownFileTypeError:
        form = None
    if form in _NEVER or form not in formats.ioformats:
        raise DatasetError(f"{source.name} is in no format that is known{names.describe_start(head)}")
    return str(form)


class _AseReader:
    def __init__(self, form: str) -> None:
        self._format = form

    def count(self, source: Source) -> int:
        return sum(1 for _ in self._atoms(source))

    def split(self, source: Source, part_bytes: int) -> list[Part]:
        return []

    def read(self, source: Source, options: ReadOptions, select: Selection) -> Iterator[Block]:
        notes = [_LAMMPS_NOTE] if self._format.startswith("lammps") else []
        structures = ((frame, from_atoms(atoms)) for frame, atoms in pick(self._atoms(source), select))
        return StructureReader(source.name, options, notes=notes).blocks(structures)

    def _atoms(self, source: Source) -> Iterator[Any]:
        ase_io = require("ase.io", extra="formats", purpose=f"Reading {source.name}")
        with library_errors(f"{source.name} (as ASE's format {self._format})"):
            # Unless it is told not to, ASE broadcasts what it reads over MPI.
            for atoms in ase_io.iread(
                source.files[0], ":", self._format, parallel=False, do_not_split_by_at_sign=True
            ):
                if len(atoms) == 0:  # What several of ASE's readers make of a file in another format.
                    raise DatasetError(
                        f"{source.name} has no atoms when it is read as ASE's format {self._format}"
                    )
                yield atoms
