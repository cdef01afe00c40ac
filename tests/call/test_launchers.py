"""Whole scripts in new interpreters, under the launchers that come with torch."""

import json
import sys

import pytest

from tests.call.scene import marks, scene
from tests.launch import fork_python, free_port, launch, run_commands

SCRIPT = """
import json, multiprocessing, os, sys, time
from dataclasses import dataclass
from pathlib import Path

from rank0util import on_rank0, world


@dataclass
class Result:
    rank: int
    square: int


@on_rank0
def square(x):
    with open(Path(os.environ["SCENE"], f"square {x}"), "a") as file:
        print(os.getpid(), file=file)
    return Result(world().rank, x * x)


@on_rank0(cache=False)
def fragile():
    if os.environ.get("TORCHELASTIC_RESTART_COUNT") == "0" and os.environ["TORCHELASTIC_MAX_RESTARTS"] != "0":
        os._exit(1)
    return os.environ.get("TORCHELASTIC_RESTART_COUNT")


def main(spawned_rank=None):
    import torch
    import torch.distributed as dist

    results = []
    if spawned_rank is None:
        results += [square(2), square(2)]
        if world().rank == 1:
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                pool.map(square, [9])
        attempt = fragile()
        dist.init_process_group("gloo")
    else:
        attempt = None
        dist.init_process_group("gloo", rank=spawned_rank, world_size=2)
    results += [square(2), square(3)]
    total = torch.ones(1)
    dist.all_reduce(total)
    assert all(type(result) is Result for result in results)
    report = {"results": [vars(result) for result in results], "total": total.item(), "attempt": attempt}
    Path(os.environ["SCENE"], f"report {world().rank}").write_text(json.dumps(report))
    dist.destroy_process_group()


if __name__ == "__main__":
    if "spawn" in sys.argv:
        import torch.multiprocessing

        torch.multiprocessing.spawn(main, nprocs=2)
    else:
        main()
"""


@pytest.fixture
def script(tmp_path):
    path = tmp_path / "train.py"
    path.write_text(SCRIPT)
    return path


def check_reports(squares, attempt=None):
    results = [{"rank": 0, "square": square} for square in squares]
    for rank in range(2):
        report = json.loads(scene(f"report {rank}").read_text())
        assert report == {"results": results, "total": 2, "attempt": attempt}
    assert [len(marks("square 2")), len(marks("square 3"))] == [1, 1]


def test_plain_processes(script):
    launch([script], 2)
    check_reports([4, 4, 4, 9])
    assert len(marks("square 9")) == 1


def test_torchrun_with_an_elastic_restart_in_the_middle_of_a_call(script):
    launch(["--max-restarts=1", script], 2, use_torchrun=True, deadline=280)
    check_reports([4, 4, 4, 9], attempt="1")


WORKERS = """
import multiprocessing, os
from rank0util import on_rank0

os.environ.update(RANK=os.environ["PMI_RANK"], WORLD_SIZE=os.environ["PMI_SIZE"])


@on_rank0(join_timeout=5)
def square(x):
    return x * x


if __name__ == "__mp_main__":
    print("top level", square(2))
if __name__ == "__main__":
    for method in ("fork", "spawn"):
        worker = multiprocessing.get_context(method).Process(target=square, args=(3,))
        worker.start()
        worker.join()
        assert worker.exitcode == 0
"""


def test_the_workers_of_a_rank_that_has_set_variables_wait_for_nobody(tmp_path):
    (tmp_path / "workers.py").write_text(WORKERS)
    place = {"PMI_RANK": 1, "PMI_SIZE": 2, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
    (finished,) = run_commands([([sys.executable, tmp_path / "workers.py"], place)])
    assert "top level 4" in finished.output


def test_torch_multiprocessing_spawn(script):
    address = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
    fork_python([script, "spawn"], [address])
    check_reports([4, 9])
