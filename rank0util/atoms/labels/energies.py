"""Energy statistics and the reference-energy fit.

The frames are first sorted by composition and energy. Every sum then runs in the same order however the
frames were read, so chunk size, file order and the number of ranks do not change a bit.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rank0util.atoms.labels.outliers import FEWEST_FRAMES, SPREADS, spread_of
from rank0util.atoms.labels.table import ISOLATED, FrameTable, type_codes

_Floats = NDArray[np.float64]
_BLOCK = 4096
"""Compositions that the fit holds as a dense matrix at once."""


@dataclass(frozen=True)
class _Fit:
    reference: _Floats
    rank: int
    undetermined: NDArray[np.bool_]


class Energies:
    """The frames of a table that have an energy, grouped by composition."""

    def __init__(self, table: FrameTable, type_names: Sequence[str]) -> None:
        rows = table.rows
        labelled = np.flatnonzero(~np.isnan(rows["energy"]))
        self.rows = labelled[np.lexsort((rows["energy"][labelled], rows["composition"][labelled]))]
        self._energy: _Floats = rows["energy"][self.rows]
        self._isolated = rows["flags"][self.rows] & ISOLATED > 0
        compositions, self._first, self._frames = np.unique(
            rows["composition"][self.rows], return_index=True, return_counts=True
        )
        # The counts of each type in each composition, as a sparse matrix in row order.
        parts = _distinct(table.parts)
        used, self._column = np.unique(parts["type"], return_inverse=True)
        name_of = dict(zip(type_codes(type_names).tolist(), type_names, strict=True))
        self._names = [name_of[code] for code in used.tolist()]
        self._row, self._count = np.searchsorted(compositions, parts["composition"]), parts["count"]
        self._atoms = self._each_frame(np.ones(len(used)))

    def fields(self) -> dict[str, Any] | None:
        """The energy statistics as plain data, or None where no frame has an energy."""
        if not len(self.rows):
            return None
        fit = self._fit(np.ones(len(self.rows)))
        per_atom, residual = self._energy / self._atoms, self._residual(fit.reference)
        counts, edges = np.histogram(residual, 60, _range(residual))
        return {
            "per_atom_mean": float(per_atom.mean()),
            "per_atom_std": float(per_atom.std()),
            "ddof": 0,
            "reference": dict(zip(self._names, fit.reference.tolist(), strict=True)),
            "rank": fit.rank,
            "undetermined": [name for name, free in zip(self._names, fit.undetermined, strict=True) if free],
            "residual_mean": float(residual.mean()),
            "residual_rms": float(np.sqrt(np.mean(residual**2))),
            "isolated": self._isolated_fields(),
            "_histogram": {"edges": edges.tolist(), "counts": counts.tolist()},
        }

    def outliers(self) -> tuple[NDArray[np.int64], _Floats]:
        """The table's rows whose energy per atom is far from the fit, and by how much.

        One wrong energy drags a least-squares fit, and so every frame, with it. The fit is therefore made
        again with less weight on the frames that stand out, for as long as that narrows the spread. Isolated
        atoms are expected to stand out, and are left alone.
        """
        judged = ~self._isolated
        if np.count_nonzero(judged) < FEWEST_FRAMES:
            return self.rows[:0], self._energy[:0]
        # Labels that were kept in float32 differ by this much through rounding alone.
        resolution = max(1e-6 * float(np.median(np.abs(self._energy / self._atoms))), 1e-12)
        weights, spread = judged.astype(np.float64), np.inf
        for _ in range(20):
            residual = self._residual(self._fit(weights).reference)
            residual -= np.median(residual[judged])
            before, spread = spread, max(spread_of(residual[judged]), resolution)
            if spread > 0.9 * before:
                break
            weights = judged / np.minimum(1 + (residual / spread) ** 2, 1e12)
        far = judged & (np.abs(residual) > SPREADS * spread)
        return self.rows[far], residual[far]

    def _fit(self, weights: _Floats) -> _Fit:
        """Minimum-norm least squares of total energy on type counts, by QR over blocks of compositions."""
        kinds = len(self._names)
        frames = np.add.reduceat(weights, self._first)
        means = np.add.reduceat(self._energy * weights, self._first) / np.where(frames > 0, frames, 1)
        triangle = np.zeros((kinds + 1, kinds + 1))
        for start in range(0, len(frames), _BLOCK):
            rows = slice(start, start + _BLOCK)
            entries = slice(*np.searchsorted(self._row, [rows.start, rows.stop]))
            block = np.zeros((len(means[rows]), kinds + 1))
            block[self._row[entries] - start, self._column[entries]] = self._count[entries]
            block[:, kinds] = means[rows]
            triangle[:] = np.linalg.qr(np.vstack([triangle, block * np.sqrt(frames[rows, None])]), mode="r")
        left, singular, right = np.linalg.svd(triangle[:kinds, :kinds])
        rank = int(np.count_nonzero(singular > 1e-11 * singular[0]))
        reference = (triangle[:kinds, kinds] @ left[:, :rank] / singular[:rank]) @ right[:rank]
        return _Fit(reference, rank, np.linalg.norm(right[rank:], axis=0) > 1e-7)

    def _isolated_fields(self) -> dict[str, Any] | None:
        if not self._isolated.any():
            return None
        kind = self._column[np.searchsorted(self._row, np.arange(len(self._first)))]
        kind = np.repeat(kind, self._frames)[self._isolated]
        frames = np.bincount(kind, minlength=len(self._names))
        with np.errstate(invalid="ignore"):
            reference = np.bincount(kind, self._energy[self._isolated], len(self._names)) / frames
        rest = self._residual(reference)[~self._isolated]
        return {
            "frames": len(kind),
            "reference": {self._names[index]: float(reference[index]) for index in np.flatnonzero(frames)},
            "residual_mean": float(rest.mean()) if len(rest) and not np.isnan(rest).any() else None,
        }

    def _residual(self, reference: _Floats) -> _Floats:
        return (self._energy - self._each_frame(reference)) / self._atoms

    def _each_frame(self, per_type: _Floats) -> _Floats:
        """The sum of a value for each type over each frame's atoms."""
        sums = np.bincount(self._row, self._count * per_type[self._column], len(self._first))
        return np.repeat(sums, self._frames).astype(np.float64, copy=False)


def _distinct(parts: NDArray[np.void]) -> NDArray[np.void]:
    parts = parts[np.lexsort((parts["type"], parts["composition"]))]
    new = np.ones(len(parts), np.bool_)
    new[1:] = parts[1:] != parts[:-1]
    return parts[new]


def _range(values: _Floats) -> tuple[float, float]:
    """Limits for a histogram that are far enough apart to divide, also when all values are alike."""
    low, high = float(values.min()), float(values.max())
    pad = 1e-6 * max(abs(low), abs(high), 1.0)
    return low - pad, high + pad
