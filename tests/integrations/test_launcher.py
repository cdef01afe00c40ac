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
    ("trainer", "version", "needed"),
    [
        *(("deepmd", version, "3.0 or 3.1 or 3.2") for version in ["2.2.11", "3.3.0", "3.20.0", "4.0.0a1"]),
        *(("mace", version, "0.3.17") for version in ["0.3.1", "0.3.170", "1.0.0"]),
        *(("nequip", version, "0.19") for version in ["0.6.2", "0.20.0"]),
    ],
)
def test_an_unsupported_version_is_a_clear_error(refusal, trainer, version, needed):
    line = refusal(trainer, SimpleNamespace(__version__=version))
    assert f"{version} is not supported; this launcher needs {needed} (pip install" in line


@pytest.mark.parametrize("trainer", ["deepmd", "mace", "nequip"])
def test_a_missing_install_is_a_clear_error(refusal, trainer):
    assert "cannot be imported" in refusal(trainer, None)


def test_another_backend_is_a_clear_error(refusal, monkeypatch):
    main = SimpleNamespace(parse_args=lambda words: argparse.Namespace(command="train", backend="tensorflow"))
    monkeypatch.setitem(sys.modules, "deepmd.main", main)
    assert "--pt backend, not tensorflow" in refusal(
        "deepmd", SimpleNamespace(__version__="3.0.1", main=main)
    )
