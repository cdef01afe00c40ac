"""Entries that release 0.1.0 stored for plain arguments and ordinary files are still hits."""

import os
import shutil
from pathlib import Path

import pytest

FIXTURES = Path(__file__).parents[1] / "fixtures" / "keys" / "release-0.1"
FOLDER = Path("/tmp/rank0util-release-0.1")  # A path's location is part of its key.


@pytest.mark.skipif(os.path.realpath("/tmp") != "/tmp", reason="the entries name files in /tmp")
def test_its_entries_hit(project, cache_dir):
    entries = [shutil.copy(entry, cache_dir) for entry in FIXTURES.glob("*.r0")]
    (FOLDER / "data").mkdir(parents=True, exist_ok=True)
    try:
        (FOLDER / "data" / "a.txt").write_text("1")
        (FOLDER / "data" / "b.txt").write_text("2")
        log = project.run(FIXTURES / "job.py", cwd=FOLDER).log
    finally:
        shutil.rmtree(FOLDER)
    assert log.count("cache hit") == len(entries) == 7, log
    assert log.count("has no record") == log.count(".refresh(") == 7
