"""MACE's preprocessed files: `config_batch_0/config_0` and so on, a group for each frame."""

import re
from collections.abc import Iterator
from typing import Any

import numpy as np

from rank0util.atoms.readers.chunks import Block
from rank0util.atoms.readers.hdf5.nodes import Group
from rank0util.atoms.readers.keys import looks_like
from rank0util.atoms.readers.options import ReadOptions
from rank0util.atoms.readers.selection import Selection, within
from rank0util.atoms.readers.structures import Structure, StructureReader
from rank0util.base.errors import DatasetError

_BATCH = re.compile(r".*/config_batch_\d+")
_TENSORS = ("stress", "virials")


class MaceBatches:
    def __init__(self, root: Group, options: ReadOptions) -> None:
        self._reader = StructureReader(root.file, options)

    def holds(self, group: Group) -> bool:
        return bool(_BATCH.fullmatch(group.path))

    def count(self, group: Group) -> int:
        return len(group.handle)

    def read(self, group: Group, first: int, select: Selection) -> Iterator[Block]:
        frames = map(int, within(select, first, first + self.count(group)))
        return self._reader.blocks(
            (frame, _structure(group.at(f"config_{frame - first}"))) for frame in frames
        )


def _structure(config: Group) -> Structure:
    """MACE stores what is absent as the word None."""
    numbers, positions = config.numbers("atomic_numbers"), config.numbers("positions")
    if numbers is None or positions is None:
        raise DatasetError(f"{config.where} lacks its atomic_numbers or its positions")
    nested = "properties" in config.names  # in later versions of MACE
    labels = config.at("properties") if nested else config
    values: dict[str, Any] = {}
    for key in labels.names:
        if key in _TENSORS or looks_like("energy", key) or looks_like("forces", key):
            value = labels.numbers(key)
            if value is not None and not config.is_zero(
                f"property_weights/{key}" if nested else f"{key}_weight"
            ):
                values[key] = value
    if len(numbers) == 1 and "config_type" in config.names:
        values["config_type"] = config.text("config_type")
    cell, pbc = config.numbers("cell"), config.numbers("pbc")
    cell = np.zeros((3, 3)) if cell is None else cell
    return Structure(numbers, positions, cell, False if pbc is None else pbc, [values])
