"""`BalancedBatchSampler`: how full and even its batches are, how long it takes, and what two ranks gain."""

import os
import statistics
import time
from pathlib import Path
from unittest.mock import patch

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
    # Large tensors then go back to the system when they are freed, so the resident size is what is in use.
    with patch.dict(os.environ, MALLOC_MMAP_THRESHOLD_="65536", GLOO_SOCKET_IFNAME="lo"):
        torch.multiprocessing.spawn(_rank, (folder,), nprocs=2)


def _report(times: list[list[float]], peaks: list[float]) -> None:
    (fixed_time, our_time), (fixed_peak, our_peak) = map(statistics.median, times), peaks
    report("time a step", fixed_time / our_time, f"{our_time * 1e3:.0f} ms against {fixed_time * 1e3:.0f}")
    report("peak memory of a step", fixed_peak / our_peak, f"{our_peak:.0f} MiB against {fixed_peak:.0f}")


def _frames(count: int) -> tuple[np.ndarray, np.ndarray]:
    """Atoms and edges of crystals of many sizes and densities."""
    random = np.random.default_rng(0)
    atoms = random.lognormal(2.5, 0.8, count).clip(1, 150).astype(int)
    return atoms, (atoms * random.lognormal(3.9, 0.4, count).clip(10, 100)).astype(int)


def _rank(rank: int, folder: Path) -> None:
    torch.set_num_threads(1)
    dist.init_process_group("gloo", init_method=f"file://{folder}/store", rank=rank, world_size=2)
    atoms, edges = _frames(960)
    fixed = BatchSampler(DistributedSampler(range(len(edges))), FRAMES_A_BATCH, drop_last=False)
    balanced = BalancedBatchSampler(edges, FRAMES_A_BATCH * edges.mean() * 1.01)
    messages = nn.Sequential(nn.Linear(8, 64), nn.SiLU(), nn.Linear(64, 64), nn.SiLU(), nn.Linear(64, 64))
    model = nn.parallel.DistributedDataParallel(messages)

    def step(batch: list[int]) -> None:
        features = torch.zeros(atoms[batch].sum(), 64)
        centres = torch.arange(edges[batch].sum()) % len(features)
        features.index_add(0, centres, model(torch.ones(len(centres), 8))).square().mean().backward()

    step([0])
    times: list[list[float]] = [[], []]
    before, peaks = process_memory()["VmRSS"], torch.zeros(2)
    for _ in range(3):
        for side, sampler in enumerate([fixed, balanced]):
            Path("/proc/self/clear_refs").write_text("5")
            start = time.perf_counter()
            for batch in sampler:
                step(batch)
            times[side].append((time.perf_counter() - start) / len(fixed))
            peaks[side] = (process_memory()["VmHWM"] - before) / 2**20
    dist.all_reduce(peaks, dist.ReduceOp.MAX)
    if not rank:
        _report(times, peaks.tolist())
    dist.destroy_process_group()
