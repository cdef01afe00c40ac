"""`SharedDataset` and `read_graphs`: memory, opening, reading, a miss, and the neighbor lists."""

import json
import os
import pickle
import statistics
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import torch
import vesin
import workloads
from datasets import write_extxyz
from measure import in_page_cache, median_times, report, require_equal, run_process
from peer import each_frame
from trainers import FRAMES, _python, _run
from workloads import CUTOFF

from rank0util import on_rank0
from rank0util.atoms import read_frames, read_graphs

HERE = Path(__file__).parent
LOOPBACK = ["GLOO_SOCKET_IFNAME=lo", "OMP_NUM_THREADS=1"]


def _torchrun(python: object, ranks: int) -> list[object]:
    place = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    return [*LOOPBACK, python, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}", *place]


def copies_in_memory(folder: Path) -> None:
    print("Copies in memory of 1 GiB of items, on 4 ranks with 2 workers each, at the end of an epoch")
    found = {}
    for side in ("tiny", "list", "ours"):
        command = [*_torchrun(sys.executable, 4), HERE / "dataset_epoch.py", side]
        output = run_process("env", f"RANK0UTIL_CACHE_DIR={folder / side}", *command).output
        found[side] = json.loads(output.splitlines()[-1])
    require_equal("the sum of the items", [found[side]["total"] for side in ("list", "ours")])
    plain, ours = ((found[side]["bytes"] - found["tiny"]["bytes"]) / 2**30 for side in ("list", "ours"))
    report("copies", ours, f"against {plain:.2f} of a plain list", most=1.15)


def numbers(count: int) -> Iterator[dict[str, int]]:
    return ({"number": number} for number in range(count))


def ten_tensors(count: int) -> Iterator[dict[str, torch.Tensor]]:
    generator = torch.Generator().manual_seed(0)
    for _ in range(count):
        yield {f"field_{number}": torch.rand(30, 3, generator=generator) for number in range(10)}


def open_and_read(folder: Path) -> None:
    print("A generator's dataset")
    decorate = on_rank0(cache=folder)
    cached = decorate(numbers)
    require_equal("the last item", [cached(10**6)[-1], {"number": 10**6 - 1}])
    cached(10)
    large, small = median_times(lambda: cached(10**6)[-1], lambda: cached(10)[-1])
    detail = f"{1e3 * large:.1f} against {1e3 * small:.1f} ms"
    report("seconds more to open a million than ten", large - small, detail, most=1)

    dataset, pickles = decorate(ten_tensors)(500), list(map(pickle.dumps, ten_tensors(500)))
    require_equal("an item", [item["field_9"].tolist() for item in (dataset[-1], pickle.loads(pickles[-1]))])
    ours, theirs = median_times(lambda: all(dataset), lambda: all(map(pickle.loads, pickles)))
    detail = f"{2e3 * ours:.0f} against {2e3 * theirs:.0f} µs"
    report("ten tensors, times as fast as pickle.loads", theirs / ours, detail, least=5)


def a_miss(folder: Path) -> None:
    """Each round is a new process, as a job is. Otherwise a list would reuse the memory of the last."""
    print("A miss on 5,000 PyG graphs, against the generator's list")
    for name in ("crystals", "molecules"):
        rounds = []
        for _ in range(11):
            with tempfile.TemporaryDirectory(dir=folder) as cache:
                run = run_process(
                    "env", f"RANK0UTIL_CACHE_DIR={cache}", sys.executable, HERE / "dataset_miss.py", name
                )
            ours, plain = map(float, run.output.split()[-2:])
            rounds.append((ours / plain, ours, plain))
        ratio, ours, plain = statistics.median_low(rounds)
        report(f"{name}, to plain", ratio, f"{ours:.2f} against {plain:.2f} s", most=1.3)


def graphs_against_vesin(folder: Path) -> None:
    print("read_graphs from an xyz file of 10,000 crystals, against vesin's lists alone, one thread each")
    path = in_page_cache(write_extxyz(folder / "train.xyz", workloads.crystals(10_000)))
    frames = [frame for chunk in read_frames(path) for frame in each_frame(chunk)]
    search = vesin.NeighborList(cutoff=CUTOFF, full_list=True, n_threads=1)

    def ours(cache: Path | None = None) -> int:
        cache = cache or Path(tempfile.mkdtemp(dir=folder))
        return int(read_graphs(path, CUTOFF, threads=1, cache=cache).num_edges.sum())

    def peer() -> int:
        return sum(len(search.compute(at, cell, pbc, "ijS", copy=False)[0]) for at, _, cell, pbc in frames)

    require_equal("the edges", [edges := ours(cache := folder / "cache"), peer()])
    stored = sum(file.stat().st_size for file in cache.rglob("*") if file.is_file())

    def bare_write() -> None:
        """Of as many bytes. It is slow where a virtual machine's host has taken the free pages back."""
        with tempfile.NamedTemporaryFile(dir=folder, delete=False) as file:
            file.writelines([bytes(1 << 17)] * (stored >> 17))

    graphs = read_graphs(path, CUTOFF, cache=cache)
    mine, theirs, write, epoch = median_times(ours, peer, bare_write, lambda: all(graphs), rounds=7)
    detail = f"{mine:.2f} against {theirs:.2f} s; a bare write of the file takes {write:.2f} s"
    report("times as fast", theirs / mine, detail, least=2)
    report("bytes an edge on disk", stored / edges, f"{edges:,} edges", most=10)
    report("an epoch's reads, times as fast", theirs / epoch, f"{1e6 * epoch / len(graphs):.0f} µs a graph")


def mace_loading(folder: Path) -> None:
    frames = int(os.environ.get("FRAMES", FRAMES))
    print(f"MACE's data loading on two ranks, {frames:,} crystals: a hit against a stock run")
    if not (python := _python("mace")):
        return
    write_extxyz(folder / "train.xyz", workloads.crystals(frames))
    command = [*_torchrun(python, 2), HERE / "mace_loading.py"]
    stock, miss, hit = (
        json.loads(_run(folder, *command, side).output.splitlines()[-1]) for side in ("stock", "ours", "ours")
    )
    require_equal("the first batches", [stock[2], miss[2], hit[2]])
    detail = f"{hit[0]:.1f} against {stock[0]:.1f} s; the miss took {miss[0]:.1f} s"
    report("times as fast", stock[0] / hit[0], detail, least=10)
    report(
        "share of the memory",
        hit[1] / stock[1],
        f"{hit[1] >> 20:,} against {stock[1] >> 20:,} MiB",
        most=0.25,
    )
