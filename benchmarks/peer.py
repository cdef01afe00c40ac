"""Neighbor statistics the usual fast way: vesin's half list, then bincount."""

from collections.abc import Iterable, Iterator
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import vesin

from rank0util.atoms import Frames, NeighborStats


class Answer(NamedTuple):
    """What the two sides must agree on. Ours computes more: histograms, and minima for each pair of types."""

    min_distance: float
    max_per_type: dict[str, int]
    max_total: int
    mean: float

    @classmethod
    def of(cls, stats: NeighborStats) -> "Answer":
        return cls(round(stats.min_distance, 9), stats.max_per_type, stats.max_total, stats.mean)


def each_frame(frames: Frames) -> Iterator[tuple[Any, ...]]:
    for frame, (first, last) in enumerate(pairwise(frames.offsets.tolist())):
        yield frames.positions[first:last], frames.types[first:last], frames.cells[frame], frames.pbc[frame]


def vesin_answer(frames: Iterable[tuple[Any, ...]], names: Iterable[str], cutoff: float) -> Answer:
    """From (positions, types, cell, pbc) for each frame, on one thread."""
    names = list(names)
    search, kinds = vesin.NeighborList(cutoff=cutoff, full_list=False, n_threads=1), len(names)
    closest, most, most_in_all, pairs, atoms = np.inf, np.zeros(kinds, int), 0, 0, 0
    for positions, types, cell, pbc in frames:
        i, j, distances = search.compute(positions, cell, pbc, "ijd", copy=False)
        i, j, size = i.view(np.int64), j.view(np.int64), len(types) * kinds
        counts = np.bincount(i * kinds + types[j], minlength=size) + np.bincount(
            j * kinds + types[i], minlength=size
        )
        counts = counts.reshape(-1, kinds)
        closest = min(closest, distances.min(initial=np.inf))
        most, most_in_all = np.maximum(most, counts.max(axis=0)), max(most_in_all, counts.sum(axis=1).max())
        pairs, atoms = pairs + 2 * len(i), atoms + len(types)
    return Answer(
        round(float(closest), 9),
        dict(zip(names, most.tolist(), strict=True)),
        int(most_in_all),
        pairs / atoms,
    )
