"""Large results: one copy a node, private to each rank, with or without a disk in common."""

import os
import resource
import signal
import threading
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch

from rank0util import on_rank0
from tests.call.scene import attempt, entries_in, line_up, mark, marks, on_nodes, scene, wait_for_marks
from tests.launch import fork_ranks, values

MIB = 1 << 20


def ramp(nbytes):
    mark("computed")
    return np.arange(nbytes // 8)


def is_ramp(array):
    """Reads every page, and allocates nothing of the array's size."""
    return int(array.sum()) == len(array) * (len(array) - 1) // 2 and array[-1] == len(array) - 1


def hold_a_large_result(rank, nbytes, cache, calls):
    def proportional_memory(name):
        line_up(f"{name} begins")
        size = psutil.Process().memory_full_info().pss
        line_up(f"{name} ends")
        return size

    on_rank0(cache=cache)(ramp)(8)
    before, costs = proportional_memory("baseline"), []
    for call in range(calls):
        array = on_rank0(cache=cache)(ramp)(nbytes)
        assert is_ramp(array)
        costs.append(proportional_memory(f"call {call}") - before)
        array[0] = 100 + rank
        line_up(f"written {call}")
        assert array[0] == 100 + rank
        del array
    return costs


@pytest.mark.parametrize(
    ("nodes", "nbytes", "cache", "calls"),
    [("0000", 512 * MIB, True, 2), ("0000", 128 * MIB, False, 1), ("0101", 128 * MIB, True, 2)],
)
def test_a_node_holds_one_copy_that_each_rank_may_write_to(nodes, nbytes, cache, calls, tmp_path):
    costs = np.array(values(fork_ranks(hold_a_large_result, on_nodes(nodes, tmp_path), nbytes, cache, calls)))
    for node in set(nodes):
        summed = costs[[name == node for name in nodes]].sum(axis=0)
        assert np.all((summed > 0.75 * nbytes) & (summed < 1.25 * nbytes))
    assert len(marks("computed")) == 2
    for entry in entries_in(tmp_path / "0"):
        entry.unlink()  # pytest keeps its temporary folders.


def receive_a_ramp(rank, nbytes, cache):
    array = on_rank0(cache=cache)(ramp)(nbytes)
    mapped = [region.path for region in psutil.Process().memory_maps() if region.size >= nbytes]
    return is_ramp(array), any(path.endswith(".r0") for path in mapped)


def test_a_payload_over_2_gib_crosses_to_another_node():
    if psutil.virtual_memory().available < 8 << 30:
        pytest.skip("needs 8 GiB of free memory")
    finished = fork_ranks(receive_a_ramp, on_nodes("01"), 2049 * MIB, False, deadline=280)
    assert values(finished) == [(True, False)] * 2


def be_cut_off(rank, victim):
    def strike_once_the_bytes_flow():
        process, pid = psutil.Process(), wait_for_marks(f"rank {victim}")[0]
        wait_for_marks("computed")
        before = process.memory_info().shared
        while process.memory_info().shared < before + 16 * MIB:
            time.sleep(0.001)
        os.kill(pid, signal.SIGKILL)

    mark(f"rank {rank}")
    if rank == 1:
        threading.Thread(target=strike_once_the_bytes_flow, daemon=True).start()
    result = attempt(on_rank0(cache=False)(ramp), 256 * MIB)
    return getattr(result, "kind", "delivered")


@pytest.mark.parametrize(
    ("victim", "kinds"),
    [(0, [None, "CoordinationError"]), (1, ["CoordinationError", None])],
)
def test_a_death_in_the_middle_of_a_transfer_is_seen(victim, kinds):
    assert values(fork_ranks(be_cut_off, on_nodes("01"), victim, check=False)) == kinds


def test_nodes_that_share_the_cache_map_the_entry():
    assert values(fork_ranks(receive_a_ramp, on_nodes("011"), 8 * MIB, True)) == [(True, True)] * 3


def test_a_result_is_relayed_through_nodes_that_are_not_linked_to_rank_0(tmp_path):
    finished = fork_ranks(receive_a_ramp, on_nodes("01234566", tmp_path), 8 * MIB, True)
    assert values(finished) == [(True, True)] + [(True, False)] * 7


def receive_without_files(rank):
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (MIB, MIB))
    return receive_a_ramp(rank, 8 * MIB, True)


def test_a_result_arrives_where_no_file_can_hold_it():
    finished = fork_ranks(receive_without_files, 3)
    assert values(finished) == [(True, False)] * 3
    assert "cannot write to the cache" in finished[0].output


@dataclass
class Statistics:
    mean: torch.Tensor
    names: tuple[str, ...]


class Opaque:
    def __init__(self, size):
        self.weights = np.ones(size)


@on_rank0
def mixture(size):
    return {"data": Statistics(torch.ones(size, dtype=torch.bfloat16), ("H", "O")), "other": Opaque(size)}


def describe_the_mixture(rank):
    results = [mixture(size) for size in (3, 3, 100_000, 100_000, MIB, MIB)]
    return [
        (type(r["data"]), r["data"].mean.dtype, r["data"].names, type(r["other"]), r["other"].weights.sum())
        for r in results
    ]


def test_every_rank_gets_the_same_types_on_a_miss_and_on_a_hit():
    sizes = (3, 3, 100_000, 100_000, MIB, MIB)
    expected = [(Statistics, torch.bfloat16, ("H", "O"), Opaque, size) for size in sizes]
    assert values(fork_ranks(describe_the_mixture, on_nodes("001"))) == [expected] * 3


@on_rank0(per_node=True, key={"disk": None})
def unpack(disk: Path, fail_on=None):
    mark(f"unpacked {os.environ['GROUP_RANK']}")
    if os.environ["GROUP_RANK"] == fail_on:
        raise OSError("the disk is full")
    disk.mkdir()
    return disk, os.environ["RANK"]


def unpack_on_each_node(rank):
    disk = scene(f"disk {os.environ['GROUP_RANK']}")
    results = [unpack(disk), unpack(disk)]
    line_up()
    if rank == 1:
        disk.rmdir()
    return [*results, unpack(disk)], attempt(unpack, disk / "more", fail_on="1")


def test_per_node_computes_once_on_each_node_even_with_one_cache():
    for rank, (results, raised) in enumerate(values(fork_ranks(unpack_on_each_node, on_nodes("0101")))):
        assert results == [(scene(f"disk {rank % 2}"), str(rank % 2))] * 3
        assert raised.kind == ("OSError" if rank == 1 else "ComputeError")
        assert "the disk is full" in raised.message
    # The miss, the disk that was wiped, and the failure.
    assert len(marks("unpacked 1")) == 3
