"""What `rank0util stats` stored in format 1 must serve every later release. Never regenerate the fixtures.

These entries are of the scan's VERSION 1, whose reports may cover only a part of the data. So they are a miss
on purpose, and must still open.
"""

import json
import shutil
from pathlib import Path

import pytest

from rank0util.cache import Cache
from rank0util.cli import main

FIXTURES = Path(__file__).parents[1] / "fixtures" / "stats" / "format-1"
SAVED = json.loads((FIXTURES / "report.json").read_text())


def holds(new, old):
    """Whether `new` has every field of `old`. It may have more."""
    if isinstance(old, dict):
        return all(name in new and holds(new[name], value) for name, value in old.items())
    if isinstance(old, list):
        return len(new) == len(old) and all(map(holds, new, old))
    return new == (pytest.approx(old, rel=1e-9, abs=1e-12) if isinstance(old, float) else old)


@pytest.mark.parametrize("kept", ["report", "parts", "nothing"])
def test_the_command_gives_the_saved_report(kept, cache_dir, monkeypatch, capsys):
    for path in FIXTURES.glob("*.r0"):
        entry = Cache(FIXTURES).load(path.stem)
        if kept == ("parts" if "summary" in entry.value else "report"):
            shutil.copy(path, cache_dir)
    monkeypatch.chdir(FIXTURES)
    assert main(["stats", "a.xyz", "b.xyz", "--cutoff", "3", "5", "--sel", "4", "--json"]) == 0
    assert holds(json.loads(capsys.readouterr().out), {**SAVED, "cached": False})
