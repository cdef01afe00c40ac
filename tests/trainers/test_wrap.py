"""Trainers that have no launcher, under `--wrap`: a miss and a hit both train the model of a stock run."""

import re
import shutil

import pytest
import yaml

from tests.atoms.samples import structures, write_xyz
from tests.trainers.environments import ask, check_equal, run


@pytest.fixture
def compare(tmp_path, cache_dir):
    def compare(trainer, command, wrapped, checkpoint, key, *, on_gpus=None):
        """Every run starts in a new, empty folder. `on_gpus` is the command for `precompute`."""
        flags = [word for name in wrapped for word in ("--wrap", name)]
        titles = {re.split("[:.]", name)[-1] for name in wrapped}

        def start(name, *words):
            (tmp_path / name).mkdir()
            return run(trainer, *words, cwd=tmp_path / name).output

        def weights(name):
            (file,) = (tmp_path / name).glob(checkpoint)
            return ask(trainer, "weights.py", file, key, cwd=tmp_path)

        def logged(what, output):
            return {title for title in titles if f"{title}: {what}" in output}

        start("stock", *command)
        stock = weights("stock")
        assert stock
        output = start("miss", "rank0util", "launch", *flags, "--", *command)
        assert logged("computing", output) == titles and "not cached" not in output, output
        check_equal(weights("miss"), stock)

        shutil.rmtree(cache_dir)
        output = start("early", "rank0util", "precompute", *flags, "--", *(on_gpus or command))
        assert set(re.findall(r"(\w+) +stored +\d", output)) == titles, output
        assert not list((tmp_path / "early").glob(checkpoint))
        output = start("hit", "rank0util", "launch", *flags, "--", *command)
        assert logged("cache hit", output) == titles and not logged("computing", output), output
        check_equal(weights("hit"), stock)

    return compare


@pytest.fixture
def data(tmp_path):
    return str(write_xyz(tmp_path / "train.xyz", structures(20, noise=0.1)))


def test_sevennet(compare, data, tmp_path):
    config = {
        "model": {
            "channel": 4,
            "lmax": 1,
            "num_convolution_layer": 2,
            "chemical_species": "auto",
            "cutoff": 4.0,
        },
        "train": {"epoch": 1, "per_epoch": 1, "is_train_stress": False, "scheduler_param": {"gamma": 0.9}},
        "data": {"batch_size": 2, "load_trainset_path": [data]},
    }
    (tmp_path / "input.yaml").write_text(yaml.safe_dump(config))
    wrapped = ["sevenn.train.graph_dataset:SevenNetGraphDataset.file_to_graph_list"]
    command = ["sevenn", "train", "../input.yaml"]
    compare("sevennet", command, wrapped, "checkpoint_1.pth", "model_state_dict")

    # Its own sevenn_data folder now makes it skip the call.
    again = run(
        "sevennet", "rank0util", "precompute", "--wrap", *wrapped, "--", *command, cwd=tmp_path / "early"
    )
    assert "was never called" in again.output


def test_metatrain(compare, data, tmp_path):
    sizes = {"d_pet": 8, "d_head": 8, "d_node": 8, "d_feedforward": 8, "num_heads": 1, "num_gnn_layers": 1}
    config = {
        "seed": 1,
        "architecture": {
            "name": "pet",
            "model": sizes,
            "training": {"num_epochs": 1, "batch_size": 2, "num_workers": 0},
        },
        "training_set": {
            "systems": {"read_from": data, "length_unit": "angstrom"},
            "targets": {"energy": {"key": "energy", "unit": "eV", "stress": False}},
        },
        "validation_set": 0.2,
        "test_set": 0.0,
    }
    (tmp_path / "options.yaml").write_text(yaml.safe_dump(config))
    wrapped = ["metatrain.utils.data:get_stats", "metatrain.utils.data:get_atomic_types"]
    compare("metatrain", ["mtt", "train", "../options.yaml"], wrapped, "model.ckpt", "model_state_dict")


def test_chemprop(compare, tmp_path):
    """`normalize_targets` changes its dataset. Lightning starts the second rank."""
    ends = ["", "O", "N", "Cl", "C(=O)O"]
    rows = [f"{'C' * size}{end},{1000 + 30 * size + 7 * len(end)}" for size in range(1, 9) for end in ends]
    (tmp_path / "train.csv").write_text("\n".join(["smiles,y", *rows]))
    command = (
        "chemprop train -i ../train.csv -o out --epochs 3 --message-hidden-dim 8 --ffn-hidden-dim 8 -b 8"
    )
    command = [*command.split(), "--pytorch-seed", "1", "--num-workers", "0"]
    wrapped = ["chemprop.cli.utils:build_data_from_files", "chemprop.data:MoleculeDataset.normalize_targets"]
    compare(
        "chemprop",
        [*command, "--accelerator", "cpu", "--devices", "2"],
        wrapped,
        "out/model_0/checkpoints/last.ckpt",
        "state_dict",
        on_gpus=[*command, "--accelerator", "gpu", "--devices", "8"],
    )
