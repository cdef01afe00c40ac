"""`ase.Atoms` and `Frames` that are already in memory. ASE itself is not imported."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from rank0util.atoms.frames import Frames, take_frames
from rank0util.atoms.readers.chunks import CHUNK_ATOMS, Block
from rank0util.atoms.readers.sources import ReadOptions
from rank0util.atoms.readers.structures import StructureReader, from_atoms
from rank0util.errors import DatasetError


def is_atoms(item: object) -> bool:
    return hasattr(item, "get_positions") and hasattr(item, "arrays")


def object_blocks(objects: Iterable[Any], options: ReadOptions) -> Iterator[Block]:
    reader = StructureReader("data", options)
    frame = 0
    for place, item in enumerate(objects):
        if isinstance(item, Frames):
            yield from _frames_blocks(item, frame)
            frame += len(item)
        elif is_atoms(item):
            yield reader.block(frame, from_atoms(item))
            frame += 1
        else:
            raise DatasetError(
                f"item {place} of the data is a {type(item).__name__}, not ase.Atoms or Frames"
            )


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
            declares_types=True,
        )
        start = stop
