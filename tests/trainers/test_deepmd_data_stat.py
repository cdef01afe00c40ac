"""The statistics after the neighbor pass, in each supported release: trained models against stock runs."""

import copy
import shutil

import dpdata
import numpy as np
import pytest

from tests.atoms.samples import write_system
from tests.trainers.deepmd_inputs import RELEASES, SE_ATTEN, descriptor, input_for, multi_task, saved
from tests.trainers.environments import ask_each, check_equal

SAMPLED = "Packing data for statistics"
STALE = "the training data has changed since the stat_file"


def seeded(config, **training):
    config = copy.deepcopy(config)
    config["training"].update(seed=7, numb_steps=1, **training)
    return config


def with_model(config, **settings):
    return {**config, "model": {**config["model"], **settings}}


def shared_descriptor():
    config = multi_task(one=input_for("../data/a"), two=input_for("../data/b"))
    config["model"]["shared_dict"]["shared"] = descriptor(sel=[12, 24])
    for model in config["model"]["model_dict"].values():
        model["descriptor"] = "shared"
    return config


PLAIN = input_for("../data", descriptor(sel=[12, 24]))
TWINS = [descriptor(sel=[12, 24]), {**descriptor(sel=[12, 24]), "exclude_types": [[0, 1]]}]
MIXED = input_for("../data", descriptor(SE_ATTEN, sel=40))
CASES = {
    "plain": seeded(PLAIN),
    "mixed_type": seeded(MIXED),
    "fparam": seeded(with_model(PLAIN, fitting_net={"neuron": [4], "numb_fparam": 1})),
    "descriptors_that_share_a_hash": seeded(input_for("../data", {"type": "hybrid", "list": TWINS})),
    "long_type_map": seeded(with_model(MIXED, type_map=["O", "H", *(f"Element{n}" for n in range(30))])),
    "multi_task": seeded(shared_descriptor()),
    "hdf5": seeded(input_for("../data.hdf5#/", descriptor(sel=[12, 24]))),
    "lmdb": seeded(input_for("../data.lmdb", MIXED["model"]["descriptor"])),
    "fine_tuning": seeded(input_for("../data/b", MIXED["model"]["descriptor"])),
    "fine_tuning_with_a_new_type": seeded(input_for("../carbon", MIXED["model"]["descriptor"], "OHC")),
}
FINE_TUNE = ["--finetune", "../stock mixed_type/model.ckpt.pt"]


def step(root, name, side, config, *flags):
    saved(config, root / name / "input.json")
    return [name, root / name, side, "--pt", "train", "input.json", *flags]


def write_data(root):
    for seed, name in enumerate(["data/a", "data/b", "carbon"]):
        carbon = {"type_map": "OHC", "types": (0, 1, 1, 2, 2)} if name == "carbon" else {}
        system = write_system(root / name, frames=6, seed=seed, **carbon)
        np.save(system / "set.000" / "fparam.npy", np.random.default_rng(seed).normal(size=(6, 1)))
    dpdata.LabeledSystem(root / "data" / "a", "deepmd/npy").to("deepmd/hdf5", str(root / "data.hdf5"))
    dpdata.LabeledSystem(root / "data" / "a", "deepmd/npy").to("deepmd/lmdb", str(root / "data.lmdb"))


@pytest.fixture(scope="module", params=RELEASES)
def release(request):
    return request.param


@pytest.fixture(scope="module")
def runs(release, tmp_path_factory):
    root = tmp_path_factory.mktemp(release)
    write_data(root)
    steps = [
        step(
            root, f"{run} {name}", side, config, "--skip-neighbor-stat", *FINE_TUNE * name.startswith("fine")
        )
        for name, config in CASES.items()
        for run, side in {"stock": "stock", "miss": "ours", "hit": "ours"}.items()
        if name != "lmdb" or release == "deepmd"
    ]
    return ask_each(release, "deepmd_figures.py", steps, root)


def skip_if_absent(runs, case):
    if f"stock {case}" not in runs:
        pytest.skip("this release reads no LMDB")


@pytest.mark.parametrize("case", CASES)
def test_a_seeded_run_trains_the_model_of_a_stock_run(runs, case):
    skip_if_absent(runs, case)
    for run in ("miss", "hit"):
        check_equal(runs[f"{run} {case}"]["figures"], runs[f"stock {case}"]["figures"], run)


@pytest.mark.parametrize("case", [name for name in CASES if not name.startswith("fine")])
def test_a_second_run_samples_nothing(runs, case):
    skip_if_absent(runs, case)
    assert SAMPLED in runs[f"miss {case}"]["log"] and SAMPLED not in runs[f"hit {case}"]["log"]


def test_a_run_without_a_seed_reuses_the_sample_of_the_first(release, tmp_path):
    write_data(tmp_path)
    config = seeded(PLAIN)
    del config["training"]["seed"]
    steps = [step(tmp_path, name, "ours", config, "--skip-neighbor-stat") for name in ("miss", "hit")]
    runs = ask_each(release, "deepmd_figures.py", steps, tmp_path)
    assert SAMPLED in runs["miss"]["log"] and SAMPLED not in runs["hit"]["log"]


def test_they_follow_the_data_and_a_stale_stat_file_is_an_error(release, tmp_path):
    files = {"folder": "../stat", "hdf5": "../stat.hdf5", "stocks": "../stocks"}
    configs = {name: seeded(PLAIN, stat_file=file) for name, file in files.items()} | {"none": seeded(PLAIN)}

    def run_all(when, stock, check=True):
        steps = [
            step(
                tmp_path,
                f"{name} {time}",
                "stock" if name in stock else "ours",
                config,
                "--skip-neighbor-stat",
            )
            for time in when
            for name, config in configs.items()
        ]
        return ask_each(release, "deepmd_figures.py", steps, tmp_path, check=check)

    def bias(run):
        return run["figures"]["model.Default.atomic_model.out_bias"]

    write_data(tmp_path)
    before = run_all(["first", "second"], stock=["stocks"])
    shutil.rmtree(tmp_path / "data" / "b")
    np.save(tmp_path / "data" / "a" / "set.000" / "energy.npy", np.full(6, -50.0))
    after = run_all(["later"], stock=[], check=False)
    assert not any(STALE in run["log"] for run in before.values())
    assert bias(after["none later"]) != pytest.approx(bias(before["none first"]))
    for name in files:
        check_equal(before[f"{name} second"]["figures"], before["stocks second"]["figures"], name)
        assert after[f"{name} later"].get("failed") and STALE in after[f"{name} later"]["log"]
