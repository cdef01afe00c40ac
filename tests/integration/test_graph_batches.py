"""`BatchExecutor` on PyTorch Geometric's own batches and layers."""

import pytest
import torch
from torch_geometric.data import Batch, Data, HeteroData
from torch_geometric.nn import GCNConv, global_add_pool

from rank0util import BatchExecutor

NODES = [3, 1, 5, 2, 4, 6, 2]


def ring(nodes):
    return torch.stack([torch.arange(nodes), torch.arange(nodes).roll(1)])


@pytest.fixture
def batch():
    torch.manual_seed(0)
    graphs = [Data(x=torch.rand(n, 3), edge_index=ring(n), y=torch.rand(1), name=f"ring{n}") for n in NODES]
    return Batch.from_data_list(graphs, follow_batch=["x"])


def energies(conv, part):
    return global_add_pool(conv(part.x, part.edge_index), part.batch).squeeze(-1)


def test_a_batch_is_split_by_graph_with_what_was_set_on_it(batch):
    conv = GCNConv(3, 1)
    batch.charge, batch.weight = torch.rand(sum(NODES)), torch.rand(len(NODES))

    def predict(part):
        assert isinstance(part, Batch) and part.num_nodes <= 8
        return energies(conv, part), part.charge, part.weight, part.x_batch.bincount(), part.name

    *joined, names = BatchExecutor(size=8).run(predict, batch, cost=lambda graph: graph.num_nodes)
    torch.testing.assert_close(
        joined, [energies(conv, batch), batch.charge, batch.weight, torch.tensor(NODES)]
    )
    assert names == batch.name


def test_edges_between_types_of_node_are_renumbered():
    graphs = [HeteroData() for _ in NODES]
    for graph, n in zip(graphs, NODES, strict=True):
        graph["atom"].x, graph["site"].x = torch.rand(n), torch.rand(n + 1)
        graph["atom", "on", "site"].edge_index = ring(n)
    batch = Batch.from_data_list(graphs)

    def products(part):
        atoms, sites = part["atom", "on", "site"].edge_index
        return part["atom"].x[atoms] * part["site"].x[sites]

    parts = list(BatchExecutor(size=3).map(products, batch))
    assert len(parts) >= 3
    assert torch.equal(torch.cat(parts), products(batch))


def test_a_step_that_runs_out_of_memory_has_the_whole_gradient(batch):
    conv = GCNConv(3, 1)

    def loss(model, part):
        return (energies(model, part) - part.y).square().mean()

    def limited(model, part):
        if part.num_graphs > 2:
            raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB.")
        return loss(model, part)

    expected = torch.autograd.grad(loss(conv, batch), list(conv.parameters()))
    BatchExecutor().accumulate(conv, limited, batch)
    torch.testing.assert_close([parameter.grad for parameter in conv.parameters()], list(expected))


@pytest.mark.parametrize(
    "change", [lambda edges: torch.cat([edges, edges.flip(0)], 1), lambda edges: edges[:, 1:], torch.fliplr]
)
def test_edges_that_were_changed_after_collation_are_refused(batch, change):
    batch.edge_index = change(batch.edge_index)
    with pytest.raises(ValueError, match="'edge_index', whose size or order was changed"):
        BatchExecutor(size=3).run(lambda part: part.y, batch)
