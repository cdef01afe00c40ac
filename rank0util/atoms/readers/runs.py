"""What the readers of a simulation's output share. It is read from its start, and may be unfinished."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rank0util.atoms.readers.chunks import Block
from rank0util.atoms.readers.options import ReadOptions
from rank0util.atoms.readers.selection import Selection, pick
from rank0util.atoms.readers.sources import Part, Source, library_errors
from rank0util.atoms.readers.structures import Structure, StructureReader
from rank0util.atoms.readers.text import CutError
from rank0util.base.errors import DatasetError

ASK_FOR_UNFINISHED = "To take the whole steps alone, say --unfinished (unfinished=True in Python)"


class RunReader:
    """A `Reader` of the structures that a function yields. That raises `CutError` within a step."""

    def __init__(self, structures: Callable[[Source, ReadOptions], Iterator[Structure]]) -> None:
        self._parse = structures

    def count(self, source: Source) -> int:
        return sum(1 for _ in self._structures(source, ReadOptions(cell="none")))

    def split(self, source: Source, part_bytes: int, threads: int) -> list[Part]:
        return []

    def read(self, source: Source, options: ReadOptions, select: Selection) -> Iterator[Block]:
        return StructureReader(source.name, options).blocks(pick(self._structures(source, options), select))

    def _structures(self, source: Source, options: ReadOptions) -> Iterator[Structure]:
        try:
            with library_errors(source.name):
                yield from self._parse(source, options)
        except CutError as error:
            if not source.unfinished:
                where = "" if str(error).startswith(source.files[0]) else f"{source.name}: "
                raise DatasetError(f"{where}{error}. {ASK_FOR_UNFINISHED}") from None


def named(types: NDArray[Any], options: ReadOptions) -> NDArray[np.str_]:
    """Names for types that are numbered from 1: the user's, or else the numbers. Raises ValueError."""
    if not options.type_map:
        return types.astype(str)
    if len(types) and not 1 <= types.min() <= types.max() <= len(options.type_map):
        raise ValueError(
            f"it has types {types.min()} to {types.max()}, but --type-map names {list(options.type_map)}"
        )
    return np.asarray(np.array(options.type_map)[types - 1])
