import pytest
import yaml

from tests.trainers.environments import ask, run
from tests.trainers.exported import CUTOFF, exported

STATISTICS = {
    "avg_num_neighbors": "num_neighbors_mean",
    "per_type_energy_shifts": "per_atom_energy_mean",
    "per_type_energy_scales": "forces_rms",
}
COMMON = [*STATISTICS.values(), "per_type_num_neighbors_mean", "per_type_forces_rms"]
TYPES = "${training_module.model.type_names}"


def small_config(data):
    loader = {"_target_": "torch.utils.data.DataLoader", "batch_size": 2}
    transforms = [
        {"_target_": "nequip.data.transforms.ChemicalSpeciesToAtomTypeMapper", "model_type_names": TYPES},
        {
            "_target_": "nequip.data.transforms.NeighborListTransform",
            "r_max": "${training_module.model.r_max}",
        },
    ]
    size = {"l_max": 1, "num_layers": 2, "num_features": 4, "radial_mlp_depth": 1, "radial_mlp_width": 4}
    return {
        "run": ["train"],
        "data": {
            "_target_": "nequip.data.datamodule.ASEDataModule",
            "seed": 1,
            "train_file_path": str(data),
            "val_file_path": str(data),
            "transforms": transforms,
            "train_dataloader": loader.copy(),
            "val_dataloader": loader,
        },
        "trainer": {
            "_target_": "lightning.Trainer",
            "max_steps": 4,
            "logger": False,
            "callbacks": [
                {"_target_": "lightning.pytorch.callbacks.ModelCheckpoint", "dirpath": ".", "filename": "end"}
            ],
        },
        "training_module": {
            "_target_": "nequip.train.NequIPLightningModule",
            "loss": {"_target_": "nequip.train.EnergyForceLoss"},
            "val_metrics": {"_target_": "nequip.train.EnergyForceMetrics"},
            "optimizer": {"_target_": "torch.optim.Adam", "lr": 0.01},
            "model": {"_target_": "nequip.model.NequIPGNNModel", "seed": 1, "model_dtype": "float64", **size},
        },
    }


def with_statistics(data, type_names, statistics):
    """`statistics` maps settings of the model to the statistics that they take."""
    config = small_config(data)
    config["data"]["stats_manager"] = {
        "_target_": "nequip.data.CommonDataStatisticsManager",
        "type_names": TYPES,
    }
    config["training_module"]["model"].update(
        {key: f"${{training_data_stats:{name}}}" for key, name in statistics.items()},
        type_names=type_names,
        r_max=CUTOFF,
    )
    return config


def trained(folder, config):
    (folder / "config.yaml").write_text(yaml.safe_dump(config))
    run("nequip", "nequip-train", "--config-name=config", cwd=folder)
    found = ask("nequip", "nequip_checkpoint.py", "end.ckpt", cwd=folder)
    assert found["steps"] == 4 and found["finite"]
    return found["model"]


def test_it_trains_from_the_export_with_the_figures_of_a_stock_run(train_file, tmp_path):
    (tmp_path / "ours").mkdir()
    exported(train_file, "nequip", tmp_path / "ours" / "stats.yaml")
    ours = trained(tmp_path / "ours", {"defaults": ["_self_", "stats"], **small_config(train_file)})

    stock = trained(tmp_path, with_statistics(train_file, ours["type_names"], STATISTICS))
    assert ours["r_max"] == CUTOFF
    for key in STATISTICS:
        assert ours[key] == pytest.approx(stock[key], rel=1e-9), key
