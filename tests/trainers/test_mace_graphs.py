"""The launcher's shared graphs against a stock run's lists, to the bit."""

import ase.build
import pytest

from tests.atoms.samples import write_xyz
from tests.trainers.environments import ask_each
from tests.trainers.test_mace_launcher import HEADS, XYZ, flags, write_data

CASES = {
    "split": XYZ,
    "another_split": {**XYZ, "seed": 5, "valid_fraction": 0.4},
    "float32": {**XYZ, "default_dtype": "float32"},
    "validation_file": {**XYZ, "valid_file": "other.xyz", "r_max": 4.5},
    "heads": {"heads": HEADS, "valid_fraction": 0.2},
    "several_files": {"heads": {"one": {"train_file": ["other.xyz", "train.xyz"], "E0s": "average"}}},
    "slabs_without_forces": {**XYZ, "train_file": "slabs.xyz", "E0s": "{6: -1029.0}"},
    "slabs_again": {**XYZ, "train_file": "slabs.xyz", "E0s": "{6: -1029.0}", "lr": 0.5},
}


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    root = tmp_path_factory.mktemp("mace")
    write_data(root)
    slabs = [ase.build.graphene(size=(size, 2, 1)) for size in (1, 2, 3, 40) * 2]
    for slab in slabs:
        slab.positions[0] += 300 * slab.cell[0]
        slab.info["REF_energy"] = -1030.0 * len(slab)
    write_xyz(root / "slabs.xyz", slabs)
    steps = [
        [f"{side} {name}", root, side, *flags(CASES[name])] for name in CASES for side in ("stock", "ours")
    ]
    return ask_each("mace", "mace_graphs.py", steps, root)


@pytest.mark.parametrize("case", CASES)
def test_every_graph_is_shared_and_equals_a_stock_runs(runs, case):
    assert runs[f"ours {case}"]["graphs"] == runs[f"stock {case}"]["graphs"]
    assert runs[f"ours {case}"]["kinds"] == ["SharedGraphs"]


def test_another_split_builds_nothing(runs):
    log = runs["ours another_split"]["log"]
    assert "mace_frames: cache hit" in log and "mace_graphs: cache hit" in log


def test_a_hit_repeats_maces_warnings_about_the_file(runs):
    log = runs["ours slabs_again"]["log"]
    assert "mace_frames: cache hit" in log and "No forces found" in log
