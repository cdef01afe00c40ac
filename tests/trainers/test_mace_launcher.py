"""The launcher against a stock run in one process, for each kind of training data."""

import ase
import ase.io
import pytest

from tests.atoms.samples import REFERENCE, labelled, structures, write_xyz
from tests.trainers.environments import ask, ask_each, check_equal, on_two_ranks, precompute, run
from tests.trainers.test_mace import SMALL, with_mace_keys

E0S = {1: -13.0, 6: -1029.0, 8: -2041.0}
KNOWN = {"E0s": str(E0S), "atomic_numbers": str(list(E0S)), "valid_file": "h5/val"}
XYZ = {"train_file": "train.xyz", "E0s": "average", "valid_fraction": 0.2}
HEADS = {"one": {"train_file": "train.xyz", "E0s": "average"}, "two": {"train_file": "isolated.xyz"}}
FILE_HEADS = {
    "db": {"train_file": "train.aselmdb"},
    "xyz": {"train_file": "train.xyz"},
    "h5": {"train_file": "h5/train"},
}
CASES = {
    "xyz": XYZ,
    "another_seed_and_batch_size": {**XYZ, "seed": 5, "batch_size": 7, "num_workers": 1},
    "lbfgs_keeps_the_last_batch": {**XYZ, "lbfgs": None},
    "std_scaling": {**XYZ, "scaling": "std_scaling"},
    "missing_labels": {**XYZ, "train_file": "partly.xyz", "E0s": str(E0S)},
    "heads": {"heads": HEADS, "valid_fraction": 0.2},
    "heads_with_std_scaling": {"heads": HEADS, "valid_fraction": 0.2, "scaling": "std_scaling"},
    "aselmdb": {**KNOWN, "train_file": "train.aselmdb"},
    "aselmdb_folder": {**KNOWN, "train_file": "dbs", "scaling": "std_scaling"},
    "aselmdb_with_a_missing_label": {**KNOWN, "train_file": "partly.aselmdb"},
    "aselmdb_whose_forces_mace_misses": {**KNOWN, "train_file": "train.aselmdb", "forces_key": "forces"},
    "hdf5": {**KNOWN, "train_file": "h5/train"},
    "heads_of_each_format": {**KNOWN, "heads": FILE_HEADS},
}
BY_KERNEL = ["aselmdb", "aselmdb_folder", "hdf5", "heads_of_each_format"]
AGAIN = {
    "xyz": {**XYZ, "lr": 0.5, "batch_size": 3},
    "aselmdb": {**CASES["aselmdb"], "seed": 9, "E0s": str({**E0S, 1: 0.0})},
}


def flags(settings):
    settings = {**SMALL, "r_max": 3.5, "batch_size": 4, **settings}
    return [f"--{name}" if value is None else f"--{name}={value}" for name, value in settings.items()]


def write_data(root):
    apart = ase.Atoms("OHC", [[0, 0, 0], [1, 0, 0], [9, 9, 9]])
    frames = [*structures(30, noise=0.1), labelled(apart, energy=-3083.0, forces=[[3, 0, 0]] * 3)]
    isolated = [
        labelled(ase.Atoms(name, info={"config_type": "IsolatedAtom"}), energy=energy + 2, forces=[[0, 0, 0]])
        for name, energy in REFERENCE.items()
    ]
    partly = [*frames, labelled(apart.copy(), energy=-3080.0)]
    others = structures(18, seed=1, noise=0.3)
    (root / "dbs").mkdir()
    for name, part in {"train": frames, "partly": partly, "dbs/a": frames, "dbs/b": others}.items():
        ase.io.write(root / f"{name}.aselmdb", part)
    for name, part in {"train": frames, "other": others, "isolated": isolated + others}.items():
        with_mace_keys(write_xyz(root / f"{name}.xyz", part))
    write_xyz(root / "partly.xyz", [*ase.io.read(root / "train.xyz", ":"), *[apart.copy()] * 4])


def write_data_with_hdf5(root):
    write_data(root)
    prepare = ["--train_file=train.xyz", "--valid_file=other.xyz", "--r_max=3.5", "--E0s=average"]
    run("mace", "mace_prepare_data", *prepare, "--h5_prefix=h5/", "--num_process=2", cwd=root)


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    root = tmp_path_factory.mktemp("mace")
    write_data_with_hdf5(root)
    cases = {**CASES, **{f"{name} again": case for name, case in AGAIN.items()}}
    steps = [
        [f"{side} {name}", root, side, *flags(case)]
        for name, case in cases.items()
        for side in ("stock", "ours")
    ]
    return ask_each("mace", "mace_figures.py", steps, root)


@pytest.mark.parametrize("case", CASES)
def test_the_figures_and_the_order_of_training_equal_a_stock_run(runs, case):
    check_equal(runs[f"ours {case}"]["figures"], runs[f"stock {case}"]["figures"])


@pytest.mark.parametrize("case", BY_KERNEL)
def test_the_kernel_counts_the_files_that_mace_would_turn_into_graphs(runs, case):
    log = runs[f"ours {case}"]["log"]
    assert "mace_statistics: computing" in log and "as MACE loads them" not in log


@pytest.mark.parametrize("case", AGAIN)
def test_other_settings_hit_and_get_their_own_figures(runs, case):
    assert "mace_statistics: cache hit" in runs[f"ours {case} again"]["log"]
    check_equal(runs[f"ours {case} again"]["figures"], runs[f"stock {case} again"]["figures"])


def test_two_ranks_train_two_heads_on_what_precompute_left_and_save_the_figures_of_a_stock_run(tmp_path):
    write_data(tmp_path)
    settings, ranks = flags(CASES["heads"]), ["--distributed", "--launcher=torchrun"]
    run("mace", "mace_run_train", *settings, cwd=tmp_path)
    assert "mace_statistics  stored" in precompute("mace", *settings, *ranks, "--device=cuda", cwd=tmp_path)
    output = on_two_ranks("mace", *settings, *ranks, "--lr=0.002", "--work_dir=ours", cwd=tmp_path)
    assert "mace_statistics: cache hit" in output
    ours, stock = ask("mace", "mace_saved.py", "ours/model.model", "model.model", cwd=tmp_path)
    check_equal(ours, stock)
    assert stock["mean"][0] != pytest.approx(stock["mean"][1], abs=0.1)
