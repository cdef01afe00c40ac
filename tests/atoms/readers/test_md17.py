import numpy as np
import pytest

from rank0util.base.errors import DatasetError
from tests.atoms.readers.samples import Bomb, expected, md17_arrays, notes, one_chunk, read, structures

IMAGES = structures(2, periodic=False)
ARRAYS = md17_arrays(IMAGES)


@pytest.fixture
def save(tmp_path):
    def save(**changes):
        np.savez(tmp_path / "a.npz", **{k: v for k, v in (ARRAYS | changes).items() if v is not None})
        return tmp_path / "a.npz"

    return save


def test_rmd17_names(save):
    renamed = dict(zip(["coords", "nuclear_charges", "energies", "forces"], ARRAYS.values(), strict=True))
    assert read(save(**dict.fromkeys(ARRAYS), **renamed, old_energies=[0.0, 0.0])) == expected(IMAGES)


def test_lengths_are_converted_and_label_units_reported(save):
    chunk = one_chunk(save(r_unit="nm", e_unit=b"kcal/mol"))
    assert chunk.frames.positions.tolist() == (10 * ARRAYS["R"].reshape(-1, 3)).tolist()
    assert chunk.frames.energies.tolist() == ARRAYS["E"].ravel().tolist()
    assert "nm" in notes(chunk) and "kcal/mol" in notes(chunk)


def test_cells(save):
    cell = np.array([[5.0, 0, 0], [1, 5, 0], [2, 3, 5]])
    assert read(save(lattice=cell.T))[1]["cell"] == cell.tolist()
    row = read(save(cell=cell, pbc=[True, True, False]))[1]
    assert (row["cell"], row["pbc"]) == (cell.tolist(), [True, True, False])


def test_numbers_for_each_frame_may_pad_with_zero(save):
    rows = read(save(z=[[8, 1, 1, 0], [6, 8, 0, 0]]))
    assert [row["symbols"] for row in rows] == [["O", "H", "H", None], ["C", "O", None, None]]


@pytest.mark.parametrize("order", "CF")
def test_large_members_are_sliced(save, order):
    positions = np.arange(360_000.0).reshape(-1, 4, 3).copy(order)
    chosen = np.array([1, 2, 19_999, 25_000, 29_999])
    rows = read(save(R=positions, E=None, F=None), select=[chosen])
    assert [row["positions"] for row in rows] == positions[chosen].tolist()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"R": None}, "not an MD17 dataset"),
        ({"R": np.zeros((2, 12))}, r"R has shape \(2, 12\)"),
        ({"z": [1, 1, 1]}, "z has shape"),
        ({"z": [0, 1, 1, 2]}, "no atomic number"),
        ({"z": [1, 1, 1, 200]}, "200 is not an atomic number"),
        ({"E": [1.0]}, "E has shape"),
        ({"F": np.zeros((2, 3, 4))}, "F has shape"),
        ({"energy": [1.0, 2.0]}, "both 'E' and 'energy'"),
        ({"coords": ARRAYS["R"]}, "both 'R' and 'coords'"),
        ({"r_unit": "furlong"}, "furlong"),
        ({"pbc": True}, "a.npz.*no cell"),
    ],
)
def test_malformed_arrays_are_refused(save, changes, message):
    with pytest.raises(DatasetError, match=message):
        read(save(**changes))


def test_objects_are_never_unpickled(save, tmp_path):
    bomb = np.array([Bomb(tmp_path / "loaded")])
    assert read(save(info=bomb)) == expected(IMAGES)
    with pytest.raises(DatasetError, match="pickled"):
        read(save(E=bomb))
    assert not (tmp_path / "loaded").exists()
