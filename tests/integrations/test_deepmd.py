"""The launcher's refusals, with stand-ins for other releases. `tests/trainers` runs the real DeePMD-kit."""

import sys

import pytest

from tests.launch import run_commands

PARSER = """
import argparse
def parse_args(words):
    return argparse.Namespace(command="train", backend="tensorflow")
"""


def refusal(folder, **modules):
    (folder / "deepmd").mkdir()
    for name, code in modules.items():
        (folder / "deepmd" / f"{name}.py").write_text(code)
    command = [sys.executable, "-m", "rank0util.integrations.deepmd", "train", "input.json"]
    (finished,) = run_commands([(command, {})], cwd=folder, check=False)
    assert finished.code == 1
    (line,) = finished.output.splitlines()
    return line


@pytest.mark.parametrize("version", ["2.2.11", "3.1.2", "3.20.0", "4.0.0a1"])
def test_an_unsupported_version_is_a_clear_error(tmp_path, version):
    line = refusal(tmp_path, __init__=f"__version__ = {version!r}")
    assert f"DeePMD-kit {version} is not supported" in line and "3.2" in line


def test_a_missing_install_is_a_clear_error(tmp_path):
    assert "pip install" in refusal(tmp_path, __init__="raise ModuleNotFoundError('deepmd')")


def test_another_backend_is_a_clear_error(tmp_path):
    assert "--pt backend, not tensorflow" in refusal(tmp_path, __init__="__version__ = '3.2.1'", main=PARSER)
