"""Files that are joined, half written or ambiguous: each is an error, which a keyword may settle."""

import sys

import ase.io
import h5py
import numpy as np
import pytest

from rank0util.atoms import dataset_stats
from rank0util.base.errors import DatasetError
from tests.atoms.readers.samples import read, structures, write
from tests.launch import run_commands

BOHR, HARTREE = 0.529177210903, 27.211386245988
FORCES = "Properties=species:S:1:pos:R:3:forces:R:3"


def xyz(path, comment, atoms="H 0 0 0\nH 0 0 4"):
    path.write_text(f"2\n{comment}\n{atoms}\n")
    return path


@pytest.mark.parametrize("name", ["data.npz", "data.hdf5", "data.parquet", "data.aselmdb"])
@pytest.mark.parametrize("counts", [(2, 40), (40, 2)])
def test_binary_files_that_were_joined(tmp_path, name, counts):
    parts = []
    for number, count in enumerate(counts):
        (tmp_path / str(number)).mkdir()
        parts.append(write(tmp_path / str(number), name, structures(count)).read_bytes())
    (tmp_path / name).write_bytes(b"".join(parts))
    with pytest.raises(DatasetError, match="end to end"):
        read(tmp_path / name)


@pytest.mark.parametrize(
    ("name", "form"),
    [
        ("POSCAR", "vasp"),
        ("a.cell", "castep-cell"),
        ("a.gen", "gen"),
        ("a.lmp", "lammps-data"),
        ("a.cif", "cif"),
        ("a.xsf", "xsf"),
    ],
)
def test_what_ase_parses_is_held_against_its_own_marks(tmp_path, name, form):
    ase.io.write(path := tmp_path / name, structures(1, "OHSi2")[0], form)
    text, whole = path.read_text(), read(path)
    for saved in (text.replace("\n", " \r\n"), "\ufeff" + text + "\n\n", text.rstrip()):
        path.write_text(saved, newline="")
        assert read(path) == whole
    path.write_text(text * 2)
    if form == "cif":
        assert read(path) == whole * 2
        path.write_text("".join(text.splitlines(keepends=True)[:-1]))
    with pytest.raises(DatasetError, match=r"holds 2 structures|its formula"):
        read(path)


def test_a_file_that_ends_within_its_last_number(tmp_path):
    text = "2\n\nH 0.000000 0.000000 0.000000\nH 0.000000 0.000000 0.741000"
    (tmp_path / "a.xyz").write_text(text)
    assert read(tmp_path / "a.xyz")[0]["positions"][1][2] == 0.741
    for end in range(1, 8):
        (tmp_path / "a.xyz").write_text(text[:-end])
        with pytest.raises(DatasetError, match="end within a number"):
            read(tmp_path / "a.xyz")


@pytest.mark.parametrize("name", ["positions", "energy", "forces"])
def test_frames_that_were_never_written(tmp_path, name):
    random = np.random.default_rng(0)
    arrays = {
        "positions": random.random((20, 3, 3)),
        "energy": random.random(20) - 99,
        "forces": random.random((20, 3, 3)),
    }
    arrays[name][10:] = 0
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.update(arrays, numbers=[8, 1, 1])
    with pytest.raises(DatasetError, match=f"frame 10: zeros stand for the {name}"):
        read(tmp_path / "a.h5")
    assert len(read(tmp_path / "a.h5", select=[range(10)])) == 10


def test_relative_energies_and_empty_groups_are_no_damage(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        for name, energies in ("a", [0.9, 1.0, 0.0]), ("b", []), ("c", [0.0, 0.0]):
            file.create_group(name).update(
                numbers=[8, 1, 1], positions=np.array([np.eye(3)] * len(energies)), energy=energies
            )
    assert [row["energy"] for row in read(tmp_path / "a.h5")] == [0.9, 1, 0, 0, 0]


def test_a_zeroed_heap_of_strings_does_not_hang(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.update(numbers=[8, 1, 1], positions=[np.eye(3)])
        file["positions"].attrs["units"] = "bohr"
    data = bytearray((tmp_path / "a.h5").read_bytes())
    data[data.index(b"GCOL") + 16 : data.index(b"GCOL") + 80] = bytes(64)
    (tmp_path / "a.h5").write_bytes(data)
    script = (
        "import pytest; from rank0util.atoms import read_frames; from rank0util.arrays import array_stats\n"
        "for read in read_frames, array_stats:\n"
        "    with pytest.raises(Exception, match='heap of its strings'): list(read('a.h5'))"
    )
    run_commands([([sys.executable, "-c", script], {})], cwd=tmp_path)


@pytest.mark.parametrize("name", ["a.xyz", "a.traj"])
def test_a_label_of_weight_zero_is_missing(tmp_path, name):
    images = structures(3)
    images[0].info["config_energy_weight"], images[1].info["config_forces_weight"] = 0.0, 0
    images[2].info["config_energy_weight"] = 0.5
    ase.io.write(tmp_path / name, images)
    present = [(row["energy"] is not None, row["forces"] is not None) for row in read(tmp_path / name)]
    assert present == [(False, True), (True, False), (True, True)]


@pytest.mark.parametrize(
    "comment",
    ["Atoms. Timestep: 0", "5.0 5.0 5.0", "5 5 5 90 90 90", 'box="5 5 5"', "Cell: 5 5 5", 'pbc="T T T"'],
)
def test_a_cell_that_is_implied_must_be_given(tmp_path, comment):
    path = xyz(tmp_path / "a.xyz", comment)
    with pytest.raises(DatasetError, match="--cell"):
        read(path)
    assert [dataset_stats(path, 2.0, cell=cell).neighbors[0].mean for cell in ([5, 5, 5], "none")] == [1, 0]


@pytest.mark.parametrize(
    "comment", ["CELL(abcABC): 5 5 5 90 90 90", "positions{atomic_unit}", "units=bohr", "units=au"]
)
def test_a_length_unit_that_is_in_doubt_must_be_given(tmp_path, comment):
    path = xyz(tmp_path / "a.xyz", comment)
    with pytest.raises(DatasetError, match="--units length="):
        read(path)
    assert [read(path, units={"length": unit})[0]["positions"][1][2] for unit in ("bohr", "Å")] == [
        4 * BOHR,
        4,
    ]


def test_the_unit_of_forces_follows_from_the_other_two_or_is_asked_for(tmp_path):
    path = xyz(tmp_path / "a.xyz", f"{FORCES} energy=1 energy_unit=Ha", "H 0 0 0 1 0 0\nH 0 0 1 1 0 0")
    with pytest.raises(DatasetError, match="--units force="):
        read(path)
    assert read(path, units={"force": "Ha bohr^-1"})[0]["forces"][0][0] == pytest.approx(HARTREE / BOHR)
    assert read(path, units={"length": "A"})[0]["forces"][0][0] == pytest.approx(HARTREE)


def test_labels_in_different_units_are_not_pooled(tmp_path):
    for name, unit in ("a", "kcal/mol"), ("b", "kilocalorie_per_mole"), ("c", "eV"):
        np.savez(tmp_path / f"{name}.npz", R=[np.eye(3)], z=[1, 1, 1], E=[3.0], e_unit=unit)
    assert dataset_stats(tmp_path, 2.0, exclude=["c.*"]).energy.per_atom_mean == 1
    with pytest.raises(DatasetError, match=r"a\.npz has its energy in kcal/mol, but .*c\.npz in eV"):
        dataset_stats(tmp_path, 2.0)
    paths = xyz(tmp_path / "a.xyz", "energy=2 energy_unit=hartree"), xyz(tmp_path / "b.xyz", "energy=2")
    with pytest.raises(DatasetError, match=r"b\.xyz has frames that declare no unit.*--units energy="):
        dataset_stats(paths, 2.0)
    assert dataset_stats(paths, 2.0, units={"energy": "Ha"}).energy.per_atom_mean == pytest.approx(HARTREE)


@pytest.mark.parametrize(
    ("atoms", "message"),
    [("1 0 0 0\n2 0 0 1", "types or atomic numbers"), ("CA 0 0 0\nCB 0 0 1", "element Ca")],
)
def test_species_that_may_be_two_things(tmp_path, atoms, message):
    with pytest.raises(DatasetError, match=message):
        read(xyz(tmp_path / "a.xyz", "", atoms))
