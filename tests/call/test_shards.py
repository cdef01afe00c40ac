"""`on_shards` in one process, on workers and on real ranks."""

import dataclasses
import operator
import os
import shutil
import signal
import subprocess
import sys
import time
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rank0util import ComputeError, CoordinationError, Rank0Error, on_rank0, on_shards, pinned_device
from rank0util.processes import local_device
from tests.call.scene import (
    attempt,
    entries_in,
    group_works,
    is_running,
    mark,
    marks,
    on_nodes,
    scene,
    start_group,
    wait_for_marks,
)
from tests.launch import fork_ranks, run_commands, values, wait_for


def spell(shard, times=1):
    mark(f"ran {shard}")
    return str(shard) * times


concatenated = on_shards(operator.add)(spell)


def runs(shards):
    return [len(marks(f"ran {shard}")) for shard in shards]


def test_results_merge_in_order_and_only_new_shards_run():
    assert concatenated(range(3), 2) == "001122"
    assert concatenated(shard=iter([3, 1, 0]), times=2) == "331100"
    assert on_shards()(spell)([2, 3], 2) == ["22", "33"]
    assert runs(range(4)) == [1] * 4
    assert concatenated([0], 3) == "000"
    assert concatenated.refresh([1, 2], 2) == concatenated.local([1, 2], 2) == "1122"
    assert runs(range(4)) == [2, 2, 2, 1]


def test_the_merge_is_part_of_the_key():
    assert on_shards(lambda a, b: a + b)(spell)([1, 2]) == "12"
    assert on_shards(lambda a, b: b + a)(spell)([1, 2]) == "21"
    assert runs([1, 2]) == [1, 1]


@settings(max_examples=15)
@given(st.lists(st.lists(st.integers(0, 5), min_size=1, max_size=6), max_size=3), st.booleans())
def test_the_result_is_that_of_a_loop_whatever_is_cached(calls, cache):
    function = on_shards(operator.add, cache=cache)(spell)
    for shards in calls:
        assert function(shards) == "".join(map(str, shards))


def test_an_edited_file_is_read_again(tmp_path, caplog):
    read = on_shards(operator.add)(lambda path: (mark(f"ran {path.name}"), path.read_text())[1])
    paths = [tmp_path / name for name in "abc"]
    for path in paths:
        path.write_text(path.name)
    assert read(paths) == "abc"
    paths[1].write_text("B")
    assert read(paths) == read(paths) == "aBc"
    assert runs("abc") == [1, 2, 1]
    assert "computing 1 of 3 shards" in caplog.text


def test_nothing_is_kept_of_a_run_during_which_a_shared_input_changed(tmp_path):
    @on_shards()
    def scaled(shard, scale: Path):
        if shard == 1 and not marks("edited"):
            mark("edited")
            scale.write_text("100")
        return shard * int(scale.read_text())

    (scale := tmp_path / "scale").write_text("2")
    assert scaled(range(4), scale) == [0, 100, 200, 300]
    scale.write_text("2")
    assert scaled(range(4), scale) == [0, 2, 4, 6]


def test_the_other_arguments_are_keyed_once():
    function = on_shards(operator.add, key={"times": lambda times: mark("keyed") or times})(spell)
    function(range(20), 2)
    assert len(marks("keyed")) == 1


def test_methods():
    @dataclasses.dataclass
    class Scaler:
        factor: int

        @on_shards()
        def scale(self, shard):
            return self.factor * shard

        @staticmethod
        @on_shards()
        def negate(shard):
            return -shard

    assert [Scaler(2).scale([1, 2]), Scaler(3).scale.refresh([1, 2]), Scaler.negate([1])] == [
        [2, 4],
        [3, 6],
        [-1],
    ]


@pytest.mark.parametrize("shards", ["abc", Path("a"), {1, 2}, {"a": 1}, 7, None])
def test_what_is_no_sequence_of_shards_is_refused(shards):
    with pytest.raises(TypeError, match="sequence of shards"):
        concatenated(shards)


@on_shards
def scaled(shard, factor=1):
    return shard * factor


class Sums:
    def __call__(self):
        pass

    @on_shards
    def doubled(self, shard=(1, 2)):
        return 2 * shard

    def add(self, one, other):
        return one + other


def test_it_needs_no_parentheses():
    assert (scaled([1, 2]), scaled([1, 2], 3), scaled.local(shard=[4])) == ([1, 2], [3, 6], [4])
    assert (Sums().doubled([3]), Sums().doubled()) == ([6], [2, 4])


@pytest.mark.parametrize(
    ("merge", "expected"),
    [(lambda a, b: a - b, -4), (operator.add, 6), (max, 3), (int.__add__, 6), (Sums().add, 6)],
)
def test_merge_may_be_given_by_position(merge, expected):
    assert on_shards(merge)(scaled.__wrapped__)([1, 2, 3]) == expected
    assert on_shards(merge, key={"factor": None})(scaled.__wrapped__)([1, 2, 3]) == expected


def test_mistakes_in_the_decorator_are_explained():
    assert on_shards()(spell)([]) == []
    with pytest.raises(ValueError, match="no shards"):
        concatenated([])
    with pytest.raises(TypeError, match="first parameter"):
        on_shards(lambda: 1)([1, 2])
    with pytest.raises(TypeError, match="first parameter"):
        on_shards()(lambda *shards: 1)
    with pytest.raises(ValueError, match="workers"):
        on_shards(workers=0)
    with pytest.raises(Rank0Error, match="no index"):
        on_rank0(device="local")


def test_an_error_keeps_its_class_and_names_its_shard(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"shard 0 \(.*gone\.npy\).*No such file") as raised:
        on_shards()(lambda path: path.read_text())([tmp_path / "gone.npy"])
    assert isinstance(raised.value, ComputeError)


def test_a_failure_among_tiny_shards_names_the_right_one_and_keeps_those_before(cache_dir):
    with pytest.raises(ZeroDivisionError, match=r"shard 707 \(707\)"):
        on_shards()(lambda shard: 1 / (shard - 707))(range(5000))
    assert len(entries_in(cache_dir)) == 707


@pytest.mark.parametrize("cache", [True, False])
def test_merging_holds_few_results_at_a_time(cache, cache_dir):
    function = on_shards(operator.add, cache=cache)(lambda shard: np.full(1 << 19, float(shard)))
    tracemalloc.start()
    total = function(range(40))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    shutil.rmtree(cache_dir)
    assert total[-1] == 780 and peak < 14 * total.nbytes


def test_shards_that_are_pruned_before_the_merge_run_again(cache_dir):
    @on_shards(operator.add)
    def pruning(shard):
        if shard == 2:
            for entry in Path(os.environ["RANK0UTIL_CACHE_DIR"]).glob("*.r0"):
                entry.unlink()
        return [shard]

    assert pruning([0, 1]) == [0, 1]
    assert pruning([0, 1, 2]) == [0, 1, 2]


SCRIPT = """
import dataclasses, os, signal, sys, time, psutil, rank0util

@dataclasses.dataclass
class Seen:
    shards: list
    pids: set

@rank0util.on_shards(lambda a, b: Seen(a.shards + b.shards, a.pids | b.pids), workers=2)
def visit(shard):
    if shard == "dies":
        time.sleep(0.3)
        os.kill(os.getpid(), signal.SIGKILL)
    return Seen([{"a": 1, "b": 2, "c": 3, "d": 4}[shard]], {os.getpid()})

seen = visit(list("abc"))
print(seen.shards, len(seen.pids - {os.getpid()}), any(map(psutil.pid_exists, seen.pids)))
for shards in ["a", "e", "f"], ["dies", "d"]:
    try:
        visit(shards)
    except Exception as error:
        print(type(error).__name__, error)
print(os.getpid() in visit(["d"]).pids)
"""


@pytest.mark.parametrize("how", ["file", "notebook"])
def test_workers_need_no_main_guard_and_their_faults_name_the_shard(how, tmp_path):
    (tmp_path / "job.py").write_text(SCRIPT)
    words = [tmp_path / "job.py"] if how == "file" else ["-c", SCRIPT]
    (finished,) = run_commands([([sys.executable, *words], {"RANK0UTIL_LOG": "warning"})])
    good, raised, killed, computed_again = finished.output.splitlines()
    assert good == "[1, 2, 3] 2 False"
    assert raised in ("KeyError shard 1 ('e'): 'e'", "KeyError shard 2 ('f'): 'f'")
    assert killed.startswith("ComputeError shard 0 ('dies'): its worker was killed by SIGKILL")
    assert computed_again == "False"


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGINT])
def test_workers_end_with_their_parent(number):
    # One write for each line, since the workers share the pipe. An unbuffered print makes two.
    work = r"lambda _: (os.write(1, b'%d\n' % os.getpid()), time.sleep(100))"
    code = f"import os, time, rank0util; rank0util.on_shards(workers=2)({work})([1, 2])"
    with subprocess.Popen(
        [sys.executable, "-c", code], stdout=subprocess.PIPE, preexec_fn=hear_ctrl_c
    ) as parent:
        workers = [int(parent.stdout.readline()) for _ in range(2)]
        parent.send_signal(number)
        parent.wait(30)
    wait_for(lambda: not any(map(is_running, workers)), 30)


def hear_ctrl_c():
    signal.signal(signal.SIGINT, signal.SIG_DFL)


def one_slow_shard(shard, size):
    """Shard 0 ends only after all the others, which the other ranks must therefore take."""
    mark(f"ran {shard}")
    mark("began")
    wait_for_marks("began", 10 if shard == 0 else 4)
    return np.full(size, shard), os.getpid()


def share_shards(rank, how, size):
    start_group(how)
    results = on_shards()(one_slow_shard)(None if rank == 3 else range(10), size)
    return [int(array[-1]) for array, _ in results], len({pid for _, pid in results}), group_works()


@pytest.mark.parametrize(("how", "size"), [("none", 1), ("tcp", 1 << 18)])
def test_free_ranks_take_the_next_shard_and_rank_0_stores_all(how, size, tmp_path):
    for _ in range(2):
        assert (
            values(fork_ranks(share_shards, on_nodes("0110", tmp_path), how, size))
            == [(list(range(10)), 4, True)] * 4
        )
        max(entries_in(tmp_path / "0"), key=lambda entry: entry.stat().st_size).unlink()  # the merged result
    assert runs(range(10)) == [1] * 10
    assert not entries_in(tmp_path / "1")


def faulty(shard, victim, how):
    mark("began")
    wait_for_marks("began", 3)
    if os.environ["RANK"] == victim and not marks("struck"):
        scene("victim").write_text(str(shard))
        wait_for_marks("done", 5)
        mark("struck")
        if how == "dies":
            time.sleep(0.5)
            os.kill(os.getpid(), signal.SIGKILL)
        raise ValueError("frame 7 is bad")
    mark("done")
    return [shard]


def meet_a_fault(rank, victim, how):
    return attempt(on_shards(operator.add)(faulty), range(6), victim, how)


@pytest.mark.parametrize(("victim", "how"), [("2", "raises"), ("0", "raises"), ("2", "dies"), ("0", "dies")])
def test_a_fault_ends_all_ranks_with_its_shard_and_a_rerun_repeats_nothing(victim, how, tmp_path):
    outcomes = values(fork_ranks(meet_a_fault, on_nodes("011", tmp_path), victim, how, check=False))
    shard = scene("victim").read_text()
    assert sum(map(bool, outcomes)) == 3 - (how == "dies")
    for raised in filter(None, outcomes):
        line = raised.message.splitlines()[0]
        assert f"shard {shard} ({shard})" in line and "Rank0Error" in raised.kinds
        assert (f"rank {victim} died" if how == "dies" else "frame 7 is bad") in line
    assert values(fork_ranks(meet_a_fault, on_nodes("011", tmp_path), victim, how)) == [list(range(6))] * 3
    assert len(marks("done")) == 6


def disagree(rank):
    cases = [([1, 2 + rank], 1), ([1], None if rank else 1)]
    return [attempt(concatenated, *arguments) for arguments in cases]


def test_ranks_must_agree_on_the_shards_and_the_arguments():
    for shards, times in values(fork_ranks(disagree, 2)):
        assert shards.kind == times.kind == CoordinationError.__name__
        assert "'shard'" in shards.message and "'times'" in times.message


def nest(rank):
    inner = on_shards(operator.add)(lambda shard: concatenated(range(shard)))
    return on_rank0(lambda: concatenated(range(4)))(), inner([1, 2, 3])


def test_inside_another_call_it_does_every_shard():
    assert values(fork_ranks(nest, 2)) == [("0123", "001012")] * 2


def test_ranks_that_cannot_meet_get_the_whole_result(monkeypatch, caplog):
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "4")
    assert concatenated(range(5)) == "01234"
    assert "not divided" in caplog.text


def test_the_local_device_follows_the_local_rank(monkeypatch):
    import torch  # Not at the top, since every worker imports this module.

    assert on_shards(device="meta")(lambda _: pinned_device().type)([0]) == ["meta"]
    monkeypatch.setenv("LOCAL_RANK", "2")
    monkeypatch.setenv("RANK", "6")
    monkeypatch.setenv("WORLD_SIZE", "8")
    for count, device in (4, "cuda:2"), (1, "cuda:0"):
        monkeypatch.setattr(torch.cuda, "device_count", lambda count=count: count)
        assert local_device() == device
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    with pytest.raises(Rank0Error, match="sees none"):
        on_shards(device="local")(spell)([0])


def ask_for_a_gpu(rank, own):
    return attempt(on_shards(device=f"cuda:{rank * own}")(spell), [0])


@pytest.mark.parametrize("own", [False, True])
def test_ranks_of_a_node_that_name_one_gpu_are_warned(own):
    first, *_ = fork_ranks(ask_for_a_gpu, on_nodes("010"), own, env={"CUDA_VISIBLE_DEVICES": ""})
    assert ("rank 0, rank 2 would share one GPU" in first.output) != own
