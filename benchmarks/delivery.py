"""Delivery to four ranks against torch's own means, and the unit costs behind the estimate for large jobs.

A time runs from the first rank's start to the last rank's end. For a large result it includes reading a word
of every page, so that a lazy mapping is not free.
"""

import json
import logging
import os
import socket
import statistics
import tempfile
import threading
import time
from collections.abc import Callable
from datetime import timedelta

import numpy as np
import torch.distributed as dist
import torch.multiprocessing
from measure import report, require_equal

from rank0util import on_rank0
from rank0util.ranks import coordinate
from rank0util.ranks.rendezvous import Rendezvous
from rank0util.ranks.store import Store, StoreAddress
from rank0util.ranks.topology import build_tree, disagreement

RANKS = 4
LARGE_BYTES = 512 << 20


def timed(*sides: Callable[[], object], rounds: int, check: Callable[[object], object]) -> list[float]:
    """Each side's median time. The sides take turns, and `check` must agree on all of them and all ranks."""
    spans, answers = np.zeros((len(sides), rounds, 2)), set()
    for turn in range(rounds):
        for index, side in enumerate(sides):
            dist.barrier()
            start = time.monotonic()
            value = side()
            spans[index, turn] = start, time.monotonic()
            dist.barrier()
            answers.add(check(value))
            del value
    everyone = [None] * RANKS
    dist.all_gather_object(everyone, (spans, answers))
    require_equal("delivery", [answer for _, theirs in everyone for answer in theirs - {None}] or [None])
    spans = np.array([theirs for theirs, _ in everyone])
    return np.median(spans[..., 1].max(axis=0) - spans[..., 0].min(axis=0), axis=1).tolist()


def hand_over(array: np.ndarray) -> np.ndarray:
    return array


def touched(array: np.ndarray) -> np.ndarray:
    array[::512].sum()
    return array


def large_result(rank: int) -> dict[str, float]:
    array = np.arange(LARGE_BYTES // 8) if rank == 0 else None
    cached = on_rank0(key={"array": None})(hand_over)
    uncached = on_rank0(key={"array": None}, cache=False)(hand_over)

    def broadcast() -> np.ndarray:
        box = [array]
        dist.broadcast_object_list(box)
        return touched(box[0])

    def to_other_nodes() -> np.ndarray:
        os.environ["GROUP_RANK"] = str(rank)
        try:
            return touched(uncached(array))
        finally:
            del os.environ["GROUP_RANK"]

    sides = {
        "broadcast": broadcast,
        "cache=False": lambda: touched(uncached(array)),
        "stored": lambda: touched(cached.refresh(array)),
        "cached": lambda: touched(cached(array)),
        "nodes": to_other_nodes,
    }
    return dict(zip(sides, timed(*sides.values(), rounds=3, check=lambda a: int(a.sum())), strict=True))


@on_rank0
def small(cutoff: float) -> dict[str, object]:
    return {"cutoff": cutoff, "mean": np.arange(100.0)}


def small_result(rank: int, store: dist.Store) -> dict[str, float]:
    names = iter(range(10**6))

    def gloo_group() -> object:
        """Returned, so that taking it down is not timed."""
        return dist.ProcessGroupGloo(
            dist.PrefixStore(f"{next(names)}", store), rank, RANKS, timedelta(minutes=5)
        )

    def links() -> None:
        with coordinate("links", dict, join_timeout=300, per_node=True):
            pass

    def check(value: object) -> object:
        return value["mean"].sum() if isinstance(value, dict) else None

    small(6.0)
    sides = {"group": gloo_group, "cached": lambda: small(6.0), "links": links}
    return dict(zip(sides, timed(*sides.values(), rounds=51, check=check), strict=True))


def store_costs(port: int) -> tuple[float, float]:
    """Seconds for one poll as its client sees it, and the part of that which the server spends."""
    store = Store(StoreAddress(range(2), 1, server=("127.0.0.1", port)), "poll", lambda: None)
    store.connect()
    client = threading.enumerate()

    def clients_time() -> float:
        return sum(time.clock_gettime(time.pthread_getcpuclockid(thread.ident)) for thread in client)

    start, process, own = time.perf_counter(), time.process_time(), clients_time()
    for _ in range(5000):
        store.read("absent")
    server = (time.process_time() - process) - (clients_time() - own)
    store.close()
    return (time.perf_counter() - start) / 5000, server / 5000


def first_ranks_share(port: int, ranks: int) -> float:
    """Seconds that rank 0 needs to read, compare and answer what `ranks` ranks have put in a real store."""
    address = StoreAddress(range(ranks), 0, server=("127.0.0.1", port))
    rendezvous = Rendezvous(address, "scale", "scale", 300, per_node=False)
    rendezvous.describe_call(arguments=dict.fromkeys(("data", "cutoff", "types"), "0" * 32))
    own, store = rendezvous.info, rendezvous.store
    others = {rank: own._replace(node=f"{own.node}{rank // 8}") for rank in range(1, ranks)}
    store.connect()
    store.write_all((f"{rendezvous.token}/rank/{r}", json.dumps(info).encode()) for r, info in others.items())
    store.read("all written")
    start = time.perf_counter()
    rendezvous.collect()
    require_equal("rendezvous", [disagreement("scale", rendezvous.arrived, per_node=False), None])
    rendezvous.reply({rank: {"place": place} for rank, place in build_tree(rendezvous.arrived).items()})
    store.read("all written")
    seconds = time.perf_counter() - start
    rendezvous.close()
    return seconds


def print_results(large: dict[str, float], little: dict[str, float], port: int) -> None:
    print(f"Delivery to {RANKS} ranks on one node")
    for how in ("cached", "cache=False", "stored"):
        detail = f"{large[how]:.2f} s against {large['broadcast']:.2f} s for broadcast_object_list"
        label = "a miss, with fsync" if how == "stored" else how
        least = None if how == "stored" else 4
        report(f"512 MiB, {label}: speed-up", large["broadcast"] / large[how], detail, least=least)
    detail = f"{little['cached'] * 1e3:.1f} ms against {little['group'] * 1e3:.1f} ms"
    report("small hit over creating a Gloo group", little["cached"] / little["group"], detail, most=2)

    poll, server = store_costs(port)
    costs = {
        "one poll of the store": f"{poll * 1e6:.0f} µs, of which the server spends {server * 1e6:.0f} µs",
        "a call that makes and closes 3 links": f"{little['links'] * 1e3:.0f} ms",
        "512 MiB over links to 3 other nodes": f"{large['nodes']:.2f} s on loopback",
    }
    for ranks in (512, 4096):
        seconds = statistics.median(first_ranks_share(port, ranks) for _ in range(3))
        costs[f"rank 0's share of a rendezvous of {ranks}"] = f"{seconds * 1e3:.0f} ms"
    print("Unit costs")
    for what, cost in costs.items():
        print(f"  {what:<42}{cost}")


def run_rank(rank: int, port: int) -> None:
    logging.getLogger("rank0util").setLevel(logging.WARNING)
    store = dist.TCPStore("127.0.0.1", port, RANKS, rank == 0, multi_tenant=True)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=RANKS)
    little, large = small_result(rank, store), large_result(rank)
    dist.barrier()
    if rank == 0:
        print_results(large, little, port)
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    with socket.create_server(("127.0.0.1", 0)) as probe:
        free_port = probe.getsockname()[1]
    with tempfile.TemporaryDirectory() as cache:
        os.environ.update(RANK0UTIL_CACHE_DIR=cache, OMP_NUM_THREADS="1")
        torch.multiprocessing.spawn(run_rank, (free_port,), RANKS)
