"""Whatever goes wrong on one rank, no other rank hangs, and each is told the cause.

Work that must be cut short sleeps far past the launch's deadline, so a test that ends has ended promptly.
"""

import ctypes
import multiprocessing
import os
import signal
import threading
import time

import numpy as np
import pytest

from rank0util import on_rank0
from rank0util.ranks import coordinator, link
from tests.call.scene import (
    Raised,
    attempt,
    entries_in,
    files_in,
    group_works,
    line_up,
    mark,
    marks,
    scene,
    start_group,
    wait_for_marks,
)
from tests.launch import fork_ranks, rank_environments, values, wait_for

FOR_EVER = 3600


def hold_the_gil(seconds):
    ctypes.PyDLL(None).sleep(seconds)


def die():
    scene("death").write_text(str(time.time()))
    os.kill(os.getpid(), signal.SIGKILL)


def seconds_after_death(raised):
    return raised.at - float(scene("death").read_text())


@on_rank0
def double(x):
    return 2 * x


def inner_failure():
    raise KeyError("no such element")


@on_rank0
def fails_in_work():
    inner_failure()


@on_rank0(key={"x": lambda x: inner_failure()})
def fails_in_key(x):
    return x


@on_rank0
def fails_in_encoding():
    return threading.Lock()


@on_rank0
def exits():
    raise SystemExit(3)


def meet_each_failure(rank, how):
    start_group(how)
    raised = [
        attempt(fails_in_work),
        attempt(fails_in_key, 1),
        attempt(fails_in_encoding),
        attempt(double, threading.Lock()),
        attempt(double),
        attempt(exits),
    ]
    return raised, group_works(), double(4)


@pytest.mark.parametrize("how", ["none", "tcp"])
def test_rank_0_raises_its_own_error_and_the_others_get_its_traceback(how, cache_dir):
    first, *others = values(fork_ranks(meet_each_failure, 3, how))
    kinds = ["KeyError", "KeyError", "TypeError", "CacheKeyError", "TypeError", "SystemExit"]
    assert [raised.kind for raised in first[0]] == kinds
    for errors, _, _ in others:
        for raised, kind in zip(errors, kinds, strict=True):
            assert raised.kind == "ComputeError"
            assert f"failed on rank 0: {kind}" in raised.message.splitlines()[0]
            assert "Traceback" in raised.message
        assert all("in inner_failure" in raised.message for raised in errors[:2])
    assert [rest for _, *rest in (first, *others)] == [[True, 8]] * 3
    assert len(entries_in(cache_dir)) == 1


@on_rank0
def killed_in_work():
    die()


@on_rank0(key={"x": lambda x: die()})
def killed_in_key(x=1):
    return x


@on_rank0(key={"x": lambda x: (time.sleep(1), die())})
def killed_in_slow_key(x=1):
    return x


@on_rank0
def killed_after_forking():
    multiprocessing.get_context("fork").Process(target=time.sleep, args=(FOR_EVER,)).start()
    die()


def call_by_name(rank, how, name):
    start_group(how)
    return attempt(globals()[name])


@pytest.mark.parametrize(
    ("how", "name"),
    [
        ("none", "killed_in_work"),
        ("file", "killed_in_work"),
        ("tcp", "killed_in_key"),
        ("file", "killed_in_key"),
        ("file", "killed_in_slow_key"),
        ("none", "killed_after_forking"),
        ("tcp", "killed_after_forking"),
    ],
)
def test_the_death_of_rank_0_is_seen_within_seconds(how, name):
    first, *others = fork_ranks(call_by_name, 3, how, name, check=False)
    assert first.code == -signal.SIGKILL
    for raised in values(others):
        assert raised.kind == "CoordinationError"
        assert "rank 0" in raised.message
        assert seconds_after_death(raised) < 20


@on_rank0
def outlasts_the_group():
    hold_the_gil(7)
    return "done"


def wait_for_long_work(rank):
    line_up()
    start_group("tcp", seconds=5)
    before = time.process_time()
    value = outlasts_the_group()
    spent = time.process_time() - before
    line_up("again")
    return value, spent, group_works()


def test_work_may_hold_the_gil_past_the_groups_timeout_while_the_others_sleep():
    for rank, finished in enumerate(fork_ranks(wait_for_long_work, 3)):
        value, cpu_seconds, works = finished.value
        assert (value, works) == ("done", True)
        if rank:
            assert cpu_seconds < 1
            assert f"outlasts_the_group: rank {rank} is waiting for rank 0 to compute it" in finished.output


@on_rank0(join_timeout=1.5)
def impatient():
    return 1


def call_unless_absent(rank, how, absent):
    start_group(how)
    line_up()
    result = None if rank == absent else attempt(impatient)
    line_up("again")
    return result, double(1), group_works()


@pytest.mark.parametrize(("how", "absent"), [("none", 2), ("tcp", 1), ("none", 0), ("tcp", 0)])
def test_an_absent_rank_is_named_and_later_calls_still_line_up(how, absent):
    for rank, (raised, *later) in enumerate(values(fork_ranks(call_unless_absent, 3, how, absent))):
        assert later == [2, True]
        if rank != absent:
            assert raised.kind == "CoordinationError"
            assert f"rank {absent} did not arrive within join_timeout=1.5 s" in raised.message


@on_rank0(key={"workers": None})
def total(data, scale=1, workers=0, device="cpu"):
    return float(np.sum(data) * scale)


def disagree(rank, how):
    start_group(how)
    data = np.ones(100_000)
    changed = data.copy()
    changed[50_000] += rank == 1
    refused = [
        attempt(total, data, scale=2 if rank == 2 else 1),
        attempt(total, changed),
        attempt(total, data if rank else None),
        attempt(double if rank == 1 else total, 1),
        attempt(total, data, **({"typo": 1} if rank == 2 else {})),
    ]
    return refused, total(None if rank else data, workers=rank, device=f"cuda:{rank}"), group_works()


@pytest.mark.parametrize("how", ["none", "tcp"])
def test_ranks_that_disagree_are_named_with_the_argument(how):
    expected = [
        "argument 'scale' on rank 2 differs",
        "argument 'data' on rank 1 differs",
        "argument 'data' on rank 1, rank 2 differs",
        "rank 0 called total, but rank 1 called double",
        "the call on rank 2 is wrong: TypeError",
    ]
    for refused, accepted, works in values(fork_ranks(disagree, 3, how)):
        assert (accepted, works) == (100_000, True)
        for raised, words in zip(refused, expected, strict=True):
            assert raised.kind == "CoordinationError"
            assert words in raised.message


@on_rank0
def endless():
    mark("working")
    time.sleep(FOR_EVER)


def be_interrupted(rank, victims):
    coordinator._SECONDS_TO_FINISH = 0.2

    def press_ctrl_c():
        wait_for_marks("working")
        os.kill(os.getpid(), signal.SIGINT)

    if rank in victims:
        threading.Thread(target=press_ctrl_c).start()
    return attempt(endless)


@pytest.mark.parametrize("victims", [[0], [2]])
def test_ctrl_c_on_one_rank_ends_all_and_leaves_nothing(victims, cache_dir):
    for rank, raised in enumerate(values(fork_ranks(be_interrupted, 3, victims))):
        if rank in victims:
            assert raised.kind == "KeyboardInterrupt"
        else:
            assert "Rank0Error" in raised.kinds
            assert f"rank {victims[0]}" in raised.message
            assert "KeyboardInterrupt" in raised.message
    assert files_in(cache_dir) == []


def be_interrupted_at_the_rendezvous(rank, how, victim):
    start_group(how)
    line_up()
    if rank == victim:
        threading.Timer(1, os.kill, (os.getpid(), signal.SIGINT)).start()
    result = None if rank == 2 else attempt(endless)
    line_up("again")
    return result


@pytest.mark.parametrize(("how", "victim"), [("none", 0), ("tcp", 1)])
def test_ctrl_c_is_heard_while_a_rank_is_awaited(how, victim):
    raised = values(fork_ranks(be_interrupted_at_the_rendezvous, 3, how, victim))
    assert raised[victim].kind == "KeyboardInterrupt"
    assert raised[1 - victim].kind == "CoordinationError"
    assert f"rank {victim} left the call: KeyboardInterrupt" in raised[1 - victim].message


def die_at_the_rendezvous(rank):
    start_group("file")
    line_up()
    if rank == 1:
        threading.Timer(1, die).start()
    if rank == 3:
        return wait_for_marks("told", 2)
    raised = attempt(endless)
    mark("told")
    return raised


def test_a_death_is_seen_while_another_rank_is_awaited():
    raised = values(fork_ranks(die_at_the_rendezvous, 4, check=False))
    assert all("rank 1 died" in raised[rank].message for rank in (0, 2))


@on_rank0(timeout=0.5)
def too_slow():
    try:
        time.sleep(FOR_EVER)
    except Exception:
        return "swallowed"


def run_out_of_time(rank):
    start_group("tcp")
    return attempt(too_slow), group_works()


def test_a_timeout_ends_the_work_and_every_rank(cache_dir):
    for raised, works in values(fork_ranks(run_out_of_time, 3)):
        assert {"ComputeError", "TimeoutError"} <= set(raised.kinds)
        assert "timeout=0.5 s" in raised.message
        assert works
    assert files_in(cache_dir) == []


@on_rank0(timeout=0.5)
def stuck_in_compiled_code():
    mark("working")
    signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGURG})
    hold_the_gil(FOR_EVER)


def time_out_without_rank_0(rank):
    raised = attempt(stuck_in_compiled_code)
    mark("gave up")
    if rank == 1:
        wait_for_marks("gave up", 2)
        os.kill(marks("working")[0], signal.SIGKILL)
    return raised


def test_the_others_keep_the_timeout_when_rank_0_cannot():
    _, *others = values(fork_ranks(time_out_without_rank_0, 3, check=False))
    assert all("TimeoutError" in raised.kinds for raised in others)


@on_rank0
def ends_after_the_others():
    mark("working")
    wait_for_marks("told")
    return np.arange(1_000_000)


def lose_rank_2(rank, name):
    if name == "endless":
        coordinator._SECONDS_TO_FINISH = 0.2
    if rank == 2:
        threading.Thread(target=lambda: (wait_for_marks("working"), die())).start()
    raised = attempt(globals()[name])
    mark("told")
    return raised


def test_a_waiting_ranks_death_ends_the_call_but_a_finished_result_is_cached(cache_dir):
    shared_memory = set(os.listdir("/dev/shm"))
    first, second, _ = values(fork_ranks(lose_rank_2, 3, "ends_after_the_others", check=False))
    for raised in (first, second):
        assert raised.kind == "CoordinationError"
        assert "rank 2 died" in raised.message
    assert files_in(cache_dir) == [entry.name for entry in entries_in(cache_dir)]
    assert ends_after_the_others()[-1] == 999_999
    assert len(marks("working")) == 1
    assert not [name for name in set(os.listdir("/dev/shm")) - shared_memory if "rank0" in name]


def test_a_death_on_a_far_node_ends_long_work_too(cache_dir):
    nodes = [{**own, "GROUP_RANK": node} for own, node in zip(rank_environments(4), "0111", strict=True)]
    raised = values(fork_ranks(lose_rank_2, nodes, "endless", check=False))
    assert all("rank 2 died" in raised[rank].message for rank in (0, 1, 3))
    assert files_in(cache_dir) == []


def die_before_linking(rank):
    if rank == 2:
        link.gloo_options = lambda *_: die()
    return attempt(endless)


def test_a_death_on_a_far_node_is_seen_while_the_links_are_made():
    nodes = [{**own, "GROUP_RANK": node} for own, node in zip(rank_environments(3), "011", strict=True)]
    for raised in values(fork_ranks(die_before_linking, nodes, check=False))[:2]:
        assert "rank 2 died" in raised.message
        assert seconds_after_death(raised) < 20


@on_rank0
def forks_a_child_that_exits():
    pid = os.fork()
    if pid == 0:
        raise SystemExit
    wait_for(lambda: os.waitpid(pid, os.WNOHANG)[0])
    return "whole"


def survive_a_child(rank):
    pid = os.getpid()
    result = attempt(forks_a_child_that_exits)
    if os.getpid() != pid:
        os._exit(0 if isinstance(result, Raised) else 1)
    return result


def test_a_forked_child_that_unwinds_through_the_call_disturbs_nobody():
    assert values(fork_ranks(survive_a_child, 2)) == ["whole"] * 2
