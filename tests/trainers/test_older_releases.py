"""The launchers on the older releases that they accept, each against that release's stock run."""

import pytest
import yaml

from tests.launch import ROOT
from tests.trainers import test_mace_launcher as mace
from tests.trainers import test_nequip_launcher as nequip
from tests.trainers.environments import ask_each, check_equal, run
from tests.trainers.test_mace_steps import SETTINGS, assert_same_training


def use(monkeypatch, trainer, version):
    monkeypatch.setenv("PYTHONPATH", str(ROOT / f".venv-{trainer}" / "older" / version))
    assert (
        version
        in run(trainer, "python", "-c", f"import {trainer}; print({trainer}.__version__)", cwd=ROOT).output
    )


@pytest.mark.parametrize("version", ["0.3.15", "0.3.16"])
def test_mace(tmp_path, monkeypatch, version):
    use(monkeypatch, "mace", version)
    mace.write_data_with_hdf5(tmp_path)
    cases = {name: mace.CASES[name] for name in ("heads", "aselmdb_folder", "hdf5")}
    steps = [
        [f"{side} {name}", tmp_path, side, *mace.flags(case)]
        for name, case in cases.items()
        for side in ("stock", "ours")
    ]
    found = ask_each("mace", "mace_figures.py", steps, tmp_path)
    for name in cases:
        check_equal(found[f"ours {name}"]["figures"], found[f"stock {name}"]["figures"])
        assert "mace_statistics: computing" in found[f"ours {name}"]["log"]

    words = mace.flags({**SETTINGS, "max_num_epochs": 1})
    sides = {
        "stock": ["stock", "none"],
        "split": ["ours", "frames:3", "--split-on-oom"],
        "edges": ["ours", "none", "--max-edges=600"],
    }
    steps = [[name, tmp_path, *side, *words, f"--work_dir={name}"] for name, side in sides.items()]
    found = ask_each("mace", "mace_training.py", steps, tmp_path)
    assert_same_training(found["split"], found["stock"])
    assert all(edges <= 600 or len(frames) == 1 for edges, frames in found["edges"]["batches"])


def test_nequip(tmp_path, monkeypatch):
    use(monkeypatch, "nequip", "0.18.0")
    nequip.write_data(tmp_path)
    cases = ["xyz", "split", "atom_without_neighbors", "drop_last"]
    for name in cases:
        (tmp_path / f"{name}.yaml").write_text(yaml.safe_dump(nequip.CASES[name]))
    steps = [[f"{side} {name}", tmp_path, side, "-cn", name] for name in cases for side in ("stock", "ours")]
    found = ask_each("nequip", "nequip_figures.py", steps, tmp_path)
    for name in cases:
        check_equal(found[f"ours {name}"]["figures"], found[f"stock {name}"]["figures"])
        assert "nequip_statistics: computing" in found[f"ours {name}"]["log"]
