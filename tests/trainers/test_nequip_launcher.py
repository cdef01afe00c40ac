"""The launcher against a stock run, for setups that the kernel serves and for those that it does not."""

import ase
import ase.io
import pytest
import yaml

from tests.atoms.samples import labelled, structures, write_xyz
from tests.trainers.environments import ask, ask_each, check_equal, on_two_ranks, precompute, run
from tests.trainers.test_mace import with_mace_keys
from tests.trainers.test_nequip import COMMON, STATISTICS, TYPES, trained, with_statistics

MAPPED = {"REF_energy": "total_energy", "REF_forces": "forces"}
ENERGY_ONLY = {"_target_": "nequip.data.EnergyOnlyDataStatisticsManager", "type_names": TYPES}
TRANSFORM = """
FACTOR = 2

class Scaled:
    def __call__(self, data):
        return {**data, "forces": FACTOR * data["forces"]}
"""


def config(file="train.xyz", used=COMMON, types=("O", "N", "H", "C"), mapper=None, neighbors=None, **data):
    settings = with_statistics(file, list(types), {name: name for name in used})
    settings["data"]["train_dataloader"]["shuffle"] = True
    settings["data"]["transforms"][0].update(mapper or {})
    settings["data"]["transforms"][1].update(neighbors or {})
    settings["data"]["transforms"] += data.pop("transforms", [])
    settings["data"].update(data)
    return settings


SPLIT = {"file_path": "train.xyz", "train": 0.6, "val": 0.3, "test": 0.1}
BY_KERNEL = {
    "xyz": config(),
    "aselmdb": config("train.aselmdb"),
    "split": config(train_file_path=[], val_file_path=[], split_dataset=SPLIT),
    "mapped_keys": config("renamed.xyz", key_mapping=MAPPED),
    "shared_type": config(
        types="AB", mapper={"chemical_species_to_atom_type_map": {"H": "A", "C": "B", "O": "A"}}
    ),
    "atom_without_neighbors": config("apart.xyz", set(COMMON) - {"per_type_num_neighbors_mean"}),
}
OWN_PASS = {
    "atom_without_neighbors_by_type": config("apart.xyz"),
    "drop_last": config(train_dataloader={"batch_size": 7, "drop_last": True, "shuffle": True}),
    "cutoff_for_each_pair": config(neighbors={"per_edge_type_cutoff": {"H": 2.5}, "type_names": TYPES}),
    "other_statistics": config(used=["per_atom_energy_std", "total_energy_std"], stats_manager=ENERGY_ONLY),
    "two_keys_for_a_label": config("both.xyz", key_mapping=MAPPED),
    "own_transform": config(transforms=[{"_target_": "scaling.Scaled"}]),
}
CASES = {**BY_KERNEL, **OWN_PASS}


def write_data(folder):
    frames = structures(30, noise=0.1)
    for atoms in frames:  # so that every atom has a neighbor
        atoms.set_cell([3.4, 6.5, 6.5])
        labelled(atoms, **atoms.calc.results)
    apart = labelled(
        ase.Atoms("COH", [[9, 9, 9], [0, 0, 0], [1, 0, 0]]), energy=-3083.0, forces=[[3, 0, 0]] * 3
    )
    write_xyz(folder / "train.xyz", frames)
    write_xyz(folder / "apart.xyz", [apart, *frames])
    with_mace_keys(write_xyz(folder / "renamed.xyz", frames))
    ase.io.write(folder / "train.aselmdb", frames)
    for atoms in frames:
        atoms.info["REF_energy"], atoms.arrays["REF_forces"] = 1.0, atoms.positions
    write_xyz(folder / "both.xyz", [frames[0].copy(), *frames])


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    folder = tmp_path_factory.mktemp("nequip")
    write_data(folder)
    (folder / "scaling.py").write_text(TRANSFORM)
    for name, settings in CASES.items():
        (folder / f"{name}.yaml").write_text(yaml.safe_dump(settings))
    return folder


@pytest.fixture(scope="module")
def runs(root):
    steps = [[f"{side} {name}", root, side, "-cn", name] for name in CASES for side in ("stock", "ours")]
    changes = ["training_module.optimizer.lr=0.5", "+data.train_dataloader.num_workers=1"]
    steps += [[f"again {name}", root, "ours", "-cn", name, *changes] for name in ("xyz", "own_transform")]
    return ask_each("nequip", "nequip_figures.py", steps, root)


@pytest.mark.parametrize("case", CASES)
def test_the_figures_equal_a_stock_run(runs, case):
    ours = runs[f"ours {case}"]
    check_equal(ours["figures"], runs[f"stock {case}"]["figures"])
    assert ("own pass" in ours["log"]) == (case in OWN_PASS)


@pytest.mark.parametrize("case", ["xyz", "own_transform"])
def test_another_learning_rate_hits(runs, case):
    assert "cache hit" in runs[f"again {case}"]["log"] and "computing" not in runs[f"again {case}"]["log"]
    check_equal(runs[f"again {case}"]["figures"], runs[f"stock {case}"]["figures"])


def test_the_figures_follow_the_data_and_the_code_of_a_transform(runs, root):
    (root / "scaling.py").write_text(TRANSFORM.replace("= 2", "= 20"))
    ase.io.write(root / "renamed.xyz", ase.io.read(root / "renamed.xyz", ":5"))
    steps = [[name, root, "ours", "-cn", name] for name in ("own_transform", "mapped_keys")]
    now = {
        name: run["figures"]["forces_rms"]
        for name, run in ask_each("nequip", "nequip_figures.py", steps, root).items()
    }
    before = runs["ours xyz"]["figures"]["forces_rms"]
    assert now["own_transform"] == pytest.approx(20 * before) and now["mapped_keys"] != pytest.approx(before)


def test_two_ranks_train_on_what_precompute_left_and_save_the_figures_of_a_stock_run(generated, tmp_path):
    settings = with_statistics(generated, ["H", "C", "O"], STATISTICS)
    stock = trained(tmp_path, settings)
    on_gpus = ["+trainer.accelerator=gpu", "+trainer.devices=8", "-cn", "config"]
    assert "nequip_statistics  stored" in precompute("nequip", *on_gpus, cwd=tmp_path)
    changes = ["+trainer.devices=2", "+trainer.strategy={_target_:nequip.train.SimpleDDPStrategy}"]
    changes += ["training_module.optimizer.lr=0.002"]
    for name, launch in {"torchrun": on_two_ranks, "lightning": by_lightning}.items():
        output = launch("nequip", *changes, f"trainer.callbacks.0.filename={name}", cwd=tmp_path)
        assert "nequip_statistics: cache hit" in output and "computing" not in output
        check_equal(ask("nequip", "nequip_checkpoint.py", f"{name}.ckpt", cwd=tmp_path)["model"], stock)


def by_lightning(trainer, *arguments, cwd):
    """Lightning starts the second rank itself, after the first has its statistics."""
    return run(trainer, "python", "-m", "rank0util.integrations.nequip", *arguments, cwd=cwd).output
