"""Energy statistics: the reference energies, what they leave, and the fit that outliers are judged by."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rank0util.atoms.labels.fit import EnergyBlock, Fit, Floats, per_row
from rank0util.atoms.labels.outliers import FEWEST_FRAMES, SPREADS, gathered, median, median_and_spread
from rank0util.atoms.labels.table import Flag, FrameTable
from rank0util.atoms.spool import Spool

_BINS = 60


@dataclass(frozen=True)
class _Usual:
    """A fit that outliers do not drag, and the median and spread of what it leaves."""

    reference: Floats
    median: float = 0.0
    spread: float = np.inf

    def deviation(self, block: EnergyBlock) -> Floats:
        return block.residual(self.reference) - self.median

    def weights(self, block: EnergyBlock) -> Floats:
        with np.errstate(over="ignore"):
            return ~block.isolated / (1 + (self.deviation(block) / self.spread) ** 2)

    def far(self, deviation: Floats, isolated: NDArray[np.bool_]) -> NDArray[np.bool_]:
        """Isolated atoms are expected to stand out, and are left alone."""
        return ~isolated & (np.abs(deviation) > SPREADS * self.spread)


class Energies:
    """Statistics of `blocks`, which are read many times. Memory holds one number a frame."""

    def __init__(self, blocks: Spool[EnergyBlock], names: Sequence[str]) -> None:
        self._blocks, self._names = blocks, names
        frames, isolated, per_atom = self._sum(
            lambda block: np.array([len(block.energy), block.isolated.sum(), block.per_atom.sum()])
        ).tolist()
        self.frames, self._isolated, self._mean = int(frames), int(isolated), per_atom / frames
        self._fit = Fit(blocks, len(names))
        self._reference = self._fit.solved(
            np.zeros(len(names)), lambda block: np.ones(len(block.energy)), steps=3
        )
        self._usual = self._robust_fit()

    def fields(self) -> dict[str, Any]:
        """The energy statistics as plain data."""

        def sums(block: EnergyBlock) -> Floats:
            left = block.residual(self._reference)
            return np.array([((block.per_atom - self._mean) ** 2).sum(), left.sum(), (left**2).sum()])

        variance, residual, squared_residual = (self._sum(sums) / self.frames).tolist()
        free = np.linalg.norm(self._fit.free, axis=0) > 1e-7
        return {
            "frames": self.frames,
            "per_atom_mean": self._mean,
            "per_atom_std": variance**0.5,
            "ddof": 0,
            "reference": dict(zip(self._names, self._reference.tolist(), strict=True)),
            "rank": len(self._fit.determined),
            "undetermined": [name for name, is_free in zip(self._names, free, strict=True) if is_free],
            "residual_mean": residual,
            "residual_rms": squared_residual**0.5,
            "isolated": self._isolated_fields() if self._isolated else None,
            "_histogram": self._histogram(),
        }

    def residuals(self, table: FrameTable) -> Floats:
        """Each row's energy per atom less the reference energies, or NaN."""
        return self._left_by(self._reference, table)

    def outliers(self, table: FrameTable) -> tuple[NDArray[np.bool_], Floats]:
        """Which rows' energies per atom are far from the usual, and by how much each row's is."""
        deviation = self._left_by(self._usual.reference, table) - self._usual.median
        return self._usual.far(deviation, table.has(Flag.ISOLATED)), deviation

    def _robust_fit(self) -> _Usual:
        """One wrong energy drags a least-squares fit, and so every frame, with it.

        The fit is therefore made again with less weight on the frames that stand out, for as long as that
        narrows the spread or wins frames back.
        """
        usual, judged = _Usual(self._reference), self.frames - self._isolated
        if judged < FEWEST_FRAMES:
            return usual
        # Labels that were kept in float32 differ by this much through rounding alone.
        typical = median(gathered(self._blocks.map(lambda block: np.abs(block.per_atom)), self.frames))
        resolution = max(1e-6 * typical, 1e-12)
        far = judged
        for turn in range(40):
            reference = (
                self._fit.solved(usual.reference, usual.weights)
                if turn or self._isolated
                else usual.reference
            )
            middle, spread = median_and_spread(distances := self._residuals(reference))
            before, usual = usual.spread, _Usual(reference, middle, max(spread, resolution))
            far, far_before = int(np.count_nonzero(distances > SPREADS * usual.spread)), far
            del distances
            if usual.spread > 0.9 * before and far >= 0.99 * far_before:
                break
        return usual

    def _residuals(self, reference: Floats) -> Floats:
        """Of all frames but the isolated atoms."""
        left = self._blocks.map(lambda block: block.residual(reference)[~block.isolated])
        return gathered(left, self.frames - self._isolated)

    def _isolated_fields(self) -> dict[str, Any]:
        size = len(self._names)
        frames = self._sum(lambda block: block.by_type(block.isolated.astype(np.float64), size))
        with np.errstate(invalid="ignore"):
            reference = self._sum(lambda block: block.by_type(block.energy * block.isolated, size)) / frames
        rest = self._sum(lambda block: block.residual(reference)[~block.isolated].sum())
        others = self.frames - self._isolated
        return {
            "frames": self._isolated,
            "reference": {
                self._names[index]: float(reference[index]) for index in np.flatnonzero(frames).tolist()
            },
            "residual_mean": float(rest) / others if others and not np.isnan(rest) else None,
        }

    def _histogram(self) -> dict[str, list[Any]]:
        """Of what the robust fit leaves, without the outliers: one of them would put all else in one bin."""
        usual = self._usual

        def shown(block: EnergyBlock) -> Floats:
            deviation = usual.deviation(block)
            return deviation[np.abs(deviation) <= SPREADS * usual.spread] + usual.median

        ends = [(values.min(), values.max()) for values in self._blocks.map(shown) if len(values)]
        low, high = float(np.min(ends)), float(np.max(ends))
        pad = 1e-6 * max(abs(low), abs(high), 1.0)  # so that the range can be divided when all are alike
        edges = np.linspace(low - pad, high + pad, _BINS + 1)
        counts = self._sum(lambda block: np.histogram(shown(block), _BINS, (edges[0], edges[-1]))[0])
        return {"edges": edges.tolist(), "counts": counts.tolist()}

    def _left_by(self, reference: Floats, table: FrameTable) -> Floats:
        left = table.rows["energy"] - per_row(table, reference, self._names)
        return np.asarray(left / np.maximum(table.rows["atoms"], 1))

    def _sum(self, of: Callable[[EnergyBlock], Any]) -> Any:
        return sum(self._blocks.map(of))
