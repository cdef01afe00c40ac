"""What `read_graphs` returns. This module loads torch."""

from functools import cached_property
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from rank0util.atoms.graphs.layout import decoded
from rank0util.dataset import Items
from rank0util.dataset.shared import SharedDataset


class GraphDataset(SharedDataset[dict[str, torch.Tensor]]):
    """Frames with their neighbor lists. `read_graphs` describes the items."""

    def __init__(self, items: Items, type_names: list[str], dtype: torch.dtype) -> None:
        """The last part holds two items: the frames' numbers of atoms, and of edges."""
        super().__init__(items.parts[:-1])
        self.type_names = type_names
        """The name of each number in `types`."""
        self._sizes = SharedDataset[NDArray[np.int64]](items.parts[-1:])
        numbers = {name: number for number, name in enumerate(type_names)}
        self._types = [
            np.array([numbers.get(name, -1) for name in names], np.int64) for names in items.returned["names"]
        ]
        self._with_fixed: bool = items.returned["fixed"]
        self._dtype = torch.empty(0, dtype=dtype, device="cpu").numpy().dtype

    @cached_property
    def num_atoms(self) -> NDArray[np.int64]:
        """Of each frame."""
        return self._sizes[0]

    @cached_property
    def num_edges(self) -> NDArray[np.int64]:
        """Of each frame. Both directions of a pair count."""
        return self._sizes[1]

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in ("num_atoms", "num_edges")}

    def __rank0_key__(self) -> object:
        return super().__rank0_key__(), self.type_names, self._types, self._with_fixed, self._dtype.name

    def _item(self, part: int, number: int) -> dict[str, torch.Tensor]:
        arrays = decoded(super()._item(part, number), self._types[part], self._dtype, self._with_fixed)
        return {name: torch.from_numpy(array) for name, array in arrays.items()}
