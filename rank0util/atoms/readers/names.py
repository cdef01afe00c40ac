"""What a file's name, or its first bytes, say about its format."""

import os
import re
from collections.abc import Container

_COMPRESSIONS = (".gz", ".bz2", ".xz", ".lzma", ".zst")

_TABLES = (".parquet", ".pq", ".jsonl", ".ndjson", ".json", ".xml")
"""They may hold structures, or logs and settings."""

_SIDECARS = re.compile(r"metadata\.npz|lock\.mdb|thumbs\.db", re.IGNORECASE)
"""fairchem's index of the databases beside it, LMDB's lock, and Windows' previews."""

_STRUCTURE_FILE = re.compile(
    r"(OUTCAR|POSCAR|CONTCAR|XDATCAR|vasprun(?=.*\.xml)|^input\.data$|^dump(?=\.(?!txt)))"
    r"|(?i:\.(cif|vasp|poscar|pdb|gen|xsf|res|cell|castep|pwo|gro|sdf|mol|lammpstrj|dump|cfg|lmp|geom|g96|car|con|magres|xsd))$"
)
_UNREAD_DATA = re.compile(
    r"\.(mol2|gsd|dcd|xtc|trr|arrow|feather)$|\.(ext)?xyz[._-](?!.*txt$)", re.IGNORECASE
)
"""Structures in a format that is not read, or under a name such as a.xyz.2."""
_NO_DATA = re.compile(
    r"(?i)\.(pyc?|ipynb|sh|slurm|log|out|err|md|png|pdf|svg|csv|json|ya?ml"
    r"|idx|index|md5|sha\d*|dvc|lock|tmp|swp)$"
)
"""Scripts, plots and indices, which are often named after the data."""
_OPAQUE = {
    "an array": r"npy",
    "a pickle": r"pkl|pickle|joblib|pth?",
    "an archive": r"zip|tar|t[gx]z|tbz2?|7z|rar",
    "a database": r"mdb",
}
_MODEL = re.compile(r"(?i)(?!.*data).*(model|ckpt|checkpoint|epoch).*\.pth?")
_BACKUP = re.compile(r"(?i)(.+)\.(bak|backup|orig|old)")
_CP2K_POSITIONS = re.compile(r"(.*)-pos(-\d+)\.xyz")
_VASP_FILES = ("POSCAR", "CONTCAR", "OUTCAR", ".vasp", ".poscar")
_CP2K_VECTORS = re.compile(r"-(frc|vel)-\d+\.xyz$")

KNOWN_STARTS = {
    b"version https://git-lfs": "a Git LFS pointer, so run `git lfs pull`",
    b"\x28\xb5\x2f\xfd": "compressed with zstd, so decompress it first",
    b"PickleTrajectory": "a pickle, which is never loaded",
    **{bytes([0x80, protocol]): "a pickle, which is never loaded" for protocol in range(2, 6)},
    b"BEGIN_CFG": "an MTP (MLIP) .cfg file, which is not read; convert it to extended xyz",
    b"ARROW1": "an Arrow IPC (Feather) file, which is not read; save it as Parquet",
    b"@<TRIPOS>": "a Tripos mol2 file, which is not read; convert it to extended xyz",
    b"\xdf\x65\xdf\x65": "a HOOMD GSD trajectory, which is not read; convert it to extended xyz",
    b"\0\0\x07\xcb": "a GROMACS xtc trajectory, which has no types; convert it to extended xyz",
    b"\0\0\x07\xc9": "a GROMACS trr trajectory, which has no types; convert it to extended xyz",
    b"T\0\0\0CORD": "a DCD trajectory, which has no types; convert it to extended xyz",
}


def describe_start(head: bytes) -> str:
    """The end of a message about a file that is not what its name says."""
    for start, what in KNOWN_STARTS.items():
        if head.lstrip().startswith(start):
            return f": it is {what}"
    return f": it starts with {head[:16]!r}" if head else ": it is empty"


def is_cp2k_vectors(name: str) -> bool:
    """CP2K writes forces and velocities as xyz files that only their names tell from positions."""
    return bool(_CP2K_VECTORS.search(without_compression(name)))


def without_compression(name: str) -> str:
    stem, suffix = os.path.splitext(name)
    return stem if suffix.lower() in _COMPRESSIONS else name


def companions(name: str) -> list[str]:
    """The neighboring files that a reader may consult: VASP's species and constraints, and CP2K's cells."""
    if run := _CP2K_POSITIONS.fullmatch(without_compression(name)):
        return [f"{run[1]}{run[2]}{suffix}" for suffix in (".cell", ".restart")]
    if structure_kind(name) not in _VASP_FILES:
        return []
    return [other for other in (*_VASP_FILES[:3], "POTCAR") if other != without_compression(name)]


def is_cp2k_cell(name: str, neighbors: Container[str]) -> bool:
    """CASTEP's structures have the same suffix."""
    run = re.fullmatch(r"(.*)(-\d+)\.cell", name)
    return bool(run) and any(
        f"{run[1]}-pos{run[2]}.xyz{end}" in neighbors for end in ("", *_COMPRESSIONS) if run
    )


def is_sidecar(name: str) -> bool:
    return bool(_SIDECARS.fullmatch(name))


def structure_kind(name: str) -> str | None:
    """The kind of a simulation's own input or output file. One run leaves the same structure in several."""
    match = _STRUCTURE_FILE.search(without_compression(name))
    if is_no_data(name):
        return None
    return match and (match[1] or "." + match[2].lower())


def table_suffix(name: str) -> str | None:
    suffix = os.path.splitext(without_compression(name))[1].lower()
    return suffix if suffix in _TABLES else None


def is_no_data(name: str) -> bool:
    return bool(_NO_DATA.search(without_compression(name)))


def holds_unread_structures(name: str) -> bool:
    return bool(_UNREAD_DATA.search(without_compression(name))) and not is_no_data(name)


def may_be_a_data_folder(name: str) -> bool:
    """Loggers leave links to their latest run behind."""
    return "." not in name and not name.startswith(("latest", "last", "best"))


def opaque_kind(name: str) -> str | None:
    """What a file is, if it may hold anything and is never read from a folder. A trained model is no data."""
    plain = without_compression(name)
    kinds = (kind for kind, ends in _OPAQUE.items() if re.search(rf"(?i)\.({ends})$", plain))
    return None if _MODEL.fullmatch(plain) else next(kinds, None)


def original_of(name: str) -> str | None:
    """The name of the file that this is a backup of."""
    match = _BACKUP.fullmatch(without_compression(name))
    return match and match[1]
