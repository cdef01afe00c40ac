import pytest
import yaml

from tests.trainers.environments import ask, run
from tests.trainers.exported import CUTOFF, exported


def trained(folder, data, settings):
    config = {
        "model": {"channel": 4, "lmax": 1, "num_convolution_layer": 2, **settings["model"]},
        "train": {"epoch": 1, "per_epoch": 1, "is_train_stress": False, "scheduler_param": {"gamma": 0.9}},
        "data": {"batch_size": 2, "load_trainset_path": [str(data)], **settings["data"]},
    }
    folder.mkdir()
    (folder / "input.yaml").write_text(yaml.safe_dump(config))
    run("sevennet", "sevenn", "train", "input.yaml", cwd=folder)
    return ask("sevennet", "sevennet_checkpoint.py", "checkpoint_1.pth", cwd=folder)


def test_it_trains_from_the_export_with_the_figures_of_a_stock_run(train_file, tmp_path):
    settings = yaml.safe_load(exported(train_file, "sevennet", tmp_path / "stats.yaml").text)
    ours = trained(tmp_path / "ours", train_file, settings)
    defaults = {"model": {"chemical_species": "auto", "cutoff": CUTOFF}, "data": {}}
    stock = trained(tmp_path / "stock", train_file, defaults)
    assert ours["shift"] == settings["data"]["shift"]
    assert ours.pop("chemical_species") == stock.pop("chemical_species")
    assert ours == pytest.approx(stock, rel=1e-6)  # SevenNet's statistics are in float32
