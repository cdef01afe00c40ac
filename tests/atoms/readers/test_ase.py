"""ASE's files, and objects in memory."""

import pickle
import sqlite3
from contextlib import closing

import ase.db
import ase.io
import numpy as np
import pytest
from ase.calculators.emt import EMT
from ase.constraints import FixAtoms, FixCartesian

from rank0util.atoms.frames import Frames
from rank0util.atoms.readers import ReadOptions, read_frames, read_objects
from rank0util.atoms.readers.chunks import CHUNK_ATOMS
from rank0util.base.errors import DatasetError
from tests.atoms.readers.samples import (
    Bomb,
    expected,
    listed,
    read,
    skip_without_constraints,
    structures,
    write,
)

DATABASES = ["data.db", "data.aselmdb"]


@pytest.mark.parametrize("name", [*DATABASES, "data.traj", "data.xyz", None])
@pytest.mark.parametrize("constraint", [FixAtoms([1, 3]), FixCartesian([1, 3])])
def test_fixed_atoms_are_marked_and_keep_their_forces(tmp_path, name, constraint):
    images = structures(3)
    images[1].set_constraint(constraint)
    images[2].set_constraint(FixCartesian([0], mask=[True, False, False]))
    (frames,) = read_frames(skip_without_constraints(write(tmp_path, name, images)) if name else images)
    assert np.flatnonzero(frames.fixed).tolist() == [5, 7]
    assert listed([frames]) == expected(images)


@pytest.mark.parametrize("name", DATABASES)
def test_labels_in_keys_and_data_and_deleted_rows(tmp_path, name):
    images = structures(6)
    database = ase.db.connect(tmp_path / name)
    for atoms in images:
        results = atoms.calc.results
        database.write(atoms.copy(), REF_energy=results["energy"], data={"REF_forces": results["forces"]})
    database.delete([1, 3, 4])
    assert read(tmp_path / name) == expected([images[1], images[4], images[5]])


def test_a_database_that_is_being_written_or_is_not_ases_is_refused(tmp_path):
    with closing(sqlite3.connect(tmp_path / "a.db")) as connection:
        connection.executescript("PRAGMA journal_mode=WAL; CREATE TABLE other (a)")
        with pytest.raises(DatasetError, match="unfinished changes"):
            read(tmp_path / "a.db")
    with pytest.raises(DatasetError, match="not one that ASE wrote"):
        read(tmp_path / "a.db")


@pytest.mark.parametrize("name", ["a.json", "POSCAR", "a.vasp.gz"])
def test_whatever_else_ase_reads(tmp_path, name):
    (atoms,) = structures(1)
    ase.io.write(tmp_path / name, atoms)
    (row,) = read(tmp_path / name)
    assert row["symbols"] == atoms.get_chemical_symbols()
    np.testing.assert_allclose(row["positions"], atoms.positions, atol=1e-9)


@pytest.mark.parametrize("name", ["a.txt", "a", "geometry.in", "a.bundletrajectory", "a.cif"])
def test_a_file_in_no_known_format_is_refused(tmp_path, name):
    (tmp_path / name).write_text("shopping list\n")
    with pytest.raises(DatasetError, match=name):
        read(tmp_path / name)


@pytest.mark.parametrize("name", ["a.traj", "a.pkl", "a.db", "a.npz", "a.xyz"])
@pytest.mark.parametrize("start", [b"", b"PickleTrajectory"])
def test_a_pickle_is_never_loaded(tmp_path, name, start):
    (tmp_path / name).write_bytes(start + pickle.dumps(Bomb(tmp_path / "loaded")))
    with pytest.raises(DatasetError, match="pickle, which is never loaded"):
        read(tmp_path / name)
    assert not (tmp_path / "loaded").exists()


def test_atoms_and_frames_may_be_mixed_and_are_numbered_in_turn():
    images = structures(4)
    (middle,) = read_frames(images[1:3])
    (chunk,) = read_objects(iter([images[0], middle, images[3]]), ReadOptions())
    assert listed([chunk.frames]) == expected(images)
    assert chunk.index.tolist() == [0, 1, 2, 3]
    assert listed(read_frames(images[0])) == expected(images[:1])
    with pytest.raises(DatasetError, match="item 1 of the data is a dict that is no structure"):
        list(read_frames([images[0], {}]))


def test_an_iterator_may_reuse_its_object():
    def moving():
        atoms = ase.Atoms("H")
        for _ in range(3):
            atoms.positions += 1
            yield atoms

    (frames,) = read_frames(moving())
    assert frames.positions[:, 0].tolist() == [1, 2, 3]


def test_large_frames_objects_are_split_between_frames():
    offsets = np.cumsum([0, 10, 2 * CHUNK_ATOMS, 10, 10])
    frames = Frames(np.zeros((offsets[-1], 3)), np.zeros(offsets[-1], int), offsets, None, None, ["H"])
    assert [len(part) for part in read_frames(frames)] == [1, 1, 2]


def test_a_shared_calculator_labels_only_its_last_structure_and_is_never_run():
    images, calculator = structures(3, "Cu2"), EMT()
    for atoms in images:
        atoms.calc = calculator
    images[1].get_potential_energy()
    (frames,) = read_frames(images)
    assert frames.has_energy.tolist() == [False, True, False]


def test_info_gives_units_isolated_atoms_and_rival_labels(tmp_path):
    atoms = ase.Atoms("H", info={"REF_energy": -500.0, "energy_unit": "meV", "config_type": "IsolatedAtom"})
    (frames,) = read_frames([atoms])
    assert (frames.energies.tolist(), frames.isolated.tolist()) == ([-0.5], [True])
    with pytest.raises(DatasetError, match="frame 1: both 'energy' and 'REF_energy'"):
        list(read_frames([atoms, *structures(1)]))
    images = structures(1)
    images[0].info["energy"] = 99.0
    with pytest.raises(DatasetError, match=r"stored twice.*--energy-key energy"):
        read(write(tmp_path, "data.traj", images))
    assert read(tmp_path / "data.traj", energy_key="energy") == expected(images)


@pytest.mark.parametrize("name", ["data.traj", "data.xyz"])
def test_a_titles_word_energy_is_no_label(tmp_path, name):
    images = structures(1)
    images[0].info["Energy"] = True
    assert read(write(tmp_path, name, images)) == expected(images)


@pytest.mark.parametrize("name", ["data.traj", "data.db"])
@pytest.mark.parametrize("frames", [1, 2, 43])
def test_binary_files_that_were_joined_are_refused(tmp_path, name, frames):
    path = write(tmp_path, name, structures(frames))
    path.write_bytes(path.read_bytes() * 2)
    with pytest.raises(DatasetError, match="end to end"):
        read(path)
