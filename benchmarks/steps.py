"""What `BatchExecutor.accumulate` and `SplitOnOom` cost over a plain training step."""

import logging
import os
import statistics
import time
import warnings
from itertools import chain, pairwise
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from measure import median_times, report
from torch import nn

from rank0util import BatchExecutor


def against_plain(folder: Path) -> None:
    print("A training step through accumulate, against loss.backward(); one thread a rank")
    threads = torch.get_num_threads()
    _compare("one process", _network(), most=1.05)
    _compare("split in four, and checked", _network(), size=64)
    torch.set_num_threads(threads)
    torch.multiprocessing.spawn(_rank, (folder,), nprocs=2)


def in_lightning(folder: Path) -> None:
    import lightning

    from rank0util.integrations.lightning import SplitOnOom

    class Module(lightning.LightningModule):
        def __init__(self) -> None:
            super().__init__()
            self.network, self.starts = _network(), []

        def on_train_batch_start(self, batch: Any, index: int) -> None:
            self.starts += [time.process_time()]

        def training_step(self, batch: Any, index: int) -> torch.Tensor:
            self.log("loss", loss := (self.network(batch[0]) - batch[1]).square().mean())
            return loss

        def configure_optimizers(self) -> Any:
            return torch.optim.Adam(self.parameters())

    def step_times(callbacks: list[Any]) -> list[float]:
        quiet = ["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"]
        trainer = lightning.Trainer(
            accelerator="cpu", max_epochs=1, callbacks=callbacks, **dict.fromkeys(quiet, False)
        )
        trainer.fit(module := Module(), torch.utils.data.DataLoader(data, batch_size=None))
        return [after - before for before, after in pairwise(module.starts[2:])]

    print("A Lightning step that fits, with SplitOnOom against without; CPU time on one thread")
    logging.disable(logging.INFO)
    threads, data = torch.get_num_threads(), [(torch.rand(256, 512), torch.rand(256, 512))] * 13
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        rounds = [(step_times([SplitOnOom()]), step_times([])) for _ in range(12)]
    torch.set_num_threads(threads)
    logging.disable(logging.NOTSET)
    ours, plain = (statistics.median(chain(*side)) for side in zip(*rounds, strict=True))
    report("one process", ours / plain, f"{ours * 1e3:.1f} ms against {plain * 1e3:.1f}", most=1.05)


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


def _compare(
    what: str, model: nn.Module, *, size: int | None = None, most: float | None = None, quiet: bool = False
) -> None:
    batch, executor = {"x": torch.rand(256, 512), "y": torch.rand(256, 512)}, BatchExecutor(size)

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
    our_time, plain_time = median_times(ours, plain, rounds=21 if size else 61)
    if not quiet:
        report(
            what, our_time / plain_time, f"{our_time * 1e3:.1f} ms against {plain_time * 1e3:.1f}", most=most
        )
