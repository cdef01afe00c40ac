"""Limits on what a file may claim. Each is above any real dataset, and is checked before memory is spent."""

from rank0util.base.errors import DatasetError

MAX_ATOMS = 100_000_000
"""In one frame."""
MAX_TYPES = 10_000
MAX_COLUMNS = 10_000
"""On one atom line of an xyz file; also the keys and words on a comment line."""
MAX_LINE_BYTES = 16 * 2**20
"""Of one line of an xyz file."""
MAX_GAP_LINES = 100_000
"""Blank or comment lines in a row."""
MAX_RECORD_BYTES = 2**30
"""Of what must be held whole: a line of a raw file, a database record, a Fortran-ordered array in an npz."""
MAX_EXPANSION = 2_000
"""Decompressed bytes over stored bytes, once past `FREE_EXPANSION_BYTES`. Deflate cannot exceed 1,032."""
FREE_EXPANSION_BYTES = 64 * 2**20


def check_atom_count(atoms: int, where: str) -> None:
    if atoms > MAX_ATOMS:
        raise DatasetError(f"{where}: {atoms:,} atoms in one frame is past the limit of {MAX_ATOMS:,}")


def check_expansion(expanded: int, stored: int, where: str) -> None:
    if expanded > max(FREE_EXPANSION_BYTES, MAX_EXPANSION * stored):
        raise DatasetError(
            f"{where}: {stored:,} stored bytes expand to {expanded:,} or more, "
            f"which is past the limit of {MAX_EXPANSION:,} times"
        )
