"""pymatgen's structures in JSON and JSON Lines, as in MPtrj and MatPES. pymatgen itself is not needed."""

import re
from collections.abc import Iterable, Iterator
from itertools import chain, pairwise
from typing import Any

import numpy as np

from rank0util.atoms.readers import json_values
from rank0util.atoms.readers.chunks import Block
from rank0util.atoms.readers.elements import ATOMIC_NUMBERS
from rank0util.atoms.readers.json_records import MARK, record_depth, records
from rank0util.atoms.readers.keys import looks_like
from rank0util.atoms.readers.labels import real_numbers
from rank0util.atoms.readers.names import describe_start
from rank0util.atoms.readers.options import ReadOptions
from rank0util.atoms.readers.selection import Selection, pick
from rank0util.atoms.readers.sources import Part, Source, library_errors, unreadable
from rank0util.atoms.readers.structures import Structure, StructureReader
from rank0util.atoms.readers.text import is_compressed, stored_bytes, utf8_pieces
from rank0util.base.errors import DatasetError

_NESTED_LABELS = ("outputs", "output", "labels", "data")


_OTHER_STRUCTURE = re.compile(rb'"(structure|molecule|atoms)"\s*:\s*["{]')


def count(source: Source) -> int:
    return sum(1 for _ in _frames(source, []))


def split(source: Source, part_bytes: int, threads: int) -> list[Part]:
    """`seek` is the byte offset of the part's first record, and the depth of the records."""
    path = source.files[0]
    depth = None if is_compressed(path) else record_depth(next(stored_bytes(path), b""))
    if depth is None:
        return []
    cuts: list[tuple[int, int]] = []
    frames = 0
    with library_errors(source.name):
        for offset, text in records(stored_bytes(path), depth):
            if MARK in text:
                if not cuts or offset >= cuts[-1][1] + part_bytes:
                    cuts.append((frames, offset))
                frames += 1
    return [
        Part(first, stop, (offset, depth)) for (first, offset), (stop, _) in pairwise([*cuts, (frames, 0)])
    ]


def read(source: Source, options: ReadOptions, select: Selection) -> Iterator[Block]:
    notes: list[str] = []
    chosen = pick(_frames(source, notes), select, source.part.first if source.part else 0)
    for block in StructureReader(source.name, options).blocks(_structures(source.name, chosen)):
        block.notes = [*block.notes, *notes]
        yield block


def _frames(source: Source, notes: list[str]) -> Iterator[bytes]:
    """The text of each record that holds a structure."""
    if source.part:
        offset, depth = map(int, source.part.seek)
        found = records(utf8_pieces(source.files[0], offset), depth, outer=depth - 1)
    else:
        pieces = utf8_pieces(source.files[0])
        head = next(pieces, b"")
        if (detected := record_depth(head)) is None:
            raise DatasetError(
                f"{source.name} holds no pymatgen structure, with `sites`{describe_start(head)}"
            )
        found = records(chain([head], pieces), detected)
    with library_errors(source.name):
        for _, text in found:
            if MARK in text:
                yield text
            elif key := _OTHER_STRUCTURE.search(text):
                raise ValueError(
                    f"a record's {key[1].decode()} is no pymatgen structure, since it has no sites"
                )
            else:
                notes[:] = ["records without a structure were passed over"]


def _structures(name: str, texts: Iterable[tuple[int, bytes]]) -> Iterator[tuple[int, Structure]]:
    for frame, text in texts:
        try:
            structure = _structure(json_values.parse(text))
        except (ValueError, TypeError, LookupError, AttributeError, RecursionError) as error:
            raise unreadable(f"{name}, frame {frame}", error) from None
        yield frame, structure


def _structure(record: dict[str, Any]) -> Structure:
    stored = record.get("structure") or (record if "sites" in record else _only_structure(record))
    sites, lattice = stored["sites"], stored.get("lattice")
    cell = real_numbers("the lattice", lattice["matrix"], (3, 3)) if lattice else np.zeros((3, 3))
    key = "abc" if lattice and sites and "abc" in sites[0] else "xyz"
    points = real_numbers(key, [number for site in sites for number in site[key]], (len(sites), 3))
    species = [each for site in sites for each in site["species"]]
    if len(species) != len(sites) or {each.get("occu", 1) for each in species} - {1}:
        raise ValueError("a site is partly occupied, so its type is not known. Order the structure first")
    values = [record, *(record[key] for key in _NESTED_LABELS if type(record.get(key)) is dict)]
    values.append(stored.get("properties") or {})
    if sites and (properties := sites[0].get("properties")):
        keys = [key for key in properties if looks_like("forces", key) and properties[key] is not None]
        values.append({key: [site["properties"][key] for site in sites] for key in keys})
    try:
        numbers = [ATOMIC_NUMBERS[each["element"]] for each in species]
    except KeyError as error:
        raise ValueError(f"{error} is no chemical symbol") from None
    return Structure(
        numbers,
        points @ cell if key == "abc" else points,
        cell,
        lattice.get("pbc", True) if lattice else False,
        values,
    )


def _only_structure(record: dict[str, Any]) -> Any:
    keys = [key for key, value in record.items() if type(value) is dict and "sites" in value]
    if len(keys) != 1:
        raise ValueError(f"a record should hold one structure, or one called `structure`, not {keys}")
    return record[keys[0]]
