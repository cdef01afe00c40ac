"""`precompute` on scripts, each in a process of its own. `tests/trainers` runs the launchers under it."""

import os
import re
import runpy
import sys

import pytest

from rank0util.cli import main
from tests.atoms.samples import write_system
from tests.launch import fork_ranks

WORK = """
import argparse, time
import torch
import torch.distributed as dist
from rank0util import on_shards
from rank0util.atoms import dataset_stats

@on_rank0
def total(config):
    print("scanning")
    time.sleep(0.1)
    return sum(map(int, Path(config.data).read_text().split()))

def step():
    weight = torch.zeros(1, requires_grad=True)
    torch.optim.SGD([weight], lr=1).step()

parser = argparse.ArgumentParser()
parser.add_argument("--data", default="numbers.txt")
parser.add_argument("--lr", default=0.1)
config = parser.parse_args()
"""
TORCHRUN_SCRIPT = """
dist.init_process_group(os.environ.get("BACKEND", "nccl"))
if "BACKEND" not in os.environ:
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
print("total", total(config), "of", dist.get_world_size(), flush=True)
if "BACKEND" not in os.environ:
    torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1), device_ids=[0])
    try:
        step()
    finally:
        Path("checkpoint").touch()
"""


def _command(rank, folder, words):
    os.chdir(folder)
    sys.exit(main(["precompute", *words]))


def _job(rank, folder, *words):
    os.chdir(folder)
    sys.argv = list(words)
    runpy.run_path(str(folder / words[0]), run_name="__main__")


@pytest.fixture
def precompute(project):
    def run(script, *words, env=None):
        project.write("train.py", WORK + script)
        words = words or ["--", "train.py"]
        return fork_ranks(_command, [env or {}], project.folder, words, check=False)[0]

    project.write("numbers.txt", "1 2")
    return run


def test_a_torchrun_script_stops_before_it_trains_and_the_job_hits(precompute, project):
    run = precompute(TORCHRUN_SCRIPT, "--", "train.py", "--lr", "1", env={"RANK": "3", "WORLD_SIZE": "8"})
    assert run.code == 0 and "total 3 of 1" in run.output
    assert re.search(r"^total +stored +(\d+\.\d) s\nThe job will save \1 s", run.output, re.MULTILINE)
    assert not (project.folder / "checkpoint").exists()
    for rank in fork_ranks(_job, 2, project.folder, "train.py", "--lr", "2", env={"BACKEND": "gloo"}):
        assert "total 3 of 2" in rank.output and "scanning" not in rank.output


def test_a_second_run_finds_the_result_and_succeeds(precompute):
    precompute("total(config)")
    run = precompute("total(config); total(config)", "--", "-m", "train")
    assert run.code == 0 and len(re.findall(r"total +found +(?!0\.0 )", run.output)) == 1


def test_until_stops_once_that_function_is_stored(precompute, cache_dir):
    script = "total(config); sys.exit('went on')"
    run = precompute(script, "--until", "total", "--", "train.py")
    assert run.code == 0 and "went on" not in run.output
    assert [path.suffix for path in cache_dir.iterdir() if path.is_file()] == [".r0"]
    run = precompute("total(config)", "--until", "totl", "--", "train.py")
    assert run.code == 1 and "no result of totl was stored" in run.output


@pytest.mark.parametrize("fault", ["torch.zeros(1).cuda()", "sys.exit(3)"])
def test_a_later_failure_is_reported_with_what_was_stored(precompute, fault):
    run = precompute(f"total(config); {fault}")
    assert run.code == 1 and re.search(r"total +stored", run.output)
    assert re.search(r"the script failed \(.+\), but what it had stored stays.*--until total", run.output)


@pytest.mark.parametrize(
    ("script", "message"),
    [
        ("on_rank0(cache=False)(total.__wrapped__)(config)", r"not stored \(cache=False\)(.|\n)*nothing was"),
        ("1 / 0", r"failed \(ZeroDivisionError: division by zero\), and nothing was stored"),
    ],
)
def test_a_run_that_stored_nothing_is_an_error(precompute, script, message):
    run = precompute(script)
    assert run.code == 1 and re.search(message, run.output)


@pytest.mark.parametrize("words", [[], ["-m"], ["-m", "absent"], ["python"], ["absent.py"]])
def test_a_command_that_names_no_script(words, capsys, monkeypatch):
    monkeypatch.setattr(sys, "argv", [""])
    monkeypatch.setattr(sys, "path", sys.path.copy())
    assert main(["precompute", "--", *words]) == 1
    assert re.search("name the training script|there is no (script|module)", capsys.readouterr().err)


def test_calls_pinned_to_a_gpu_run_on_the_cpu_and_only_the_outermost_count(precompute, project):
    write_system(project.folder / "system")
    script = """
@on_rank0(device="cuda:0")
def fit():
    step()
    return total(config), torch.zeros(1).device.type

@on_shards(device="local")
def double(shard):
    return 2 * shard

def train(rank, ranks):
    dist.init_process_group("nccl", "tcp://127.0.0.1:1", rank=rank, world_size=ranks)
    print(fit(), double([1, 2]), dataset_stats("system", 3, device="cuda:1").frames)
    step()

torch.multiprocessing.spawn(train, args=(4,), nprocs=4)
"""
    run = precompute(script)
    assert run.code == 0 and "(3, 'cpu') [2, 4] 4" in run.output
    assert re.findall(r"^(\w+) +stored", run.output, re.MULTILINE) == ["fit", "double", "dataset_stats"]


def test_a_call_in_the_background_is_waited_for_and_lets_nothing_train(precompute):
    run = precompute("""
import threading
began = threading.Event()

@on_rank0(version=1, key={"global began": None})
def slow():
    began.set()
    time.sleep(1)

def train(rank):
    threading.Thread(target=slow).start()
    began.wait()
    step()
    print("trained")

torch.multiprocessing.start_processes(train, nprocs=2)
""")
    assert run.code == 0 and re.search("^slow +stored", run.output, re.MULTILINE)
    assert "trained" not in run.output


@pytest.mark.parametrize("flags", [[], ["--until", "total"], ["--wrap", "train:step"]])
def test_a_call_that_the_trainers_own_cache_skips_blocks_no_job(precompute, flags):
    run = precompute("Path('numbers.txt').exists() or total(config)", *flags, "--", "train.py")
    assert run.code == 0 and "warning: nothing was stored" in run.output
    assert ("train:step was never called" in run.output) == ("--wrap" in flags)


def test_until_may_name_a_function_that_is_skipped(precompute):
    run = precompute("on_rank0(sum)([1])", "--until", "total", "--", "train.py")
    assert run.code == 0 and re.search("sum +stored", run.output)


@pytest.mark.parametrize(
    "words",
    [
        "--wrap train:scan -- python -u train.py",
        "--wrap train:scan -- torchrun --nnodes 4 --nproc-per-node 8 -m train --lr 1",
        "-- torchrun --nproc-per-node 8 -m rank0util launch --wrap train:scan -- train.py",
    ],
)
def test_it_takes_the_jobs_own_command(precompute, words):
    run = precompute("def scan(): return 1\nscan(); step(); print('trained')", *words.split())
    assert run.code == 0 and re.search("scan +stored", run.output) and "trained" not in run.output
