"""The exports against figures worked out here. `tests/trainers` gives them to the trainers themselves."""

import argparse
import ast
import json
import shlex

import ase
import numpy as np
import pytest
import yaml
from ase.constraints import FixAtoms

from rank0util.atoms import dataset_stats
from rank0util.atoms.exports import TRAINERS, export
from rank0util.base.errors import DatasetError
from tests.atoms.samples import labelled, structures, write_system, write_xyz

ENERGY = {"H": -1.0, "O": -10.0, "Y": -5.0, "N": -7.0, "No": -3.0}
NEED_LABELS = [trainer for trainer in TRAINERS if trainer != "deepmd"]


def chain(symbols, spots=None, force=1.0, binding=0.0, **info):
    """Atoms along x, by default 1 apart, each with the same force component along every axis."""
    atoms = ase.Atoms(symbols, info=info)
    atoms.positions[:, 0] = spots or range(len(atoms))
    energy = sum(ENERGY[name] + binding for name in atoms.symbols)
    return labelled(atoms, energy=energy, forces=np.full((len(atoms), 3), force))


def isolated(symbol):
    return chain(symbol, force=0.0, binding=0.5, config_type="IsolatedAtom")


def exported(frames, trainer, cutoff=1.5, path=None, **options):
    return export(dataset_stats(frames, cutoff, **options), trainer, path)


def loaded(*arguments, **options):
    text = exported(*arguments, **options).text
    return json.loads(text) if text.startswith("{") else yaml.safe_load(text)


@pytest.fixture
def frames():
    """Six atoms and six directed pairs. One atom has no neighbor, and the two with a force of 2 are fixed."""
    pair = chain("OH", force=2.0)
    pair.set_constraint(FixAtoms([0, 1]))
    return [chain("HOHH", [0, 1, 2, 50]), pair]


PER_ATOM_MEAN, RMS = pytest.approx((-13 / 4 - 11 / 2) / 2), pytest.approx(2**0.5)


def test_deepmd(frames):
    assert loaded(frames, "deepmd", type_map=["O", "C", "H"]) == {
        "model": {
            "type_map": ["O", "C", "H"],
            "descriptor": {"rcut": 1.5, "sel": [4, 0, 4]},
            "preset_out_bias": {"energy": [pytest.approx(-10), None, pytest.approx(-1)]},
        }
    }


def test_deepmd_sel_on_the_water_example(real_data):
    result = exported(real_data / "datasets" / "dp_water", "deepmd", cutoff=6)
    assert json.loads(result.text)["model"]["descriptor"]["sel"] == [44, 80]
    assert "one number: 120" in result.instructions and "0.876301" in result.instructions


def test_deepmd_keeps_the_place_of_a_type_that_no_atom_has(tmp_path):
    system = write_system(tmp_path / "system", type_map=["No", "EP", "1"], types=(0, 2, 2))
    model = loaded(system, "deepmd", cutoff=4, type_map=["No", "EP", "1"])["model"]
    assert model["type_map"] == ["No", "EP", "1"]
    assert [size > 0 for size in model["descriptor"]["sel"]] == [True, False, True]
    assert model["preset_out_bias"]["energy"][1] is None


def test_deepmd_needs_no_labels():
    assert list(loaded([chain("OH").copy()], "deepmd")["model"]) == ["type_map", "descriptor"]


def test_mace(frames):
    statistics = loaded(frames, "mace", type_map=["O", "EP", "H"])
    assert ast.literal_eval(statistics.pop("atomic_energies")) == pytest.approx({1: -1, 8: -10})
    assert statistics == {
        "atomic_numbers": "[1, 8]",
        "avg_num_neighbors": 6 / 5,
        "mean": pytest.approx(0),
        "std": RMS,
        "r_max": 1.5,
    }


def test_mace_takes_e0s_from_isolated_atoms_and_leaves_them_out_of_the_rest(frames):
    statistics = loaded([isolated("H"), isolated("O"), *frames], "mace")
    assert statistics["atomic_energies"] == "{1: -0.5, 8: -9.5}"
    assert (statistics["mean"], statistics["std"]) == (pytest.approx(-0.5), RMS)


@pytest.mark.parametrize("path", ["stats.json", "-x.json", 'it\'s "my" $HOME;*.json', "é è.json"])
def test_mace_flags_survive_a_shell_and_argparse(path):
    frames = [isolated("H"), chain("HH", binding=0.5 - 2**-20)]
    result = exported(frames, "mace", path=path)
    parser = argparse.ArgumentParser()
    for flag, kind in {"statistics_file": str, "r_max": float, "mean": float, "std": float}.items():
        parser.add_argument(f"--{flag}", type=kind)
    flags = parser.parse_args(shlex.split(result.instructions.splitlines()[1]))
    assert vars(flags) == {"statistics_file": path, "r_max": 1.5, "mean": -(2**-20), "std": 1.0}


def test_mace_flags_are_said_to_be_for_one_head(frames):
    instructions = exported(frames, "mace").instructions
    assert "ONE head" in instructions and "several heads, leave out --mean and --std" in instructions


def test_the_type_map_adds_the_elements_of_the_validation_data(frames):
    for trainer in ("mace", "nequip", "sevennet"):
        assert "know only H, O. If the validation" in exported(frames, trainer).instructions
    every = {"type_map": ["O", "C", "H"]}
    result = exported(frames, "mace", **every)
    statistics = json.loads(result.text)
    assert (
        statistics["atomic_numbers"] == "[1, 6, 8]"
        and "no frame has C, so the E0 is 0" in result.instructions
    )
    assert ast.literal_eval(statistics["atomic_energies"]) == pytest.approx({1: -1, 6: 0, 8: -10})
    assert loaded(frames, "sevennet", **every)["model"]["chemical_species"] == ["H", "C", "O"]


@pytest.mark.parametrize("trainer", TRAINERS)
def test_outliers_are_a_warning_that_names_the_worst(trainer, tmp_path):
    frames = structures(30)
    assert "outlier" not in exported(frames, trainer, cutoff=3).instructions
    frames[4].calc.results["energy"] += 500
    frames[9].calc.results["forces"] *= 1000
    file = write_xyz(tmp_path / "train.xyz", frames)
    instructions = exported(file, trainer, cutoff=3).instructions
    assert f"the shift, and one can move it far. The worst is frame 4 of {file}" in instructions
    assert (f"The worst is frame 9 of {file}" in instructions) == (trainer != "deepmd")


@pytest.mark.parametrize("trainer", TRAINERS)
def test_the_label_key_is_named_with_its_rivals(trainer, tmp_path):
    file = write_xyz(tmp_path / "train.xyz", chain("OH", dft_energy=-3.0))
    instructions = exported(file, trainer).instructions
    assert "take the energy from the key energy" in instructions and "also has dft_energy" in instructions
    assert "energy from the key dft_energy" in exported(file, trainer, energy_key="dft_energy").instructions


def test_nequip(frames):
    assert loaded(frames, "nequip") == {
        "type_names": ["H", "O"],
        "r_max": 1.5,
        "avg_num_neighbors": 1.0,
        "per_type_energy_shifts": PER_ATOM_MEAN,
        "per_type_energy_scales": RMS,
    }
    fit = yaml.safe_load(exported(frames, "nequip").instructions.splitlines()[-2])
    assert fit["per_type_energy_shifts"] == pytest.approx({"H": -1, "O": -10})


def test_sevennet(frames):
    assert loaded(frames, "sevennet") == {
        "model": {"chemical_species": ["H", "O"], "cutoff": 1.5, "conv_denominator": 6 / 5},
        "data": {"shift": PER_ATOM_MEAN, "scale": RMS},
    }


def test_fairchem_leaves_out_fixed_atoms_and_needs_no_cutoff(frames):
    references = np.zeros(100)
    references[[1, 8]] = -1, -10
    settings = loaded(frames, "fairchem", cutoff=[0.1, 0.2])
    assert settings == {"normalizer_rmsd": 1.0, "elem_refs": pytest.approx(references.tolist())}


def test_elements_that_yaml_takes_for_booleans_stay_text():
    frames = [chain(["N", "Y", "No"], force=1e-05)]
    assert loaded(frames, "nequip")["type_names"] == ["N", "Y", "No"]
    assert loaded(frames, "sevennet")["model"]["chemical_species"] == ["N", "Y", "No"]
    assert loaded(frames, "sevennet")["data"]["scale"] == pytest.approx(1e-05)


@pytest.mark.parametrize("trainer", ["deepmd", "mace", "fairchem"])
def test_a_fit_that_the_data_does_not_determine_is_a_warning(trainer, frames):
    assert "Warning" not in exported(frames, trainer).instructions
    assert "H, O undetermined (rank 1 for 2 types)" in exported(frames[:1], trainer).instructions


@pytest.mark.parametrize("trainer", TRAINERS)
def test_missing_and_non_finite_labels_are_warnings(trainer, frames):
    result = exported([*frames, chain("OH").copy(), chain("OH", binding=np.nan)], trainer)
    assert (
        "without an energy (1 of 4)" in result.instructions and "not finite (1 in all)" in result.instructions
    )
    assert "nan" not in result.text.lower()


def test_an_export_is_in_the_units_that_the_trainer_reads(tmp_path):
    file = write_xyz(
        tmp_path / "a.xyz", chain("OH", force=1.0, energy_unit="hartree", force_unit="hartree/A")
    )
    with pytest.raises(DatasetError, match=r"a\.xyz: its energy was converted from hartree.*--units stored"):
        exported(file, "mace")
    assert loaded(file, "mace", units="stored")["std"] == 1


@pytest.mark.parametrize(
    "comment",
    ['lattice="5 0 0 0 5 0 0 0 5"', "CELL(abcABC): 5 5 5 90 90 90 positions{angstrom} cell{angstrom}"],
)
def test_a_cell_that_the_trainer_would_miss_stops_an_export(tmp_path, comment):
    (tmp_path / "a.xyz").write_text(f"2\n{comment}\nH 0 0 0\nH 0 0 1\n")
    with pytest.raises(DatasetError, match="reads with ASE, would miss"):
        exported(tmp_path / "a.xyz", "deepmd")


def test_forces_that_are_all_zero_give_a_scale_of_one():
    result = exported([chain("OH", force=0.0)], "mace")
    assert json.loads(result.text)["std"] == 1.0 and "every force is zero" in result.instructions


@pytest.mark.parametrize(
    ("trainers", "data", "cutoff", "message"),
    [
        (["deepmd", "mace", "nequip", "sevennet"], [chain("OH")], [2, 3], "one cutoff"),
        (["deepmd", "mace", "nequip", "sevennet"], [chain("OH")], 0.5, "no atom has a neighbor"),
        (NEED_LABELS, [labelled(chain("OH"), forces=np.ones((2, 3)))], 2, "--energy-key"),
        (NEED_LABELS, [labelled(chain("OH"), energy=1.0)], 2, "--forces-key"),
        (["mace"], [isolated("H"), chain("OH")], 2, r"IsolatedAtom frames.*\['O'\]"),
        (["mace"], [isolated("H"), labelled(chain("HH"), forces=np.ones((2, 3)))], 2, "but the isolated"),
        (["mace"], [isolated("H"), labelled(chain("HH"), energy=1.0)], 2, "but the isolated"),
        (["fairchem"], [chain(["No", "H"])], 2, r"ends at number 99.*\['No'\]"),
        (["allegro"], [chain("OH")], 2, "choose one of deepmd, mace"),
    ],
)
def test_an_impossible_export_says_why(trainers, data, cutoff, message):
    for trainer in trainers:
        with pytest.raises(DatasetError, match=message):
            exported(data, trainer, cutoff)


@pytest.mark.parametrize(
    ("trainers", "type_map", "message"),
    [
        (["mace", "sevennet", "fairchem"], ["OW", "H"], r"elements.*\['OW'\] are not$"),
        (["mace", "sevennet", "fairchem"], None, "--type-map"),
        (["nequip"], ["O_water", "H"], r"letters and digits.*\['O_water'\]"),
    ],
)
def test_type_names_that_a_trainer_cannot_take(trainers, type_map, message, tmp_path):
    system = write_system(tmp_path / "system", type_map=type_map)
    for trainer in trainers:
        with pytest.raises(DatasetError, match=message):
            exported(system, trainer, cutoff=4)
