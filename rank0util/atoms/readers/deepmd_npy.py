"""DeePMD systems of npy files. A dataset may have 100,000 of them, so all that repeats is memoised."""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from rank0util.atoms.readers import deepmd
from rank0util.atoms.readers.bounds import MAX_RECORD_BYTES, MAX_TYPES
from rank0util.atoms.readers.chunks import Block
from rank0util.atoms.readers.keys import NO_LABELS, KeyChooser
from rank0util.atoms.readers.names import describe_start
from rank0util.atoms.readers.npy import open_npy
from rank0util.atoms.readers.options import ReadOptions
from rank0util.atoms.readers.selection import Selection, is_past
from rank0util.atoms.readers.sources import Part, Source, even_parts
from rank0util.base.errors import DatasetError
from rank0util.base.files import READ_FLAGS
from rank0util.base.text import decode_text
from rank0util.scan.npy import HEAD_BYTES

_MEMO_BYTES = 4096


def count(source: Source) -> int:
    system = open_system(source, NO_LABELS)
    return sum(
        system.count_set({"coord": open_npy(source.files[part.files["coord"]])}, part.roles, part.folder)
        for part in plan_sets(source, NO_LABELS)
    )


def split(source: Source, part_bytes: int, threads: int) -> list[Part]:
    return even_parts(source, count(source), part_bytes)


def read(source: Source, options: ReadOptions, select: Selection) -> Iterator[Block]:
    system = open_system(source, options)
    first = 0
    for part in plan_sets(source, options):
        if is_past(select, first):
            return
        arrays = {role: open_npy(source.files[place]) for role, place in part.files.items()}
        frames = system.count_set(arrays, part.roles, part.folder)
        yield from system.read_set(arrays, part.roles, first, frames, select)
        first += frames


@dataclass(frozen=True)
class SetPlan:
    folder: str
    roles: deepmd.Roles
    files: dict[str, int]
    """For each role, its place in `Source.files`."""


def plan_sets(source: Source, options: ReadOptions) -> tuple[SetPlan, ...]:
    """Which files to read for each set. A raw system is one set whose folder is empty."""
    try:
        return _plan_sets(source.layout, options.energy_key, options.forces_key)
    except DatasetError as error:
        raise DatasetError(f"{source.name}{error}") from None


@lru_cache(maxsize=256)
def _plan_sets(layout: str, energy_key: str | None, forces_key: str | None) -> tuple[SetPlan, ...]:
    names = layout.partition(":")[2].split("\n")
    sets: dict[str, dict[str, int]] = {}
    for place, name in enumerate(names):
        if name not in ("type.raw", "type_map.raw", "nopbc"):
            folder, _, file = name.rpartition("/")
            sets.setdefault(folder, {})[file.rpartition(".")[0]] = place
    keys = KeyChooser(ReadOptions(None, energy_key, forces_key))
    plans = []
    for folder, places in sets.items():
        roles = deepmd.choose_roles(list(places), "nopbc" not in names, keys, folder and f"/{folder}")
        plans.append(SetPlan(folder, roles, {role: places[stem] for role, stem in roles.stems.items()}))
    return tuple(plans)


def open_system(source: Source, options: ReadOptions) -> deepmd.System:
    """Read type.raw and type_map.raw, which come first in `source.files`."""
    path = source.files[0]
    try:
        data = _contents(path)
        types = _parse_types(data) if len(data) < _MEMO_BYTES else _parse_types.__wrapped__(data)
        names = None
        if not source.needs_type_names:
            path = source.files[1]
            names = _parse_names(_contents(path))
    except DatasetError as error:
        raise DatasetError(f"{path}{error}") from None
    return deepmd.System(source.name, types, names, options)


def _contents(path: str) -> bytes:
    descriptor = os.open(path, READ_FLAGS)
    try:
        data = os.read(descriptor, HEAD_BYTES)
        if len(data) < _MEMO_BYTES:
            return data
        if os.fstat(descriptor).st_size > MAX_RECORD_BYTES:
            raise DatasetError(f" is past the limit of {MAX_RECORD_BYTES:,} bytes")
        with open(descriptor, "rb", closefd=False) as file:
            return data + file.read()
    finally:
        os.close(descriptor)


def _lines(data: bytes) -> list[str]:
    return [line.partition("#")[0] for line in decode_text(data).splitlines()]


@lru_cache(maxsize=4096)
def _parse_types(data: bytes) -> deepmd.TypeList:
    """Messages start where the file's name would end."""
    if not data.translate(None, b"0123456789 \n") and data.strip():
        numbers = np.fromstring(data, dtype=np.float64, sep=" ")
        return deepmd.check_system_types(numbers, "")
    values = []
    for number, line in enumerate(_lines(data), 1):
        try:
            values += [float(word.replace("_", "?")) for word in line.split()]
        except ValueError:
            raise DatasetError(f", line {number}: expected type numbers, found {line[:40]!r}") from None
    return deepmd.check_system_types(np.array(values), "")


@lru_cache(maxsize=256)
def _parse_names(data: bytes) -> tuple[str, ...]:
    names = tuple(" ".join(_lines(data)).split())
    if not 0 < len(names) <= MAX_TYPES:
        raise DatasetError(f" has {len(names):,} names; it should have from 1 to {MAX_TYPES:,}")
    if not "".join(names).isprintable():
        raise DatasetError(f" is not text{describe_start(data)}")
    if len(names) > 1 and all(name.endswith((",", ";")) for name in names[:-1]):
        raise DatasetError(f" has the name {names[0][:40]!r}; separate the names by white space alone")
    return names
