"""`--per-frame`, `--clean-frames`, and what else the report says of single frames."""

import csv
import json

import ase
import numpy as np
import pytest
from ase.data import chemical_symbols
from ase.neighborlist import neighbor_list

from rank0util.atoms import dataset_stats, plot
from rank0util.cli import main
from tests.atoms.samples import content, labelled, structures, write_xyz


@pytest.fixture
def frames(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    made = structures(30)
    made[3].positions[1] = made[3].positions[0] + [0.1, 0, 0]
    made[14].calc.results["energy"] += 500
    made[14].calc.results["forces"][2] = 4000
    made[20].calc.results["energy"] = np.nan
    for atoms in made:
        atoms.calc.atoms = atoms.copy()
    write_xyz(tmp_path / "a.xyz", made[:12])
    write_xyz(tmp_path / "=b.xyz", made[12:])
    return made


def stats(*words):
    assert main(["stats", "a.xyz", "=b.xyz", "--cutoff", *words]) == 0


def rows_of(path):
    with open(path, newline="") as file:
        return list(csv.DictReader(file))


def test_each_frames_figures_equal_direct_arithmetic(frames):
    report = dataset_stats(["a.xyz", "=b.xyz"], 4)
    stats("4", "--per-frame", "f.csv")
    rows = rows_of("f.csv")
    assert [(row["file"], int(row["frame"])) for row in rows] == [
        *(("a.xyz", frame) for frame in range(12)),
        *(("./=b.xyz", frame) for frame in range(18)),
    ]
    for index, (row, atoms) in enumerate(zip(rows, frames, strict=True)):
        distances, results = neighbor_list("d", atoms, 4.0), atoms.calc.results
        residual = (results["energy"] - sum(map(report.energy.reference.get, atoms.symbols))) / len(atoms)
        assert [int(row[name]) for name in ("index", "atoms", "edges")] == [index, len(atoms), len(distances)]
        assert [
            float(row[name] or "nan") for name in ("min_distance", "energy_residual", "max_force")
        ] == pytest.approx(
            [distances.min(), residual, np.linalg.norm(results["forces"], axis=1).max()], nan_ok=True
        )
    assert {int(row["index"]): row["problems"] for row in rows if row["problems"]} == {
        3: "overlap",
        14: "energy_outlier force_outlier",
        20: "non_finite_energy",
    }
    assert report.max_frame_atoms == max(map(len, frames))
    assert report.neighbors[0].max_frame_edges == max(int(row["edges"]) for row in rows)


def test_npz_holds_the_same_and_replaces_only_its_own_kind(frames, capsys):
    stats("3", "4", "--per-frame", "f.csv")
    for _ in range(2):
        stats("3", "4", "--per-frame", "f.npz")
    rows = rows_of("f.csv")
    with np.load("f.npz") as columns:
        assert list(columns) == list(rows[0])
        assert (columns["edges_3"] < columns["edges"]).any() and (
            columns["edges_4"] == columns["edges"]
        ).all()
        for name, column in columns.items():
            assert [str(value).replace("nan", "") for value in column.tolist()] == [row[name] for row in rows]
    np.savez("data.npz", R=np.ones(3))
    for path, words in ("data.npz", "holds data"), ("f.txt", ".csv or .npz"):
        assert main(["stats", "a.xyz", "--cutoff", "3", "--per-frame", path]) == 1
        assert words in capsys.readouterr().err


@pytest.mark.parametrize("path", ["clean.txt", "clean.npy"])
def test_clean_frames_keep_the_datasets_numbers_and_can_be_selected(frames, path):
    stats("4", "--frames", "2:", "--clean-frames", path)
    listed = np.load(path) if path.endswith("npy") else np.loadtxt(path, int)
    assert listed.tolist() == [index for index in range(2, 30) if index not in (3, 14, 20)]
    report = dataset_stats(["a.xyz", "=b.xyz"], 4, frames=path)
    assert (report.frames, report.problem_count, report.outlier_count) == (25, 0, 0)


def test_some_of_an_earlier_scans_cutoffs_are_a_hit(frames):
    stats("1.5", "4", "5")
    for cutoffs in [4], [5, 1.5], [1.5]:
        report = dataset_stats(["a.xyz", "=b.xyz"], cutoffs)
        assert report.cached and content(report) == content(
            dataset_stats(["a.xyz", "=b.xyz"], cutoffs, cache=False)
        )
    assert not dataset_stats(["a.xyz", "=b.xyz"], [4, 4.5]).cached
    stats("1.5", "--per-frame", "found.csv")
    stats("1.5", "--per-frame", "scanned.csv", "--no-cache")
    assert rows_of("found.csv") == rows_of("scanned.csv")


def test_stress_virial_and_label_keys_are_reported(tmp_path, capsys):
    header = (
        '1\nLattice="3 0 0 0 3 0 0 0 3" Properties=species:S:1:pos:R:3 energy=1 dft_energy=2 {}\nH 0 0 0\n'
    )
    labels = ['stress="1 0 0 0 2 0 0 0 2"', 'stress="nan 0 0 0 0 0 0 0 0"', 'virial="6 0 0 0 0 0 0 0 0"']
    (tmp_path / "a.xyz").write_text("".join(map(header.format, labels)))
    assert (
        main(["stats", str(tmp_path / "a.xyz"), "--cutoff", "4", "--output", str(tmp_path / "r.json")]) == 0
    )
    report = json.loads((tmp_path / "r.json").read_text())
    assert report["stress"] == {"frames": 1, "missing": 1, "rms": 1.0}
    assert report["virial"] == {"frames": 1, "missing": 2, "rms": 2.0}
    assert [(item["kind"], item["frame"]) for item in report["problems"]] == [("non_finite_stress", 1)]
    assert (report["energy"]["key"], report["energy"]["rival_keys"]) == ("energy", ["dft_energy"])
    assert "Energy read from the key energy; not from dft_energy" in capsys.readouterr().out


def eighty_elements():
    rng, made = np.random.default_rng(0), structures(600)
    for atoms in made:
        atoms.numbers = rng.choice(np.arange(1, 81), 4)[np.arange(len(atoms)) % 4]
        energy = -0.1 * atoms.numbers.sum() + len(atoms) * rng.normal(0, 0.02)
        labelled(atoms, energy=energy, forces=rng.normal(size=(len(atoms), 3)))
    collapsed = ase.Atoms("H2", [[0, 0, 0], [0.3, 0, 0]], cell=[0.6] * 3, pbc=True)
    return [*made, labelled(collapsed, energy=1e30, forces=np.full((2, 3), 1e20))]


def test_eighty_elements_and_a_wild_frame_stay_readable(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    write_xyz(tmp_path / "a.xyz", eighty_elements())
    assert main(["stats", "a.xyz", "--cutoff", "3", "4", "5"]) == 0
    lines = capsys.readouterr().out.splitlines()
    assert max(map(len, lines)) <= 110 and len(lines) < 130
    assert set(chemical_symbols[1:81]) <= {line.split()[0] for line in lines if line}
    report = dataset_stats("a.xyz", 5)
    assert [(item.kind, item.frame) for item in report.outliers] == [("energy", 600), ("force", 600)]
    totals, _, distances, energies, forces, _ = plot.draw(report).axes
    assert totals.get_xlim()[1] < 100 and forces.get_xlim()[1] < 100 and np.ptp(energies.get_xlim()) < 1
    assert distances.get_xticklabels()[0].get_fontsize() >= 8
