"""The launchers' refusals, with stand-ins for other releases. `tests/trainers` runs the real trainers."""

import argparse
import importlib
import sys
from types import SimpleNamespace

import pytest


@pytest.fixture
def refusal(monkeypatch, capsys):
    def run(trainer, module):
        monkeypatch.setitem(sys.modules, trainer, module)
        assert importlib.import_module(f"rank0util.integrations.{trainer}").main(["train"]) == 1
        (line,) = capsys.readouterr().err.splitlines()
        return line

    return run


@pytest.mark.parametrize(
    ("trainer", "version"),
    [
        *(("deepmd", version) for version in ["2.2.11", "3.3.0", "3.20.0", "4.0.0a1"]),
        *(("mace", version) for version in ["0.3.1", "0.3.14", "0.3.170", "1.0.0"]),
        *(("nequip", version) for version in ["0.17.1", "0.20.0"]),
    ],
)
def test_an_unknown_version_runs_stock_with_a_warning(monkeypatch, caplog, trainer, version):
    ran = []
    command = SimpleNamespace(main=lambda: ran.append(sys.argv[1:]))
    for name, module in {
        trainer: SimpleNamespace(__version__=version, main=command),
        "deepmd.main": command,
        "mace.cli": SimpleNamespace(run_train=command),
        "nequip.scripts": SimpleNamespace(train=command),
    }.items():
        monkeypatch.setitem(sys.modules, name, module)
    monkeypatch.setattr(sys, "argv", ["launcher"])
    own = ["--split-on-oom", "--max-edges", "9"] * (trainer == "mace")
    assert importlib.import_module(f"rank0util.integrations.{trainer}").main([*own, "--max_L", "1"]) == 0
    assert ran == [["--max_L", "1"]]
    assert f"{version} is not a version that this launcher knows" in caplog.text


@pytest.mark.parametrize("trainer", ["deepmd", "mace", "nequip"])
def test_a_missing_install_is_a_clear_error(refusal, trainer):
    assert "cannot be imported" in refusal(trainer, None)


def test_another_backend_is_a_clear_error(refusal, monkeypatch):
    main = SimpleNamespace(parse_args=lambda words: argparse.Namespace(command="train", backend="tensorflow"))
    monkeypatch.setitem(sys.modules, "deepmd.main", main)
    assert "--pt backend, not tensorflow" in refusal(
        "deepmd", SimpleNamespace(__version__="3.0.1", main=main)
    )
