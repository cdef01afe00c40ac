"""Train a small graph potential on two ranks, from neighbor lists that are built once and shared.

python examples/make_dataset.py data
rank0util precompute -- examples/train_graphs.py data       # optional: the job then finds the graphs
torchrun --nproc-per-node 2 examples/train_graphs.py data
"""

import sys

import torch
import torch.distributed as dist
import torch.distributed.nn  # If the optimizer imports it later, it keeps the group, which can abort at exit.
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler

from rank0util.atoms import read_graphs

CUTOFF = 6.0
Graph = dict[str, Tensor]


def collate(graphs: list[Graph]) -> Graph:
    """One graph of all the frames. An edge's `offsets` is its shift as a vector."""
    firsts = torch.tensor([0, *(len(graph["types"]) for graph in graphs[:-1])]).cumsum(0)
    batch = {name: torch.cat([graph[name] for graph in graphs]) for name in ("positions", "types", "forces")}
    batch["edge_index"] = torch.cat([g["edge_index"] + n for g, n in zip(graphs, firsts, strict=True)], dim=1)
    batch["offsets"] = torch.cat([graph["shifts"] @ graph["cell"] for graph in graphs])
    return batch


class Potential(nn.Module):
    """Each atom's energy is a function of the sum of its neighbors' messages."""

    def __init__(self, types: int, width: int = 16) -> None:
        super().__init__()
        self.register_buffer("centres", torch.linspace(2.5, CUTOFF, width))
        self.radial, self.embedding = nn.Linear(width, width, bias=False), nn.Embedding(types, width)
        self.readout = nn.Sequential(nn.Linear(width, width), nn.SiLU(), nn.Linear(width, 1, bias=False))
        nn.init.ones_(self.embedding.weight)

    def forward(self, batch: Graph) -> Tensor:
        """The forces."""
        positions, (i, j) = batch["positions"].requires_grad_(), batch["edge_index"]
        lengths = (positions[j] - positions[i] + batch["offsets"]).norm(dim=1, keepdim=True)
        basis = torch.exp(-4 * (lengths - self.centres) ** 2) * (1 - lengths / CUTOFF) ** 2
        messages = self.radial(basis) * self.embedding(batch["types"][j])
        energy = self.readout(messages.new_zeros(len(positions), messages.shape[1]).index_add(0, i, messages))
        return -torch.autograd.grad(energy.sum(), positions, create_graph=True)[0]


def main(path: str) -> None:
    # Every rank calls this. They share the work, and then read the same files.
    graphs = read_graphs(path, CUTOFF, dtype=torch.float32, distributed=True)

    dist.init_process_group("gloo")
    print(
        f"rank {dist.get_rank()}: {len(graphs)} graphs, {graphs.num_edges.sum():,} edges\n",
        end="",
        flush=True,
    )
    torch.manual_seed(0)
    model = DistributedDataParallel(Potential(len(graphs.type_names)))
    optimizer = torch.optim.Adam(model.parameters(), lr=0.02)
    sampler = DistributedSampler(graphs)
    for epoch in range(3):
        sampler.set_epoch(epoch)
        errors = []
        for batch in DataLoader(graphs, batch_size=4, sampler=sampler, collate_fn=collate):
            loss = (model(batch) - batch["forces"]).square().mean() / batch["forces"].square().mean()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            errors.append(loss.detach().sqrt())
        if dist.get_rank() == 0:
            print(f"epoch {epoch}: force error {torch.stack(errors).mean():.3f} of the RMS force")
    del model  # It holds the group too.
    dist.destroy_process_group()


if __name__ == "__main__":
    main(sys.argv[1])
