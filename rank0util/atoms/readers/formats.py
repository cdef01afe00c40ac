"""The formats that are read, a row each."""

import importlib
import os
import re
from functools import cache
from typing import NamedTuple, cast

from rank0util.atoms.readers.names import without_compression
from rank0util.atoms.readers.sources import Reader


class Format(NamedTuple):
    name: str
    module: str
    """In this package. It is a `Reader`."""
    suffixes: tuple[str, ...] = ()
    start: bytes | None = None
    """A pattern for the first bytes."""
    description: str = ""
    is_text: bool = False
    """Text is decompressed as it is read, and need not match `start` where its suffix says enough."""

    file_name: str | None = None
    """A pattern for a name that stands for it, where the first bytes match no format."""

    def matches(self, head: bytes) -> bool:
        return self.start is not None and re.match(self.start, head) is not None


_XYZ = (
    rb"(?i)\s*(?:#.*\n\s*){0,20}\d+[ \t]*\n"  # a count,
    rb"(?:.*\bproperties=|.*\n[ \t]*\w+(?:[ \t]+[-+.\d]\S*){3}\s)"  # then Properties or an atom
)
_ROWS = (
    Format("deepmd-npy", "deepmd_npy"),
    Format("deepmd-raw", "deepmd_raw"),
    Format("xyz", "xyz", (".xyz", ".extxyz", ".exyz"), _XYZ, is_text=True),
    Format(
        "pymatgen",
        "pymatgen_json",
        (".jsonl", ".ndjson"),
        rb'(?s)\s*[\[{].*"sites"\s*:\s*\[\s*\{',
        is_text=True,
    ),
    Format("lammps-dump", "lammps_dump", (), rb"\s*(#.*\s*){0,20}ITEM: ", is_text=True),
    Format(
        "xdatcar",
        "vasp.xdatcar",
        (),
        rb"(?i)(.*\n){6,12}\s*direct +configuration",
        is_text=True,
        file_name="XDATCAR",
    ),
    Format("outcar", "vasp.outcar", (), rb"(?s).{0,50000}\n POTCAR: ", is_text=True, file_name="OUTCAR"),
    Format("ase-db", "ase_db", (".db",), rb"SQLite format 3\0", "an ASE database"),
    Format("ase-traj", "ase_traj", (".traj",), rb"(- of Ulm|AFFormat)ASE-Trajectory", "an ASE trajectory"),
    Format("md17", "md17", (".npz",), rb"PK(\x03\x04|\x05\x06)", "an npz file"),
    Format("parquet", "parquet", (".parquet", ".pq"), rb"PAR1", "a Parquet file"),
    Format("lmdb", "lmdb_files", (".lmdb", ".aselmdb"), rb"(?s).{0,28}\xde\xc0\xef\xbe", "an LMDB file"),
    Format("hdf5", "hdf5", (".hdf5", ".h5"), rb"(?s)(.{512})*?\x89HDF\r\n\x1a\n", "an HDF5 file"),
    Format("other", "other_files"),
)
FORMATS = {row.name: row for row in _ROWS}
_BY_SUFFIX = {suffix: row for row in _ROWS for suffix in row.suffixes}


def dataset_format(name: str) -> str | None:
    """The format that a file's name stands for."""
    plain = without_compression(name)
    row = FORMATS["lmdb"] if name == "data.mdb" else _BY_SUFFIX.get(os.path.splitext(plain)[1].lower())
    if row is None:
        return None
    return row.name if row.is_text or plain == name else "other"


@cache
def reader_of(form: str) -> Reader:
    return cast(Reader, importlib.import_module(f"rank0util.atoms.readers.{FORMATS[form].module}"))
