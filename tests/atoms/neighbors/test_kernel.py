import itertools
import tracemalloc

import numpy as np
import pytest
import vesin
from hypothesis import given, settings

from rank0util import DatasetError, Rank0Error
from rank0util.atoms import Frames, neighbor_stats
from rank0util.atoms.neighbors import Engine
from tests.atoms.brute_force import CUTOFFS, expected_stats, hard_frames, neighbor_pairs, one_frame
from tests.atoms.neighbors.engines import awkward_frame, by_torch, plain

CUBE = np.eye(3) * 10


@settings(max_examples=200)
@given(hard_frames(), CUTOFFS)
def test_equals_a_brute_force_count_to_the_bit(frames, cutoff):
    expected, found = expected_stats(frames, cutoff), neighbor_stats(frames, cutoff).to_dict()
    assert {key: found[key] for key in expected} == expected


@given(hard_frames())
def test_each_frame_has_its_edges_and_smallest_distance_at_each_cutoff(frames):
    pairs = list(neighbor_pairs(frames, 3.0))
    for cutoff, counts in zip((2.0, 3.0), Engine("cpu", 1).count_each(frames, (2.0, 3.0)), strict=True):
        each = [
            [d2 for f, _, _, d2 in pairs if f == frame and d2 < cutoff**2] for frame in range(len(frames))
        ]
        assert counts.frame_edges.tolist() == list(map(len, each))
        assert counts.frame_d2.tolist() == [min(found, default=np.inf) for found in each]


def vesin_histogram(frames, cutoff):
    totals = []
    for frame, (first, last) in enumerate(itertools.pairwise(frames.offsets)):
        search = vesin.NeighborList(cutoff=cutoff, full_list=True)
        (centres,) = search.compute(frames.positions[first:last], frames.cells[frame], frames.pbc[frame], "i")
        totals.append(np.bincount(centres.astype(int), minlength=last - first))
    return np.bincount(np.concatenate(totals)).tolist()


@pytest.mark.parametrize("pbc", list(itertools.product([True, False], repeat=3)))
def test_a_large_skewed_frame_equals_vesin_on_any_number_of_threads(pbc):
    rng = np.random.default_rng(1)
    cell = np.array([[60, 0, 0], [25, 45, 0], [-20, 30, 50]]) @ np.linalg.qr(rng.normal(size=(3, 3)))[0]
    frames = one_frame(
        rng.uniform(-0.1, 1.1, (9000, 3)) @ cell, cell, pbc, rng.integers(0, 2, 9000), ["A", "B"]
    )
    alone = neighbor_stats(frames, 5.0, threads=1)
    assert alone.histogram == vesin_histogram(frames, 5.0)
    assert neighbor_stats(frames, 5.0, threads=2) == neighbor_stats(frames, 5.0, threads=4) == alone


@pytest.mark.parametrize("seed", range(12))
def test_binned_frames_of_awkward_shapes_equal_the_torch_engine(seed):
    frames = awkward_frame(np.random.default_rng(seed))
    wanted = by_torch(frames, 4.0, "cpu")
    for threads in (1, 3):
        assert plain(Engine("cpu", threads).count(frames, 4.0)) == wanted


def test_frames_of_very_different_sizes_are_shared_between_threads():
    rng = np.random.default_rng(2)
    sizes = [*[50] * 60, 12000, 0, *[7] * 300, 5000]
    cells = np.array([np.eye(3) * np.cbrt(15 * size + 20) for size in sizes])
    positions = np.concatenate(
        [rng.random((size, 3)) @ cell for size, cell in zip(sizes, cells, strict=True)]
    )
    frames = Frames(
        positions, rng.integers(0, 3, sum(sizes)), np.cumsum([0, *sizes]), cells, None, list("ABC")
    )
    alone = neighbor_stats(frames, 4.0, threads=1)
    assert sum(alone.histogram) == sum(sizes)
    assert all(neighbor_stats(frames, 4.0, threads=threads) == alone for threads in (2, 3, 7))


def test_the_first_bad_frame_is_named():
    positions = np.random.default_rng(6).uniform(0, 20, (9000, 3))
    positions[[8003, 8500], 1] = np.nan
    frames = Frames(positions, np.zeros(9000, int), np.arange(0, 9001, 100), None, None, ["A"])
    with pytest.raises(DatasetError, match="frame 80: atom 3 "):
        neighbor_stats(frames, 4.0, threads=3)


def test_slabs_of_a_perfect_crystal_neither_lose_nor_repeat_a_plane():
    frames = one_frame(np.indices((21, 21, 21)).reshape(3, -1).T * 3.0, np.eye(3) * 63)
    for threads in (1, 2, 4):
        # The six neighbors at exactly 6.0 do not count.
        assert neighbor_stats(frames, 6.0, threads=threads).histogram == [0] * 26 + [21**3]


@pytest.mark.parametrize(
    ("frames", "distance", "most"),
    [
        (one_frame([[0, 0, 0], [31, 0, 0]], CUBE), 1.0, 1),
        (one_frame([[0, 0, 0]], [[3, 0, 0], [8.9, 0.9, 0], [0, 0, 9]]), 0.905539, 38),
        (one_frame([[0, 0, 0], [0.1, 0, 0], [2, 0, 0], [np.nan, 0, 0]], types=[0, -1, 0, -1]), 2.0, 1),
        (one_frame([[0, 0, 0]], (1 - np.eye(3)) * 1.8), 2.545584, 78),
        (one_frame([[0, 0, 0], [1.5, 0, 0]], np.eye(3), pbc=False), 1.5, 1),
        (one_frame([[0, 0, 0]], [[0, 0, 0], [0, 0, 0], [1.5, 0, 2]], pbc=[False, False, True]), 2.5, 4),
        (one_frame([[0, 0, 0]], [[4, 0, 0], [0, 4, 0], [1, 1, 0]], pbc=[True, True, False]), 4.0, 8),
        (one_frame([[0, 0, 0]], [[4, 0, 0], [4e6, 4, 0], [-8e3, 4e3, 4]]), 4.0, 18),
        (one_frame([[1, 1, 1], [1, 1, 1]]), 0.0, 1),
    ],
    ids=["unwrapped", "skewed", "padding", "fcc", "dummy cell", "wire", "slab", "very skewed", "coincident"],
)
def test_cases_that_are_easy_to_get_wrong(frames, distance, most):
    stats = neighbor_stats(frames, 6.0)
    assert (stats.min_distance, stats.max_total) == (pytest.approx(distance, abs=1e-6), most)


def test_the_last_bit_decides_at_the_cutoff():
    assert neighbor_stats(one_frame([[0, 0, 0], [6.0, 0, 0]]), 6.0).max_total == 0
    assert neighbor_stats(one_frame([[0, 0, 0], [np.nextafter(6.0, 0), 0, 0]]), 6.0).max_total == 1


@pytest.mark.parametrize("cell", [None, np.eye(3) * 1e7])
def test_memory_follows_the_atoms_and_not_the_empty_volume(cell):
    cluster = np.random.default_rng(3).integers(0, 2**15, (2000, 3)) / 2**10
    alone = neighbor_stats(one_frame(cluster), 5.0)
    tracemalloc.start()
    apart = neighbor_stats(one_frame(np.concatenate([cluster, cluster + 1e5, cluster - 3e6]), cell), 5.0)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert apart.histogram == [3 * atoms for atoms in alone.histogram]
    assert peak < 8 << 20


def test_scratch_and_histograms_grow_when_a_frame_needs_more():
    corner = np.random.default_rng(4).uniform(-1, 1, (1500, 3))
    assert neighbor_stats(one_frame(corner, np.eye(3) * 100), 6.0).histogram == [0] * 1499 + [1500]
    pair_then_crowd = np.concatenate([[[0, 0, 0], [0.1, 0, 0]], corner / 100])
    frames = Frames(pair_then_crowd, np.zeros(1502, int), [0, 2, 1502], None, None, ["A"])
    assert Engine("cpu", 1).count(frames, 6.0).overlaps[:, 0].tolist() == list(range(1502))


def test_any_unit_of_length_works():
    points = np.random.default_rng(5).random((40, 3))
    histograms = [
        neighbor_stats(one_frame(points * u, np.eye(3) * u), 0.6 * u).histogram for u in (1e-9, 1, 1e9)
    ]
    assert histograms[0] == histograms[1] == histograms[2]


def test_a_far_atom_in_one_frame_does_not_count_against_anothers_skewed_cell():
    cells = [CUBE, [[3, 0, 0], [3e5, 3, 0], [0, 0, 3]]]
    frames = Frames([[9e11, 0, 0], [0, 0, 0]], [0, 0], [0, 1, 2], cells, None, ["X"])
    assert neighbor_stats(frames, 3.5).max_total == 6


def test_no_frames_and_no_atoms_give_empty_statistics():
    for frames in (Frames([], [], [0], None, None, []), one_frame([[0, 0, 0]], types=[-1])):
        stats = neighbor_stats(frames, 6.0)
        assert (stats.max_total, stats.mean, stats.min_distance) == (0, None, None)


def test_truncated_is_the_share_of_atoms_with_more_neighbors():
    chain = one_frame([[0, 0, 0], [1, 0, 0], [2, 0, 0], [3, 0, 0]], types=[0, 1, 0, 0], names=["O", "H"])
    stats = neighbor_stats(chain, 1.5)
    assert [stats.truncated(sel) for sel in (0, 1, 2)] == [1, 0.5, 0]
    assert (stats.truncated(0, "H"), stats.truncated(1, "O")) == (0.5, 0.25)


@pytest.mark.parametrize(
    ("frames", "cutoff", "message"),
    [
        (one_frame([[0, 0, 0], [0, np.nan, 0]]), 6, "frame 0: atom 1 has a non-finite coordinate"),
        (one_frame([[0, 0, 1e30]]), 6, "atom 0 has a coordinate beyond"),
        (one_frame([[0, 0, 0]], np.diag([5, 5, 0])), 6, "frame 0: the cell .* is degenerate"),
        (one_frame([[0, 0, 0]], [[1, 2, 3], [2, 4, 6], [0, 0, 0]], [True, True, False]), 6, "degenerate"),
        (one_frame([[0, 0, 0]], np.diag([5, np.inf, 5])), 6, "degenerate"),
        (one_frame([[0, 0, 0]], np.eye(3) * 1e-3), 6, "periodic images, past the limit"),
        (
            one_frame([[0, 0, 0], [9e11, 0, 0]], [[3, 0, 0], [3e4, 3, 0], [0, 0, 3]]),
            4,
            "rounding errors span",
        ),
        (one_frame([[0, 0, 0]], CUBE), 1e6, "periodic images, past the limit"),
        *[
            (one_frame([[0, 0, 0]]), cutoff, "cutoff must be")
            for cutoff in (0, -1, np.nan, np.inf, "6", None)
        ],
    ],
)
def test_bad_geometry_is_refused(frames, cutoff, message):
    with pytest.raises(DatasetError, match=message):
        neighbor_stats(frames, cutoff)


def test_bad_threads_and_devices_are_refused():
    with pytest.raises(Rank0Error, match="threads"):
        neighbor_stats(one_frame([[0, 0, 0]]), 6, threads=0)
    with pytest.raises(Rank0Error, match="no index"):
        neighbor_stats(one_frame([[0, 0, 0]]), 6, device="cuda")
