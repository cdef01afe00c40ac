"""Whole training runs."""

import json

import pytest

from rank0util.atoms import dataset_stats
from tests.atoms.samples import write_system
from tests.launch import torchrun
from tests.trainers.deepmd_inputs import SE_ATTEN, SE_E2_A, descriptor, input_for, saved
from tests.trainers.environments import ask, run
from tests.trainers.exported import CUTOFF, exported

TRAIN = ["--pt", "train", "input.json"]


def trained(folder, config, *command):
    """The command's output, and what its checkpoint holds."""
    saved(config, folder / "input.json")
    output = run("deepmd", *command, cwd=folder).output
    checkpoint = ask("deepmd", "deepmd_checkpoint.py", "model.ckpt.pt", cwd=folder)
    assert checkpoint["steps"] == 3
    return output, checkpoint


def on_two_ranks(folder, config):
    return trained(folder, config, "python", *torchrun(2)[1:], "-m", "rank0util.integrations.deepmd", *TRAIN)


def check_equal(ours, stock):
    assert ours["sel"] == stock["sel"]
    assert ours["min_nbor_dist"] == pytest.approx(stock["min_nbor_dist"], rel=1e-12)


@pytest.fixture
def systems(tmp_path):
    write_system(tmp_path / "data" / "a")
    write_system(tmp_path / "data" / "b", seed=1, types=(0, 1, 1, 1, 1, 1, 1))
    return str(tmp_path / "data")


@pytest.mark.parametrize("kind", [SE_E2_A, SE_ATTEN], ids=["se_e2_a", "se_atten"])
def test_two_ranks_scan_once_and_train_with_the_statistics_of_a_stock_run(kind, systems, tmp_path):
    config = input_for(systems, descriptor(kind))
    output, ours = on_two_ranks(tmp_path / "ours", config)
    check_equal(ours, trained(tmp_path / "stock", config, "dp", *TRAIN)[1])
    assert output.count("dataset_stats: computing") == 1


def test_the_water_example_reuses_a_stats_run_and_equals_a_stock_run(real_data, tmp_path):
    water = real_data / "datasets" / "dp_water"
    run("deepmd", "rank0util", "stats", water, "--cutoff", 6, cwd=tmp_path)
    config = input_for([str(water / "data" / f"data_{number}") for number in range(3)], descriptor(rcut=6.0))
    output, ours = on_two_ranks(tmp_path / "ours", config)
    check_equal(ours, trained(tmp_path / "stock", config, "dp", *TRAIN)[1])
    assert "nothing was scanned" in output


def test_it_trains_from_the_export(systems, tmp_path):
    model = json.loads(exported(systems, "deepmd", tmp_path / "stats.json").text)["model"]
    config = input_for(systems, descriptor(rcut=CUTOFF))
    _, stock = trained(tmp_path / "stock", config, "dp", *TRAIN)
    config["model"].update(model, descriptor={**descriptor(), **model["descriptor"]})
    _, ours = trained(tmp_path / "ours", config, "dp", *TRAIN, "--skip-neighbor-stat")
    assert ours["sel"] == stock["sel"]
    assert ours["bias"] == pytest.approx(list(dataset_stats(systems, CUTOFF).energy.reference.values()))
