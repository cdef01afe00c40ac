"""Run programs in the trainers' own environments, which `install.sh` makes."""

import json
from pathlib import Path

import pytest

from tests.launch import ROOT, run_commands

SCRIPTS = Path(__file__).parent / "scripts"
DEADLINE = 900


def run(trainer, program, *arguments, cwd, check=True):
    executable = ROOT / f".venv-{trainer}" / "bin" / program
    if not executable.exists():
        pytest.fail(f"{executable} is missing. Run tests/trainers/install.sh {trainer}")
    # The environments are installed without bytecode, which the first run should leave for the others.
    env = {"PYTHONDONTWRITEBYTECODE": None, "CUDA_VISIBLE_DEVICES": "", "WANDB_MODE": "disabled"}
    return run_commands([([executable, *arguments], env)], cwd=cwd, deadline=DEADLINE, check=check)[0]


def ask(trainer, script, *arguments, cwd):
    """Run one of `scripts/`. Trainers print much, so its answer is a file, named by its first argument."""
    answer = cwd / "answer.json"
    run(trainer, "python", SCRIPTS / script, answer, *arguments, cwd=cwd)
    return json.loads(answer.read_text())
