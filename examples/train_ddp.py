"""Train a tiny pair potential with DistributedDataParallel, sized and scaled by the dataset's statistics.

python examples/make_dataset.py data
rank0util precompute -- examples/train_ddp.py data       # optional: the job then finds the result
torchrun --nproc-per-node 2 examples/train_ddp.py data
"""

import sys

import torch
import torch.distributed as dist
import torch.distributed.nn  # If the optimizer imports it later, it keeps the group, which can abort at exit.
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from rank0util.atoms import DatasetStats, dataset_stats, read_frames

CUTOFF = 6.0


class PairPotential(nn.Module):
    def __init__(self, stats: DatasetStats) -> None:
        super().__init__()
        assert stats.energy and stats.forces
        neighbors = stats.neighbors[0]
        self.sel = neighbors.max_total  # a neighbor list of this length drops nobody
        self.scale = stats.forces.rms / neighbors.mean
        self.register_buffer("centres", torch.linspace(neighbors.min_distance, CUTOFF, 16))
        self.register_buffer(
            "reference", torch.tensor([stats.energy.reference[name] for name in stats.types])
        )
        self.pair = nn.Sequential(nn.Linear(16, 16), nn.SiLU(), nn.Linear(16, 4))

    def forward(self, positions: Tensor, types: Tensor, box: Tensor) -> tuple[Tensor, Tensor]:
        """Energies and forces of frames in rectangular boxes that are at least two cutoffs wide."""
        positions = positions.clone().requires_grad_()
        steps = positions[:, :, None] - positions[:, None]
        steps = steps - box[:, None, None] * torch.round(steps / box[:, None, None])
        nearest = (steps**2).sum(-1).topk(self.sel + 1, largest=False).values[..., 1:].sqrt()
        fade = (1 - nearest / CUTOFF).clamp(min=0) ** 2
        pairs = self.pair(torch.exp(-4 * (nearest[..., None] - self.centres) ** 2)).mean(-1) * fade
        energy = self.reference[types].sum(1) + 20 * self.scale * pairs.sum((1, 2))
        return energy, -torch.autograd.grad(energy.sum(), positions, create_graph=True)[0]


def load(path: str, stats: DatasetStats) -> list[Tensor]:
    """Positions, types, boxes, energies and forces, a frame a row. The frames must be of one size."""
    columns = []
    for chunk in read_frames(path):
        types = torch.tensor([stats.types.index(name) for name in chunk.type_names])[chunk.types]
        positions, forces = (
            torch.tensor(a).float().view(len(chunk), -1, 3) for a in (chunk.positions, chunk.forces)
        )
        boxes = torch.tensor(chunk.cells).float().diagonal(dim1=1, dim2=2)
        columns.append(
            (positions, types.view(len(chunk), -1), boxes, torch.tensor(chunk.energies).float(), forces)
        )
    return [torch.cat(column) for column in zip(*columns, strict=True)]


def main(path: str) -> None:
    # Every rank calls this, and no process group exists yet. At most one of them scans the data.
    stats = dataset_stats(path, cutoff=CUTOFF)

    dist.init_process_group("gloo")
    rank, size = dist.get_rank(), dist.get_world_size()
    origin = "found in the cache" if stats.cached else "computed by rank 0"
    print(f"rank {rank}: statistics {origin}, sel = {stats.neighbors[0].max_total}\n", end="", flush=True)

    torch.manual_seed(0)
    model = DistributedDataParallel(PairPotential(stats))
    optimizer = torch.optim.Adam(model.parameters(), lr=0.02)
    data = load(path, stats)
    for step in range(61):
        batch = torch.randperm(stats.frames)[: 4 * size][rank::size]
        positions, types, boxes, energies, forces = (column[batch] for column in data)
        predicted_energies, predicted_forces = model(positions, types, boxes)
        force_error = (predicted_forces - forces).square().mean()
        energy_error = ((predicted_energies - energies) / types.shape[1]).square().mean()
        optimizer.zero_grad()
        ((force_error + 0.1 * energy_error) / stats.forces.rms**2).backward()
        optimizer.step()
        if rank == 0 and step % 20 == 0:
            print(f"step {step:2}: force error {force_error.sqrt() / stats.forces.rms:.3f} of the RMS force")
    del model  # It holds the group too.
    dist.destroy_process_group()


if __name__ == "__main__":
    main(sys.argv[1])
