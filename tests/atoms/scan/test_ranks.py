"""`dataset_stats` in several real processes."""

import contextlib
import io
import json
import os
import signal
import sys
import time

import numpy as np
import pytest
import torch

from rank0util import Rank0Error
from rank0util.atoms import dataset_stats
from rank0util.atoms.scan import call, shards
from rank0util.cli import main
from rank0util.processes import Child
from tests.atoms.samples import content, structures, write_system, write_xyz
from tests.launch import fork_python, fork_ranks, launch, run_commands, values, wait_for

BEFORE_THE_GROUP = """
import json, sys, torch, torch.distributed as dist
from rank0util.atoms import dataset_stats

report = dataset_stats(sys.argv[1], cutoff=6.0)
dist.init_process_group("gloo")
total = torch.ones(1)
dist.all_reduce(total)
again = dataset_stats(sys.argv[1], cutoff=6.0)
with open(f"{dist.get_rank()}.json", "w") as file:
    json.dump([report.to_dict(), again.to_dict(), total.item()], file)
dist.destroy_process_group()
"""


@pytest.fixture
def data(tmp_path):
    write_xyz(tmp_path / "data" / "big.xyz", structures(60))
    write_xyz(tmp_path / "data" / "small.xyz", structures(1, seed=1))
    write_system(tmp_path / "data" / "system", frames=20)
    return tmp_path / "data"


def test_torchrun_ranks_find_a_precomputed_entry_and_then_make_their_own_group(data, tmp_path):
    expected = {**dataset_stats(data, 6).to_dict(), "cached": True}
    (tmp_path / "train.py").write_text(BEFORE_THE_GROUP)
    launch(["train.py", data], 3, use_torchrun=True, cwd=tmp_path)
    for rank in range(3):
        assert json.loads((tmp_path / f"{rank}.json").read_text()) == [expected, expected, 3]


def test_the_distributed_command_makes_the_report_and_the_entry_of_one_process(data, tmp_path, cache_dir):
    alone = dataset_stats(data, [3, 4], cache=tmp_path / "alone")
    words = [
        "-m",
        "rank0util",
        "stats",
        data,
        "--cutoff",
        3,
        4,
        "--distributed",
        "--output",
        tmp_path / "r.json",
    ]
    assert "".join(rank.output for rank in fork_python(words, 3)).count("Neighbors within 3") == 1
    assert json.loads((tmp_path / "r.json").read_text()) == alone.to_dict()
    assert sorted(p.name for p in cache_dir.glob("*.r0")) == sorted(
        p.name for p in tmp_path.glob("alone/*.r0")
    )
    assert dataset_stats(data, [3, 4]).to_dict() == {**alone.to_dict(), "cached": True}


def scan_shares(rank, data, options):
    shards.SHARD_BYTES, read_chunks, frames = 2000, call.read_chunks, []

    def counting(*arguments):
        (data.parent / f".rank {rank} began").touch()
        wait_for(lambda: len(list(data.parent.glob(".rank * began"))) == 3)
        for chunk in read_chunks(*arguments):
            frames.append(len(chunk.frames))
            yield chunk

    call.read_chunks = counting
    first, second = (dataset_stats(data, 4, distributed=True, **options) for _ in range(2))
    return content(first), content(second), second.cached, sum(frames)


@pytest.mark.parametrize(
    ("name", "options"),
    [("big.xyz", {}), ("", {"frames": "1::2"}), ("", {"cache": False})],
)
def test_every_rank_scans_a_share_and_no_frame_is_scanned_twice(data, name, options):
    expected = content(dataset_stats(data / name, 4, **{**options, "cache": False}))
    results = values(fork_ranks(scan_shares, 3, data / name, options))
    cached = options.get("cache", True)
    assert [result[:3] for result in results] == [(expected, expected, cached)] * 3
    shares = [result[3] for result in results]
    assert min(shares) > 0
    assert sum(shares) == expected["frames"] * (1 if cached else 2)


def error_of(rank, paths, options):
    if options.pop("die", False):
        call.read_chunks = lambda *_: (
            os.kill(os.getpid(), signal.SIGKILL) if rank == 1 else time.sleep(2) or []
        )
    with pytest.raises(Rank0Error) as caught:
        dataset_stats(paths[rank], 4, **options)
    return type(caught.value).__name__, str(caught.value)


@pytest.mark.parametrize("distributed", [False, True])
def test_a_bad_frame_ends_every_rank_with_its_cause(tmp_path, cache_dir, distributed):
    frames = structures(30)
    frames[28].positions[0, 0] = np.nan
    path = write_xyz(tmp_path / "a.xyz", frames)
    for _, message in values(fork_ranks(error_of, 3, [path] * 3, {"distributed": distributed})):
        assert "a.xyz, frame 28: atom 0 has a non-finite coordinate" in message.splitlines()[0]
    assert not list(cache_dir.glob("*.r0"))


def message_of_command(rank, path):
    with contextlib.redirect_stderr(io.StringIO()) as said:
        return main(["stats", str(path), "--cutoff", "4", "--distributed"]), said.getvalue()


def test_the_command_shows_no_rank_a_traceback_for_a_bad_file(tmp_path):
    (tmp_path / "a.xyz").write_text("1\n\nH 0 0 0\n1\n\nH 0 0 x\n")
    for status, said in values(fork_ranks(message_of_command, 2, tmp_path / "a.xyz")):
        assert status == 1 and "a.xyz, line 6" in said and "Traceback" not in said


def test_a_killed_rank_ends_a_distributed_scan(data):
    first, killed, last = fork_ranks(error_of, 3, [data] * 3, {"distributed": True, "die": True}, check=False)
    assert killed.code == -signal.SIGKILL
    for kind, message in values([first, last]):
        assert (kind, "rank 1" in message.lower()) == ("CoordinationError", True)


def test_ranks_that_name_different_files_are_stopped(data):
    for kind, message in values(fork_ranks(error_of, 2, [data / "big.xyz", data / "small.xyz"], {})):
        assert (kind, "paths" in message) == ("CoordinationError", True)


def stats_of_objects(rank):
    return dataset_stats(None if rank else structures(5), 4)


def test_only_rank_0_need_hold_frames_in_memory():
    assert values(fork_ranks(stats_of_objects, 2)) == [stats_of_objects(0)] * 2


def stats_of_first_ranks_files(rank, path, distributed):
    if rank:
        return dataset_stats(None if rank == 1 else path, 4, distributed=distributed)
    return dataset_stats(path, 4, type_map=["O", "C", "N", "H"], distributed=distributed)


@pytest.mark.parametrize("distributed", [False, True])
def test_only_rank_0_need_give_the_paths_and_the_type_map(data, distributed):
    first, *others = values(fork_ranks(stats_of_first_ranks_files, 3, data, distributed))
    assert others == [first] * 2
    assert first.types == ["O", "C", "N", "H"] and first.neighbors[0].closest.file.startswith(str(data))


def test_ranks_that_cannot_meet_scan_every_frame(data, monkeypatch):
    monkeypatch.setenv("RANK", "0")
    monkeypatch.setenv("WORLD_SIZE", "4")
    assert dataset_stats(data, 4, distributed=True).frames == 81


def test_workers_share_one_file_and_small_data_starts_none(data, monkeypatch):
    started, submit = set(), Child.submit
    monkeypatch.setattr(Child, "submit", lambda worker, task: started.add(worker) or submit(worker, task))
    monkeypatch.setattr(shards, "SHARD_BYTES", 4000)
    alone = dataset_stats(data / "big.xyz", 4, threads=2, cache=False)
    assert not started
    monkeypatch.setattr(call, "_BYTES_WORTH_A_WORKER", 1000)
    assert dataset_stats(data / "big.xyz", 4, threads=2) == alone
    assert len(started) == 2


def test_workers_do_not_import_torch_for_its_default_dtype(data, monkeypatch, tmp_path):
    (tmp_path / "torch.py").write_text("raise SystemExit('a worker imported torch')")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(shards, "SHARD_BYTES", 4000)
    monkeypatch.setattr(call, "_BYTES_WORTH_A_WORKER", 1000)
    monkeypatch.setattr(torch, "get_default_dtype", lambda: torch.float64)
    assert (
        dataset_stats(data / "big.xyz", 4, threads=2).frames
        == dataset_stats(data / "big.xyz", 5, threads=1).frames
    )


FORKING_COMMAND = """
import os, signal, sys, threading
from rank0util import cli
from rank0util.atoms.scan import call, shards

shards.SHARD_BYTES, call._BYTES_WORTH_A_WORKER = 4000, 1000
os.register_at_fork(before=lambda: print("forks with threads:", threading.active_count(), file=sys.stderr))
if os.environ.get("DIE"):  # Only a forked worker inherits this.
    call.read_chunks = lambda *arguments: os.kill(os.getpid(), signal.SIGKILL)
sys.exit(cli.main(sys.argv[1:]))
"""


def test_the_command_forks_its_workers_before_any_thread_starts(data):
    words = [sys.executable, "-c", FORKING_COMMAND, "stats", data / "big.xyz", "--cutoff", 4, "--threads", 3]
    output = data / "report.json"
    killed, whole = run_commands(
        [([*words, "--no-cache"], {"DIE": 1}), ([*words, "--output", output], {})], check=False
    )
    assert killed.code == 1 and "big.xyz from frame" in killed.output and "SIGKILL" in killed.output
    assert whole.output.count("forks with threads: 1\n") == 3
    assert json.loads(output.read_text()) == dataset_stats(data / "big.xyz", 4, cache=False).to_dict()
