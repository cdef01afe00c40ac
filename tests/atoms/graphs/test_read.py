import pickle

import ase
import ase.io
import numpy as np
import pytest
import torch
from ase.constraints import FixAtoms

from rank0util import BalancedBatchSampler, DatasetError, SharedDataset, on_rank0
from rank0util.atoms import Frames, dataset_stats, read_graphs
from rank0util.atoms.graphs import build
from rank0util.atoms.scan import shards
from tests.atoms.readers.samples import skip_without_constraints
from tests.atoms.samples import labelled, structures, write_system, write_xyz
from tests.codec.values import plain
from tests.launch import fork_ranks, values


def symbols(graphs):
    return [[graphs.type_names[kind] for kind in graph["types"]] for graph in graphs]


@pytest.fixture
def data(tmp_path):
    return write_xyz(tmp_path / "train.xyz", structures(12))


def test_a_graph_holds_the_frame_its_labels_and_its_edges(data):
    graphs, frames = read_graphs(data, 3.0), ase.io.read(data, ":")
    assert isinstance(graphs, SharedDataset) and graphs.type_names == ["H", "C", "O"]
    assert symbols(graphs) == [atoms.get_chemical_symbols() for atoms in frames]
    assert graphs.num_atoms.tolist() == list(map(len, frames))
    for graph, atoms, edges in zip(graphs, frames, graphs.num_edges, strict=True):
        assert set(graph) == {"positions", "types", "cell", "pbc", "edge_index", "shifts", "energy", "forces"}
        assert graph["positions"].tolist() == atoms.positions.tolist() and graph["pbc"].all()
        assert graph["energy"].item() == atoms.get_potential_energy()
        assert graph["forces"].tolist() == atoms.get_forces().tolist()
        (i, j), positions = graph["edge_index"], graph["positions"]
        lengths = (positions[j] - positions[i] + graph["shifts"] @ graph["cell"]).norm(dim=1)
        assert len(lengths) == edges and ((lengths > 1) & (lengths < 3)).all()


def test_the_numbers_of_edges_serve_as_a_samplers_costs(data):
    graphs = read_graphs(data, 3.0)
    most = 2 * int(graphs.num_edges.max())
    sampler = BalancedBatchSampler(graphs.num_edges, max_cost=most)
    batches = list(torch.utils.data.DataLoader(graphs, batch_sampler=sampler, collate_fn=list))
    edges = [sum(len(graph["shifts"]) for graph in batch) for batch in batches]
    assert sum(map(len, batches)) == 12 and sum(edges) == graphs.num_edges.sum() and max(edges) <= most


def test_a_frame_has_only_its_own_labels_but_all_have_the_fixed_atoms(tmp_path):
    slab, bare = structures(1)[0], ase.Atoms("H")
    slab.set_constraint(FixAtoms([1]))
    labelled(slab, energy=1.0, stress=np.arange(6.0))
    first, second = read_graphs(skip_without_constraints(write_xyz(tmp_path / "a.xyz", [slab, bare])), 3.0)
    assert first["stress"].tolist() == slab.get_stress(voigt=False).tolist() and "forces" not in first
    assert first["fixed"].nonzero().tolist() == [[1]] and second["fixed"].tolist() == [False]
    assert not {"energy", "stress"} & set(second) and second["edge_index"].shape == (2, 0)


def test_the_order_of_types_and_the_dtype_build_nothing_again(data, caplog):
    graphs = read_graphs(data, 3.0)
    caplog.clear()
    other = read_graphs(data, 3.0, type_map=["O", "N", "C", "H"], dtype=torch.float32)
    assert "cache hit" in caplog.text and symbols(other) == symbols(graphs)
    assert {tensor.dtype for tensor in other[0].values()} == {torch.float32, torch.int64, torch.bool}
    with pytest.raises(DatasetError, match=r"\['C'\], which the type map"):
        read_graphs(data, 3.0, type_map=["O", "H"])


def test_files_with_different_types_are_numbered_alike_and_built_alone(tmp_path, caplog):
    write_system(tmp_path / "a", type_map=("O", "H", "Unused"))
    write_xyz(tmp_path / "b.xyz", [ase.Atoms("Au")])
    paths = [tmp_path / "a", tmp_path / "b.xyz"]
    graphs = read_graphs(paths, 3.0)
    assert graphs.type_names == dataset_stats(paths, 3.0).types == ["O", "H", "Au"]
    assert symbols(graphs) == [list("OHHOHH")] * 4 + [["Au"]]
    write_xyz(tmp_path / "b.xyz", [ase.Atoms("Cu")] * 2)
    assert symbols(read_graphs(paths, 3.0))[3:] == [list("OHHOHH"), ["Cu"], ["Cu"]]
    assert "computing 1 of 2 shards" in caplog.text


def test_chosen_frames_objects_and_threads_give_the_same_graphs(data, monkeypatch):
    whole = plain(list(read_graphs(data, 3.0)))[1]
    assert plain(list(read_graphs(data, 3.0, frames="2:9:3")))[1] == whole[2:9:3]
    assert plain(list(read_graphs(ase.io.read(data, ":"), 3.0)))[1] == whole
    monkeypatch.setattr("rank0util.atoms.graphs.edges._RUN_ATOMS", 10)
    assert plain(list(read_graphs(data, 3.0, threads=2, cache=False)))[1] == whole


def test_padding_is_left_out():
    frames = Frames([[0, 0, 0], [0, 0, 0], [1, 0, 0]], [0, -1, 0], [0, 3], None, None, ["H"])
    (graph,) = read_graphs(frames, 2.0)
    assert graph["edge_index"].tolist() == [[0, 1], [1, 0]] and len(graph["positions"]) == 2


def test_a_faulty_frame_is_named_and_nothing_is_left(tmp_path, cache_dir):
    write_xyz(tmp_path / "a.xyz", [*structures(2), ase.Atoms("H", cell=[1, 0, 1], pbc=True)])
    with pytest.raises(DatasetError, match=r"a\.xyz.*(frame 2|line)"):
        read_graphs(tmp_path / "a.xyz", 3.0)
    assert not [*cache_dir.glob("*.r0items"), *cache_dir.glob("*.r0build")]


def test_the_pickle_holds_no_array_for_each_frame():
    count = 2000
    graphs = read_graphs(Frames(np.zeros((count, 3)), [0] * count, range(count + 1), None, None, ["H"]), 1.0)
    assert graphs.num_atoms.sum() == count and len(pickled := pickle.dumps(graphs)) < 2000
    assert pickle.loads(pickled).num_edges.tolist() == [0] * count


@on_rank0
def first_types(graphs):
    return graphs[0]["types"].tolist()


def test_graphs_as_an_argument_count_by_what_they_give(data):
    for names in (["H", "C", "O"], ["O", "C", "H"]):
        graphs = read_graphs(data, 3.0, type_map=names)
        assert first_types(graphs) == graphs[0]["types"].tolist()


def read_on_a_rank(rank, path):
    shards.SHARD_BYTES, build._BYTES_WORTH_A_WORKER = 2000, 1 << 30
    graphs = read_graphs(None if rank else path, 3.0, distributed=True)
    return [{name: tensor.tolist() for name, tensor in graph.items()} for graph in graphs]


def test_ranks_share_the_parts_of_one_file(data, cache_dir):
    alone = [
        {name: tensor.tolist() for name, tensor in g.items()} for g in read_graphs(data, 3.0, cache=False)
    ]
    assert values(fork_ranks(read_on_a_rank, 2, data)) == [alone] * 2
    assert len(list(cache_dir.glob("*.r0items"))) > 3


def test_real_files_have_the_frames_and_edges_of_their_statistics(real_data):
    folder, compared = real_data / "datasets", 0
    for path in filter(lambda path: path.is_dir(), sorted(folder.iterdir())):
        try:
            stats = dataset_stats(path, 5.0)
        except DatasetError:
            continue
        graphs, histogram = read_graphs(path, 5.0), stats.neighbors[0].histogram
        assert (len(graphs), graphs.type_names) == (stats.frames, stats.types), path
        centres = [np.bincount(graph["edge_index"][0], minlength=len(graph["types"])) for graph in graphs]
        assert np.bincount(np.concatenate(centres)).tolist() == histogram, path
        compared += 1
    assert compared > 15


def test_a_key_that_no_frame_has_is_refused(data):
    with pytest.raises(DatasetError, match="energy key 'REF_enrgy'"):
        read_graphs(data, 3.0, energy_key="REF_enrgy")
