import importlib.util
import os
import re
import signal
import subprocess
import sys
import threading
import time

import pytest

from rank0util import ComputeError, on_rank0, on_shards, pinned_device
from rank0util.processes import child
from rank0util.processes.masks import mask_for
from tests.call.scene import attempt, is_running
from tests.launch import fork_ranks, run_commands, values, wait_for
from tests.limited import MIB, child_cgroup, run_script


def variables(text):
    names = {"ZE": "ZE_AFFINITY_MASK", "ONEAPI": "ONEAPI_DEVICE_SELECTOR"}
    pairs = (pair.split("=") for pair in text.split())
    return {names.get(name, f"{name}_VISIBLE_DEVICES"): value for name, value in pairs}


@pytest.mark.parametrize(
    ("device", "parent", "shown", "there"),
    [
        ("cpu", "HIP=1 ROCR=1", "", "cpu"),
        ("cuda:2", "", "CUDA=2 HIP=2", "cuda:0"),
        ("cuda:1", "CUDA=4,6,7", "CUDA=6 HIP=6", "cuda:0"),
        ("cuda:1", "CUDA=GPU-a,GPU-b", "CUDA=GPU-b HIP=GPU-b", "cuda:0"),
        ("cuda:1", "HIP=2,3", "CUDA=1 HIP=3", "cuda:0"),
        ("cuda:1", "HIP= CUDA=2,3", "CUDA=3 HIP=3", "cuda:0"),
        ("cuda:1", "ROCR=4,5", "CUDA=1 HIP=1", "cuda:0"),
        ("cuda:1", "ROCR=4,5 CUDA=4,5", "CUDA=5 HIP=1", "cuda:0"),
        ("xpu:1", "", "ZE=1", "xpu:0"),
        ("xpu:1", "ZE=4,5,6 ONEAPI=level_zero:0,2", "ZE=6 ONEAPI=level_zero:0", "xpu:0"),
    ],
)
def test_the_mask_narrows_within_the_parents(device, parent, shown, there):
    hidden = {"cuda": "CUDA=-1 HIP=-1", "xpu": "ZE=-1 ONEAPI=*:cpu"}
    hidden.pop(device.partition(":")[0], None)
    assert mask_for(device, variables(parent)) == (variables(" ".join([*hidden.values(), shown])), there)


@pytest.mark.parametrize("hip", [None, "6.4"])
@pytest.mark.parametrize("parent", ["", "ROCR=4,5", "ROCR=0,1 CUDA=0,1", "ROCR=4,5,6 HIP=2,1", "CUDA=3,2"])
def test_torch_itself_counts_one_device_under_the_mask_or_none(parent, hip, monkeypatch):
    import torch  # Not at the top, since many children import this module.

    monkeypatch.setattr(torch.version, "hip", hip)
    for device, count in (("cuda:1", 1), ("cpu", 0)):
        for name, value in (variables(parent) | mask_for(device, variables(parent))[0]).items():
            monkeypatch.setenv(name, value)
        assert len(torch.cuda._parse_visible_devices()) == count


def send_a_model_from_a_gpu(rank):
    import torch

    model = torch.nn.Linear(3, 2)
    model.device, rows, plain = torch.device("cuda:1"), model.weight.detach()[1:], torch.ones(2)
    # torch saves these storages as it would those on a second GPU, and could load them only onto one.
    on_gpu = {parameter.data_ptr() for parameter in model.parameters()}
    torch.serialization.register_package(
        0, lambda s: "cuda:1" if s.data_ptr() in on_gpu else None, lambda *_: None
    )

    def places():
        tensors = model.weight, rows, plain
        return type(model.weight), [str(t.device) for t in tensors], model.device == pinned_device()

    def values():
        return places(), model(torch.ones(3)).tolist()

    return on_rank0(isolate=True, cache=False)(values)(), model(torch.ones(3)).tolist()


def test_a_model_on_a_gpu_moves_to_the_childs_device():
    import torch

    (((places, there), here),) = values(fork_ranks(send_a_model_from_a_gpu, 1))
    assert places == (torch.nn.Parameter, ["cpu"] * 3, True)
    assert there == here


SCRIPT = """
import os
from dataclasses import dataclass

import numpy as np

from rank0util import on_rank0, world

SCALE = 3

@dataclass
class Result:
    values: np.ndarray
    pid: int
    seen: tuple

class Box:
    @on_rank0(isolate=True)
    def clone(self):
        return Box()

class Odd(Exception):
    pass

@on_rank0
def helper(n):
    return np.arange(n) * SCALE

@on_rank0(isolate=True)
def work(n):
    if n < 0:
        raise Odd("negative")
    return Result(helper(n), os.getpid(), (world().size, os.environ["CUDA_VISIBLE_DEVICES"]))

for result in work(500_000), work(500_000):
    assert type(result) is Result and result.values[2] == 6
    assert result.pid != os.getpid() and result.seen == (1, "-1")
assert type(Box().clone()) is Box
try:
    work(-1)
except Odd as error:
    assert "in work" in str(error.__cause__)
    print("all as expected")
"""


@pytest.mark.parametrize("has_file", [True, False])
def test_functions_and_classes_of_a_script_or_a_notebook_work(has_file, tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    command = [sys.executable, *([tmp_path / "script.py"] if has_file else ["-c", SCRIPT])]
    (finished,) = run_commands([(command, {"SLURM_PROCID": 0, "SLURM_STEP_NUM_TASKS": 2})])
    assert "all as expected" in finished.output


POOL = """
import dataclasses, multiprocessing
from rank0util import on_rank0

@dataclasses.dataclass
class Result:
    total: int

def double(x):
    return Result(2 * x)

@on_rank0(isolate=True)
def work():
    with multiprocessing.get_context("fork").Pool(1) as pool:
        return pool.map(double, [2])

@on_rank0(isolate=True)
def lone():
    return double(2)

def main():
    assert work() == [Result(4)]
    print("all as expected")

if __name__ == "__main__":
    multiprocessing.get_context("spawn").Process(target=main).start()
"""


def test_a_spawned_rank_can_isolate_a_function_that_uses_a_pool(tmp_path):
    (tmp_path / "script.py").write_text(POOL)
    assert "all as expected" in run_commands([([sys.executable, tmp_path / "script.py"], {})])[0].output


def test_a_module_that_was_loaded_by_path_is_sent_along(tmp_path, monkeypatch):
    (tmp_path / "by_path.py").write_text(POOL)
    spec = importlib.util.spec_from_file_location("by_path", tmp_path / "by_path.py")
    monkeypatch.setitem(sys.modules, "by_path", module := importlib.util.module_from_spec(spec))
    spec.loader.exec_module(module)
    assert module.lone() == module.Result(4)


def test_a_thread_that_the_work_leaves_running_does_not_hold_up_the_result():
    def leave_a_thread():
        threading.Thread(target=time.sleep, args=(600,)).start()
        return "done"

    assert on_rank0(isolate=True, timeout=120)(leave_a_thread)() == "done"


def end_the_child(rank):
    isolated = on_rank0(isolate=True)
    return [
        attempt(isolated(lambda: os.kill(os.getpid(), signal.SIGKILL))),
        attempt(isolated(lambda: os.kill(os.getpid(), signal.SIGTERM))),
        attempt(isolated(lambda: os._exit(0))),
    ]


def test_a_child_that_dies_is_an_error_on_every_rank():
    for killed, terminated, exited in values(fork_ranks(end_the_child, 2)):
        assert {killed.kind, terminated.kind, exited.kind} == {"ComputeError"}
        assert "killed by SIGKILL" in killed.message
        assert "memory" in killed.message.lower()
        assert "killed by SIGTERM. Memory is an unlikely cause" in terminated.message
        assert "exited with code 0 and no result" in exited.message


@pytest.mark.parametrize(("kills", "words"), [(3, "unlikely"), (4, "most likely"), (None, "does not say")])
def test_the_kernels_count_decides_whether_memory_is_blamed(kills, words, monkeypatch):
    monkeypatch.setattr(child.limits, "oom_kill_count", lambda: kills)
    assert words in child._describe_exit(-signal.SIGKILL, 3)


def test_a_real_oom_kill_takes_the_child_and_is_blamed_on_memory():
    script = """
        from rank0util import on_rank0

        join_cgroup()
        on_rank0(isolate=True, cache=False)(lambda: len(b"x" * (400 * MIB)))()
    """
    with child_cgroup(200 * MIB) as cgroup:
        finished = run_script(script, cgroup=cgroup)
    assert finished.returncode == 1
    assert "killed by SIGKILL. It most likely ran out of memory" in finished.stderr


def test_what_cannot_cross_between_the_processes_is_explained():
    def raise_the_unpicklable():
        raise ValueError("held", threading.Lock())

    with pytest.raises(ComputeError, match="cannot be pickled"):
        on_rank0(isolate=True, cache=False)(lambda lock: 1)(threading.Lock())
    with pytest.raises(ComputeError, match=r"ValueError.*held"):
        on_rank0(isolate=True)(raise_the_unpicklable)()


def sleeper(folder):
    def sleep_with_a_grandchild():
        grandchild = subprocess.Popen(["sleep", "600"])
        (folder / "partial").write_text(f"{os.getpid()} {grandchild.pid}")
        (folder / "partial").rename(folder / "pids")
        time.sleep(600)

    return sleep_with_a_grandchild


def signal_the_parent(rank, folder, number):
    def send():
        wait_for((folder / "pids").exists)
        os.kill(os.getpid(), number)

    threading.Thread(target=send).start()
    raised = attempt(on_rank0(isolate=True, cache=False)(sleeper(folder)))
    wait_for(lambda: not any(is_running(int(pid)) for pid in (folder / "pids").read_text().split()))
    return raised.kind


def test_ctrl_c_ends_the_child_and_what_it_started(tmp_path):
    assert values(fork_ranks(signal_the_parent, 1, tmp_path, signal.SIGINT)) == ["KeyboardInterrupt"]


def kill_one_and_watch(rank, folder):
    if rank == 0:
        return signal_the_parent(rank, folder, signal.SIGKILL)
    wait_for((folder / "pids").exists)
    wait_for(lambda: not is_running(int((folder / "pids").read_text().split()[0])))
    return "the child is gone"


def test_the_child_dies_with_its_parent(tmp_path):
    parent, watcher = fork_ranks(kill_one_and_watch, [{}, {}], tmp_path, check=False)
    assert (parent.code, watcher.value) == (-signal.SIGKILL, "the child is gone")


def test_a_timeout_ends_a_child_that_nothing_else_could_interrupt():
    with pytest.raises(TimeoutError):
        on_rank0(isolate=True, timeout=2)(lambda: sum(range(10**15)))()


def suspend(shard=0):
    return shard or os.kill(os.getpid(), signal.SIGSTOP)


@pytest.mark.parametrize("who", ["isolated", "worker"])
def test_a_child_that_stays_suspended_is_named_and_ended(who):
    with pytest.raises(ComputeError, match=r"was suspended.*join_timeout=0\.5") as raised:
        if who == "isolated":
            on_rank0(isolate=True, join_timeout=0.5)(suspend)()
        else:
            on_shards(workers=2, join_timeout=0.5)(suspend)([0, 1])
    assert not is_running(int(re.search(r"\(process (\d+)\)", str(raised.value))[1]))


def test_the_child_inherits_the_default_dtype():
    import torch

    torch.set_default_dtype(torch.float64)
    try:
        assert on_rank0(isolate=True)(lambda: torch.ones(1))().dtype is torch.float64
    finally:
        torch.set_default_dtype(torch.float32)
