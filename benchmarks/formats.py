"""`dataset_stats` on each format, with an empty cache, against the format's usual reader and vesin."""

import json
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import ase.db
import ase.io
import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import workloads
from ase.data import atomic_numbers
from datasets import as_atoms
from files import cold_stats, read_with_ase, with_vesin
from measure import median_times, report, require_equal
from peer import Answer

Structures = Iterator[tuple[Any, ...]]
"""(positions, atomic numbers, cell, pbc) for each frame."""

_CONFORMERS = 50
"""Frames in a group, as in SPICE."""
_NO_CELL = np.zeros((3, 3))


def against_usual_readers(folder: Path) -> None:
    print("Times as fast as the format's usual reader and vesin, one thread each")
    crystals, molecules = workloads.crystals(2000), workloads.molecules(10_000)
    cases = {
        "a.aselmdb": (workloads.crystals(8000), _write_database, read_with_ase, "ase.io.iread", 4),
        "a.db": (crystals, _write_database, read_with_ase, "ase.io.iread", 2),
        "a.traj": (crystals, ase.io.write, read_with_ase, "ase.io.iread", 2),
        "spice.h5": (molecules, _write_conformers, _read_conformers, "h5py", 3),
        "mace.h5": (workloads.crystals(1000), _write_mace, _read_mace, "h5py", 3),
        "a.json": (crystals, _write_json, _read_json, "json, without pymatgen", 3),
        "a.parquet": (crystals, _write_parquet, _read_parquet, "pyarrow", 3),
    }
    for name, (frames, write, read, reader, target) in cases.items():
        path = folder / name
        write(path, as_atoms(frames))
        ours, peer = partial(cold_stats, path, folder), partial(with_vesin, read, path, frames.type_names)
        require_equal(name, [Answer.of(ours().neighbors[0]), peer()])
        mine, theirs = (1e6 * seconds / len(frames.types) for seconds in median_times(ours, peer, rounds=7))
        report(
            f"{name} ({reader})", theirs / mine, f"{mine:.2f} against {theirs:.1f} µs an atom", least=target
        )


def _write_database(path: Path, images: list[ase.Atoms]) -> None:
    with ase.db.connect(path) as database:
        for number, atoms in enumerate(images):
            database.write(
                atoms, data={"sid": f"agm{number:09}", "calc_id": "rattled-300", "task_type": "Static"}
            )


def _write_conformers(path: Path, images: list[ase.Atoms]) -> None:
    with h5py.File(path, "w") as file:
        for start in range(0, len(images), _CONFORMERS):
            group, some = file.create_group(f"{start:06}"), images[start : start + _CONFORMERS]
            group["atomic_numbers"] = some[0].numbers
            for key, unit, values in (
                ("conformations", "angstrom", [atoms.positions for atoms in some]),
                ("energy", "hartree", [atoms.calc.results["energy"] for atoms in some]),
                ("dft_total_gradient", "hartree/bohr", [atoms.calc.results["forces"] for atoms in some]),
            ):
                group.create_dataset(key, data=values).attrs["units"] = unit


def _read_conformers(path: Path) -> Structures:
    with h5py.File(path) as file:
        for group in file.values():
            arrays = {key: array[()] for key, array in group.items()}
            for positions in arrays["conformations"]:
                yield positions, arrays["atomic_numbers"], _NO_CELL, False


def _write_mace(path: Path, images: list[ase.Atoms]) -> None:
    with h5py.File(path, "w") as file:
        for number, atoms in enumerate(images):
            config = file.create_group(f"config_batch_0/config_{number}")
            config.update(atomic_numbers=atoms.numbers, positions=atoms.positions, cell=atoms.cell[:])
            config.update(pbc=atoms.pbc, weight=1.0, config_type="Default")
            config.create_group("properties").update(atoms.calc.results)
            config.create_group("property_weights").update(energy=1.0, forces=1.0)


def _read_mace(path: Path) -> Structures:
    """All that MACE's own dataset reads for a frame."""
    with h5py.File(path) as file:
        for config in file["config_batch_0"].values():
            for name in ("properties", "property_weights"):
                _ = [array[()] for array in config[name].values()]
            _ = config["weight"][()], config["config_type"][()]
            yield tuple(config[key][()] for key in ("positions", "atomic_numbers", "cell", "pbc"))


def _write_json(path: Path, images: list[ase.Atoms]) -> None:
    records = []
    for atoms in images:
        sites = [
            {
                "species": [{"element": name, "occu": 1}],
                "abc": abc,
                "xyz": xyz,
                "label": name,
                "properties": {},
            }
            for name, abc, xyz in zip(
                atoms.symbols, atoms.get_scaled_positions().tolist(), atoms.positions.tolist(), strict=True
            )
        ]
        labels = {key: np.asarray(value).tolist() for key, value in atoms.calc.results.items()}
        records.append(
            {"structure": {"lattice": {"matrix": atoms.cell[:].tolist()}, "sites": sites}, **labels}
        )
    path.write_text(json.dumps(records))


def _read_json(path: Path) -> Structures:
    for record in json.loads(path.read_text()):
        sites, cell = record["structure"]["sites"], np.array(record["structure"]["lattice"]["matrix"])
        numbers = [atomic_numbers[site["species"][0]["element"]] for site in sites]
        np.array(record["forces"])
        yield np.array([site["abc"] for site in sites]) @ cell, numbers, cell, True


def _write_parquet(path: Path, images: list[ase.Atoms]) -> None:
    columns = {
        "positions": [atoms.positions.tolist() for atoms in images],
        "atomic_numbers": [atoms.numbers for atoms in images],
        "cell": [atoms.cell[:].tolist() for atoms in images],
        "pbc": [atoms.pbc for atoms in images],
        "energy": [atoms.calc.results["energy"] for atoms in images],
        "atomic_forces": [atoms.calc.results["forces"].tolist() for atoms in images],
    }
    pq.write_table(pa.table(columns), path, row_group_size=1000)


def _read_parquet(path: Path) -> Structures:
    for batch in pq.ParquetFile(path).iter_batches(1000, use_threads=False):
        for row in batch.to_pylist():
            yield tuple(np.array(row[key]) for key in ("positions", "atomic_numbers", "cell", "pbc"))
