"""Ranks that are late for a call, or that die or leave before the others have links to them."""

import multiprocessing
import os
import pickle
import signal
import tempfile
import threading
import time

import numpy as np
import pytest

from rank0util import DatasetError, on_rank0
from rank0util.ranks import coordinator, identity, waiting
from rank0util.ranks.link import Handshake
from rank0util.ranks.presence import Presence
from tests.call.scene import attempt, line_up, mark, marks, scene, start_group, wait_for_marks
from tests.call.test_faults import FOR_EVER, die, double, seconds_after_death
from tests.launch import fork_ranks, rank_environments, values, wait_for


@pytest.fixture(autouse=True)
def own_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))


def settle_in(rank, how, far=False):
    """`far` ranks cannot see each other's processes or temporary files."""
    tempfile.tempdir = tempfile.mkdtemp(dir=os.environ["TMPDIR"]) if far else os.environ["TMPDIR"]
    if far:
        identity.process_table = lambda: f"machine {rank}"
        waiting._SHORTEST_SILENCE = 2
    start_group(how)
    line_up()


def echo(value, seconds):
    """The ranks cannot tell two such calls apart by their arguments."""
    return on_rank0(cache=False, key={"value": None}, join_timeout=seconds)(lambda value: value)(value)


def come_late(rank, how, late, far):
    settle_in(rank, how, far)
    if rank == late:
        wait_for_marks("gave up", 2)
    missed = [attempt(echo, number, 60 if rank == late else 0.2) for number in (1, 2)]
    mark("gave up")
    return missed, echo(3, 60), echo(4, 60)


@pytest.mark.parametrize(
    ("how", "late", "far"), [("tcp", 2, False), ("tcp", 0, False), ("none", 1, True), ("none", 0, True)]
)
def test_a_late_rank_gets_an_error_for_each_call_it_missed_and_later_calls_line_up(how, late, far):
    for rank, (missed, *later) in enumerate(values(fork_ranks(come_late, 3, how, late, far))):
        assert later == [3, 4]
        assert [raised.kind for raised in missed] == ["CoordinationError"] * 2
        assert rank != late or all("had given up the call" in raised.message for raised in missed)


def go_before_the_other_comes(rank, how, victim, number, far):
    def send_once_waiting():
        wait_for(lambda: posted)
        scene("death").write_text(str(time.time()))
        mark("going")
        os.kill(os.getpid(), number)

    settle_in(rank, how, far)
    if rank == victim:
        posted, post = [], Presence.post
        Presence.post = lambda *args, **kwargs: posted.append(post(*args, **kwargs))
        threading.Thread(target=send_once_waiting).start()
    else:
        wait_for_marks("going")
        time.sleep(0.1)
    return attempt(double, 1)


@pytest.mark.parametrize(
    ("how", "victim", "number", "far"),
    [
        ("tcp", 1, signal.SIGINT, True),
        ("tcp", 1, signal.SIGKILL, True),
        ("file", 0, signal.SIGKILL, False),
        ("none", 0, signal.SIGINT, False),
        ("none", 1, signal.SIGKILL, False),
    ],
)
def test_a_rank_that_goes_before_its_peer_comes_is_named_within_seconds(how, victim, number, far):
    finished = fork_ranks(go_before_the_other_comes, 2, how, victim, number, far, check=False)
    raised = finished[1 - victim].value
    assert raised.kind == "CoordinationError"
    assert f"rank {victim} {'died' if number == signal.SIGKILL else 'left the call'}" in raised.message
    assert seconds_after_death(raised) < 20


def die_between_calls(rank, how, victim, far):
    settle_in(rank, "none" if how == "later" else how, far)
    echo(1, 60)
    if how == "later":
        start_group("tcp")
        line_up("in the group")
    if rank == victim:
        multiprocessing.get_context("fork").Process(target=time.sleep, args=(FOR_EVER,)).start()
        die()
    wait_for(scene("death").exists)
    return attempt(echo, 2, FOR_EVER)


@pytest.mark.parametrize(
    ("how", "victim", "far"),
    [("tcp", 2, False), ("none", 0, False), ("tcp", 1, True), ("later", 2, True), ("file", 0, True)],
)
def test_a_death_between_two_calls_is_named_within_seconds(how, victim, far):
    finished = fork_ranks(die_between_calls, 3, how, victim, far, check=False)
    for raised in values(finished[:victim] + finished[victim + 1 :]):
        assert raised.kind == "CoordinationError" and seconds_after_death(raised) < 20
    assert f"rank {victim} died" in finished[victim == 0].value.message


def pause_between_calls(rank):
    settle_in(rank, "tcp", far=True)
    results = [echo(1, 60)]
    for slow in range(2):
        time.sleep(0.6 * (rank == slow))
        results.append(echo(2, 60))
    return results


def test_a_rank_that_is_slow_between_calls_is_waited_for():
    assert values(fork_ranks(pause_between_calls, 2)) == [[1, 2, 2]] * 2


def test_a_notice_that_an_earlier_job_left_is_ignored(tmp_path):
    ranks = rank_environments(2)
    fork_ranks(go_before_the_other_comes, ranks, "none", 0, signal.SIGKILL, False, check=False)
    assert len(list(tmp_path.glob("rank0util-*-rank-0"))) == 1
    assert values(fork_ranks(let_rank_1_wait, ranks)) == [2, 2]
    assert not list(tmp_path.glob("rank0util-*-rank-0"))


def let_rank_1_wait(rank):
    tempfile.tempdir = os.environ["TMPDIR"]
    line_up("second job")
    time.sleep(0.5 * (rank == 0))
    return double(1)


def die_with_a_forked_pool(rank):
    settle_in(rank, "tcp")
    waiting._SHORTEST_SILENCE = 1
    if rank == 0:
        multiprocessing.get_context("fork").Process(target=time.sleep, args=(FOR_EVER,)).start()
        die()
    wait_for(scene("death").exists)
    time.sleep(0.1)
    return attempt(double, 1)


def test_a_store_that_a_dead_ranks_child_keeps_open_blocks_nobody():
    raised = fork_ranks(die_with_a_forked_pool, 2, check=False)[1].value
    assert "lost the job's store (no answer" in raised.message
    assert "rank 0" in raised.message


def die_inside_a_shell(rank):
    return attempt(on_rank0(lambda: os.system(f"kill -9 {os.getpid()}; sleep {FOR_EVER}")))


def test_a_death_inside_os_system_is_seen():
    assert "rank 0 died" in fork_ranks(die_inside_a_shell, 2, check=False)[1].value.message


def die_after_posting_the_address(rank, victim, far):
    settle_in(rank, "file", far)
    if rank == victim:
        post = Handshake.set
        Handshake.set = lambda *args: (post(*args), die())
    return attempt(double, 1)


@pytest.mark.parametrize(("victim", "far"), [(0, False), (1, False), (1, True)])
def test_a_death_while_gloo_connects_is_named_within_seconds(victim, far):
    raised = fork_ranks(die_after_posting_the_address, 2, victim, far, check=False)[1 - victim].value
    assert f"rank {victim} died" in raised.message
    assert seconds_after_death(raised) < 20


def stop_in_the_work(rank):
    coordinator._SECONDS_TO_EXPLAIN = 0.1
    line_up()
    raised = attempt(
        on_rank0(join_timeout=1.5)(lambda: (mark("working"), os.kill(os.getpid(), signal.SIGSTOP)))
    )
    if rank == 1:
        os.kill(marks("working")[0], signal.SIGCONT)
    return raised


def test_a_rank_that_stays_stopped_is_named():
    assert "rank 0 has been stopped" in fork_ranks(stop_in_the_work, 2)[1].value.message


def fail_with_our_own_error(rank):
    def read():
        raise DatasetError("a bad frame")

    try:
        on_rank0(read)()
    except DatasetError as error:
        copy = pickle.loads(pickle.dumps(error))
        return [kind.__name__ for kind in type(copy).__mro__], str(copy)


def test_one_of_our_errors_has_its_class_on_every_rank():
    (first, _), (other, message) = values(fork_ranks(fail_with_our_own_error, 2))
    assert "ComputeError" not in first
    assert {"ComputeError", "DatasetError"} <= set(other)
    assert "failed on rank 0: DatasetError: a bad frame" in message


def link_with_lazy_gloo(rank):
    return on_rank0(cache=False)(lambda: np.ones(1 << 19))().sum()


def test_gloo_may_be_set_to_connect_lazily():
    assert values(fork_ranks(link_with_lazy_gloo, 3, env={"TORCH_GLOO_LAZY_INIT": 1})) == [1 << 19] * 3
