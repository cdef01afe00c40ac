"""The scan, given a stand-in for DeePMD-kit's list of systems."""

import logging
import math
from types import SimpleNamespace

import numpy as np
import pytest

from rank0util.atoms import dataset_stats
from rank0util.integrations.deepmd_scan import Request, shared_extremes
from tests.atoms.samples import structures, write_system, write_xyz
from tests.launch import fork_ranks, values

TYPE_MAP = ["O", "H"]


def loaded(*folders):
    """What the scan uses of a DeepmdDataSystem."""

    def system(folder):
        types = np.loadtxt(folder / "type.raw", int, ndmin=1)
        arrays = {name: np.load(folder / "set.000" / f"{name}.npy") for name in ("coord", "box")}
        frames = len(arrays["coord"])
        return SimpleNamespace(
            nframes=frames,
            pbc=not (folder / "nopbc").exists(),
            dirs=["set.000"],
            get_natoms=lambda: len(types),
            _load_set=lambda name: {**arrays, "type": np.tile(types, (frames, 1))},
        )

    return SimpleNamespace(
        system_dirs=list(map(str, folders)), data_systems=list(map(system, folders)), get_type_map=list
    )


def extremes(*folders, cutoff=4.0, mixed_type=False, configured=()):
    request = Request(cutoff, len(TYPE_MAP), mixed_type, TYPE_MAP, list(map(str, configured)))
    return shared_extremes(loaded(*folders), request)


def figures(found):
    return found.most_neighbors, found.min_distance


def expected(folder, cutoff=4.0):
    (neighbors,) = dataset_stats(folder, cutoff, type_map=TYPE_MAP, cache=False).neighbors
    return list(neighbors.max_per_type.values()), neighbors.min_distance


@pytest.fixture
def system(tmp_path, caplog):
    caplog.set_level(logging.INFO, "rank0util")
    return write_system(tmp_path / "data" / "a")


def test_only_the_systems_in_use_count(system):
    write_system(system.parent / "b", seed=1, frames=50, types=[1] * 8)
    assert (
        figures(extremes(system, configured=[system.parent])) == expected(system) != expected(system.parent)
    )


def test_other_data_inside_a_system_does_not_count(system, caplog):
    before = expected(system)
    write_xyz(system / "md" / "run.xyz", structures(5))
    assert figures(extremes(system)) == before
    assert "without the cache" in caplog.text


def test_a_mixed_type_descriptor_gets_one_number(system):
    assert extremes(system, mixed_type=True).most_neighbors == [
        dataset_stats(system, 4).neighbors[0].max_total
    ]


@pytest.mark.parametrize("type_map", [None, TYPE_MAP])
def test_an_earlier_run_is_reused_with_or_without_a_type_map(type_map, tmp_path, caplog):
    caplog.set_level(logging.INFO, "rank0util")
    unnamed = write_system(tmp_path / "unnamed", type_map=None)
    dataset_stats(tmp_path, 4, type_map=type_map)
    assert figures(extremes(unnamed)) == expected(unnamed)
    assert "nothing was scanned" in caplog.text


@pytest.mark.parametrize("cutoff", [1e-6, 1.0])
def test_the_smallest_distance_is_found_beyond_the_cutoff(system, cutoff):
    assert figures(extremes(system, cutoff=cutoff)) == ([0, 0], expected(system)[1])


def test_a_lone_atom_has_no_smallest_distance(tmp_path):
    (write_system(tmp_path / "lone", types=[0]) / "nopbc").touch()
    assert figures(extremes(tmp_path / "lone")) == ([0, 0], math.inf)


def on_a_rank(rank, system):
    return figures(extremes(system))


def test_rank_0_scans_for_all(system):
    finished = fork_ranks(on_a_rank, 2, system)
    assert values(finished) == [expected(system)] * 2
    assert ["scanned" in process.output for process in finished] == [True, False]
