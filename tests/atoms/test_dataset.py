"""What a report holds, against direct numpy arithmetic."""

import json

import ase
import numpy as np
import pytest
from ase.constraints import FixAtoms
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from rank0util import DatasetError
from rank0util.atoms import Frames, dataset_stats, read_frames
from rank0util.atoms.labels.fit import _order
from rank0util.atoms.labels.outliers import median_and_spread
from rank0util.atoms.readers import chunks
from tests.atoms.brute_force import expected_stats
from tests.atoms.samples import REFERENCE, content, labelled, structures, write_system, write_xyz
from tests.atoms.test_format_1 import holds


def test_every_figure_equals_direct_arithmetic(tmp_path):
    frames = structures(30)
    path = write_xyz(tmp_path / "train.xyz", frames)
    report = dataset_stats(path, [4.0, 2.5])
    counts = np.array([[atoms.symbols.count(name) for name in "HCO"] for atoms in frames])
    energies, sizes = np.array([atoms.get_potential_energy() for atoms in frames]), counts.sum(axis=1)
    forces = np.concatenate([atoms.get_forces() for atoms in frames])
    symbols = np.concatenate([atoms.get_chemical_symbols() for atoms in frames])
    reference = np.linalg.lstsq(counts, energies, rcond=None)[0]
    residual = (energies - counts @ reference) / sizes

    assert (report.frames, report.atoms, report.types) == (30, sizes.sum(), ["H", "C", "O"])
    assert report.energy.per_atom_mean == pytest.approx(np.mean(energies / sizes), rel=1e-13)
    assert report.energy.per_atom_std == pytest.approx(np.std(energies / sizes, ddof=report.energy.ddof))
    assert list(report.energy.reference.values()) == pytest.approx(reference, rel=1e-11)
    assert (report.energy.rank, report.energy.undetermined) == (3, [])
    assert report.energy.residual_mean == pytest.approx(residual.mean(), abs=1e-10)
    assert report.energy.residual_rms == pytest.approx(np.sqrt(np.mean(residual**2)))
    assert report.forces.rms == pytest.approx(np.sqrt(np.mean(forces**2)), rel=1e-14)
    for name, rms in report.forces.rms_per_type.items():
        assert rms == pytest.approx(np.sqrt(np.mean(forces[symbols == name] ** 2)), rel=1e-14)
    assert (report.problems, report.outliers, report.unlabelled, report.notes) == ([], [], [], [])

    (chunk,) = read_frames(path)
    for neighbors, cutoff in zip(report.to_dict()["neighbors"], [4.0, 2.5], strict=True):
        expected = expected_stats(chunk, cutoff)
        expected["closest"]["file"] = str(path)
        assert {key: neighbors[key] for key in expected} == expected


@settings(max_examples=15)
@given(st.permutations(range(4)), st.integers(1, 200))
def test_chunk_size_and_file_order_change_no_bit(tmp_path_factory, order, chunk_atoms):
    folder = tmp_path_factory.mktemp("data")
    paths = [write_xyz(folder / f"{k}.xyz", structures(7, seed=k)) for k in range(3)]
    paths.append(write_system(folder / "system"))
    whole = dataset_stats(paths, 4.0, cache=False)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(chunks, "CHUNK_ATOMS", chunk_atoms)
        assert dataset_stats([paths[k] for k in order], 4.0, cache=False) == whole


def test_atoms_and_frames_in_memory_give_the_numbers_of_the_file(tmp_path, cache_dir):
    frames = structures(10)
    path = write_xyz(tmp_path / "a.xyz", frames)
    expected = dataset_stats(path, 4.0, cache=False).to_dict()
    expected["neighbors"][0]["closest"]["file"] = None
    for data in (frames, iter(frames), read_frames(path), next(read_frames(path))):
        found = dataset_stats(data, 4.0, type_map=expected["types"]).to_dict()
        for label in "energy", "forces":
            found[label]["key"] = label  # Frames have no keys.
        assert found == expected
    assert not list(cache_dir.iterdir())


def test_the_fit_says_what_the_compositions_cannot_determine():
    def molecule(formula, energy):
        atoms = ase.Atoms(formula)
        atoms.positions[:, 0] = np.arange(len(atoms))
        return labelled(atoms, energy=energy)

    energy = dataset_stats([molecule("OH2", -5.0), molecule("O2H4", -10.0), molecule("C2", -8.0)], 3).energy
    assert (energy.rank, energy.undetermined) == (2, ["H", "O"])
    assert energy.reference == pytest.approx({"H": -2, "C": -4, "O": -1})


def test_the_fit_holds_for_more_compositions_than_one_block():
    rng = np.random.default_rng(0)
    types, names = rng.integers(0, 30, (6000, 5)), [f"T{k}" for k in range(30)]
    energies = (-10.0 * types).sum(axis=1) + rng.normal(0, 0.1, 6000)
    positions = np.tile(np.arange(15.0).reshape(5, 3), (6000, 1))
    frames = Frames(positions, types.ravel(), np.arange(6001) * 5, None, None, names, energies=energies)
    expected = np.linalg.lstsq(np.eye(30)[types].sum(axis=1), energies, rcond=None)[0]
    reference = dataset_stats(frames, 1.0).energy.reference
    assert [reference[name] for name in names] == pytest.approx(expected, abs=1e-9)


def test_isolated_and_fixed_atoms_are_told_apart():
    frames = structures(12)
    forces = np.concatenate([atoms.get_forces() for atoms in frames])
    free = np.concatenate([atoms.get_forces()[2:] for atoms in frames] + [np.zeros((3, 3))])
    excess = [(a.get_potential_energy() - sum(REFERENCE[s] + 1 for s in a.symbols)) / len(a) for a in frames]
    for atoms in frames:
        atoms.set_constraint(FixAtoms([0, 1]))
    for name, energy in REFERENCE.items():
        alone = ase.Atoms(name, info={"config_type": "IsolatedAtom"})
        frames.append(labelled(alone, energy=energy + 1, forces=np.zeros((1, 3))))
    report = dataset_stats(frames, 4.0)
    assert report.energy.isolated.reference == {name: energy + 1 for name, energy in REFERENCE.items()}
    assert report.energy.isolated.residual_mean == pytest.approx(np.mean(excess))
    assert report.forces.rms_nonisolated == pytest.approx(np.sqrt(np.mean(forces**2)))
    assert report.forces.rms_free == pytest.approx(np.sqrt(np.mean(free**2)))
    assert report.outliers == []


def test_problems_outliers_and_missing_labels_are_located(tmp_path):
    frames = structures(40)
    frames[3].positions[2] = frames[3].positions[0] + [6.1, 0, 0]
    frames[5].calc.results["energy"] = np.nan
    frames[6].calc.results["forces"][1, 2] = np.inf
    frames[20].calc.results["energy"] = 0.0
    frames[21].calc.results["energy"] += 10
    frames[22].calc.results["forces"][0] = [0, 300, 400]
    for index in (30, 31, 32, 39):
        del frames[index].calc.results["energy"]
    write_xyz(tmp_path / "a.xyz", structures(5, seed=1))
    file = str(write_xyz(tmp_path / "b.xyz", frames))
    report = dataset_stats(tmp_path, 4.0)

    assert [(p.kind, p.file, p.frame, p.atoms) for p in report.problems] == [
        ("overlap", file, 3, [0, 2]),
        ("non_finite_energy", file, 5, []),
        ("non_finite_force", file, 6, [1]),
    ]
    assert report.problems[0].value == report.neighbors[0].min_distance == pytest.approx(0.1)
    assert [(o.kind, o.file, o.frame) for o in report.outliers] == [
        ("energy", file, 20),
        ("energy", file, 21),
        ("force", file, 22),
    ]
    assert [(u.label, u.file, u.first, u.last) for u in report.unlabelled] == [
        ("energy", file, 30, 32),
        ("energy", file, 39, 39),
    ]
    assert (report.energy.frames, report.energy.missing, report.forces.frames) == (40, 4, 44)
    json.dumps(report.to_dict(), allow_nan=False)


def test_all_problems_are_counted_though_not_all_are_listed():
    frames = Frames(np.zeros((3000, 3)), [0] * 3000, np.arange(1501) * 2, None, None, ["H"])
    report = dataset_stats(frames, 1.0)
    assert (report.problem_count, [p.frame for p in report.problems]) == (1500, list(range(1000)))


def test_without_labels_the_sections_are_null_and_a_note_lists_likely_keys(tmp_path):
    atoms = ase.Atoms("H2", [[0, 0, 0], [1, 0, 0]], info={"dft_energy": -1.0})
    path = write_xyz(tmp_path / "a.xyz", [atoms])
    report = dataset_stats(path, 2.0)
    assert (report.energy, report.forces) == (None, None)
    assert "dft_energy" in report.notes[0]
    assert dataset_stats(path, 2.0, energy_key="dft_energy").energy.per_atom_mean == -0.5
    with pytest.raises(DatasetError, match=r"no frame has the energy key 'DFT_energy'.*dft_energy"):
        dataset_stats(path, 2.0, energy_key="DFT_energy")


def test_a_type_map_orders_adds_and_names_types(tmp_path):
    named = write_system(tmp_path / "named", type_map=["O", "H", "Xe"])
    plain = dataset_stats(named, 4.0)
    mapped = dataset_stats(named, 4.0, type_map=["No", "H", "O"])
    assert (plain.types, mapped.types, mapped.cached) == (["O", "H"], ["No", "H", "O"], True)
    assert mapped.neighbors[0].max_per_type == {"No": 0, **plain.neighbors[0].max_per_type}
    assert mapped.energy.undetermined == ["No", "H", "O"]
    with pytest.raises(DatasetError, match=r"\['H'\], which the type map \['O'\] lacks"):
        dataset_stats(named, 4.0, type_map=["O"])

    numbered = write_system(tmp_path / "numbered", type_map=None)
    assert dataset_stats(numbered, 4.0).atoms_per_type == {"0": 8, "1": 16}
    assert dataset_stats(numbered, 4.0, type_map=["O", "H"]).atoms_per_type == {"O": 8, "H": 16}
    assert dataset_stats(numbered, 4.0, type_map=["H", "O"]).atoms_per_type == {"H": 8, "O": 16}


def test_a_bad_frame_is_named_by_its_file_and_number(tmp_path):
    frames = structures(5)
    frames[3].positions[1, 0] = np.nan
    write_xyz(tmp_path / "a.xyz", structures(2))
    write_xyz(tmp_path / "b.xyz", frames)
    with pytest.raises(DatasetError, match=r"b\.xyz, frame 3: atom 1 has a non-finite coordinate"):
        dataset_stats(tmp_path, 4.0)


@pytest.mark.parametrize(
    ("choice", "chosen"),
    [
        (slice(2, 11, 3), [2, 5, 8]),
        (":-7", [0, 1, 2, 3, 4]),
        ("::-5", [1, 6, 11]),
        ([9, 0, 4], [0, 4, 9]),
        (range(6, 12), [6, 7, 8, 9, 10, 11]),
    ],
)
def test_a_selection_counts_through_all_files(tmp_path, choice, chosen):
    frames = structures(12)
    paths = [write_xyz(tmp_path / "a.xyz", frames[:6]), write_xyz(tmp_path / "b.xyz", frames[6:])]
    dataset_stats(paths, 4.0)
    report, expected = (
        dataset_stats(paths, 4.0, frames=choice),
        dataset_stats([frames[k] for k in chosen], 4.0),
    )
    assert (report.frames, report.energy, report.forces) == (len(chosen), expected.energy, expected.forces)
    closest = chosen[expected.neighbors[0].closest.frame]
    assert (report.neighbors[0].closest.file, report.neighbors[0].closest.frame) == (
        str(paths[closest // 6]),
        closest % 6,
    )


def test_an_index_file_is_read_as_people_save_it_and_tracked_by_content(tmp_path):
    frames = structures(8)
    path, text = write_xyz(tmp_path / "a.xyz", frames), tmp_path / "train.txt"
    expected = content(dataset_stats(path, 4.0, frames=[1, 3, 4], cache=False))
    np.save(tmp_path / "train.npy", [4, 1, 3])
    assert content(dataset_stats(path, 4.0, frames=tmp_path / "train.npy")) == expected
    for spelling in ("\ufeff# train\r\n1\r\n3\r\n\r\n4", "[1, 3, 4]", "1.0e+00 3.0e+00 4.0e+00\n"):
        text.write_text(spelling)
        assert content(dataset_stats(path, 4.0, frames=text)) == expected
    text.write_text("1 3")
    assert (
        dataset_stats(path, 4.0, frames=text).frames
        == dataset_stats(iter(frames), 4.0, frames=text).frames
        == 2
    )
    (tmp_path / "train.npy").write_bytes(b"PK\3\4")
    with pytest.raises(DatasetError, match=r"train\.npy is not an npy file"):
        dataset_stats(path, 4.0, frames=tmp_path / "train.npy")
    text.write_text("1\n2.5")
    with pytest.raises(DatasetError, match=r"train\.txt, line 2: '2\.5'"):
        dataset_stats(path, 4.0, frames=text)


@pytest.mark.parametrize(
    ("choice", "message"),
    [
        ([0, 3], "frame 3 is selected, but the frames are numbered 0 to 2"),
        ([-1], "numbered from 0"),
        ([1, 1], "more than once"),
        ([True, False, True], "whole numbers"),
        ([], "no frame index"),
        ("5:9", "none of the 3 frames"),
        ("::0", "not valid"),
        ("nowhere.txt", "neither a file of frame indices nor a slice"),
    ],
)
def test_a_bad_selection_is_refused(tmp_path, choice, message):
    frames = structures(3)
    for data in (frames, write_xyz(tmp_path / "a.xyz", frames)):
        with pytest.raises(DatasetError, match=message):
            dataset_stats(data, 4.0, frames=choice)


def test_named_types_beside_numbered_ones_need_a_type_map(tmp_path):
    write_system(tmp_path / "data/named")
    (write_system(tmp_path / "data/numbered") / "type_map.raw").unlink()
    with pytest.raises(DatasetError, match=r"only numbers.*--type-map"):
        dataset_stats(tmp_path / "data", 4.0)
    assert not dataset_stats(tmp_path / "data", 4.0, type_map=["O", "H"]).notes


def test_blocks_of_frames_give_the_report_of_one_block(tmp_path, monkeypatch):
    frames = structures(90)
    frames[70].calc.results["energy"] += 100
    for atoms in frames[5:40]:
        atoms.calc = None
    path = write_xyz(tmp_path / "a.xyz", frames)
    whole = content(dataset_stats(path, 4, cache=False))
    monkeypatch.setattr("rank0util.atoms.finalize.BLOCK_FRAMES", 16)
    in_blocks = content(dataset_stats(path, 4, cache=False))
    assert holds(in_blocks, whole) and [item["frame"] for item in whole["outliers"]] == [70]
    monkeypatch.setattr("rank0util.atoms.scan.shards.SHARD_BYTES", 3000)
    for threads in 1, 3:
        assert content(dataset_stats(path, 4, threads=threads, cache=False)) == in_blocks


@given(st.lists(st.tuples(st.integers(-3, 9), st.integers(0, 2), st.booleans()), max_size=60))
def test_frames_are_ordered_as_by_lexsort(rows):
    keys = np.array(rows, float).reshape(-1, 3).T
    assert _order(*keys).tolist() == np.lexsort(keys[::-1]).tolist()


@given(st.lists(st.floats(-1e6, 1e6), min_size=1, max_size=60).map(np.array))
def test_the_median_and_the_spread_equal_numpys(values):
    spread = np.quantile(abs(values - np.median(values)), 0.8, method="lower") / 1.28
    assert median_and_spread(values.copy()) == (np.median(values), spread)


@given(st.integers(0, 10**6), st.integers(1, 7), st.integers(1, 7), st.sampled_from([1.0, 1e6]))
def test_the_fit_equals_numpys_least_squares(seed, kinds, formulas, scale):
    rng = np.random.default_rng(seed)
    counts = rng.integers(0, 3, (12, formulas)) @ rng.integers(0, 4, (formulas, kinds))
    counts = counts[counts.any(axis=1)][:, counts.any(axis=0)]
    assume(counts.size)
    energies = counts @ rng.normal(-scale, scale, counts.shape[1]) + rng.normal(size=len(counts))
    types = np.concatenate([np.repeat(np.arange(len(row)), row) for row in counts])
    positions, offsets = np.arange(len(types))[:, None] * [2, 0, 0], [0, *np.cumsum(counts.sum(axis=1))]
    frames = Frames(
        positions,
        types,
        offsets,
        None,
        None,
        ["a", "b", "c", "d", "e", "f", "g"][: counts.shape[1]],
        energies=energies,
    )
    fit = dataset_stats(frames, 1).energy
    reference, _, rank, _ = np.linalg.lstsq(counts, energies, rcond=1e-11)
    assert (list(fit.reference.values()), fit.rank) == (
        pytest.approx(reference, rel=1e-10, abs=1e-10 * scale),
        rank,
    )


def test_a_file_whose_parts_use_different_keys_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr("rank0util.atoms.scan.shards.SHARD_BYTES", 400)
    frame = "1\nProperties=species:S:1:pos:R:3 {}=1\nH 0 0 0\n"
    for first in range(8, 20):
        (tmp_path / "a.xyz").write_text(frame.format("energy") * first + frame.format("REF_energy") * 30)
        with pytest.raises(DatasetError, match="could be the energy"):
            dataset_stats(tmp_path / "a.xyz", 3)


@pytest.mark.parametrize("device", ["cpu", "cpu:0"])
def test_a_crowd_of_coincident_atoms_is_refused(device):
    frames = Frames(np.zeros((200_002, 3)), np.zeros(200_002, int), [0, 2, 200_002], None, None, ["H"])
    with pytest.raises(DatasetError, match="frame 1: an atom has more neighbors than the limit"):
        dataset_stats(frames, 5.0, device=device)
