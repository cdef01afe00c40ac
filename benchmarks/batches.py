"""`BalancedBatchSampler`: how full and even its batches are, how long it takes, and what two ranks gain."""

import os
import statistics
import time
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
from measure import median_times, report
from torch import nn
from torch.utils.data import BatchSampler, DistributedSampler

from rank0util import BalancedBatchSampler
from rank0util.base.limits import process_memory

FRAMES_A_BATCH = 16


def packing(folder: Path) -> None:
    print("BalancedBatchSampler on 8 ranks, with 16 frames a batch on average")
    atoms, edges = _frames(20_000)
    for name, costs in {"edges": edges, "atoms": atoms, "frames": np.ones(len(edges))}.items():
        limit = FRAMES_A_BATCH * costs.mean()
        samplers = [BalancedBatchSampler(costs, limit, num_replicas=8, rank=rank) for rank in range(8)]
        loads = np.array([[edges[batch].sum() for batch in sampler] for sampler in samplers])
        idle = 100 * (1 - loads.mean(0).sum() / loads.max(0).sum())
        full = f"batches {costs.sum() / loads.size / limit:.1%} full"
        report(f"percent idle, packed by {name}", idle, full, most=1 if name == "edges" else None)

    edges = _frames(10**7)[1]
    ours = BalancedBatchSampler(edges, FRAMES_A_BATCH * edges.mean(), num_replicas=8, rank=0)
    stock = DistributedSampler(range(len(edges)), 8, 0)

    def epoch(sampler: BalancedBatchSampler | DistributedSampler) -> None:
        sampler.set_epoch(sampler.epoch + 1)
        for _ in sampler:
            pass

    our_time, stock_time = median_times(lambda: epoch(ours), lambda: epoch(stock), rounds=3)
    detail = f"{our_time:.2f} s against DistributedSampler's {stock_time:.2f}"
    report("an epoch of 10 million items", our_time / stock_time, detail, most=5)


def two_ranks(folder: Path) -> None:
    print("A message-passing network on two DDP ranks: batches of 16 frames, over batches of as many edges")
    results = []
    for balanced in (False, True):
        torch.multiprocessing.spawn(_rank, (folder, balanced), nprocs=2)
        results.append([float(word) for word in (folder / "result").read_text().split()])
    (fixed_time, fixed_peak), (our_time, our_peak) = results
    report("time a step", fixed_time / our_time, f"{our_time * 1e3:.0f} ms against {fixed_time * 1e3:.0f}")
    report("peak memory of a step", fixed_peak / our_peak, f"{our_peak:.0f} MiB against {fixed_peak:.0f}")


def _frames(count: int) -> tuple[np.ndarray, np.ndarray]:
    """Atoms and edges of crystals of many sizes and densities."""
    random = np.random.default_rng(0)
    atoms = random.lognormal(2.5, 0.8, count).clip(1, 150).astype(int)
    return atoms, (atoms * random.lognormal(3.9, 0.4, count).clip(10, 100)).astype(int)


def _rank(rank: int, folder: Path, balanced: bool) -> None:
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    dist.init_process_group("gloo", init_method=f"file://{folder}/store{balanced}", rank=rank, world_size=2)
    atoms, edges = _frames(1600)
    fixed = BatchSampler(DistributedSampler(range(len(edges))), FRAMES_A_BATCH, drop_last=False)
    sampler = BalancedBatchSampler(edges, FRAMES_A_BATCH * edges.mean() * 1.01) if balanced else fixed
    messages = nn.Sequential(
        nn.Linear(8, 128), nn.SiLU(), nn.Linear(128, 128), nn.SiLU(), nn.Linear(128, 128)
    )
    model = nn.parallel.DistributedDataParallel(messages)

    def step(batch: list[int]) -> None:
        features = torch.zeros(atoms[batch].sum(), 128)
        centres = torch.arange(edges[batch].sum()) % len(features)
        features.index_add(0, centres, model(torch.ones(len(centres), 8))).square().mean().backward()

    step([0])
    before, times = process_memory()["VmRSS"], []
    for _ in range(3):
        start = time.perf_counter()
        for batch in sampler:
            step(batch)
        times.append((time.perf_counter() - start) / len(fixed))
    peak = torch.tensor(process_memory()["VmHWM"] - before)
    dist.all_reduce(peak, dist.ReduceOp.MAX)
    if not rank:
        (folder / "result").write_text(f"{statistics.median(times)} {peak.item() / 2**20}")
    dist.destroy_process_group()
