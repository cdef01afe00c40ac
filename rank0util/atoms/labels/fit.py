"""The least-squares fit of total energy on the counts of each type, over blocks that wait on disk."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rank0util.atoms.labels.table import Flag, FrameTable

Floats = NDArray[np.float64]
_DENSE_ROWS = 64
"""For more, OpenBLAS would wake its threads, which takes longer than the work."""


@dataclass(frozen=True)
class EnergyBlock:
    """The frames of a table that have an energy, with their compositions as a sparse matrix.

    They are sorted by energy and composition, so that sums over a block do not depend on the order of files.
    """

    energy: Floats
    atoms: NDArray[np.uint32]
    isolated: NDArray[np.bool_]
    kinds: NDArray[np.uint16]
    types: NDArray[np.uint16]
    counts: NDArray[np.uint32]

    @classmethod
    def of(cls, table: FrameTable, names: Sequence[str]) -> "EnergyBlock":
        rows, types, counts = table.rows, table.types_among(names), table.compositions["count"]
        kinds = rows["kinds"].astype(np.intp)
        chosen = np.flatnonzero(~np.isnan(rows["energy"]))
        formula = per_row(table, _generic(len(names)), names)
        chosen = chosen[
            np.lexsort((table.has(Flag.ISOLATED)[chosen], formula[chosen], rows["energy"][chosen]))
        ]
        items = _ranges((np.cumsum(kinds) - kinds)[chosen], kinds[chosen])
        return cls(
            rows["energy"][chosen],
            rows["atoms"][chosen],
            table.has(Flag.ISOLATED)[chosen],
            rows["kinds"][chosen],
            types[items].astype(np.uint16),
            counts[items],
        )

    @property
    def starts(self) -> NDArray[np.intp]:
        return np.cumsum(self.kinds, dtype=np.intp) - self.kinds

    def total(self, per_type: Floats) -> Floats:
        """For each frame, the sum of a value for each type over its atoms."""
        return np.add.reduceat(self.counts * per_type[self.types], self.starts)

    def residual(self, reference: Floats) -> Floats:
        """Per atom."""
        return (self.energy - self.total(reference)) / self.atoms

    def by_type(self, per_frame: Floats, size: int) -> Floats:
        """For each type, the sum of a value for each frame over its atoms."""
        return np.bincount(self.types, self.counts * np.repeat(per_frame, self.kinds), size).astype(
            np.float64
        )

    def gram(self, weights: Floats, size: int) -> Floats:
        """AᵀWA for the matrix A of counts."""
        weighted = self.counts * np.repeat(weights, self.kinds)
        later = np.repeat(self.starts + self.kinds, self.kinds) - np.arange(len(self.types)) - 1
        upper, items = np.zeros(size * size), np.arange(len(self.types))
        for step in range(int(self.kinds.max())):
            items = items[later[items] >= step]
            cells = self.types[items].astype(np.intp) * size + self.types[items + step]
            upper += np.bincount(cells, weighted[items] * self.counts[items + step], size * size)
        square = upper.reshape(size, size)
        return square + np.triu(square, 1).T

    def dense(self, rows: NDArray[np.intp], size: int) -> Floats:
        matrix, items = (
            np.zeros((len(rows), size)),
            _ranges(self.starts[rows], self.kinds[rows].astype(np.intp)),
        )
        matrix[np.repeat(np.arange(len(rows)), self.kinds[rows]), self.types[items]] = self.counts[items]
        return matrix


class Fit:
    """`determined` and `free` are orthonormal bases: what the compositions fix, and what they do not."""

    def __init__(self, blocks: Iterable[EnergyBlock], size: int) -> None:
        self._blocks, self._size = blocks, size
        self.determined, self.free = np.zeros((0, size)), np.eye(size)
        triangle: Any = np.zeros((0, size))
        for rows in self._rows_that_widen_the_span():
            triangle = np.linalg.qr(np.vstack([triangle, rows]), mode="r")
            _, singular, right = np.linalg.svd(triangle)
            self.determined, self.free = np.split(right, [np.count_nonzero(singular > 1e-11 * singular[0])])

    def solved(self, start: Floats, weights: Callable[[EnergyBlock], Floats], steps: int = 1) -> Floats:
        """The reference energies, as a correction to `start`. From zero they have the smallest norm.

        Normal equations lose digits, which each further step wins back from the true residuals.
        """
        gram, reference = np.zeros((self._size, self._size)), start
        for step in range(steps):
            gradient = np.zeros(self._size)
            for block in self._blocks:
                each = weights(block)
                gradient += block.by_type(each * (block.energy - block.total(reference)), self._size)
                if step == 0:
                    gram += block.gram(each, self._size)
            # Scaled, so that a type is fitted however rare its frames or small their weights.
            scale = 1 / np.sqrt(np.maximum(gram.diagonal(), 1e-200))
            change = scale * np.linalg.lstsq(scale * gram * scale[:, None], scale * gradient, rcond=1e-14)[0]
            reference = reference + change - self.free @ change @ self.free
        return reference

    def _rows_that_widen_the_span(self) -> Iterator[Floats]:
        for block in self._blocks:
            rows = np.arange(len(block.energy))
            while len(self.free) and len(rows):
                outside = np.abs(block.total(_generic(len(self.free)) @ self.free)) > 1e-12 * block.atoms
                chosen, rows = np.split(rows[outside[rows]], [_DENSE_ROWS])
                if len(chosen):
                    yield block.dense(chosen, self._size)


def per_row(table: FrameTable, per_type: Floats, names: Sequence[str]) -> Floats:
    """For each row of a table, the sum over its atoms of a value for each of the types `names`, else 0."""
    owner = np.repeat(np.arange(len(table)), table.rows["kinds"])
    values = table.compositions["count"] * np.append(per_type, 0.0)[table.types_among(names)]
    return np.bincount(owner, values, len(table)).astype(np.float64)


def _generic(size: int) -> Floats:
    """Weights of which no combination with small whole factors is zero."""
    return np.asarray(np.exp(np.sin(np.arange(1.0, size + 1))))


def _ranges(starts: NDArray[np.intp], lengths: NDArray[np.intp]) -> NDArray[np.intp]:
    return np.asarray(np.repeat(starts + lengths - np.cumsum(lengths), lengths) + np.arange(lengths.sum()))
