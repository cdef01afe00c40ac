"""`ase.Atoms` and `Frames` that are already in memory. ASE itself is not imported."""

from collections.abc import Iterable, Iterator
from itertools import groupby
from typing import Any

import numpy as np

from rank0util.atoms.frames import Frames, take_frames
from rank0util.atoms.readers.chunks import CHUNK_ATOMS, Block
from rank0util.atoms.readers.options import ReadOptions
from rank0util.atoms.readers.structures import Structure, StructureReader, from_atoms
from rank0util.errors import DatasetError


def is_atoms(item: object) -> bool:
    return hasattr(item, "get_positions") and hasattr(item, "arrays")


def object_blocks(objects: Iterable[Any], options: ReadOptions) -> Iterator[Block]:
    reader = StructureReader("data", options)
    frame = 0

    def structures(items: Iterable[tuple[int, Any]]) -> Iterator[tuple[int, Structure]]:
        nonlocal frame
        for place, item in items:
            if not is_atoms(item):
                raise DatasetError(
                    f"item {place} of the data is a {type(item).__name__}, not ase.Atoms or Frames"
                )
            yield frame, from_atoms(item)
            frame += 1

    for are_frames, items in groupby(enumerate(objects), lambda pair: isinstance(pair[1], Frames)):
        if are_frames:
            for _, frames in items:
                yield from _frames_blocks(frames, frame)
                frame += len(frames)
        else:
            yield from reader.blocks(structures(items))


def _frames_blocks(frames: Frames, first: int) -> Iterator[Block]:
    weights = frames.offsets + np.arange(len(frames) + 1)
    start = 0
    while start < len(frames):
        stop = max(start + 1, int(np.searchsorted(weights, weights[start] + CHUNK_ATOMS, "right")) - 1)
        part = take_frames(frames, np.arange(start, stop))
        yield Block(
            range(first + start, first + stop),
            np.diff(part.offsets).tolist(),
            part.positions,
            part.types,
            part.type_names,
            part.cells,
            part.pbc,
            part.energies,
            part.forces,
            part.has_energy,
            part.has_forces,
            part.fixed,
            part.isolated,
            part.stress,
            part.virial,
            part.has_stress,
            part.has_virial,
            declares_types=True,
        )
        start = stop
