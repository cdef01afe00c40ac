"""What `BatchExecutor.accumulate` costs over a plain training step, where everything fits."""

import os
from pathlib import Path

import torch
import torch.distributed as dist
from measure import median_times, report
from torch import nn

from rank0util import BatchExecutor


def against_plain(folder: Path) -> None:
    print("A training step through accumulate, against loss.backward(); one thread a rank")
    threads = torch.get_num_threads()
    _compare("one process", _network(), most=1.05)
    torch.set_num_threads(threads)
    torch.multiprocessing.spawn(_rank, (folder,), nprocs=2)


def _network() -> nn.Module:
    torch.set_num_threads(1)
    torch.manual_seed(0)
    return nn.Sequential(*(layer for _ in range(6) for layer in (nn.Linear(512, 512), nn.SiLU())))


def _rank(rank: int, folder: Path) -> None:
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", init_method=f"file://{folder}/store", rank=rank, world_size=2)
    _compare(
        "two DDP ranks, Gloo on loopback", nn.parallel.DistributedDataParallel(_network()), quiet=rank > 0
    )
    dist.destroy_process_group()


def _compare(what: str, model: nn.Module, *, most: float | None = None, quiet: bool = False) -> None:
    batch, executor = {"x": torch.rand(256, 512), "y": torch.rand(256, 512)}, BatchExecutor()

    def loss_fn(model: nn.Module, part: dict[str, torch.Tensor]) -> torch.Tensor:
        return (model(part["x"]) - part["y"]).square().mean()

    def plain() -> list[torch.Tensor | None]:
        model.zero_grad()
        loss_fn(model, batch).backward()
        return [parameter.grad for parameter in model.parameters()]

    def ours() -> list[torch.Tensor | None]:
        model.zero_grad()
        executor.accumulate(model, loss_fn, batch)
        return [parameter.grad for parameter in model.parameters()]

    torch.testing.assert_close(ours(), plain())
    our_time, plain_time = median_times(ours, plain, rounds=61)
    if not quiet:
        report(
            what, our_time / plain_time, f"{our_time * 1e3:.1f} ms against {plain_time * 1e3:.1f}", most=most
        )
