"""ASE trajectories."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from rank0util.atoms.readers.chunks import Block
from rank0util.atoms.readers.options import ReadOptions
from rank0util.atoms.readers.selection import Selection, within
from rank0util.atoms.readers.sources import Part, Source, check_start, even_parts, library_errors
from rank0util.atoms.readers.structures import Structure, StructureReader, from_atoms
from rank0util.extras import require

MAGIC = (b"- of UlmASE-Trajectory", b"AFFormatASE-Trajectory")


def count(source: Source) -> int:
    with _open(source) as trajectory:
        return len(trajectory)


def split(source: Source, part_bytes: int) -> list[Part]:
    return even_parts(source, count(source), part_bytes)


def read(source: Source, options: ReadOptions, select: Selection) -> Iterator[Block]:
    return StructureReader(source.name, options).blocks(_structures(source, select))


def _structures(source: Source, select: Selection) -> Iterator[tuple[int, Structure]]:
    with _open(source) as trajectory:
        for frame in map(int, within(select, 0, len(trajectory))):
            with library_errors(f"{source.name}, frame {frame}"):
                structure = from_atoms(trajectory[frame])
            yield frame, structure


@contextmanager
def _open(source: Source) -> Iterator[Any]:
    check_start(source, MAGIC, "an ASE trajectory")
    module = require("ase.io.trajectory", extra="formats", purpose=f"Reading {source.name}")
    with library_errors(source.name), module.TrajectoryReader(source.files[0]) as trajectory:
        yield trajectory
