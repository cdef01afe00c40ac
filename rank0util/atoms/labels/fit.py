"""The least-squares fit of total energy on the counts of each type, over blocks that wait on disk."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rank0util.atoms.labels.table import Flag, FrameTable
from rank0util.atoms.spool import Spool
from rank0util.scan.machine_code import Call, Kernel

Floats = NDArray[np.float64]


def _multiplies(multiply: Call) -> bool:
    """With the rows [2, 3] and [0, 1]."""
    matrix = np.array([2, 1], np.uint16), np.array([0, 1, 1], np.uint16), np.array([2, 3, 1], np.uint32)
    totals, by_type, gram = np.zeros(2), np.zeros(2), np.zeros((2, 2))
    multiply(matrix, np.array([0.5, 7.0]), totals, np.array([1.0, 10.0]), by_type, gram)
    return [*totals, *by_type, *gram.flat] == [22, 7, 2, 13, 4, 6, 0, 19]


_multiply = Kernel("energy fit", "rank0util.atoms.labels.kernel:multiply", check=_multiplies)
_NONE, _NO_GRAM = np.empty(0), np.empty((0, 0))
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
        isolated = table.has(Flag.ISOLATED)
        chosen = chosen[_order(rows["energy"][chosen], formula[chosen], isolated[chosen])]
        items = _ranges((np.cumsum(kinds) - kinds)[chosen], kinds[chosen])
        return cls(
            rows["energy"][chosen],
            rows["atoms"][chosen],
            isolated[chosen],
            rows["kinds"][chosen],
            types[items].astype(np.uint16),
            counts[items],
        )

    @property
    def per_atom(self) -> Floats:
        return self.energy / self.atoms

    def total(self, per_type: Floats) -> Floats:
        """For each frame, the sum of a value for each type over its atoms."""
        return _totals((self.kinds, self.types, self.counts), per_type)

    def residual(self, reference: Floats) -> Floats:
        """Per atom."""
        return (self.energy - self.total(reference)) / self.atoms

    def by_type(self, per_frame: Floats, size: int) -> Floats:
        """For each type, the sum of a value for each frame over its atoms."""
        _multiply(
            (self.kinds, self.types, self.counts), _NONE, _NONE, per_frame, sums := np.zeros(size), _NO_GRAM
        )
        return sums

    def gram(self, weights: Floats, size: int) -> Floats:
        """AᵀWA for the matrix A of counts."""
        upper = np.zeros((size, size))
        _multiply((self.kinds, self.types, self.counts), _NONE, _NONE, weights, _NONE, upper)
        return upper + np.triu(upper, 1).T

    def dense(self, rows: NDArray[np.intp], size: int) -> Floats:
        starts = np.cumsum(self.kinds, dtype=np.intp)[rows] - self.kinds[rows]
        matrix, items = np.zeros((len(rows), size)), _ranges(starts, self.kinds[rows].astype(np.intp))
        matrix[np.repeat(np.arange(len(rows)), self.kinds[rows]), self.types[items]] = self.counts[items]
        return matrix


class Fit:
    """`determined` and `free` are orthonormal bases: what the compositions fix, and what they do not."""

    def __init__(self, blocks: Spool[EnergyBlock], size: int) -> None:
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
        size, reference = self._size, start
        gram = np.zeros((size, size))

        def sums(block: EnergyBlock) -> tuple[Floats, Floats | float]:
            each = weights(block)
            left = each * (block.energy - block.total(reference))
            return block.by_type(left, size), block.gram(each, size) if reference is start else 0.0

        for _ in range(steps):
            gradient = np.zeros(size)
            for of_gradient, of_gram in self._blocks.map(sums):
                gradient += of_gradient
                gram += of_gram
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
            if not len(self.free):
                return


def per_row(table: FrameTable, per_type: Floats, names: Sequence[str]) -> Floats:
    """For each row of a table, the sum over its atoms of a value for each of the types `names`, else 0."""
    value = dict(zip(names, per_type.tolist(), strict=True))
    columns = table.rows["kinds"], table.compositions["type"], table.compositions["count"]
    return _totals(
        tuple(map(np.ascontiguousarray, columns)), np.array([value.get(n, 0.0) for n in table.names])
    )


def _totals(matrix: tuple[NDArray[Any], ...], per_type: Floats) -> Floats:
    _multiply(matrix, per_type, totals := np.empty(len(matrix[0])), _NONE, _NONE, _NO_GRAM)
    return totals


def _order(first: Floats, *others: NDArray[Any]) -> NDArray[np.intp]:
    """That of `np.lexsort`, which is far slower, and so is left only the ties."""
    order = np.argsort(first)
    same = np.diff(first[order], prepend=np.nan, append=np.nan) == 0
    tied = np.sort(order[places := same[1:] | same[:-1]])
    order[places] = tied[np.lexsort([key[tied] for key in reversed((first, *others))])]
    return order


def _generic(size: int) -> Floats:
    """Weights of which no combination with small whole factors is zero."""
    return np.asarray(np.exp(np.sin(np.arange(1.0, size + 1))))


def _ranges(starts: NDArray[np.intp], lengths: NDArray[np.intp]) -> NDArray[np.intp]:
    return np.asarray(np.repeat(starts + lengths - np.cumsum(lengths), lengths) + np.arange(lengths.sum()))
