"""`array-stats --export`: each trainer loads the numbers, and its own code computes the same."""

import os
import shutil
import sys
from pathlib import Path

import pytest

from rank0util.cli import main
from tests.launch import run_commands

PEERS = Path(__file__).with_name("grid_peers.py")
MLLAM = Path(os.environ.get("RANK0UTIL_TEST_MLLAM", Path(sys.prefix, "mllam")))
PACKAGES = Path(os.environ.get("RANK0UTIL_TEST_GRIDS", Path(__file__).parents[2] / ".venv-packages"))


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def peer(environment, *words):
    run_commands([([environment / "bin/python", PEERS, *words], {})], cwd=Path.cwd(), deadline=240)


def export(*words):
    assert main(["array-stats", *words]) == 0


def test_the_well():
    peer(PACKAGES, "write_well")
    export("dummy", "--export", "well", "--output", "dummy/stats.yaml")
    peer(PACKAGES, "check_well")


def test_anemoi():
    peer(PACKAGES, "write_anemoi")
    shutil.copytree("early.zarr", "mended.zarr")
    shutil.rmtree("mended.zarr/mean")
    export("whole.zarr", "--export", "anemoi", "--output", "stats.zarr")
    export("mended.zarr", "--export", "anemoi", "--lag", "3", "--output", "mended.zarr")
    export("late.zarr", "early.zarr", "--export", "anemoi", "--output", "joined.zarr")
    peer(PACKAGES, "check_anemoi")


def test_neural_lam():
    peer(MLLAM, "write_mllam", "write_meps")
    export("mdp.yaml", "--export", "neural-lam", "--output", "mdp.zarr")
    export("meps/config.yaml", "--export", "neural-lam", "--lag", "3", "--output", "ours")
    peer(MLLAM, "check_mllam", "check_meps")
