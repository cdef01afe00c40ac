"""What the cache costs: keys for large inputs, observing the work's reads, and hits."""

import dataclasses
import os
import pickle
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
from measure import median_times, report, require_equal

from rank0util import on_rank0

FILES = 100_000

# It times a batch of steps for each line that it is sent, so that two processes can take turns.
_TRAINER = """
import sys, time, torch, rank0util
torch.set_num_threads(1)
data = torch.utils.data.TensorDataset(torch.ones(320, 16), torch.ones(320, 1))
loader = torch.utils.data.DataLoader(data, 16)
if sys.argv[1] == "miss":
    rank0util.on_rank0(cache=sys.argv[2])(lambda: (open(sys.argv[3]).read(), len(list(loader))))()
model = torch.nn.Sequential(torch.nn.Linear(16, 64), torch.nn.ReLU(), torch.nn.Linear(64, 1))
optimizer = torch.optim.Adam(model.parameters())
for _ in sys.stdin:
    start = time.process_time()
    for inputs, labels in loader:
        optimizer.zero_grad()
        torch.nn.functional.mse_loss(model(inputs), labels).backward()
        optimizer.step()
    print((time.process_time() - start) / len(loader), flush=True)
"""


@dataclasses.dataclass
class Sample:
    index: int
    energy: float
    name: str


def run(folder: Path) -> None:
    for part in (small_dataclasses, huge_store, small_files, graphs):
        part(Path(tempfile.mkdtemp(dir=folder)))


def huge_store(folder: Path) -> None:
    print("A 256 GiB store (sparse) of which the work reads 8 bytes")
    (store := folder / "store").mkdir()
    for number in range(256):
        with open(store / str(number), "wb") as file:
            file.truncate(1 << 30)
    head = on_rank0(cache=folder / "cache")(lambda store: np.fromfile(store / "0", np.int64, 1).item())
    start = time.perf_counter()
    require_equal("head", [head(store), 0])
    report("seconds of the first call", time.perf_counter() - start, "", most=3)


def _total(prefix: str) -> int:
    total = 0
    for number in range(FILES):
        with open(f"{prefix}{number}", "rb") as file:
            total += len(file.read())
    return total


def _total_of(paths: list[Path]) -> int:
    return sum(len(path.read_bytes()) for path in paths)


def _total_in(folder: Path) -> int:
    return _total(f"{folder}/x")


def _checked_total(prefix: str, count: int) -> int:
    total = 0
    for number in range(count):
        if os.path.exists(name := f"{prefix}{number}"):
            with open(name, "rb") as file:
                total += len(file.read())
    return total


def checked_files(folder: Path) -> None:
    print("A miss that checks and reads 50,000 files of 100 bytes, against the plain function")
    (data := folder / "data").mkdir()
    for number in range(count := 50_000):
        (data / f"x{number}").write_bytes(bytes(100))
    given = f"{data}/x", count

    def call() -> int:
        return on_rank0(cache=tempfile.mkdtemp(dir=folder))(_checked_total)(*given)

    require_equal("bytes", [call(), 100 * count])
    miss, plain = median_times(call, lambda: _checked_total(*given), rounds=7)
    report("time", miss / plain, f"{miss:.2f} against {plain:.2f} s", most=1.5)


def small_objects(folder: Path) -> None:
    print("A hit with small objects as its argument, against pickle.dumps of them")
    total, times = on_rank0(cache=folder)(lambda samples: sum(each.index for each in samples)), []
    for count in (100_000, 1_000_000):
        samples = [Sample(n, n / 7, f"s{n}") for n in range(count)]
        require_equal("total", [total(samples), count * (count - 1) // 2])
        hit, peer = median_times(partial(total, samples), partial(pickle.dumps, samples), rounds=3)
        report(f"{count:,}", hit / peer, f"{hit:.2f} against {peer:.2f} s", most=8)
        times.append(hit)
    report("ten times as many, as a multiple", times[1] / times[0], "", most=11)


def small_files(folder: Path) -> None:
    print(f"{FILES:,} files of 100 bytes, which the work only opens and reads")
    (data := folder / "data").mkdir()
    names = [f"{data}/x{number}" for number in range(FILES)]
    for name in names:
        Path(name).write_bytes(bytes(100))
    prefix, cached = f"{data}/x", on_rank0(cache=folder / "cache")

    def stat_all() -> None:
        for name in names:
            os.stat(name)

    def compare(what: str, ours: object, peer: object, most: float) -> None:
        mine, theirs = (1e6 * seconds / FILES for seconds in median_times(ours, peer, rounds=7))
        report(what, mine / theirs, f"{mine:.1f} against {theirs:.1f} µs a file", most=most)

    ways = {
        "recorded": (_total, prefix),
        "a folder": (_total_in, data),
        "a list": (_total_of, list(map(Path, names))),
    }
    for way, (work, argument) in ways.items():
        call = cached(work)
        require_equal(way, [call(argument), 100 * FILES])
        compare(
            f"a hit, against os.stat: {way}", lambda call=call, argument=argument: call(argument), stat_all, 3
        )


def training_step(folder: Path) -> None:
    print("A small model's training step after a miss, against a process that made no call")
    ratios = []
    for _ in range(7):  # Two processes differ a little by their memory layout alone.
        words = [
            [sys.executable, "-c", _TRAINER, how, folder / str(len(ratios)), __file__]
            for how in ("miss", "none")
        ]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
        environment = {**os.environ, "RANK0UTIL_LOG": "warning", "PYTHONHASHSEED": "0"}
        with (
            subprocess.Popen(words[0], env=environment, **pipes) as after,
            subprocess.Popen(words[1], env=environment, **pipes) as without,
        ):
            times = [[_time_steps(trainer) for trainer in (after, without)] for _ in range(60)]
        ratios.append(np.median([ours / theirs for ours, theirs in times]))
    report(
        "CPU time",
        np.median(ratios),
        f"from {min(ratios):.3f} to {max(ratios):.3f} in seven pairs",
        most=1.01,
    )


def _time_steps(trainer: subprocess.Popen[str]) -> float:
    trainer.stdin.write("\n")
    return float(trainer.stdout.readline())


def graphs(folder: Path) -> None:
    import torch
    from torch_geometric.data import Data

    print("A hit on 5,000 PyG graphs in memory, against pickle.dumps of them")
    dataset = [
        Data(
            x=torch.rand(20, 8), edge_index=torch.randint(20, (2, 60)), pos=torch.rand(20, 3), y=torch.rand(1)
        )
        for _ in range(5000)
    ]
    nodes = on_rank0(cache=folder)(lambda dataset: sum(graph.num_nodes for graph in dataset))
    require_equal("nodes", [nodes(dataset), 100_000])
    hit, peer = median_times(lambda: nodes(dataset), lambda: pickle.dumps(dataset), rounds=3)
    # Hashing each graph by its pickled state takes 1.8 times as long as this peer.
    # The target is a fifth of that.
    report("times as fast", peer / hit, f"{hit:.2f} against {peer:.2f} s", least=2.8)


def small_dataclasses(folder: Path) -> None:
    print("A hit that returns 100,000 small dataclasses, against pickle.loads")
    samples = on_rank0(cache=folder)(lambda count: [Sample(n, n / 7, f"s{n}") for n in range(count)])
    pickled = pickle.dumps(samples(100_000))
    require_equal("samples", [samples(100_000), pickle.loads(pickled)])
    hit, peer = median_times(lambda: samples(100_000), lambda: pickle.loads(pickled), rounds=5)
    report("time", hit / peer, f"{hit:.3f} against {peer:.3f} s", most=4)
