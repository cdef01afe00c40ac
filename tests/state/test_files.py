import dataclasses
import os
import shutil
import time
from pathlib import Path

import pytest

from rank0util import by_content, on_rank0
from rank0util.base.context import unobserved
from rank0util.state import FileSet, call_key, files


@pytest.fixture
def data(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "data" / "set").mkdir(parents=True)
    (tmp_path / "data" / "set" / "a.txt").write_text("1")
    (tmp_path / "data" / "empty").touch()
    return tmp_path / "data"


@pytest.fixture
def key_of(cache_dir):
    def key_of(value, directory=cache_dir, **options):
        """Its digest also has those of the files that it names, which a record would hold."""
        key = call_key(lambda data: None, (value,), {}, directory=directory, **options)
        named = "".join(key.scope.facts["named"][place] for _, place, _ in key.scope.named)
        return dataclasses.replace(key, digest=key.digest + named)

    return key_of


def overwrite_in_disguise(path, text):
    before = path.stat()
    path.write_text(text)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


class Dataset:
    def __init__(self, root):
        self.root = root


class Location:
    def __init__(self, *words):
        self.words = [word.encode() for word in words]

    def __fspath__(self):
        return b"/".join(self.words).decode()


@pytest.mark.parametrize(
    "name",
    [
        Path("data/set/a.txt"),
        Path("data"),
        Path("."),
        "data",
        "./data/set/a.txt",
        "~/data",
        {"systems": ["data"]},
        {Path("data"): 0.5},
        Dataset("data"),
        Location("data", "set"),
        by_content("data"),
    ],
)
def test_an_edit_that_keeps_size_and_mtime_counts(data, key_of, name, monkeypatch):
    monkeypatch.setenv("HOME", str(data.parent))
    before = key_of(name)
    assert key_of(name).digest == before.digest
    overwrite_in_disguise(data / "set" / "a.txt", "2")
    after = key_of(name)
    assert after.digest != before.digest and after.parts["argument data"] == before.parts["argument data"]


def test_edits_within_one_tick_of_the_clock_are_seen(data, cache_dir):
    path, digests = data / "set" / "a.txt", set()
    for number in range(20):
        path.write_text(f"{number:02}")
        digests.update(FileSet([str(path)], cache_dir).digests)
    assert len(digests) == 20


@pytest.mark.parametrize(
    "change",
    [
        lambda data: (data / "new").touch(),
        lambda data: (data / ".hidden").mkdir(),
        lambda data: (data / "empty").unlink(),
        lambda data: (data / "set").rename(data / "set2"),
        lambda data: (data / "link").symlink_to("nowhere"),
    ],
)
def test_names_in_a_directory_count(data, key_of, change):
    before = key_of(data)
    change(data)
    assert key_of(data).digest != before.digest
    assert before.changed_inputs()


def test_touching_and_respelling_do_not_count(data, key_of):
    before = key_of(data).digest
    os.utime(data / "set" / "a.txt", (1, 1))
    (data / "__pycache__").mkdir()
    Path("link").symlink_to(data)
    assert {key_of(path).digest for path in (data, Path("data/set/.."), Path("link"))} == {before}


def test_dots_and_the_root_are_not_read(data, key_of):
    values = [".", "..", "/", "./", "", "a\0b", "x" * 5000, "\ud800", Path("/"), Path("a\0b")]
    before = key_of(values)
    (data / "new").touch()
    assert key_of(values).digest == before.digest
    assert not before.changed_inputs()


def test_by_content_ignores_only_the_location(data, key_of):
    def digest(value):
        return key_of(value, key={"data": by_content}).digest

    copy, other = Path(shutil.copytree(data, "copy")), data / "set"
    assert key_of(copy).digest != key_of(data).digest
    assert digest(copy) == digest(data) == digest("data") != digest(other)
    assert digest([copy, other]) == digest([data, other]) != digest([other, data])
    assert len({digest("s3://bucket/a"), digest("s3://bucket/b"), digest(None)}) == 3


def test_links_are_followed_and_loops_end(data, key_of):
    for name in "12":
        Path(name).write_text(name)
    (data / "set" / "up").symlink_to(data)
    (data / "self").symlink_to("self")
    (data / "link").symlink_to("../1")
    digests = [key_of(data).digest]
    (data / "link").unlink()
    (data / "link").symlink_to("../2")
    digests.append(key_of(data).digest)
    Path("2").write_text("3")
    assert len({*digests, key_of(data).digest}) == 3


def test_a_pipe_is_never_opened_and_never_cached(data, key_of):
    os.mkfifo(data / "pipe")
    assert key_of([data, Path(os.devnull)]).digest == key_of([data, Path(os.devnull)]).digest
    key = key_of(data / "pipe")
    assert key.digest != key_of(data / "pipe").digest
    assert key.changed_inputs() == [str(data / "pipe")]


@pytest.mark.parametrize("inside", [".", "set", ".cache/rank0util"])
def test_the_cache_may_lie_inside_the_input(data, inside):
    read = on_rank0(cache=data / inside)(lambda data: ((data / "set" / "a.txt").read_text(), time.time_ns()))
    first = read(data)
    assert read(data) == first
    (data / "set" / "a.txt").write_text("2")
    assert read(data)[0] == "2"


def test_an_input_that_somebody_else_changes_during_the_work_is_not_stored(data, cache_dir, caplog):
    @on_rank0
    def read(path):
        with unobserved():
            path.write_text("2")
        text = path.read_text()
        with unobserved():
            path.write_text("1")
        return text

    assert read(data / "set" / "a.txt") == "2"
    assert "a.txt changed during the work" in caplog.text and not list(cache_dir.glob("*.r0"))


def test_a_hit_opens_no_input_and_makes_no_file(data, project, cache_dir):
    project.write(
        "job.py",
        """
        opened = []
        sys.addaudithook(lambda event, details: event == 'open' and opened.append(str(details[0])))
        on_rank0(lambda data: 1)(Path('data'))
        print(sum('/data/' in name for name in opened))
        """,
    )

    def snapshot():
        return {path: path.stat().st_ino for path in [cache_dir, *cache_dir.rglob("*")]}

    assert project.run("job.py").out == "1"
    before, second = snapshot(), project.run("job.py")
    assert (second.hit, second.out) == (True, "0")
    assert snapshot() == before


def test_a_damaged_memo_only_costs_reading_again(data, cache_dir):
    paths = [str(data / "set" / "a.txt")]
    expected = FileSet(paths, cache_dir).digests
    (memo,) = cache_dir.glob("*/*.r0memo")
    whole = memo.read_bytes()
    for index in range(0, len(whole), 9):
        for damaged in (whole[:index], whole[:index] + bytes([whole[index] ^ 1]) + whole[index + 1 :]):
            memo.write_bytes(damaged)
            assert FileSet(paths, cache_dir).digests == expected


def test_a_file_set_reports_sizes_and_chosen_changes(data):
    files = FileSet(["data/set/a.txt", "data/empty", "data/absent"], None)
    assert (files.sizes, files.digests[2]) == ([1, 0, 0], "missing")
    (data / "empty").write_text("x")
    assert (files.changed([0, 2]), files.changed()) == ([], [str(data / "empty")])


@pytest.mark.parametrize("size", [63, 64, 65, 128, 200])
def test_every_byte_of_a_file_that_is_hashed_in_pieces_counts(tmp_path, monkeypatch, size):
    monkeypatch.setattr(files, "_PIECE", 64)
    contents = [bytes(size), *(bytes(at) + b"1" + bytes(size - at - 1) for at in range(size)), bytes(size)]
    for number, content in enumerate(contents):
        (tmp_path / str(number)).write_bytes(content)
    digests = FileSet([str(tmp_path / str(number)) for number in range(len(contents))], None).digests
    assert digests[0] == digests[-1] and len(set(digests)) == size + 1
