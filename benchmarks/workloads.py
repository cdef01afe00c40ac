"""The four generated workloads that the benchmarks share. Lengths are in ångström."""

import os
from pathlib import Path

import numpy as np
from ase.data import chemical_symbols
from numpy.typing import NDArray

from rank0util.atoms import Frames

CUTOFF = 6.0
REAL_WATER = Path(os.environ.get("RANK0UTIL_TEST_DATA", ""), "datasets/dp_water")
WATER_BOX = 12.4447
"""Holds 64 molecules at the density of liquid water."""


def water(frames: int = 400, repeat: int = 1, seed: int = 0) -> Frames:
    """64 molecules (192 atoms) in each of `repeat` cubed boxes, displaced from a lattice and turned."""
    rng = np.random.default_rng(seed)
    side, box = 4 * repeat, WATER_BOX * repeat
    sites = np.indices((side,) * 3).reshape(3, -1).T * box / side
    oxygen = sites + rng.uniform(-0.45, 0.45, (frames, len(sites), 3)) + rng.uniform(0, box, (frames, 1, 3))
    one = _unit(rng.normal(size=oxygen.shape))
    across = _unit(np.cross(one, rng.normal(size=oxygen.shape)))
    other = np.cos(np.radians(104.5)) * one + np.sin(np.radians(104.5)) * across
    bonds = rng.normal(0.97, 0.02, (2, frames, len(sites), 1))
    positions = np.concatenate([oxygen, oxygen + bonds[0] * one, oxygen + bonds[1] * other], axis=1) % box
    types = np.tile(np.repeat([0, 1, 1], len(sites)), frames)
    cells = np.tile(np.eye(3) * box, (frames, 1, 1))
    return _labelled(rng, positions.reshape(-1, 3), types, [3 * len(sites)] * frames, cells, ["O", "H"])


def crystals(frames: int = 2500, seed: int = 0) -> Frames:
    """2 to 60 atoms in skewed cells, 12 to 22 cubic ångström an atom, 4 elements a frame out of 40."""
    rng = np.random.default_rng(seed)
    sizes = rng.integers(2, 61, frames)
    cells = (np.eye(3) + rng.uniform(-0.3, 0.3, (frames, 3, 3))) * rng.uniform(0.75, 1.3, (frames, 3, 1))
    cells *= np.cbrt(sizes * rng.uniform(12, 22, frames) / np.abs(np.linalg.det(cells)))[:, None, None]
    positions, types = [], []
    for size, cell in zip(sizes, cells, strict=True):
        side = int(np.ceil(np.cbrt(size)))
        sites = rng.permutation(np.indices((side,) * 3).reshape(3, -1).T)[:size]
        positions.append((sites + rng.uniform(0.35, 0.65, (size, 3))) / side @ cell)
        types.append(rng.choice(40, 4, replace=False)[np.arange(size) % 4])
    names = chemical_symbols[1:41]
    return _labelled(rng, np.concatenate(positions), np.concatenate(types), sizes.tolist(), cells, names)


def molecules(frames: int = 4000, seed: int = 0) -> Frames:
    """A flat molecule of 21 atoms with the formula of aspirin, vibrating, with no cell."""
    rng = np.random.default_rng(seed)
    shape = np.indices((4, 3, 2)).reshape(3, -1).T[:21] * [1.9, 1.8, 1.3]
    positions = shape + rng.normal(0, 0.08, (frames, 21, 3))
    types = np.tile(np.repeat([0, 1, 2], [9, 8, 4]), frames)
    return _labelled(rng, positions.reshape(-1, 3), types, [21] * frames, None, ["C", "H", "O"])


def large(frames: int = 3, seed: int = 0) -> Frames:
    """Water in frames of 24,000 atoms."""
    return water(frames, repeat=5, seed=seed)


WORKLOADS = {"water": water, "crystals": crystals, "molecules": molecules, "large": large}


def _labelled(
    rng: np.random.Generator,
    positions: NDArray[np.float64],
    types: NDArray[np.int64],
    sizes: list[int],
    cells: NDArray[np.float64] | None,
    names: list[str],
) -> Frames:
    offsets = np.concatenate([[0], np.cumsum(sizes)])
    energies = np.add.reduceat(rng.normal(-3.0 - types, 0.05), offsets[:-1])
    pbc = np.full((len(sizes), 3), cells is not None)
    forces = rng.normal(0, 0.8, positions.shape)
    return Frames(positions, types, offsets, cells, pbc, names, energies=energies, forces=forces)


def _unit(vectors: NDArray[np.float64]) -> NDArray[np.float64]:
    return vectors / np.linalg.norm(vectors, axis=-1, keepdims=True)
