"""HDF5 as groups of arrays, and as MACE preprocesses it."""

import h5py
import numpy as np
import pytest

from rank0util.base.errors import DatasetError
from tests.atoms.readers.samples import expected, notes, one_chunk, read, structures, write

POSITIONS = np.arange(12.0).reshape(2, 2, 3)


def saved(folder, units=None, **arrays):
    with h5py.File(folder / "a.h5", "w") as file:
        file.create_group("set/molecule").update(arrays)
        for key, unit in (units or {}).items():
            file["set/molecule"][key].attrs["units"] = unit
    return folder / "a.h5"


def test_declared_units_are_applied_and_a_gradient_is_negated(tmp_path):
    units = {"conformations": "nm", "energy": np.bytes_("meV"), "dft_total_gradient": "eV/nm"}
    arrays = {"conformations": POSITIONS, "energy": [1e3, 2e3], "dft_total_gradient": POSITIONS}
    chunk = one_chunk(saved(tmp_path, units, atomic_numbers=[1, 8], **arrays))
    np.testing.assert_allclose(chunk.frames.positions.ravel(), 10 * POSITIONS.ravel())
    np.testing.assert_allclose(chunk.frames.forces.ravel(), -0.1 * POSITIONS.ravel())
    assert chunk.frames.energies.tolist() == [1, 2]
    assert "minus dft_total_gradient" in notes(chunk)


def test_a_unit_may_be_declared_for_the_whole_file(tmp_path):
    with h5py.File(saved(tmp_path, coord=POSITIONS, numbers=[1, 8]), "a") as file:
        file.attrs["length_unit"] = "nm"
    assert read(tmp_path / "a.h5")[0]["positions"] == (10 * POSITIONS[0]).tolist()


@pytest.mark.parametrize(
    ("types", "symbols"),
    [
        ({"species": np.array([b"H", b"Cl"])}, [["H", "Cl"]] * 2),
        ({"species": ["H", "Cl"]}, [["H", "Cl"]] * 2),
        ({"species": [[1, 8], [6, -1]]}, [["H", "O"], ["C", None]]),
        ({"numbers": np.array([[1, 8], [6, 0]], np.uint8)}, [["H", "O"], ["C", None]]),
        ({"atomic_numbers": [[1], [8]]}, [["H", "O"]] * 2),
    ],
)
def test_ways_to_store_the_types(tmp_path, types, symbols):
    assert [row["symbols"] for row in read(saved(tmp_path, coordinates=POSITIONS, **types))] == symbols


def test_a_group_may_be_a_single_frame(tmp_path):
    arrays = {"atXYZ": POSITIONS[0], "atNUM": [1, 8], "totFOR": POSITIONS[1], "ePBE0+MBD": [-2.0]}
    (row,) = read(saved(tmp_path, **arrays), energy_key="ePBE0+MBD")
    assert (row["energy"], row["forces"], row["pbc"]) == (-2, POSITIONS[1].tolist(), [False] * 3)


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"image": np.zeros((4, 5))}, r"It holds set/molecule/image \(4, 5\)"),
        ({"pos": POSITIONS, "species": [[0, 1], [1, 1]]}, "species has 0"),
        ({"pos": POSITIONS, "species": ["H", "Qq"]}, "'Qq', which is no chemical symbol"),
        ({"pos": POSITIONS, "z": [1, 8], "energy": [1.0]}, "#/set/molecule: energy has shape"),
        ({"pos": POSITIONS, "z": [1, 8], "cell_lengths": np.ones((2, 3))}, "seems to describe a cell"),
        ({"pos": POSITIONS, "z": [1, 8], "units": {"pos": "furlong"}}, "furlong"),
        ({"pos": h5py.ExternalLink("b.h5", "/pos"), "z": [1, 8]}, "is a link to b.h5"),
    ],
)
def test_what_would_be_misread_is_refused(tmp_path, arrays, message):
    with pytest.raises(DatasetError, match=message):
        read(saved(tmp_path, **arrays))


def test_mace_frames_keep_their_numbers_past_ten(tmp_path):
    images = structures(12)
    assert read(write(tmp_path, "mace.h5", images)) == expected(images)


def test_older_mace_files_mark_a_missing_label_by_its_weight(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        config = file.create_group("config_batch_3/config_0")
        config.update(atomic_numbers=[8], positions=np.zeros((1, 3)), cell="None", pbc="None")
        config.update(energy=0.0, energy_weight=0.0, forces=np.zeros((1, 3)), forces_weight=1.0)
        config["config_type"] = "IsolatedAtom"
    frames = one_chunk(tmp_path / "a.h5").frames
    assert (frames.has_energy[0], frames.has_forces[0], frames.isolated[0]) == (False, True, True)


def test_a_stress_is_read_if_it_is_one(tmp_path):
    path = saved(tmp_path, pos=POSITIONS, z=[1, 8], stress=np.arange(12).reshape(2, 6), virial="unknown")
    frames = one_chunk(path).frames
    assert frames.stress[0].tolist() == [[0, 5, 4], [5, 1, 3], [4, 3, 2]] and frames.virial is None


@pytest.mark.parametrize("mode", ["r", "r+"])
def test_a_file_that_the_process_has_open_can_be_read(tmp_path, mode):
    path = saved(tmp_path, atomic_numbers=[1, 8], conformations=POSITIONS)
    with h5py.File(path, mode) as file:
        assert len(one_chunk(path).frames) == len(file["set/molecule/conformations"]) == 2


def test_the_nearest_group_above_declares_the_unit(tmp_path):
    with h5py.File(saved(tmp_path, coord=POSITIONS, numbers=[1, 8]), "a") as file:
        file.attrs["length_unit"], file["set"].attrs["length_unit"] = "bohr", "nm"
        file["set"].attrs["lattice"] = "fcc"
    for path in tmp_path / "a.h5", f"{tmp_path}/a.h5#/set/molecule":
        assert read(path)[0]["positions"] == (10 * POSITIONS[0]).tolist()


@pytest.mark.parametrize("stress", [np.ones(6), np.ones((3, 3))])
def test_the_stress_of_a_single_frame(tmp_path, stress):
    chunk = one_chunk(saved(tmp_path, coord=POSITIONS[0], numbers=[1, 8], stress=stress))
    assert chunk.frames.stress.ravel().tolist() == [1] * 9


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda group: group.attrs.create("cell", np.eye(3)), "cell is an attribute"),
        (lambda group: group["coord"].attrs.create("scale_factor", 0.1), "packed with scale_factor"),
        (
            lambda group: group.create_dataset("energy", (2,), "f8", chunks=(1,)).__setitem__(0, -1),
            "1 of its 2 chunks would read as 0",
        ),
    ],
)
def test_attributes_and_gaps_that_would_be_misread(tmp_path, change, message):
    with h5py.File(saved(tmp_path, coord=POSITIONS, numbers=[1, 8]), "a") as file:
        change(file["set/molecule"])
    with pytest.raises(DatasetError, match=message):
        read(tmp_path / "a.h5")
