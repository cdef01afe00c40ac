"""Small datasets, written by the formats' own writers, and ways to compare what is read from them."""

import json

import ase
import ase.db
import ase.io
import dpdata
import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from ase.calculators.singlepoint import SinglePointCalculator
from packaging.version import Version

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


def _conformers(path, images):
    with h5py.File(path, "w") as file:
        for start in range(0, len(images), 3):
            arrays = md17_arrays(images[start : start + 3])
            for old, new in {"R": "coordinates", "z": "species", "E": "energies", "F": "forces"}.items():
                arrays[new] = arrays.pop(old)
            file.create_group(f"{start:03}").update(arrays)


def _mace(path, images):
    with h5py.File(path, "w") as file:
        for number, atoms in enumerate(images):
            config = file.create_group(f"config_batch_0/config_{number}")
            config.update(
                atomic_numbers=atoms.numbers, positions=atoms.positions, cell=atoms.cell[:], pbc=atoms.pbc
            )
            config.create_group("properties").update(atoms.calc.results, stress="None")
            config.create_group("property_weights").update(energy=1.0, forces=1.0, stress=0.0)


def colabfit_rows(images):
    return [
        {
            "elements": sorted(set(atoms.symbols)),
            "atomic_numbers": atoms.numbers.tolist(),
            "positions": atoms.positions.tolist(),
            "cell": atoms.cell[:].tolist(),
            "pbc": atoms.pbc.tolist(),
            "energy": atoms.calc.results["energy"],
            "atomic_forces": atoms.calc.results["forces"].tolist(),
        }
        for atoms in images
    ]


def write_parquet(path, rows):
    pq.write_table(pa.Table.from_pylist(rows), path, row_group_size=2)
    return path


def pymatgen_record(atoms):
    sites = [
        {"species": [{"element": atom.symbol, "occu": 1}], "xyz": atom.position.tolist()} for atom in atoms
    ]
    lattice = {"lattice": {"matrix": atoms.cell[:].tolist()}} if atoms.pbc.any() else {}
    labels = {key: np.asarray(value).tolist() for key, value in atoms.calc.results.items()}
    return {"structure": {"@class": "Structure", **lattice, "sites": sites}, **labels}


WRITERS = {
    "conformers.h5": _conformers,
    "mace.h5": _mace,
    "data.parquet": lambda path, images: write_parquet(path, colabfit_rows(images)),
    "data.json": lambda path, images: path.write_text(json.dumps(list(map(pymatgen_record, images)))),
    "data.jsonl": lambda path, images: path.write_text(
        "".join(json.dumps(pymatgen_record(atoms)) + "\n" for atoms in images)
    ),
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
    return list(read_chunks(find_sources(paths, ReadOptions(**options)), ReadOptions(**options), select))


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


def skip_without_constraints(path):
    if path.suffix == ".xyz" and "move_mask" not in path.read_text():
        assert Version(ase.__version__) < Version("3.30")
        pytest.skip("this ASE writes no constraints to an xyz file")
    return path
