import json
import math
import shlex

import ase
import ase.io
import pytest

from tests.atoms.samples import REFERENCE, labelled, write_xyz
from tests.trainers.environments import ask
from tests.trainers.exported import CUTOFF, exported

SMALL = {
    "name": "model",
    "model": "ScaleShiftMACE",
    "hidden_irreps": "4x0e",
    "max_ell": 1,
    "correlation": 2,
    "batch_size": 1,  # MACE drops an incomplete batch, also from its statistics
    "valid_batch_size": 1,
    "max_num_epochs": 1,
    "default_dtype": "float64",
    "device": "cpu",
    "plot": False,
}


def trained(folder, data, *flags):
    folder.mkdir()
    small = [f"--{name}={value}" for name, value in SMALL.items()]
    found = ask(
        "mace", "mace_model.py", *small, f"--train_file={data}", f"--valid_file={data}", *flags, cwd=folder
    )
    (log,) = folder.glob("results/*_train.txt")
    losses = [line["loss"] for line in map(json.loads, log.read_text().splitlines()) if line["mode"] == "opt"]
    assert len(losses) > 5 and all(map(math.isfinite, losses))
    return found


def with_mace_keys(data):
    frames = ase.io.read(data, ":")
    for atoms in frames:
        atoms.info["REF_energy"] = atoms.get_potential_energy()
        atoms.arrays["REF_forces"] = atoms.get_forces(apply_constraint=False)
        atoms.calc = None
    return write_xyz(data, frames)


def check_against_a_stock_run(data, tmp_path, *common, **options):
    result = exported(with_mace_keys(data), "mace", tmp_path / "it's stats.json", **options)
    flags = shlex.split(next(line for line in result.instructions.splitlines() if line.startswith("  --")))
    ours = trained(tmp_path / "ours", data, *flags, *common)
    stock = trained(tmp_path / "stock", data, f"--r_max={CUTOFF}", "--E0s=average", *common)
    assert (len(ours["passes"]), len(stock["passes"])) == (0, 2)
    for name, value in stock["figures"].items():
        assert ours["figures"][name] == pytest.approx(value, rel=1e-9, abs=1e-9), name


def test_it_trains_from_the_export_with_the_figures_of_a_stock_run(train_file, tmp_path):
    check_against_a_stock_run(train_file, tmp_path)


def test_isolated_atoms_give_the_e0s_and_are_left_out_of_the_rest(varied_frames, tmp_path):
    isolated = [
        labelled(ase.Atoms(name, info={"config_type": "IsolatedAtom"}), energy=energy + 2, forces=[[0, 0, 0]])
        for name, energy in REFERENCE.items()
    ]
    check_against_a_stock_run(write_xyz(tmp_path / "train.xyz", isolated + varied_frames), tmp_path)
    statistics = json.loads((tmp_path / "it's stats.json").read_text())
    assert statistics["atomic_energies"] == "{1: -11.6, 6: -1028.0, 8: -2038.0}"


def test_an_element_that_only_the_validation_file_has(varied_frames, tmp_path):
    data = write_xyz(tmp_path / "train.xyz", varied_frames)
    nitrogen = labelled(ase.Atoms("NH", [[0, 0, 0], [1, 0, 0]]), energy=-20.0, forces=[[0, 0, 1]] * 2)
    valid = with_mace_keys(write_xyz(tmp_path / "valid.xyz", [nitrogen]))
    check_against_a_stock_run(data, tmp_path, f"--valid_file={valid}", type_map=["H", "C", "N", "O"])
