"""Small labelled datasets, written by ASE and in DeePMD's layout."""

import ase
import ase.io
import numpy as np
from ase.calculators.singlepoint import SinglePointCalculator

REFERENCE = {"H": -13.6, "C": -1030.0, "O": -2040.0}


def labelled(atoms, **results):
    atoms.calc = SinglePointCalculator(atoms, **results)
    return atoms


def structures(count, seed=0, noise=0.01):
    """Periodic frames of mixed composition, with no overlaps, whose energies follow `REFERENCE`."""
    rng = np.random.default_rng(seed)
    sites = np.indices((3, 3, 3)).reshape(3, -1).T * 2.0
    made = []
    for _ in range(count):
        size = rng.integers(4, 14)
        symbols = rng.choice(list(REFERENCE), size).tolist()
        positions = (rng.permutation(sites)[:size] + rng.uniform(-0.4, 0.4, (size, 3))).round(6)
        energy = sum(REFERENCE[symbol] for symbol in symbols) + size * rng.normal(0, noise)
        atoms = ase.Atoms(symbols, positions, cell=[6, 6, 6], pbc=True)
        made.append(labelled(atoms, energy=energy, forces=rng.normal(0, 1, (size, 3)).round(6)))
    return made


def write_xyz(path, frames):
    path.parent.mkdir(parents=True, exist_ok=True)
    ase.io.write(path, frames, format="extxyz")
    return path


def write_system(folder, frames=4, seed=0, type_map=("O", "H"), types=(0, 1, 1, 0, 1, 1)):
    """A DeePMD npy system. `type_map` may be None."""
    rng = np.random.default_rng(seed)
    (folder / "set.000").mkdir(parents=True)
    (folder / "type.raw").write_text("".join(f"{kind}\n" for kind in types))
    if type_map:
        (folder / "type_map.raw").write_text("\n".join(type_map))
    sites = np.indices((2, 2, 2)).reshape(3, -1).T[: len(types)] * 2.5
    arrays = {
        "coord": sites.ravel() + rng.uniform(-0.5, 0.5, (frames, sites.size)),
        "box": np.tile(np.eye(3).ravel() * 5, (frames, 1)),
        "energy": rng.normal(-100, 0.1, frames),
        "force": rng.normal(0, 1, (frames, sites.size)),
    }
    for name, array in arrays.items():
        np.save(folder / "set.000" / f"{name}.npy", array)
    return folder


def content(report):
    """A report's JSON form, without the field that says where it came from."""
    return {**report.to_dict(), "cached": None}
