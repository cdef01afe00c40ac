"""Compare the torch engine with the CPU kernel, on whichever device a test has."""

import numpy as np

from rank0util.atoms import Frames
from rank0util.atoms.neighbors import cpu_engine, torch_engine
from rank0util.atoms.neighbors.lattice import prepare
from tests.atoms.brute_force import one_frame


def plain(counts):
    """Everything that a `Counts` promises, as lists."""
    rows = np.flatnonzero(counts.totals).max(initial=0) + 1
    fields = vars(counts) | {"totals": counts.totals[:rows], "by_type": counts.by_type[1:rows]}
    return {name: value.tolist() for name, value in fields.items()}


def by_kernel(frames, cutoff):
    return plain(cpu_engine.count(frames, prepare(frames, cutoff), cutoff, 1))


def by_torch(frames, cutoff, device):
    return plain(torch_engine.count(frames, prepare(frames, cutoff), cutoff, device))


def liquid(atoms, frames=1):
    """Two types at the density of water, in a skewed cell."""
    rng = np.random.default_rng(0)
    cell = np.array([[1, 0, 0], [0.3, 1, 0], [-0.2, 0.4, 1]]) * np.cbrt(10 * atoms)
    positions, types = rng.random((frames * atoms, 3)) @ cell, rng.integers(0, 2, frames * atoms)
    return Frames(positions, types, np.arange(frames + 1) * atoms, [cell] * frames, None, ["A", "B"])


def awkward_frame(rng):
    """Enough atoms for bins: a skewed or thin cell, open axes, vacuum, stray atoms, ties and overlaps."""
    atoms = rng.choice([130, 600, 1500, 4500])
    sides = np.exp(rng.uniform(-1.3, 1.3, 3))
    cell = (np.eye(3) + rng.uniform(-0.4, 0.4, (3, 3)) * rng.integers(2)) * sides[:, None]
    cell *= np.cbrt(atoms * rng.choice([8, 30, 3000]) / abs(np.linalg.det(cell)))
    fractions = rng.random((atoms, 3)) * rng.choice([1, 1, 0.5], 3) + rng.random(3)
    if rng.random() < 0.3:
        fractions = fractions.round(1)
    fractions[: rng.choice([0, 3, atoms // 2])] += rng.choice([0, 0.3, 1e4], 3)
    types = rng.integers(-1, rng.choice([1, 3, 40]), atoms)
    return one_frame(fractions @ cell, cell, rng.random(3) < 0.7, types, list(map(str, range(40))))


_PAIR = np.array([[0, 0, 0], [1.0, 0, 0]])
EDGE_CASES = {
    "no frames": Frames(np.zeros((0, 3)), [], [0], None, None, []),
    "only padding, at NaN": one_frame([[np.nan] * 3], np.eye(3) * 5, types=[-1]),
    "one-atom fcc": one_frame([[0, 0, 0]], 1.8 * (1 - np.eye(3))),
    "ties at the cutoff": one_frame(np.indices((5, 5, 5)).reshape(3, -1).T * 2.0, np.eye(3) * 10),
    "just below zero": one_frame([[-1e-17, -1e-17, 0], [6 - 1e-15, 0, 0]], np.eye(3) * 12),
    "atoms in one place": one_frame(np.ones((9, 3))),
    "far apart": one_frame(np.concatenate([_PAIR, _PAIR + 1e5, _PAIR - 1e11])),
    "bins that share a key": one_frame(
        np.concatenate([_PAIR + np.array([3 * 4096 * k, 0, 0]) for k in range(3)])
    ),
    "across the edge of a vast cell": one_frame([[0.5, 0, 0], [-0.5, 0, 0]], np.diag([3 * 4097.1, 1e9, 4])),
    "many frames": liquid(40, frames=30),
}
