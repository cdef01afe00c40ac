"""A kernel gives its answers whatever becomes of its machine code."""

import sys

import numpy as np
import pytest

from rank0util import Rank0Error
from rank0util.atoms.readers.xyz import cuts
from rank0util.scan import machine_code
from rank0util.scan.machine_code import Kernel
from tests.launch import run_commands

WALK = "rank0util.atoms.readers.xyz.kernel:walk"


def unlinkable(code, words):
    raise OSError("no executable memory")


@pytest.mark.parametrize("linked", [unlinkable, lambda code, words: lambda *arguments: 0])
def test_machine_code_that_fails_its_check_gives_way_to_numba(monkeypatch, caplog, linked):
    monkeypatch.setattr(machine_code._MachineCode, "linked", linked)
    kernel = Kernel("walk", WALK, check=cuts._walks)
    assert cuts._walks(kernel) and cuts._walks(kernel)
    assert caplog.text.count("numba compiles it in each process") == 1


def test_a_kernel_that_is_wrong_either_way_is_an_error():
    with pytest.raises(Rank0Error, match="gives wrong answers"):
        Kernel("walk", WALK, check=lambda call: False)(np.zeros(1))


def test_numba_may_be_told_not_to_compile(tmp_path):
    script = (
        "from rank0util.scan import machine_code; machine_code._folders = lambda: iter(())\n"
        "from rank0util.atoms.readers.xyz import cuts; assert cuts._walks(cuts._walk._through_ctypes)\n"
        "import numba; assert numba.config.DISABLE_JIT"
    )
    run_commands([([sys.executable, "-c", script], {"NUMBA_DISABLE_JIT": "1"})], cwd=tmp_path)
