"""Public datasets, against figures from other programs."""

import json
import os
from pathlib import Path

import pytest

from rank0util.cli import main

TABLE = Path(os.environ.get("RANK0UTIL_TEST_DATA", ""), "datasets", "expected.json")
ROWS = {row["path"]: row for row in json.loads(TABLE.read_text())} if TABLE.exists() else {}
# This file's own row counts 2,062 frames, but by h5py it holds 35: those of the other dataset, unpadded.
SAME_FRAMES = {"derived_hdf5/nopbc.hdf5": "derived_virtual"}


def assert_holds(found, expected, where="report"):
    if isinstance(expected, dict):
        for key, value in expected.items():
            assert_holds(found[key], value, f"{where}.{key}")
    elif isinstance(expected, list):
        for one, other in zip(found, expected, strict=True):
            assert_holds(one, other, where)
    else:
        assert found == (pytest.approx(expected, rel=1e-9) if isinstance(expected, float) else expected), (
            where
        )


@pytest.mark.parametrize("path", ROWS)
def test_expected_figures(real_data, capsys, path):
    assert main(["stats", str(real_data / "datasets" / path), *ROWS[path]["flags"], "--json"]) == 0
    assert_holds(json.loads(capsys.readouterr().out), ROWS[SAME_FRAMES.get(path, path)]["expect"])


def test_neighbor_stat_prints_what_deepmd_does_for_its_water_example(real_data, capsys):
    assert main(["neighbor-stat", "-s", str(real_data / "datasets/dp_water"), "-r", "6", "-t", "O", "H"]) == 0
    assert capsys.readouterr().out == "min_nbor_dist: 0.876301\nmax_nbor_size: [38 72]\n"


def test_one_composition_determines_one_combination_of_reference_energies(real_data, capsys):
    assert main(["stats", str(real_data / "datasets/nequip_mliap/aspirin.xyz"), "--cutoff", "6"]) == 0
    assert "reference energies of H, C, O (rank 1 for 3 types)" in " ".join(capsys.readouterr().out.split())
