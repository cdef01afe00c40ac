"""DDP training in which one rank is short of memory: torchrun --nproc-per-node 2 examples/accumulate_ddp.py

It runs on the CPU of a Linux machine. A limit on rank 1's address space stands for a GPU that is nearly full.
"""

import resource

import psutil
import torch
import torch.distributed as dist
import torch.distributed.nn  # If the optimizer imports it later, it keeps the group, which can abort at exit.
from torch import nn

from rank0util import BatchExecutor


def force_loss(model: nn.Module, part: dict[str, torch.Tensor]) -> torch.Tensor:
    positions = part["positions"].requires_grad_()
    (gradient,) = torch.autograd.grad(model(positions).sum(), positions, create_graph=True)
    return (-gradient - part["forces"]).square().mean()


def springs(frames: int) -> dict[str, torch.Tensor]:
    positions = torch.randn(frames, 64, 3)
    return {"positions": positions, "forces": -positions}


dist.init_process_group("gloo")
rank = dist.get_rank()
torch.manual_seed(rank)
model = nn.parallel.DistributedDataParallel(nn.Sequential(nn.Linear(3, 256), nn.SiLU(), nn.Linear(256, 1)))
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
executor = BatchExecutor()

for step, frames in enumerate([8, 8, 512, 512]):
    if step == 2 and rank == 1:
        limit = psutil.Process().memory_info().vms + 150 * 2**20
        resource.setrlimit(resource.RLIMIT_AS, (limit, resource.RLIM_INFINITY))
    optimizer.zero_grad()
    loss = executor.accumulate(model, force_loss, springs(frames))
    optimizer.step()
    print(f"rank {rank}, step {step}: loss {loss:.3f}, at most {min(frames, executor.size)} frames at once")

print(f"rank {rank}: sum of weights {sum(weight.sum().item() for weight in model.parameters()):.6f}")
del model  # It holds the group too.
dist.destroy_process_group()
