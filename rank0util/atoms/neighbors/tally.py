"""Neighbor counts that merge. They are integers and minima, so no order or chunking changes a bit."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rank0util.atoms.neighbors.counts import Counts, earlier
from rank0util.atoms.places import Places


@dataclass(frozen=True, eq=False)
class Tally:
    """The fields of `Counts`, with types known by name and atoms by their place in the dataset."""

    names: tuple[str, ...]
    atoms: NDArray[np.int64]
    pairs: NDArray[np.int64]
    totals: NDArray[np.int64]
    by_type: NDArray[np.int64]
    closest: NDArray[np.float64]
    closest_at: NDArray[np.int64]
    """[T, T, 4] source, frame, centre and neighbor."""
    most_edges: int
    """Of one frame."""

    @classmethod
    def of(cls, counts: Counts, places: Places) -> "Tally":
        rows = int(np.flatnonzero(counts.totals).max(initial=0)) + 1
        found = np.isfinite(counts.closest)
        closest_at = np.zeros((*found.shape, 4), np.int64)
        closest_at[found] = places.of_pairs(counts.closest_atoms[found])
        return cls(
            places.frames.type_names,
            counts.atoms,
            counts.pairs,
            counts.totals[:rows].copy(),
            counts.by_type[:rows].copy(),
            counts.closest.copy(),
            closest_at,
            int(counts.frame_edges.max(initial=0)),
        )

    @classmethod
    def merged(cls, tallies: Sequence["Tally"]) -> "Tally":
        names = tuple(dict.fromkeys(name for tally in tallies for name in tally.names))
        column = {name: index for index, name in enumerate(names)}
        kinds, rows = len(names), max((len(tally.totals) for tally in tallies), default=1)
        total = cls(
            names,
            np.zeros(kinds, np.int64),
            np.zeros(kinds, np.int64),
            np.zeros(rows, np.int64),
            np.zeros((rows, kinds), np.int64),
            np.full((kinds, kinds), np.inf),
            np.zeros((kinds, kinds, 4), np.int64),
            max((tally.most_edges for tally in tallies), default=0),
        )
        for tally in tallies:
            at = np.array([column[name] for name in tally.names], np.int64)
            total.atoms[at] += tally.atoms
            total.pairs[at] += tally.pairs
            total.totals[: len(tally.totals)] += tally.totals
            total.by_type[: len(tally.totals), at] += tally.by_type
            grid = np.ix_(at, at)
            closest, closest_at = total.closest[grid], total.closest_at[grid]
            better = earlier(_keys(tally.closest, tally.closest_at), _keys(closest, closest_at))
            total.closest[grid] = np.where(better, tally.closest, closest)
            total.closest_at[grid] = np.where(better[..., None], tally.closest_at, closest_at)
        return total

    def renumbered(self, sources: Sequence[int]) -> "Tally":
        places = self.closest_at.copy()
        places[..., 0] = np.array(sources, np.int64)[places[..., 0]]
        return replace(self, closest_at=places)

    def fields(self, cutoff: float) -> dict[str, Any]:
        """The plain data that `NeighborStats` is restored from."""
        present = [(index, name) for index, name in enumerate(self.names) if self.atoms[index]]
        atoms, pairs = int(self.atoms.sum()), int(self.pairs.sum())
        connected = atoms - int(self.totals[0])
        most = ((self.by_type > 0) * np.arange(len(self.by_type))[:, None]).max(axis=0)
        histograms = {}
        for index, name in present:
            some = self.by_type[1 : most[index] + 1, index].tolist()
            histograms[name] = [atoms - sum(some), *some]
        distances = np.sqrt(self.closest).tolist()
        closest = self._closest_pair() if pairs else None
        return {
            "cutoff": cutoff,
            "min_distance": closest and closest["distance"],
            "closest": closest,
            "min_distance_per_pair": {
                name: {other: distances[i][j] for j, other in present if distances[i][j] < math.inf}
                for i, name in present
            },
            "max_per_type": {name: len(histogram) - 1 for name, histogram in histograms.items()},
            "max_total": len(self.totals) - 1,
            "max_frame_edges": self.most_edges,
            "mean": pairs / atoms if atoms else None,
            "mean_per_type": {name: int(self.pairs[i]) / int(self.atoms[i]) for i, name in present},
            "mean_nonisolated": pairs / connected if connected else None,
            "histogram": self.totals.tolist(),
            "histogram_per_type": histograms,
        }

    def _closest_pair(self) -> dict[str, Any]:
        d2 = self.closest.min()
        (source, frame, *atoms), kinds = min(
            (self.closest_at[i, j].tolist(), [self.names[i], self.names[j]])
            for i, j in np.argwhere(self.closest == d2)
        )
        return {
            "distance": float(np.sqrt(d2)),
            "file": source,
            "frame": frame,
            "atoms": atoms,
            "types": kinds,
        }


def _keys(closest: NDArray[np.float64], closest_at: NDArray[np.int64]) -> list[NDArray[Any]]:
    return [closest, *np.moveaxis(closest_at, 2, 0)]
