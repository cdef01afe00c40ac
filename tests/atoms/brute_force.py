"""A count that tries every pair and every image, and a strategy for frames that are hard to count."""

import itertools

import numpy as np
from hypothesis import strategies as st

from rank0util.atoms import Frames

NAMES = ["A", "B", "C"]


def one_frame(positions, cell=None, pbc=True, types=None, names=("A",)):
    types = [0] * len(positions) if types is None else types
    cells, axes = (None, None) if cell is None else ([cell], [np.broadcast_to(pbc, 3)])
    return Frames(np.reshape(positions, (-1, 3)), types, [0, len(types)], cells, axes, names)


def neighbor_pairs(frames, cutoff):
    """(frame, centre, neighbor, squared distance) for every directed pair. Atoms are numbered in all."""
    for frame, (first, last) in enumerate(itertools.pairwise(frames.offsets)):
        real = [atom for atom in range(first, last) if frames.types[atom] >= 0]
        cell = frames.cells[frame] * frames.pbc[frame][:, None]
        inverse = np.linalg.pinv(cell) * frames.pbc[frame]
        reach = (np.ceil(cutoff * np.linalg.norm(inverse, axis=0) + 0.5) * frames.pbc[frame]).astype(int)
        around = np.indices(2 * reach + 1).reshape(3, -1).T - reach
        for i, j in itertools.product(real, real):
            step = frames.positions[j] - frames.positions[i]
            shifts = around - np.rint(step @ inverse)
            d = step + ((shifts[:, :1] * cell[0] + shifts[:, 1:2] * cell[1]) + shifts[:, 2:] * cell[2])
            d2 = (d[:, 0] * d[:, 0] + d[:, 1] * d[:, 1]) + d[:, 2] * d[:, 2]
            for value in d2[(d2 < cutoff * cutoff) & ((i != j) | shifts.any(axis=1))]:
                yield frame, i, j, value


def expected_stats(frames, cutoff):
    """Most fields of `NeighborStats.to_dict()`."""
    names, types = frames.type_names, frames.types
    counts = np.zeros((len(types), len(names)), int)
    closest = {a: dict.fromkeys(names) for a in names}
    pairs = list(neighbor_pairs(frames, cutoff))
    for _, i, j, d2 in pairs:
        counts[i, types[j]] += 1
        row, other = closest[names[types[i]]], names[types[j]]
        row[other] = min(np.sqrt(d2), np.inf if row[other] is None else row[other])
    counts = counts[types >= 0]
    totals = counts.sum(axis=1)
    where = None
    if pairs:
        d2, frame, i, j = min((d2, frame, i, j) for frame, i, j, d2 in pairs)
        atoms = [i - frames.offsets[frame], j - frames.offsets[frame]]
        kinds = [names[types[i]], names[types[j]]]
        where = {"distance": np.sqrt(d2), "file": None, "frame": frame, "atoms": atoms, "types": kinds}
    return {
        "closest": where,
        "min_distance_per_pair": closest,
        "max_per_type": dict(zip(names, counts.max(axis=0, initial=0), strict=True)),
        "max_total": totals.max(initial=0),
        "mean": totals.mean() if len(totals) else None,
        "mean_nonisolated": totals[totals > 0].mean() if pairs else None,
        "histogram": np.bincount(totals, minlength=1).tolist(),
        "histogram_per_type": {
            a: np.bincount(counts[:, k], minlength=1).tolist() for k, a in enumerate(names)
        },
    }


@st.composite
def hard_frames(draw, most=34):
    """A few frames: skewed or tiny cells, open axes, unwrapped and padding atoms, and exact ties."""
    rng = np.random.default_rng(draw(st.integers(0, 2**32)))
    positions, types, cells, pbc = [], [], [], []
    for _ in range(draw(st.integers(1, 3))):
        atoms = draw(st.sampled_from([0, 1, 2, 5, 17, most]))
        size = draw(st.sampled_from([1.5, 4.0, 12.0] if atoms < 6 else [4.0, 9.0, 30.0]))
        on_a_lattice = draw(st.booleans())
        cell = np.eye(3) * size if on_a_lattice else (np.eye(3) + rng.uniform(-0.3, 0.3, (3, 3))) * size
        fractions = rng.integers(0, 6, (atoms, 3)) / 6 if on_a_lattice else rng.random((atoms, 3))
        points = (fractions + rng.integers(-1, 2, (atoms, 3)) * draw(st.sampled_from([0, 3, 10**6]))) @ cell
        for _ in range(draw(st.integers(0, 2))):
            one, other = rng.choice(3, 2, replace=False)
            cell[one] += rng.choice([-2, -1, 1, 2]) * cell[other]
        axes = np.array(draw(st.tuples(*[st.booleans()] * 3) | st.just((True, True, True))))
        if draw(st.booleans()):
            cell[~axes] = 0
        positions.append(points)
        types.append(rng.integers(-draw(st.booleans()), len(NAMES), atoms))
        cells.append(cell)
        pbc.append(axes)
    offsets = np.cumsum([0, *map(len, types)])
    return Frames(np.concatenate(positions), np.concatenate(types), offsets, cells, pbc, NAMES)


CUTOFFS = st.sampled_from([0.4, 2.0, 3.0, 4.0, 5.3])
