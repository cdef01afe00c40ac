"""Write a small periodic dataset in DeePMD's npy layout: argon and krypton with Lennard-Jones labels.

python examples/make_dataset.py FOLDER
"""

import sys
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

BOX = 14.8
OWN_ENERGY = np.array([-20.0, -35.0])
"""Of an isolated atom of each type: what the reference-energy fit should roughly recover."""


def lennard_jones(positions: NDArray[np.float64]) -> tuple[float, NDArray[np.float64]]:
    steps = positions[:, None] - positions
    steps -= BOX * np.round(steps / BOX)
    squared = (steps**2).sum(axis=2) + np.diag(np.full(len(positions), np.inf))
    sixth = np.where(squared < 6.0**2, (3.4**2 / squared) ** 3, 0)
    forces = (0.24 * (2 * sixth**2 - sixth) / squared)[..., None] * steps
    return 0.02 * float((sixth**2 - sixth).sum()), forces.sum(axis=1)


def write_system(folder: Path, krypton: int, rng: np.random.Generator, frames: int = 40) -> None:
    types = rng.permutation(np.arange(64) < krypton).astype(int)
    sites = np.indices((4, 4, 4)).reshape(3, -1).T * BOX / 4
    positions = sites + rng.uniform(-0.35, 0.35, (frames, 64, 3))
    energies, forces = zip(*map(lennard_jones, positions), strict=True)
    (folder / "set.000").mkdir(parents=True, exist_ok=True)
    np.savetxt(folder / "type.raw", types, fmt="%d")
    (folder / "type_map.raw").write_text("Ar\nKr\n")
    np.save(folder / "set.000/coord.npy", positions.reshape(frames, -1))
    np.save(folder / "set.000/box.npy", np.tile(BOX * np.eye(3).ravel(), (frames, 1)))
    np.save(folder / "set.000/energy.npy", np.array(energies) + OWN_ENERGY[types].sum())
    np.save(folder / "set.000/force.npy", np.reshape(forces, (frames, -1)))


if __name__ == "__main__":
    generator = np.random.default_rng(0)
    for count in (16, 32, 48):
        write_system(Path(sys.argv[1], f"Ar{64 - count}Kr{count}"), count, generator)
    print(f"wrote three systems to {sys.argv[1]}")
