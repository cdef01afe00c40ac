"""The statistics step of real packages hits in a new process, misses after an edit, and is right on ranks."""

import json
from pathlib import Path

import pytest

from tests.launch import ROOT, free_port, run_commands

PYTHON = ROOT / ".venv-packages" / "bin" / "python"
PACKAGES = ["mace", "pyg", "neuraloperator", "anemoi", "hugging_face", "hugging_face_streaming"]


@pytest.mark.parametrize("package", [*PACKAGES, "lightning_under_hydra"])
def test_a_real_statistics_step(package, tmp_path):
    logs = []
    for seed, run in enumerate(["first", "second"]):
        environment = {
            "MASTER_ADDR": "127.0.0.1",
            "MASTER_PORT": str(free_port()),
            "PYTHONHASHSEED": str(seed),
            "RANK0UTIL_LOG": "info",
            "HF_HOME": str(tmp_path / "hf"),
            "HF_HUB_OFFLINE": "1",
        }
        command = [PYTHON, Path(__file__).with_name("package_jobs.py"), package, run]
        logs.append(run_commands([(command, environment)], cwd=tmp_path, deadline=140)[0].output)
    first, second = (json.loads((tmp_path / f"{run}.json").read_text()) for run in ("first", "second"))
    assert first["ranks"] == 2 * first["plain"] and second["again"] == first["plain"]
    assert second["ranks"] == 2 * second["plain"] != first["ranks"]
    assert [(log.count("cache miss"), log.count("cache hit")) for log in logs] == [(1, 0), (1, 1)], logs
    assert not any("the work " in log for log in logs), logs
