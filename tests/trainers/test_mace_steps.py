"""`--split-on-oom` and `--max-edges`, against stock MACE with no limit."""

import contextlib
import json

import numpy as np
import pytest

from rank0util import is_oom
from tests.atoms.samples import structures, write_xyz
from tests.launch import torchrun
from tests.limited import MIB, child_cgroup
from tests.trainers.environments import SCRIPTS, ask, ask_each, precompute, run
from tests.trainers.test_mace import with_mace_keys
from tests.trainers.test_mace_launcher import CASES, XYZ, flags, write_data, write_data_with_hdf5

SETTINGS = {**XYZ, "batch_size": 8, "valid_batch_size": 6, "max_num_epochs": 2}
LOSSES = {
    "weighted": {"ema": None, "plot": True},
    "universal": {"loss": "universal", "compute_stress": True},
    "l1l2": {"loss": "l1l2energyforces", "swa": None, "start_swa": 1},
    "heads": {**CASES["heads"], "loss": "huber", "compute_stress": True},
    "lbfgs": {"lbfgs": None, "max_num_epochs": 1, "batch_size": 20},
}
FORMATS = ["xyz", "aselmdb", "heads_of_each_format"]


def assert_same_training(ours, stock, steps=None):
    assert ours["batches"] == stock["batches"] and stock["gradients"]
    np.testing.assert_allclose(ours["gradients"][:steps], stock["gradients"][:steps], rtol=1e-6, atol=1e-8)
    for own, theirs in list(zip(ours["logged"], stock["logged"], strict=True))[: steps and 1]:
        assert own == pytest.approx(theirs, rel=1e-6, nan_ok=True)


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    root = tmp_path_factory.mktemp("mace")
    write_data_with_hdf5(root)
    steps = []
    for name, settings in LOSSES.items():
        words = flags({**SETTINGS, **settings})
        steps.append([f"stock {name}", root, "stock", "none", *words, f"--work_dir=stock{name}"])
        steps.append([name, root, "ours", "frames:3", *words, f"--work_dir={name}", "--split-on-oom"])
    for name in FORMATS:
        words = flags({**CASES[name], "max_num_epochs": 2, "work_dir": f"edges{name}"})
        steps.append([f"edges {name}", root, "ours", "none", *words, "--max-edges", "600"])
    return ask_each("mace", "mace_training.py", steps, root)


@pytest.mark.parametrize("loss", LOSSES)
def test_split_steps_and_evaluations_equal_stock_ones(runs, loss):
    # L-BFGS's line search magnifies rounding.
    assert_same_training(runs[loss], runs[f"stock {loss}"], steps=3 if loss == "lbfgs" else None)
    assert "ran out of memory" in runs[loss]["log"] and "Plotting failed" not in runs[loss]["log"]


@pytest.mark.parametrize("name", FORMATS)
def test_batches_by_edges_cover_each_epoch_anew(runs, name):
    batches = runs[f"edges {name}"]["batches"]
    first, second = batches[: len(batches) // 2], batches[len(batches) // 2 :]
    assert all(edges <= 600 or len(frames) == 1 for edges, frames in batches) and first != second
    assert sorted(e for _, frames in first for e in frames) == sorted(
        e for _, frames in second for e in frames
    )
    assert np.mean([edges for edges, _ in batches]) > 480
    assert "which is slower" not in runs[f"edges {name}"]["log"]


def test_precompute_counts_the_edges(tmp_path):
    write_data(tmp_path)
    words = flags({**CASES["aselmdb"], "valid_file": "partly.aselmdb"})
    assert "mace_edges" in precompute("mace", *words, "--max-edges=600", "--split-on-oom", cwd=tmp_path)


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    root = tmp_path_factory.mktemp("large")
    with_mace_keys(write_xyz(root / "train.xyz", structures(40, noise=0.1)))
    model = {
        "hidden_irreps": "32x0e+32x1o",
        "max_ell": 3,
        "r_max": 6,
        "batch_size": 16,
        "valid_batch_size": 8,
    }
    words = flags({**XYZ, **model})
    return root, words, ask("mace", "mace_training.py", "stock", "none", *words, cwd=root)


@pytest.mark.parametrize("kind", ["address", "cgroup"])
def test_a_real_limit_that_ends_stock_mace(large, kind):
    root, words, unlimited = large
    with child_cgroup(400 * MIB) if kind == "cgroup" else contextlib.nullcontext() as cgroup:
        words = f"{kind}:{cgroup or 400}", *words, f"--work_dir={kind}"
        stock = run(
            "mace", "python", SCRIPTS / "mace_training.py", "no", "stock", *words, cwd=root, check=False
        )
        assert stock.code == -9 if cgroup else is_oom(stock.output)
        assert_same_training(
            ask("mace", "mace_training.py", "ours", *words, "--split-on-oom", cwd=root), unlimited
        )


def on_two_ranks(root, side, limit, *words):
    words = *flags({**SETTINGS, "batch_size": 6}), "--distributed", "--launcher=torchrun", *words
    script = SCRIPTS / "mace_training.py", root / "rank", side, limit
    run("mace", "python", *torchrun(2)[1:], *script, *words, f"--work_dir={side}{len(words)}", cwd=root)
    return [json.loads((root / f"rank{rank}").read_text()) for rank in range(2)]


def test_one_of_two_ranks_splits_a_loss_that_counts_over_both(tmp_path):
    write_data(tmp_path)
    # On several ranks, stock MACE has other statistics than the launcher.
    stock = on_two_ranks(tmp_path, "ours", "none")
    for own, theirs in zip(on_two_ranks(tmp_path, "ours", "frames:2", "--split-on-oom"), stock, strict=True):
        assert_same_training(own, theirs)
    first, second = on_two_ranks(tmp_path, "ours", "frames:2", "--split-on-oom", "--max-edges=600")
    assert first["gradients"] == second["gradients"] and first["batches"] != second["batches"]
