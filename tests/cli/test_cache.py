import json
import os
import re
import time
from pathlib import Path

import pytest

from rank0util import on_rank0
from rank0util.cache import Cache
from rank0util.cli import main
from rank0util.state import digest_of

DAY = 86400


@pytest.fixture
def command(capsys):
    def command(*words, status=0):
        capsys.readouterr()
        assert main(["cache", *map(str, words)]) == status
        output = capsys.readouterr()
        return output.out + output.err

    return command


def aged(path, seconds):
    os.utime(path, (time.time() - seconds,) * 2)
    return path


def add(directory, name, *, size=1, age=0):
    return aged(Cache(directory).save(digest_of(name), bytes(size), name=name, seconds=7200), age)


def names(command):
    return [entry["name"] for entry in json.loads(command("list", "--json"))["entries"]]


def test_list_shows_the_call_its_size_age_and_saving(command, cache_dir):
    add(cache_dir, "older", size=3 << 20, age=3 * DAY)
    on_rank0(lambda data, cutoff=6.0: 1)(Path("/no/data"))
    header, newer, older, total = command("list").splitlines()
    assert header.split() == ["ID", "SIZE", "AGE", "SAVES", "CALL"]
    assert older.split()[1:] == ["3.0", "MiB", "3.0", "d", "2.0", "h", "older"]
    assert total == f"2 entries, 3.0 MiB, in {cache_dir}"

    shown = command("show", newer[:6])
    assert "<lambda>(data=Path('/no/data'), cutoff=6.0)" in shown
    assert "files of argument data" in shown
    assert "argument cutoff" in json.loads(command("show", newer[:6], "--json"))["parts"]


def test_show_survives_a_damaged_list_of_inputs(command, cache_dir, tmp_path):
    (data := tmp_path / "data").write_text("1")
    on_rank0(lambda: data.read_text())()
    (entry,) = json.loads(command("list", "--json"))["entries"]
    (path,) = cache_dir.rglob(f"{entry['id']}*")
    damaged, count = re.subn(rb'("files": ?")eA', rb"\1AA", path.read_bytes())
    path.write_bytes(damaged)
    assert count == 1
    assert "<lambda>()" in command("show", entry["id"])


def test_show_needs_one_entry(command, cache_dir):
    for digest in ("a1" * 16, "a2" * 16):
        Cache(cache_dir).save(digest, 1, name="f\x1b[2J", seconds=float("nan"))
    assert "give more characters" in command("show", "a", status=1)
    assert "no entry" in command("show", "b", status=1)
    assert "\x1b" not in command("show", "a1") + command("list")
    assert json.loads(command("show", "a1", "--json"))["saves_seconds"] is None


@pytest.mark.parametrize("action", ["list", "verify", "prune", "clear"])
def test_a_missing_directory_is_empty_and_stays_missing(command, tmp_path, action):
    assert "0 entries" in command(action, "--cache-dir", tmp_path / "none")
    assert "0 entries" in command("--cache-dir", tmp_path / "none", action)
    assert not (tmp_path / "none").exists()


def test_verify_finds_damage_and_prune_removes_only_that(command, cache_dir):
    _, flipped, short = (add(cache_dir, name, size=500) for name in ("sound", "flipped", "short"))
    flipped.write_bytes(flipped.read_bytes()[:-30] + b"x" + flipped.read_bytes()[-29:])
    short.write_bytes(b"")
    report = command("verify", status=1)
    assert f"{flipped}: damaged" in report
    assert "1 of 3 entries sound, 2 damaged" in report
    assert "truncated" in command("list")
    assert "removed 2 entries" in command("prune")
    assert names(command) == ["sound"]


def test_prune_by_age_and_by_size(command, cache_dir):
    for days, name in enumerate("abcd"):
        add(cache_dir, name, size=1 << 20, age=days * DAY)
    assert "would remove 4 entries" in command("prune", "--max-size", "0", "--dry-run")
    command("prune", "--older-than", "2.5d")
    assert names(command) == ["a", "b", "c"]
    command("prune", "--max-size", "2.5MiB")
    assert names(command) == ["a", "b"]


@pytest.mark.parametrize("words", [["--older-than", "30"], ["--older-than=-1d"], ["--max-size", "big"]])
def test_a_bad_limit_removes_nothing(command, cache_dir, words):
    add(cache_dir, "kept")
    with pytest.raises(SystemExit):
        command("prune", *words)
    assert names(command) == ["kept"]


@pytest.mark.parametrize("words", [["clear"], ["prune", "--older-than", "0s"]])
def test_only_our_own_files_are_removed(command, cache_dir, tmp_path, words):
    (tmp_path / "input").write_text("x")
    on_rank0(lambda data: 1)(tmp_path / "input")
    outside = add(tmp_path, "outside")
    (cache_dir / outside.name).symlink_to(outside)
    (cache_dir / "sub").mkdir()
    kept = ["notes.r0", "model.tmp", "a" * 32, "rank0util-digests/mine", f"sub/{outside.name}"]
    running = [f"{'1' * 32}.r0tmp", f"{'1' * 32}.r0.lease"]
    for name in [*kept, *running, f"{'2' * 32}.r0tmp", f"{'2' * 32}.r0.lease"]:
        (cache_dir / name).touch()
        aged(cache_dir / name, 0 if name in running else DAY)
    assert "removed 1 entry" in command(*words)
    left = {str(path.relative_to(cache_dir)) for path in cache_dir.rglob("*") if path.is_file()}
    assert left == {*kept, *running, outside.name}
    assert outside.exists()
