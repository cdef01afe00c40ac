"""Run programs in the trainers' own environments, which `install.sh` makes."""

import json
from pathlib import Path

import pytest

from tests.launch import ROOT, run_commands, torchrun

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


def ask_each(trainer, script, steps, root, *, check=True):
    """Run the steps that `scripts/forked.py` describes, with one cache, and return their outcomes by name."""
    (root / "steps.json").write_text(json.dumps(steps, default=str))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("RANK0UTIL_CACHE_DIR", str(root / "cache"))
        outcomes = ask(trainer, script, "steps.json", cwd=root)
    failed = {name: outcome["log"] for name, outcome in outcomes.items() if outcome.get("failed")}
    assert not (check and failed), "\n".join(f"--- {name} ---\n{log[-3000:]}" for name, log in failed.items())
    return outcomes


def check_equal(ours, stock, where="figures"):
    if isinstance(stock, dict):
        assert ours.keys() == stock.keys(), where
        for name in stock:
            check_equal(ours[name], stock[name], f"{where}.{name}")
    elif isinstance(stock, list) and not all(isinstance(item, float) for item in stock):
        assert len(ours) == len(stock), where
        for own, theirs in zip(ours, stock, strict=True):
            check_equal(own, theirs, where)
    elif isinstance(stock, float | list):
        assert ours == pytest.approx(stock, rel=1e-9, abs=1e-11, nan_ok=True), where
    else:
        assert ours == stock, where


def on_two_ranks(trainer, *arguments, cwd):
    """The trainer's launcher under torchrun."""
    return run(trainer, "python", *torchrun(2)[1:], *_launcher(trainer), *arguments, cwd=cwd).output


def precompute(trainer, *arguments, cwd):
    """The trainer's launcher under `precompute`, which must leave `cwd` as it was."""

    def contents():
        return {path: path.is_file() and path.read_bytes() for path in cwd.rglob("*")}

    before = contents()
    output = run(trainer, "rank0util", "precompute", "--", *_launcher(trainer), *arguments, cwd=cwd).output
    assert contents() == before
    return output


def _launcher(trainer):
    return "-m", f"rank0util.integrations.{trainer.rstrip('0123456789')}"
