import itertools

import ase
import numpy as np
import pytest
import vesin
from ase.neighborlist import neighbor_list
from hypothesis import given, settings
from hypothesis import strategies as st
from packaging.version import Version

from rank0util.atoms.frames import FrameError, Frames
from rank0util.atoms.graphs.build import without_padding
from rank0util.atoms.graphs.edges import neighbor_lists
from rank0util.atoms.graphs.kernel import _FEW_ATOMS
from rank0util.atoms.graphs.layout import decoded, encoded
from tests.atoms.brute_force import CUTOFFS, hard_frames, neighbor_pairs, one_frame

BINNED = _FEW_ATOMS + 1


def graphs(frames, cutoff, threads=1):
    stored = encoded(frames, frames.types, neighbor_lists(frames, cutoff, threads))
    return [decoded(data, np.arange(3), np.float64, with_fixed=False) for data in stored]


def ordered(*columns):
    rows = np.column_stack([np.asarray(column, np.int64) for column in columns])
    return rows[np.lexsort(rows.T)].tolist()


def edges(graph):
    return ordered(*graph["edge_index"], graph["shifts"])


def by_vesin(positions, cell, pbc, cutoff):
    return ordered(*vesin.NeighborList(cutoff=cutoff, full_list=True).compute(positions, cell, pbc, "ijS"))


@st.composite
def awkward_cells(draw):
    """Thin, sheared or left-handed, with any open axes, and atoms outside. No distance ties with a cutoff."""
    rng = np.random.default_rng(draw(st.integers(0, 2**32)))
    atoms = draw(st.sampled_from([1, 2, 7, BINNED]))
    lengths = np.array(draw(st.tuples(*[st.sampled_from([1.1, 3.0, 7.0, 25.0])] * 3)))
    lengths[0] += 30 * (atoms == BINNED)  # Or they would have a million edges.
    cell = (np.eye(3) + rng.uniform(-0.3, 0.3, (3, 3))) * lengths[:, None] * draw(st.sampled_from([1, -1]))
    fractions = rng.random((atoms, 3))
    positions = (fractions + rng.integers(-1, 2, fractions.shape) * draw(st.sampled_from([0, 2, 200]))) @ cell
    if draw(st.booleans()):
        short, *_, long = np.argsort(lengths)
        cell[long] += 2 * cell[short]
    return positions, cell, np.array(draw(st.tuples(*[st.booleans()] * 3) | st.just((True,) * 3)))


@settings(max_examples=80)
@given(awkward_cells(), st.sampled_from([1.3, 4.1]))
def test_edges_equal_ases_and_vesins(structure, cutoff):
    positions, cell, pbc = structure
    (graph,) = graphs(one_frame(positions, cell, pbc), cutoff)
    if Version(vesin.__version__) >= Version("0.7"):  # Earlier ones crash on some of these cells.
        assert edges(graph) == by_vesin(positions, cell, pbc, cutoff)
    assert edges(graph) == ordered(
        *neighbor_list("ijS", ase.Atoms(None, positions, cell=cell, pbc=pbc), cutoff)
    )


@settings(max_examples=60)
@given(hard_frames(most=BINNED), CUTOFFS)
def test_ties_are_decided_as_the_statistics_decide_them(frames, cutoff):
    frames = without_padding(frames)
    found = []
    for frame, graph in enumerate(graphs(frames, cutoff)):
        (i, j), shifts, cell = graph["edge_index"], graph["shifts"], graph["cell"]
        assert (np.diff(i) >= 0).all()
        d = graph["positions"][j] - graph["positions"][i]
        d += (shifts[:, :1] * cell[0] + shifts[:, 1:2] * cell[1]) + shifts[:, 2:] * cell[2]
        d2, first = (d[:, 0] ** 2 + d[:, 1] ** 2) + d[:, 2] ** 2, frames.offsets[frame]
        found += zip(itertools.repeat(frame), first + i, first + j, d2)
    assert sorted(found) == sorted(neighbor_pairs(frames, cutoff))


@pytest.mark.parametrize(
    ("atoms", "side", "cutoff"),
    [(128, 12, 3), (129, 12, 3), (256, 15, 3), (33_000, 90, 2), (2, 1.5, 14), (300, 6, 6)],
)
def test_frames_that_need_wider_numbers_or_more_room(atoms, side, cutoff):
    positions, cell = np.random.default_rng(0).uniform(0, side, (atoms, 3)), np.eye(3) * side
    (graph,) = graphs(one_frame(positions, cell), cutoff)
    assert edges(graph) == by_vesin(positions, cell, True, cutoff)


def test_a_frame_without_edges_may_have_more_shifts_than_32_bits_count():
    cell = np.array([[5.0, 0, 0], [5e4, 5, 0], [5e4, 5e4, 5]])
    frames = one_frame([[0.1, 0.1, 0.1], [4.9, 4.9, 4.9], [2.5, 2.5, 2.5]], cell)
    (run,) = neighbor_lists(frames, 0.3)
    assert np.prod(2.0 * run.edges.bounds + 1) > 2**31
    assert edges(graphs(frames, 0.3)[0]) == []
    assert len(edges(graphs(frames, 0.4)[0])) == 2


def test_atoms_far_apart_in_open_space_need_no_more_memory():
    (graph,) = graphs(one_frame([[0, 0, 0], [1, 0, 0], [1e11, -1e11, 1e11]]), 2.0)
    assert edges(graph) == [[1, 0, 0, 0, 0], [0, 1, 0, 0, 0]]


@pytest.mark.parametrize("cells", [3, 300, 3_000_000])
def test_a_frame_of_unwrapped_atoms_after_a_wrapped_one(cells):
    rng, cell = np.random.default_rng(0), np.eye(3) * 4
    wrapped = rng.uniform(0, 4, (5, 3))
    moves = rng.integers(-cells, cells, (5, 3))
    frames = Frames(np.vstack([wrapped, wrapped + 4 * moves]), [0] * 10, [0, 5, 10], [cell] * 2, None, ["X"])
    first, second = graphs(frames, 3.0)
    i, j = second["edge_index"]
    assert edges(first) == ordered(i, j, second["shifts"] + moves[j] - moves[i])
    assert edges(first) == by_vesin(wrapped, cell, True, 3.0)


def test_a_shift_that_would_overflow_is_refused():
    with pytest.raises(FrameError, match="cells from the origin"):
        graphs(one_frame([[0, 0, 0], [1e11, 0, 0]], np.eye(3) * 4), 3.0)


def test_a_crowded_frame_is_refused_as_the_statistics_refuse_it():
    with pytest.raises(FrameError, match="more neighbors than the limit of 20,000"):
        graphs(one_frame(np.random.default_rng(0).random((20_002, 3))), 5.0)


def test_a_cell_in_nanometres_is_refused_before_its_edges_fill_the_memory():
    positions = np.random.default_rng(0).uniform(0, 3.4, (4000, 3))
    with pytest.raises(FrameError, match="share a unit"):
        graphs(one_frame(positions, np.eye(3) * 3.4), 12.0)
