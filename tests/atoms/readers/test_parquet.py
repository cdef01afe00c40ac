import numpy as np
import pytest

from rank0util.base.errors import DatasetError
from tests.atoms.readers.samples import (
    colabfit_rows,
    expected,
    one_chunk,
    read,
    structures,
    write,
    write_parquet,
)

IMAGES = structures(2) + structures(1, "CO", periodic=False)


def test_lematerials_columns_with_missing_labels(tmp_path):
    rows = [
        {
            "species": "[{'name': 'O'}]",
            "species_at_sites": list(atoms.symbols),
            "cartesian_site_positions": row["positions"],
            "lattice_vectors": row["cell"],
            "dimension_types": [int(axis) for axis in row["pbc"]],
            "energy": row["energy"],
            "forces": row["atomic_forces"],
            "stress_tensor": np.eye(3).tolist(),
        }
        for atoms, row in zip(IMAGES, colabfit_rows(IMAGES), strict=True)
    ]
    rows[0] |= {"energy": None, "forces": []}
    rows[1] |= {"forces": None, "stress_tensor": None}
    wanted = expected(IMAGES)
    wanted[0]["energy"] = wanted[0]["forces"] = wanted[1]["forces"] = None
    assert read(write_parquet(tmp_path / "a.parquet", rows)) == wanted
    assert one_chunk(tmp_path / "a.parquet").frames.has_stress.tolist() == [True, False, True]


def test_lists_stored_as_text_and_a_unit_column(tmp_path):
    rows = [
        {key: str(value) for key, value in row.items()}
        | {"energy": 500.0, "energy_unit": "meV", "atomic_forces_unit": "eV/angstrom"}
        for row in colabfit_rows(IMAGES)
    ]
    wanted = [row | {"energy": 0.5} for row in expected(IMAGES)]
    assert read(write_parquet(tmp_path / "a.parquet", rows)) == wanted


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"positions": None}, "frame 2: positions is missing"),
        ({"atomic_forces": [[0.0, 0, 0]]}, "frame 2: atomic_forces has the wrong length"),
        ({"atomic_numbers": [6, 200]}, "200 is not an atomic number"),
        ({"atomic_numbers": [6, None]}, "nan is not an atomic number"),
    ],
)
def test_a_bad_row_is_refused(tmp_path, change, message):
    rows = colabfit_rows(IMAGES)
    rows[2] |= change
    with pytest.raises(DatasetError, match=message):
        read(write_parquet(tmp_path / "a.parquet", rows))


def test_another_table_is_refused_with_its_columns(tmp_path):
    with pytest.raises(DatasetError, match="only step, loss"):
        read(write_parquet(tmp_path / "a.parquet", [{"step": 1, "loss": 0.5}]))


def test_a_folders_tables_are_told_by_their_columns(tmp_path, caplog):
    (tmp_path / "co_cs_map").mkdir()
    write(tmp_path, "data.parquet", IMAGES)
    write_parquet(tmp_path / "ds.parquet", [{"name": "about the dataset"}])
    write_parquet(tmp_path / "co_cs_map/co_cs_map_0.parquet", [{"configuration_id": "CO_1"}])
    (tmp_path / "dataset_info.json").write_text("{}")
    assert read(tmp_path) == expected(IMAGES) and not caplog.text
    write(tmp_path, "data.traj", IMAGES[:1])
    with pytest.raises(DatasetError, match=r"--exclude data\.parquet"):
        read(tmp_path)
    assert read(tmp_path, exclude=["*.parquet"]) == expected(IMAGES[:1])


def test_a_row_without_a_unit_is_not_converted_with_the_others(tmp_path):
    rows = [
        row | {"energy": 500.0, "energy_unit": "meV", "atomic_forces_unit": "eV/angstrom"}
        for row in colabfit_rows(IMAGES)
    ]
    rows[1]["energy_unit"] = None
    with pytest.raises(DatasetError, match="frame 1: energy_unit is null"):
        read(write_parquet(tmp_path / "a.parquet", rows))
    rows[1]["energy"] = None
    assert [row["energy"] for row in read(write_parquet(tmp_path / "a.parquet", rows))] == [0.5, None, 0.5]
