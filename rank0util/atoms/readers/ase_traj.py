"""ASE trajectories, read through ASE's container format without building `Atoms`."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from rank0util.atoms.readers import json_values
from rank0util.atoms.readers.chunks import Block
from rank0util.atoms.readers.keys import KeyChooser
from rank0util.atoms.readers.options import ReadOptions
from rank0util.atoms.readers.selection import Selection, within
from rank0util.atoms.readers.sources import Part, Source, even_parts, library_errors
from rank0util.atoms.readers.structures import Structure, StructureReader
from rank0util.extras import require


def count(source: Source) -> int:
    with _open(source) as items:
        return len(items)


def split(source: Source, part_bytes: int) -> list[Part]:
    return even_parts(source, count(source), part_bytes)


def read(source: Source, options: ReadOptions, select: Selection) -> Iterator[Block]:
    return StructureReader(source.name, KeyChooser(options)).blocks(_structures(source, select))


def _structures(source: Source, select: Selection) -> Iterator[tuple[int, Structure]]:
    with _open(source) as items:
        first = _header(items) if len(items) else ()
        for frame in map(int, within(select, 0, len(items))):
            with library_errors(f"{source.name}, frame {frame}"):
                item = items[frame]
                numbers, pbc, constraints = _header(item) if "numbers" in item else first
                values = [item.calculator.asdict() if "calculator" in item else {}, item.get("info") or {}]
                structure = Structure(numbers, item.positions, item.cell, pbc, values, constraints)
            yield frame, structure


def _header(item: Any) -> tuple[Any, ...]:
    """What a frame stores only where it differs from the first one."""
    return item.numbers, item.pbc, json_values.loads(item.constraints) if "constraints" in item else ()


@contextmanager
def _open(source: Source) -> Iterator[Any]:
    ulm = require("ase.io.ulm", extra="formats", purpose=f"Reading {source.name}")
    with library_errors(source.name), ulm.open(source.files[0]) as items:
        yield items
