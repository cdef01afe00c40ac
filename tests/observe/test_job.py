"""What the user's code asks about its job counts: variables, the command line, the ranks and more."""

import argparse
import functools
import os
import shutil
import sys
from os import getcwd
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.distributed import get_world_size
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset

from rank0util import Rank0Error, on_rank0, on_shards, unsharded, world
from rank0util.cli import main
from tests.launch import fork_ranks, values
from tests.state.calls import follows_edits, stamp, stamped


@pytest.mark.parametrize("name", ["NUMBER", "SLURM_JOB_ID", "LOCAL_RANK"])
def test_a_variable_counts_if_the_users_code_reads_it_and_its_value_is_not_stored(
    name, monkeypatch, cache_dir, caplog, capsys
):
    call = stamped(lambda: shutil.get_terminal_size() and int(os.getenv(name, "1").removeprefix("secret")))
    follows_edits(lambda number: number > 1 and monkeypatch.setenv(name, f"secret{number}"), call)
    assert f"changed: environment variable {name}" in caplog.text
    before = call()
    monkeypatch.setenv("COLUMNS", "9")
    assert call() == before
    for entry in cache_dir.glob("*.r0"):
        assert b"secret" not in entry.read_bytes()
        assert main(["cache", "show", entry.name]) == 0
        assert f"environment variable {name}" in capsys.readouterr().out


@pytest.mark.parametrize(
    "copy", [lambda: dict(os.environ), lambda: os.environ.copy(), lambda: {**os.environ}]
)
def test_a_copy_of_the_environment_counts_whole_but_for_the_launchers(copy, monkeypatch):
    monkeypatch.setenv("SLURM_JOB_ID", "1")
    call = stamped(lambda: int(copy().get("NUMBER", 1)))
    follows_edits(lambda number: number > 1 and monkeypatch.setenv("NUMBER", str(number)), call)
    before = call()
    monkeypatch.setenv("SLURM_JOB_ID", "2")
    assert call() == before


def parsed():
    (parser := argparse.ArgumentParser()).add_argument("number", type=int)
    return parser.parse_args().number


@pytest.mark.parametrize("read", [lambda: int(sys.argv[-1]), lambda: int(" ".join(sys.argv)[-1]), parsed])
def test_the_command_line_counts_only_if_it_is_read(read, monkeypatch):
    silent = stamped(lambda: len(sys.argv[0]) * 0)
    before = silent()
    follows_edits(lambda number: monkeypatch.setattr(sys, "argv", ["train.py", str(number)]), stamped(read))
    assert silent() == before


def test_the_working_directory_counts_if_it_is_asked_for(monkeypatch):
    def move(number):
        (
            Path(f"../{number}" if number > 1 else "1").mkdir(),
            monkeypatch.chdir(f"../{number}" if number > 1 else "1"),
        )

    follows_edits(move, stamped(lambda: int(Path.cwd().name)))


@pytest.mark.parametrize(
    "ask",
    [
        os.getcwd,
        Path.cwd,
        lambda: getcwd(),
        lambda: os.getcwdb(),
        functools.partial(os.path.abspath, "data"),
        functools.partial(os.getenv, "NUMBER"),
        functools.partial(os.path.expandvars, "$NUMBER"),
    ],
)
def test_pythons_own_functions_ask_for_the_user_who_decorates_or_imports_them(ask, monkeypatch, caplog):
    start = Path.cwd()
    for number in "122":
        (start / number).mkdir(exist_ok=True)
        monkeypatch.chdir(start / number)
        monkeypatch.setenv("NUMBER", number)
        assert on_rank0(ask)() == ask()
    assert caplog.text.count("cache hit") == 1


@pytest.mark.parametrize("isolate", [False, True])
def test_autocast_and_no_grad_count(isolate):
    product = on_rank0(isolate=isolate)(lambda x: (x @ x).requires_grad_(torch.is_grad_enabled()))
    assert isolate or (product(torch.eye(2)).dtype, product(torch.eye(2)).requires_grad) == (
        torch.float32,
        True,
    )
    with torch.autocast("cpu", torch.bfloat16), torch.no_grad():
        result = product(torch.eye(2))
    assert (result.dtype, result.requires_grad) == (torch.bfloat16, False)


SIZES = [
    lambda: get_world_size() if dist.is_initialized() else 1,
    lambda: world().size,
    lambda: int(os.environ.get("WORLD_SIZE", 1)),
]


def logs_on_rank_0():
    return world().rank == 0 and (not dist.is_initialized() or dist.get_rank() == 0) and stamp()


def sizes(rank=None):
    if rank is not None:
        dist.init_process_group("gloo")
    return [on_rank0(size)() for size in SIZES], on_rank0(logs_on_rank_0)()


def test_the_worlds_size_counts_only_if_it_is_read():
    alone, once = sizes()
    assert alone == [1, 1, 1] and values(fork_ranks(sizes, 2)) == [([2, 2, 2], once)] * 2


class Asking(IterableDataset):
    def __iter__(self):
        rank, size = (dist.get_rank(), get_world_size()) if dist.is_initialized() else (0, 1)
        yield from range(rank, 8, size)


class FromVariables(IterableDataset):
    def __iter__(self):
        return iter(range(int(os.environ.get("RANK", 0)), 8, int(os.environ.get("WORLD_SIZE", 1))))


class Told(IterableDataset):
    def __init__(self):
        self.rank, self.world_size = world().rank, world().size

    def __iter__(self):
        return iter(range(self.rank, 8, self.world_size))


class Sliced(IterableDataset):
    def __init__(self):
        self.items = list(range(world().rank, 8, world().size))

    def __iter__(self):
        return iter(self.items)


def outcome(call):
    try:
        return call()
    except Rank0Error as error:
        return type(error).__name__


def streams(rank):
    dist.init_process_group("gloo")
    total = on_rank0(lambda data: int(sum(data)))
    calls = [
        *(lambda cls=cls: total(cls()) for cls in (Asking, FromVariables, Told, Sliced)),
        lambda: total(DataLoader(Asking(), num_workers=1)),
        lambda: total(unsharded(DataLoader(Told()))),
        lambda: on_shards(max)(lambda shard: sum(Asking()))([0, 1]),
        lambda: on_rank0(lambda: DistributedSampler(range(8)))(),
        lambda: total.local(Asking()),
    ]
    return list(map(outcome, calls))


def test_a_stream_that_divides_itself_by_rank_gives_the_whole_or_an_error():
    on_rank0(lambda: DistributedSampler(range(8), world().size, 0))()
    common = [28, 28, "ComputeError", "CoordinationError", 28, 28, 28, "ComputeError"]
    assert values(fork_ranks(streams, 2)) == [[*common, 12], [*common, 16]]
