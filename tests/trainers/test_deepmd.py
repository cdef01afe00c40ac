"""Whole training runs."""

import json
import re

import pytest

from rank0util.atoms import dataset_stats
from tests.atoms.samples import write_system
from tests.trainers.deepmd_inputs import RELEASES, SE_ATTEN, SE_E2_A, descriptor, input_for, saved
from tests.trainers.environments import ask, check_equal, on_two_ranks, precompute, run
from tests.trainers.exported import CUTOFF, exported

TRAIN = ["--pt", "train", "input.json"]


def checkpoint(folder, release="deepmd"):
    found = ask(release, "deepmd_checkpoint.py", "model.ckpt.pt", cwd=folder)
    assert found["finite"] and found["steps"] >= 2
    return found


def trained(folder, config, *flags, release="deepmd"):
    saved(config, folder / "input.json")
    run(release, "dp", *TRAIN, *flags, cwd=folder)
    return checkpoint(folder, release)


@pytest.fixture
def systems(tmp_path):
    write_system(tmp_path / "data" / "a")
    write_system(tmp_path / "data" / "b", seed=1, types=(0, 1, 1, 1, 1, 1, 1))
    return str(tmp_path / "data")


@pytest.mark.parametrize(("release", "kind"), list(zip(RELEASES, [SE_ATTEN, SE_E2_A, SE_E2_A], strict=True)))
def test_two_ranks_train_on_what_precompute_left_with_the_figures_of_a_stock_run(
    release, kind, systems, tmp_path
):
    config, folder = input_for(systems, descriptor(kind)), tmp_path / "job"
    config["training"]["seed"] = 3
    stock = trained(folder, config, release=release)
    output = precompute(release, *TRAIN, "--log-path", "lcurve.out", cwd=folder)
    stored = re.findall(r"^(\w+) +stored", output, re.MULTILINE)
    assert stored == ["dataset_stats", "deepmd_random_state", "deepmd_data_stat"]
    config["learning_rate"]["start_lr"] = 0.5e-3
    saved(config, tmp_path / "ours" / "input.json")
    output = on_two_ranks(release, *TRAIN, cwd=tmp_path / "ours")
    assert "cache miss" not in output and "Packing data" not in output
    check_equal(checkpoint(tmp_path / "ours", release), stock)


def test_a_stat_file_that_rank_0_cannot_open_ends_the_job(systems, tmp_path):
    config = input_for(systems)
    config["training"].update(stat_file="absent", stat_file_mode="read")
    saved(config, tmp_path / "input.json")
    with pytest.raises(AssertionError, match=r"(?s)a process failed.*does not exist in read mode"):
        on_two_ranks("deepmd", *TRAIN, cwd=tmp_path)


def test_the_water_example_reuses_a_stats_run_and_equals_a_stock_run(real_data, tmp_path):
    water = real_data / "datasets" / "dp_water"
    run("deepmd", "rank0util", "stats", water, "--cutoff", 6, cwd=tmp_path)
    config = input_for([str(water / "data" / f"data_{number}") for number in range(3)], descriptor(rcut=6.0))
    config["training"]["seed"] = 3
    saved(config, tmp_path / "ours" / "input.json")
    output = on_two_ranks("deepmd", *TRAIN, cwd=tmp_path / "ours")
    check_equal(checkpoint(tmp_path / "ours"), trained(tmp_path / "stock", config))
    assert "nothing was scanned" in output and output.count("deepmd_data_stat: computing") == 1


def test_it_trains_from_the_export(systems, tmp_path):
    model = json.loads(exported(systems, "deepmd", tmp_path / "stats.json").text)["model"]
    config = input_for(systems, descriptor(rcut=CUTOFF))
    stock = trained(tmp_path / "stock", config)
    config["model"].update(model, descriptor={**descriptor(), **model["descriptor"]})
    ours = trained(tmp_path / "ours", config, "--skip-neighbor-stat")
    assert ours["sel"] == stock["sel"]
    assert ours["bias"] == pytest.approx(list(dataset_stats(systems, CUTOFF).energy.reference.values()))
