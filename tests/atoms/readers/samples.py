"""Small datasets, written by the formats' own writers, and ways to compare what is read from them."""

import ase
import ase.db
import ase.io
import dpdata
import numpy as np
from ase.calculators.singlepoint import SinglePointCalculator

from rank0util.atoms.readers import ReadOptions, find_sources, read_chunks


def structures(count=5, formula="OHHSi", periodic=True, seed=0):
    """Their numbers are eighths, which every format stores exactly."""
    rng = np.random.default_rng(seed)

    def eighths(*shape):
        return rng.integers(-40, 40, shape) / 8

    made = []
    for _ in range(count):
        atoms = ase.Atoms(formula, pbc=periodic)
        atoms.positions = eighths(len(atoms), 3)
        if periodic:
            atoms.cell = 20 * np.eye(3) + np.tril(eighths(3, 3))
        atoms.calc = SinglePointCalculator(atoms, energy=float(eighths()), forces=eighths(len(atoms), 3))
        made.append(atoms)
    return made


def labelled_system(images):
    symbols = images[0].get_chemical_symbols()
    names = list(dict.fromkeys(symbols))
    data = {
        "atom_names": names,
        "atom_numbs": [symbols.count(name) for name in names],
        "atom_types": np.array([names.index(symbol) for symbol in symbols]),
        "orig": np.zeros(3),
        "cells": np.array([atoms.cell[:] for atoms in images]),
        "coords": np.array([atoms.positions for atoms in images]),
        "energies": np.array([atoms.calc.results["energy"] for atoms in images]),
        "forces": np.array([atoms.calc.results["forces"] for atoms in images]),
    }
    return dpdata.LabeledSystem(data=data if images[0].pbc.any() else data | {"nopbc": True})


def md17_arrays(images):
    data = labelled_system(images).data
    arrays = {
        "R": data["coords"],
        "z": images[0].numbers,
        "E": data["energies"][:, None],
        "F": data["forces"],
    }
    return arrays | ({"cell": data["cells"]} if images[0].pbc.any() else {})


def _database(path, images):
    with ase.db.connect(path) as database:
        for atoms in images:
            database.write(atoms)


def _dpdata(form, **options):
    return lambda path, images: labelled_system(images).to(form, str(path), **options)


WRITERS = {
    "npy": _dpdata("deepmd/npy", set_size=2),
    "mixed": _dpdata("deepmd/npy/mixed"),
    "raw": _dpdata("deepmd/raw"),
    "data.hdf5": _dpdata("deepmd/hdf5", set_size=2),
    "data.lmdb": _dpdata("deepmd/lmdb"),
    "data.npz": lambda path, images: np.savez_compressed(path, **md17_arrays(images)),
    "data.db": _database,
    "data.aselmdb": _database,
    **dict.fromkeys(
        ["data.xyz", "data.extxyz", "data.xyz.gz", "data.xyz.bz2", "data.xyz.xz", "data.traj"], ase.io.write
    ),
}


def write(folder, name, images):
    WRITERS[name](folder / name, images)
    return folder / name


def chunks(*paths, select=None, **options):
    return list(read_chunks(find_sources(paths), ReadOptions(**options), select))


def one_chunk(*paths, **options):
    (chunk,) = chunks(*paths, **options)
    return chunk


def notes(chunk):
    return "\n".join(note for _, note in chunk.notes)


def listed(all_frames):
    """Each frame as plain data."""
    rows = []
    for frames in all_frames:
        for frame in range(len(frames)):
            atoms = slice(*frames.offsets[frame : frame + 2])
            rows.append(
                {
                    "symbols": [frames.type_names[t] if t >= 0 else None for t in frames.types[atoms]],
                    "positions": frames.positions[atoms].tolist(),
                    "cell": frames.cells[frame].tolist(),
                    "pbc": frames.pbc[frame].tolist(),
                    "energy": frames.energies[frame] if frames.has_energy[frame] else None,
                    "forces": frames.forces[atoms].tolist() if frames.has_forces[frame] else None,
                }
            )
    return rows


def read(*paths, **options):
    return listed(chunk.frames for chunk in chunks(*paths, **options))


def expected(images):
    """What `listed` should give for these `ase.Atoms`."""
    rows = []
    for atoms in images:
        results = atoms.calc.results if atoms.calc else {}
        rows.append(
            {
                "symbols": atoms.get_chemical_symbols(),
                "positions": atoms.positions.tolist(),
                "cell": atoms.cell[:].tolist(),
                "pbc": atoms.pbc.tolist(),
                "energy": results.get("energy"),
                "forces": results["forces"].tolist() if "forces" in results else None,
            }
        )
    return rows


class Bomb:
    """Creates a file if it is ever unpickled."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")
