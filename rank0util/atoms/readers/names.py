"""What a file's name, or its first bytes, say about its format."""

import os
import re

_COMPRESSIONS = (".gz", ".bz2", ".xz", ".lzma", ".zst")

TABLE_SUFFIXES = (".parquet", ".pq", ".jsonl", ".ndjson", ".json")
"""The likeliest to hold structures first."""

_SIDECARS = re.compile(r"metadata\.npz|thumbs\.db|(ds|cs(_co_map)?(_\d+)?)\.parquet", re.IGNORECASE)
"""fairchem's index of the databases beside it, Windows' previews, and ColabFit's tables about a dataset."""

_STRUCTURE_FILE = re.compile(
    r"(OUTCAR|POSCAR|CONTCAR|XDATCAR|vasprun(?=.*\.xml))"
    r"|\.(cif|vasp|poscar|pdb|gen|xsf|res|cell|castep|pwo|gro|sdf|mol|lammpstrj|dump|cfg)$"
)
_OTHER_DATA = re.compile(r"\.(npy|mdb|pkl|pickle|pt|zip|tar|tgz)$|\.(ext)?xyz[._-]", re.IGNORECASE)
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
    """The neighboring files that ASE may consult: VASP keeps species and constraints apart from results."""
    if structure_kind(name) not in _VASP_FILES:
        return []
    return [other for other in (*_VASP_FILES[:3], "POTCAR") if other != without_compression(name)]


def is_sidecar(name: str) -> bool:
    return bool(_SIDECARS.fullmatch(name))


def structure_kind(name: str) -> str | None:
    """The kind of a simulation's own input or output file. One run leaves the same structure in several."""
    match = _STRUCTURE_FILE.search(without_compression(name))
    return match and (match[1] or "." + match[2])


def table_suffix(name: str) -> str | None:
    suffix = os.path.splitext(without_compression(name))[1].lower()
    return suffix if suffix in TABLE_SUFFIXES else None


def may_hold_data(name: str) -> bool:
    """Whether a file that is not read deserves a warning."""
    return bool(_OTHER_DATA.search(without_compression(name)))
