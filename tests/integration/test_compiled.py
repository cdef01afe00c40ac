"""The compiled kernel is kept between runs. Each compilation costs seconds, so one test covers it all."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import rank0util

COUNT = """
from rank0util.atoms import Frames, neighbor_stats
print(neighbor_stats(Frames([[0, 0, 0], [0, 0, 2]], [0, 0], [0, 2], None, None, ["H"]), 3).min_distance)
"""


def test_a_read_only_install_compiles_once_says_so_and_survives_damage(tmp_path):
    package = tmp_path / "site" / "rank0util"
    shutil.copytree(Path(rank0util.__file__).parent, package, ignore=shutil.ignore_patterns("__pycache__"))
    # Permissions do not stop root, but a file in the place of a folder stops everyone.
    for blocked in (package / "scan" / "__pycache__", tmp_path / "home"):
        blocked.touch()
    environment = {
        **os.environ,
        "HOME": str(tmp_path / "home"),
        "RANK0UTIL_CACHE_DIR": str(tmp_path / "cache"),
    }
    for name in ("XDG_CACHE_HOME", "NUMBA_CACHE_DIR"):
        environment.pop(name, None)

    def compiles():
        words = [sys.executable, "-c", COUNT]
        result = subprocess.run(
            words, cwd=package.parent, env=environment, capture_output=True, text=True, timeout=140
        )
        assert result.stdout == "2.0\n", result.stderr
        return "compiling the neighbor kernel" in result.stderr

    assert [compiles(), compiles()] == [True, False]
    (entry,) = (tmp_path / "cache" / "kernel").iterdir()
    damaged = bytearray(entry.read_bytes())
    damaged[len(damaged) // 2] ^= 1
    entry.write_bytes(damaged)
    assert [compiles(), compiles()] == [True, False]
