"""ASE trajectories. ASE's own reader of their items takes longer than the rest of a scan."""

import math
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, Any

import numpy as np

from rank0util.atoms.readers import json_values
from rank0util.atoms.readers.chunks import Block
from rank0util.atoms.readers.options import ReadOptions
from rank0util.atoms.readers.selection import Selection, within
from rank0util.atoms.readers.sources import Part, Source, even_parts, library_errors
from rank0util.atoms.readers.structures import Structure, StructureReader
from rank0util.base.extras import require


def count(source: Source) -> int:
    with _open(source) as items:
        return len(items)


def split(source: Source, part_bytes: int, threads: int) -> list[Part]:
    return even_parts(source, count(source), part_bytes)


def read(source: Source, options: ReadOptions, select: Selection) -> Iterator[Block]:
    return StructureReader(source.name, options).blocks(_structures(source, select))


def _structures(source: Source, select: Selection) -> Iterator[tuple[int, Structure]]:
    with _open(source) as items:
        first = _header(items[0]) if len(items) else ()
        for frame in map(int, within(select, 0, len(items))):
            with library_errors(f"{source.name}, frame {frame}"):
                item = items[frame]
                numbers, pbc, constraints = _header(item) if "numbers" in item else first
                values = [item.get("calculator") or {}, item.get("info") or {}]
                structure = Structure(numbers, item["positions"], item["cell"], pbc, values, constraints)
            yield frame, structure


def _header(item: dict[str, Any]) -> tuple[Any, ...]:
    """What a frame stores only where it differs from the first one."""
    return (
        item["numbers"],
        item["pbc"],
        json_values.loads(item["constraints"]) if "constraints" in item else (),
    )


class _Items:
    """Each is its length and a JSON object, in which a name that ends in a dot is an array or an object."""

    def __init__(self, file: IO[bytes], offsets: list[int]) -> None:
        self._file, self._offsets, self._size = file, offsets, os.fstat(file.fileno()).st_size

    def __len__(self) -> int:
        return len(self._offsets)

    def __getitem__(self, frame: int) -> dict[str, Any]:
        start = self._offsets[frame]
        item = json_values.loads(self._bytes(start + 8, int.from_bytes(self._bytes(start, 8), "little")))
        return self._with_arrays(item, "<" if item.pop("_little_endian", True) else ">")

    def precede_another_file(self) -> bool:
        """Between the last item and the file's end there is at most a table of offsets."""
        start = self._offsets[-1]
        self._file.seek(min(start + int.from_bytes(self._bytes(start, 8), "little"), self._size))
        return b"- of UlmASE-Trajectory" in self._file.read(min(self._size - self._file.tell(), 2**26))

    def _with_arrays(self, item: dict[str, Any], byte_order: Any) -> dict[str, Any]:
        for name in [name for name in item if name.endswith(".")]:
            value = item.pop(name)
            if "ndarray" in value:
                shape, dtype, start = value["ndarray"]
                dtype = np.dtype(dtype).newbyteorder(byte_order)
                raw = self._bytes(start, math.prod(shape) * dtype.itemsize)
                item[name[:-1]] = np.frombuffer(raw, dtype).reshape(shape)
            else:
                item[name[:-1]] = self._with_arrays(value, byte_order)
        return item

    def _bytes(self, start: int, length: int) -> bytes:
        if not 0 <= start <= start + length <= self._size:
            raise ValueError("the file is truncated or damaged")
        self._file.seek(start)
        return self._file.read(length)


@contextmanager
def _open(source: Source) -> Iterator[_Items]:
    ulm = require("ase.io.ulm", extra="formats", purpose=f"Reading {source.name}")
    with library_errors(source.name), open(source.files[0], "rb") as file:
        if len(items := _Items(file, ulm.read_header(file)[-1].tolist())) and items.precede_another_file():
            raise ValueError("it is several trajectories end to end. Give them as separate files")
        yield items
