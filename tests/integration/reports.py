"""What the launcher tests share: finding programs, and checking what the ranks of `job.py` wrote."""

import json
import os
import shutil
from pathlib import Path

import pytest

from tests.launch import free_port

JOB = Path(__file__).with_name("job.py")
TOTAL = sum(range(1_000_000))


def program(name):
    path = shutil.which(name, path=f"{os.environ['PATH']}:/usr/sbin:/sbin")
    assert path, f"{name} is not installed: run tests/integration/install.sh"
    return path


def require_root():
    if os.geteuid() != 0:
        pytest.skip("needs root")


def check_job(folder, ranks, *, source, meets_early=True, heads=None):
    """`heads` lists each rank's node head. It is None for a job that starts no group."""
    reports = [json.loads((folder / f"report {rank}").read_text()) for rank in range(ranks)]
    assert {report["before"]["source"] for report in reports} == {source}
    assert [report["early"] for report in reports] == [TOTAL] * ranks
    early = (folder / "computed early").read_text().split()
    assert len(early) == 1
    if source != "single process":
        assert [(r["before"]["rank"], r["before"]["size"]) for r in reports] == [
            (n, ranks) for n in range(ranks)
        ]
    if meets_early:
        # Until Lightning launches, the first process of each node is a rank 0.
        assert [r["before"]["rank"] for r in reports if r["pid"] in early] == [0]
    if heads is not None:
        assert (folder / "computed late").read_text().split() == [reports[0]["pid"]]
        assert [report["late"] for report in reports] == [TOTAL] * ranks
        assert [report["raised"] for report in reports] == ["ValueError"] + ["ComputeError"] * (ranks - 1)
        assert [report["head"] for report in reports] == heads


def address():
    return {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
