"""The entries of releases 0.1 and 0.2 are listed, verified and opened.

They may be wrong, and so never hit.
"""

import shutil
from pathlib import Path

import pytest

from rank0util import codec
from rank0util.cli import main

FIXTURES = Path(__file__).parents[1] / "fixtures" / "cache"
VALUES = {
    "0.1": [
        """'[1, 5.5, ["O", "H"], {"flags": [true, null], "sizes": {"a": [1, 2]}}]'""",
        "6.0",
        "{'data': 2}",
        "12",
    ],
    "0.2": [
        "Stats(mean=array([0.3333333333333333]))",
        "Range(low=0, high=1)",
        "'eV'",
        "Scaler(scale=tensor([0.5",
        "20",
    ],
}


@pytest.mark.parametrize("release", VALUES)
def test_they_open_whole_and_do_not_hit(release, cache_dir, capsys, project):
    entries = [
        Path(shutil.copy(entry, cache_dir)) for entry in (FIXTURES / f"release-{release}").glob("*.r0")
    ]
    assert main(["cache", "verify"]) == main(["cache", "list"]) == 0
    assert f"{len(entries)} of {len(entries)} entries sound" in capsys.readouterr().out
    can_unpickle = codec.PYTHON == "cpython-3.11"
    for entry in entries:
        entry.chmod(0o644)
        assert main(["cache", "show", entry.name]) == 0
        assert main(["cache", "show", entry.name[:12], "--value"]) == 0 or not can_unpickle
    shown = capsys.readouterr().out
    assert [
        text for text in VALUES[release] if text not in shown and (can_unpickle or "Scaler" not in text)
    ] == []
    if release == "0.2":
        assert "environment variable SPLIT" in shown and "file data/a.txt" in shown
        project.write("data/a.txt", "1")
        assert "cache hit" not in project.run(FIXTURES / "release-0.2" / "job.py").log
