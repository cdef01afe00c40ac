"""The launcher against a stock run, for each way in which an input file can choose its frames."""

import shutil

import dpdata
import h5py
import numpy as np
import pytest

from rank0util.atoms import dataset_stats
from tests.atoms.samples import structures, write_system, write_xyz
from tests.trainers.deepmd_inputs import SE_ATTEN, descriptor, input_for, multi_task, saved
from tests.trainers.environments import ask

HYBRID = {"type": "hybrid", "list": [descriptor(rcut=3.0), descriptor(SE_ATTEN, rcut=5.0, sel="auto:1.5")]}
REUSED = {
    "folder": input_for("data"),
    "list": input_for(["data/sparse", "data/dense"]),
    "listed_twice": input_for(["data/sparse", "data/sparse/"]),
    "pattern": input_for("data", rglob_patterns=["sp*"]),
    "size_filter": input_for("data", batch_size="filter:6"),
    "other_type_order": input_for("data", type_map=["C", "H", "N", "O"]),
    "no_type_map": input_for("data", type_map=None),
    "mixed_type": input_for("data", descriptor(SE_ATTEN)),
    "sel_too_small": input_for("data", descriptor(sel=[1, 1])),
    "unnamed": input_for("unnamed", type_map=["H", "O"]),
    "hdf5": input_for("data.hdf5"),
}
SCANNED = {
    "hybrid": input_for("data", HYBRID),
    "multi_task": multi_task(one=input_for("data/sparse"), two=input_for("data/dense", descriptor(SE_ATTEN))),
    "named_and_unnamed": input_for(["data/sparse", "unnamed"], type_map=["H", "O"]),
    "numbers_as_names": input_for(["digits", "unnamed"], type_map=["1", "0"]),
    "mixed_type_format": input_for("mixed", type_map=["H", "C", "O"]),
    "hdf5_group": input_for("data.hdf5#/sparse"),
    "link_that_it_does_not_follow": input_for("linking"),
    "closest_beyond_the_cutoff": input_for("data/sparse", descriptor(rcut=1.0, sel=[2, 2])),
    "no_neighbor_at_all": input_for("lonely", descriptor(sel=[2, 2])),
}
UNCACHED = {
    "stray_file": input_for("stray"),
    "nested_system_left_out": input_for("nested", rglob_patterns=["outer"]),
    "two_energy_keys": input_for("two_keys"),
    "lmdb": input_for("small.lmdb", descriptor(SE_ATTEN)),
    "lmdb_that_it_samples": input_for("large.lmdb", type_map=["H", "O"]),
}
CASES = {**REUSED, **SCANNED, **UNCACHED}
SPECIAL = {name: input_for(name) for name in ("overlap", "unwrapped", "padded")}


def write_data(root):
    """Systems that differ enough for the wrong choice of frames to show in `sel` or the distance."""
    sparse = write_system(root / "data" / "sparse")
    dense = write_system(root / "data" / "dense", seed=1, types=(0, 1, 1, 1, 1, 1, 1, 1))
    for name in ("coord", "box"):
        np.save(dense / "set.000" / f"{name}.npy", 0.6 * np.load(dense / "set.000" / f"{name}.npy"))
    write_system(root / "unnamed", seed=2, type_map=None, types=(0, 1, 1, 1, 1, 1, 1))
    write_system(root / "digits", seed=3, type_map=["0", "1"], types=(0, 1, 1))
    (write_system(root / "lonely", types=(0,)) / "nopbc").touch()
    np.save(write_system(root / "overlap") / "set.000" / "coord.npy", np.ones((4, 18)))
    unwrapped = write_system(root / "unwrapped", frames=1, types=(0, 1))
    np.save(unwrapped / "set.000" / "coord.npy", [[0.0, 0, 0, 31, 0, 0]])
    padded = write_system(root / "padded", frames=1, types=(0, 0, 0))
    np.save(padded / "set.000" / "coord.npy", [[0.0, 0, 0, 1, 0, 0, 0.1, 0, 0]])
    np.save(padded / "set.000" / "real_atom_types.npy", [[0, 1, -1]])

    for copy in ("stray", "two_keys", "linking/real", "nested/outer"):
        shutil.copytree(sparse, root / copy)
    write_xyz(root / "stray" / "md" / "other.xyz", structures(5))
    shutil.copy(sparse / "set.000" / "energy.npy", root / "two_keys" / "set.000" / "REF_energy.npy")
    shutil.copytree(dense, root / "elsewhere" / "dense")
    (root / "linking" / "link").symlink_to(root / "elsewhere")
    shutil.copytree(dense, root / "nested" / "outer" / "inner")

    for folder in (sparse, dense):
        dpdata.LabeledSystem(folder, "deepmd/npy").to("deepmd/hdf5", f"{root}/{folder.name}.hdf5")
    join_hdf5(root / "data.hdf5", [root / "sparse.hdf5", root / "dense.hdf5"])
    dpdata.LabeledSystem(dense, "deepmd/npy").to("deepmd/npy/mixed", root / "mixed")
    dpdata.LabeledSystem(dense, "deepmd/npy").to("deepmd/lmdb", str(root / "small.lmdb"))
    large = write_system(root / "large", frames=6000, seed=5)
    dpdata.LabeledSystem(large, "deepmd/npy").to("deepmd/lmdb", str(root / "large.lmdb"))


def join_hdf5(path, files):
    with h5py.File(path, "w") as joined:
        for file in files:
            with h5py.File(file) as part:
                part.copy("/", joined, file.stem)


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    folder = tmp_path_factory.mktemp("inputs")
    write_data(folder)
    return folder


@pytest.fixture(scope="module")
def runs(root):
    """The outcomes of every case, stock and ours."""
    files = [saved(config, root / f"{name}.json") for name, config in {**CASES, **SPECIAL}.items()]
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("RANK0UTIL_CACHE_DIR", str(root / "cache"))
        dataset_stats(root / "data", 4)
        dataset_stats(root / "data.hdf5", 4)
        dataset_stats(root / "unnamed", 4, type_map=["H", "O"])
        return [ask("deepmd", "deepmd_statistics.py", side, *files, cwd=root) for side in ("stock", "ours")]


@pytest.mark.parametrize("case", CASES)
def test_sel_and_the_smallest_distance_equal_a_stock_run(runs, case):
    stock, ours = (outcomes[case] for outcomes in runs)
    assert (stock.get("error"), ours.get("error")) == (None, None)
    assert ours["model"] == stock["model"]
    assert ours["min_nbor_dist"] == pytest.approx(stock["min_nbor_dist"], rel=1e-12)
    for remark in ("is not enough", "Atoms with no neighbors"):
        assert (remark in ours["log"]) == (remark in stock["log"])


@pytest.mark.parametrize("case", REUSED)
def test_an_earlier_stats_run_is_reused(runs, case):
    assert "nothing was scanned" in runs[1][case]["log"]


@pytest.mark.parametrize("case", SCANNED)
def test_other_systems_go_through_the_cache(runs, case):
    assert "neighbor statistics of" in runs[1][case]["log"]
    assert "without the cache" not in runs[1][case]["log"]


def test_the_sample_of_a_large_lmdb_lacks_its_closest_pair(runs, root):
    """So that case can tell the sample from the whole."""
    closest = dataset_stats(root / "large.lmdb", 4).neighbors[0].min_distance
    assert closest < runs[1]["lmdb_that_it_samples"]["min_nbor_dist"][0] - 1e-6


def test_overlapping_atoms_are_its_usual_error(runs):
    stock, ours = (outcomes["overlap"]["error"] for outcomes in runs)
    assert stock.startswith("RuntimeError: Some atoms are overlapping in overlap")
    assert ours.startswith("RuntimeError: Some atoms are overlapping in overlap, frame 0")


@pytest.mark.parametrize(("case", "stock_distance"), [("unwrapped", 5.0), ("padded", 0.1)])
def test_where_a_stock_run_is_wrong_the_launcher_is_right(runs, case, stock_distance):
    assert [outcomes[case]["min_nbor_dist"][0] for outcomes in runs] == pytest.approx([stock_distance, 1.0])
