"""`SharedDataset`. This module loads torch."""

import bisect
import itertools
import operator
from collections.abc import Iterator, Sequence
from typing import Any, SupportsIndex, TypeVar, overload

import numpy as np
from torch.utils.data import Dataset, Subset

from rank0util.dataset.encoding import decode_item
from rank0util.dataset.files import reopened
from rank0util.dataset.parts import Part, read_item

T_co = TypeVar("T_co", covariant=True)


class SharedDataset(Dataset[T_co]):
    """The items that a generator yielded under `on_rank0` or `on_shards`, in order.

    They lie in files that a node's ranks and workers read through one page cache. Each read checks the item's
    checksum and decodes it anew, so changing an item changes no later read. A slice, or an array of indices,
    gives a `Subset`. A pickle holds a reference to the files, and not the items.
    """

    def __init__(self, parts: Sequence[Part]) -> None:
        files = {ref: reopened(ref) for ref in {part.file for part in parts}}
        self._parts = list(parts)
        self._files = [files[part.file] for part in parts]
        self._starts = [0, *itertools.accumulate(part.length for part in parts)]

    def __len__(self) -> int:
        return self._starts[-1]

    @overload
    def __getitem__(self, index: SupportsIndex) -> T_co: ...
    @overload
    def __getitem__(self, index: slice | Sequence[int]) -> Subset[T_co]: ...
    def __getitem__(self, index: Any) -> Any:
        length = self._starts[-1]
        if type(index) is not int:
            if isinstance(index, slice):
                return Subset(self, range(length)[index])
            if isinstance(index, list | range) or getattr(index, "ndim", 0) == 1:
                chosen = np.asarray(index) if len(index) else slice(0)
                return Subset(self, np.arange(length)[chosen].tolist())
            index = operator.index(index)
        if not -length <= index < length:
            raise IndexError(f"index {index} is out of range for a dataset of {length:,} items")
        index %= length
        part = bisect.bisect_right(self._starts, index) - 1
        return self._item(part, index - self._starts[part])

    def __iter__(self) -> Iterator[T_co]:
        return map(self.__getitem__, range(len(self)))

    def __repr__(self) -> str:
        size = sum(part.size for part in self._parts) / 2**20
        return f"<{type(self).__name__} of {len(self):,} items, {size:,.1f} MiB>"

    def __rank0_key__(self) -> object:
        return [(part.digest, part.definitions) for part in self._parts]

    def _item(self, part: int, number: int) -> Any:
        data = read_item(self._parts[part], self._files[part], number)
        return decode_item(data, self._parts[part].definitions)
