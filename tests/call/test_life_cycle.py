"""Calls before, during and after the user's own groups, and from places that are not ranks."""

import concurrent.futures
import gc
import json
import os
import socket
import subprocess
import sys
import time
import weakref

import psutil
import pytest
import torch
import torch.distributed as dist

from rank0util import ComputeError, on_rank0, world
from rank0util.call import Call, Options
from rank0util.ranks.identity import machine
from rank0util.ranks.topology import RankInfo
from tests.call.scene import attempt, group_works, line_up, mark, marks, start_group, wait_for_marks
from tests.launch import fork_ranks, free_port, rank_environments, values


@on_rank0
def square(x):
    mark(f"square {x}")
    return x * x


@on_rank0(cache=False)
def who_computes():
    return world().rank


def live_through_groups(rank):
    gc.disable()
    seen, kept = [], []

    def keep_a_traceback():
        with pytest.raises((TypeError, ComputeError)) as raised:
            square("a")
        kept.append(raised)

    for round_number in range(3):
        seen += [square(round_number), who_computes()]
        keep_a_traceback()
        start_group("tcp")
        keep_a_traceback()
        seen += [square(round_number), who_computes(), group_works()]
        dist.destroy_process_group()
    return seen


def test_calls_work_before_init_and_across_destroy_and_re_init():
    expected = [value for x in range(3) for value in (x * x, 0, x * x, 0, True)]
    assert values(fork_ranks(live_through_groups, 3)) == [expected] * 3
    assert [len(marks(f"square {x}")) for x in range(3)] == [1, 1, 1]


@on_rank0
def outer():
    with concurrent.futures.ThreadPoolExecutor(1) as threads:
        return square(2), threads.submit(square, 3).result()


class Squares(torch.utils.data.Dataset):
    def __len__(self):
        return 2

    def __getitem__(self, index):
        return square(index + 10)


def call_from_everywhere(rank, how):
    start_group(how)
    loaded = None
    if rank == 1:
        loader = torch.utils.data.DataLoader(Squares(), num_workers=1, multiprocessing_context="fork")
        loaded = [int(batch) for batch in loader], square.local(7)
    return outer(), loaded, group_works()


@pytest.mark.parametrize("how", ["none", "tcp"])
def test_nested_calls_and_data_loader_workers_do_not_wait_for_ranks(how):
    results = values(fork_ranks(call_from_everywhere, 2, how))
    assert results == [((4, 9), None, True), ((4, 9), ([100, 121], 49), True)]


@on_rank0
def in_the_background():
    mark("background")
    wait_for_marks("done")


def call_beside_a_thread(rank):
    with concurrent.futures.ThreadPoolExecutor(1) as threads:
        if rank == 1:
            threads.submit(in_the_background.local)
            wait_for_marks("background")
        computed_by = who_computes()
        mark("done")
    return computed_by, [name for name in os.environ if "INSIDE_CALL" in name]


def test_a_local_call_in_another_thread_does_not_keep_a_rank_from_the_others():
    assert values(fork_ranks(call_beside_a_thread, 2)) == [(0, [])] * 2


# One write for each line, since the ranks share their output. An unbuffered print makes two.
ASK = r"""
from rank0util import on_rank0, world
print(f"{on_rank0(cache=False)(lambda: world().rank)()}\n", end="")
"""


@on_rank0(cache=False)
def ask_in_the_background():
    in_the_background.__wrapped__()
    return subprocess.check_output([sys.executable, "-c", ASK], text=True)


def become_rank_1():
    os.environ["RANK"] = "1"
    exec(ASK)


def start_a_rank_beside_a_thread(rank, how):
    with concurrent.futures.ThreadPoolExecutor(1) as threads:
        background = threads.submit(ask_in_the_background.local)
        wait_for_marks("background")
        if how == "fork":
            if not (pid := os.fork()):
                become_rank_1()
                sys.stdout.flush()
                os._exit(0)
        else:
            pid = subprocess.Popen([sys.executable, "-c", ASK], env=os.environ | {"RANK": "1"}).pid
        mark("done")
        of_the_work = background.result()
    exec(ASK)
    return of_the_work, os.waitpid(pid, 0)[1]


@pytest.mark.parametrize("how", ["subprocess", "fork"])
def test_a_rank_that_starts_during_a_background_call_is_no_part_of_it_but_the_works_child_is(how):
    (finished,) = fork_ranks(start_a_rank_beside_a_thread, rank_environments(2)[:1], how)
    assert finished.value == ("0\n", 0)
    assert [line for line in finished.output.splitlines() if line.isdigit()] == ["0", "0"]


def resources():
    gc.collect()
    process = psutil.Process()
    keys = dist.distributed_c10d._get_default_store().num_keys() if dist.is_initialized() else None
    return process.num_fds(), process.num_threads(), keys, len(process.children())


@on_rank0(cache=False)
def large():
    return torch.ones(1 << 19)


def call_many_times(rank, how, hits):
    def calls(count):
        for _ in range(count):
            assert square(5) == 25
        for _ in range(1 + count // 100):
            assert who_computes() == 0
            assert large().sum() == 1 << 19
            assert attempt(square, rank).kind == "CoordinationError"
            assert "Error" in attempt(square, "a").kind

    def settled(name):
        line_up(f"before {name}")
        counts = resources()
        line_up(f"after {name}")
        return counts

    start_group(how)
    calls(1)
    before = settled("first")
    calls(hits)
    return before, settled("second")


@pytest.mark.parametrize(("how", "hits"), [("tcp", 200), ("none", 30)])
def test_many_calls_leak_no_descriptors_threads_or_store_keys(how, hits):
    for before, after in values(fork_ranks(call_many_times, 3, how, hits, env={"RANK0UTIL_LOG": "error"})):
        assert after == before


def arrive_after_a_killed_attempt(rank):
    if rank == 0:
        line_up()
        time.sleep(1)  # The others join the stale rendezvous first.
    else:
        mark("line")
    return square(6), who_computes()


def test_what_a_killed_attempt_left_in_the_store_is_ignored():
    port = free_port()
    agent = dist.TCPStore("127.0.0.1", port, is_master=True, wait_for_workers=False)
    info = RankInfo("square", {"x": "another"}, None, "another machine", "", "", 1)
    gave_up = info._replace(missed=[(0, "square", {}, "an old interrupt")])
    stale = {
        "open": ["stale", gave_up],
        "stale/rank/1": info,
        "stale/rank/2": {"failure": [["rank0util:ComputeError"], "an old failure"], "last": True},
        "stale/left": [["rank0util:CoordinationError"], "an old farewell"],
        "notice/0": [gave_up, False, time.time()],
        "notice/1": [gave_up._replace(machine=machine()), False, time.time()],
    }
    for key, value in stale.items():
        agent.set(f"rank0util/2/0/{key}", json.dumps(value))
    env = {"TORCHELASTIC_USE_AGENT_STORE": "True"}
    ranks = [{**own, "MASTER_PORT": port} for own in rank_environments(3)]
    assert values(fork_ranks(arrive_after_a_killed_attempt, ranks, env=env)) == [(36, 0)] * 3


def use_subgroups(rank):
    start_group("tcp")
    evens, odds = dist.new_group([0, 2]), dist.new_group([1, 3])
    mine, theirs = (odds, evens) if rank % 2 else (evens, odds)
    first = on_rank0(group=mine, cache=False)(lambda parity: (world().rank, parity))(rank % 2)
    outside = attempt(on_rank0(group=theirs)(lambda: 1))
    later = dist.new_group([0, 1, 2, 3])
    dist.barrier(later)
    return first, outside.kind, who_computes()


def test_each_group_has_its_own_first_rank():
    results = values(fork_ranks(use_subgroups, 4))
    assert results == [((rank % 2, rank % 2), "CoordinationError", 0) for rank in range(4)]


def outlive_a_group(rank):
    gc.disable()
    start_group("tcp")
    group = weakref.ref(dist.new_group([0, 1]))
    inverse = on_rank0(group=group())(lambda x: 1 / x)
    assert inverse(2) == 0.5
    with pytest.raises((ZeroDivisionError, ComputeError)) as kept:
        inverse(0)
    dist.barrier()
    dist.destroy_process_group()
    assert group() is None, kept
    line_up()
    return group_works(), attempt(inverse, 2).kind


def test_a_decorated_function_does_not_keep_its_group_alive():
    assert values(fork_ranks(outlive_a_group, 2)) == [(True, "CoordinationError")] * 2


def stamp():
    mark("stamp")
    return len(marks("stamp"))


def refresh_together(rank):
    outcomes = [Call(stamp, (), {}, Options()).run() for _ in range(2)]
    decorated = on_rank0(stamp)
    return [(outcome.value, outcome.cached) for outcome in outcomes], decorated.refresh(), decorated()


def test_every_rank_learns_of_a_hit_and_sees_a_refresh():
    assert values(fork_ranks(refresh_together, 2)) == [([(1, False), (1, True)], 2, 2)] * 2


def call_without_an_address(rank):
    line_up()
    return square(8), who_computes()


def test_ranks_that_cannot_meet_share_through_the_cache_or_warn():
    ranks = [{"OMPI_COMM_WORLD_RANK": rank, "OMPI_COMM_WORLD_SIZE": 3, "WORLD_SIZE": 3} for rank in range(3)]
    finished = fork_ranks(call_without_an_address, ranks)
    assert values(finished) == [(64, 0), (64, 1), (64, 2)]
    assert len(marks("square 8")) == 1
    assert all("who_computes: every rank computes this" in rank.output for rank in finished)


def occupy_the_port(rank):
    with socket.create_server(("127.0.0.1", int(os.environ["MASTER_PORT"]))):
        return attempt(square, 1)


def test_a_port_in_use_is_a_clear_error():
    (raised,) = values(fork_ranks(occupy_the_port, rank_environments(2)[:1]))
    assert raised.kind == "CoordinationError"
    assert "MASTER_PORT" in raised.message
