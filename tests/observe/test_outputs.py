"""A hit finds the work's files as the work left them, and a key keeps the results of several experiments."""

import functools
import json
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import h5py
import lmdb
import numpy as np
import pytest
import torch
import zarr

from rank0util import Rank0Error, on_rank0, on_shards
from rank0util.cli import main
from tests.state.calls import stamp, stamped, warnings_in


def with_hdf5(number, path):
    with h5py.File(path, "w") as file:
        file["x"] = [number]


def with_lmdb(number, path):
    shutil.rmtree(path, ignore_errors=True)
    with lmdb.open(str(path), lock=False) as environment, environment.begin(write=True) as transaction:
        transaction.put(b"x", b"%d" % number)


def by_renaming(number, path):
    with tempfile.NamedTemporaryFile("w", dir=path.parent, delete=False) as file:
        file.write(str(number))
    os.replace(file.name, path)


def by_copying(number, path):
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "a").write_text(str(number))
        shutil.copy(Path(folder, "a"), path)


def after_removing(number, path):
    if path.exists():
        path.unlink()
    path.resolve().write_text(str(number))


def by_a_program(number, path):
    subprocess.run(["tee", path], input=b"%d" % number, capture_output=True, check=True)


def as_a_renamed_folder(number, path):
    Path(folder := tempfile.mkdtemp(dir=path.parent), "a").write_text(str(number))
    shutil.rmtree(path, ignore_errors=True)
    os.rename(folder, path)


WRITERS = {
    "text": lambda number, path: path.write_text(str(number)),
    "numpy": lambda number, path: np.save(path, [number]),
    "torch": lambda number, path: torch.save(number, path),
    "zarr": lambda number, path: zarr.save_array(path, np.array([number]), mode="w"),
    **{
        each.__name__: each
        for each in (
            with_hdf5,
            with_lmdb,
            by_renaming,
            by_copying,
            after_removing,
            by_a_program,
            as_a_renamed_folder,
        )
    },
}


def content(path):
    return {file.name: file.read_bytes() for file in [path, *sorted(path.rglob("*"))] if file.is_file()}


@pytest.mark.parametrize("key", [None, {"path": None}])
@pytest.mark.parametrize("name", WRITERS)
def test_a_hit_needs_the_output_as_the_work_left_it(name, key, caplog):
    write = WRITERS[name]

    @on_rank0(key=key)
    def compute(number, path):
        if not path.parent.exists():
            os.makedirs(path.parent)
        write(number, path)
        return stamp()

    out, other = Path("out/a.npy"), Path("out/b.npy")
    first, five = compute(5, out), content(out)
    assert compute(5, out) == first, "a needless miss"
    compute(6, out)
    assert content(out) != five
    again = compute(5, out)
    assert content(out) == five and compute(5, out) == again
    shutil.rmtree("out")
    assert compute(5, out) != again and content(out) == five
    compute(5, other)
    assert other.exists()
    assert warnings_in(caplog) == []


def test_other_files_in_an_output_folder_do_not_count():
    def save(folder):
        Path(folder).mkdir(exist_ok=True), Path(folder, "stats.json").write_text("1")

    first = stamped(save)("run")
    Path("run/last.ckpt").write_text("weights")
    assert stamped(save)("run") == first


def test_a_folder_that_holds_both_inputs_and_outputs():
    @on_rank0
    def total(folder):
        value = sum(int(file.read_text()) for file in folder.glob("*.txt"))
        (folder / "total.json").write_text(json.dumps(value))
        return value, stamp()

    Path("data").mkdir(), Path("data/a.txt").write_text("1")
    assert total(Path("data")) == total(Path("data"))
    Path("data/b.txt").write_text("2")
    assert total(Path("data"))[0] == 3


def test_work_that_asks_whether_its_output_is_there_goes_as_the_plain_function(caplog):
    def next_run():
        number = 0
        while os.path.exists(f"run{number}"):
            number += 1
        os.mkdir(f"run{number}")
        return number

    def fetch():
        if not (is_there := Path("a").exists()):
            Path("a").write_text("1")
        return is_there, stamp()

    assert [on_rank0(next_run)() for _ in range(3)] == [0, 1, 2]
    first, second, third = (on_rank0(fetch)() for _ in range(3))
    assert (first[0], second[0], second) == (False, True, third)
    assert "looked for a before it made it" in caplog.text


def test_work_that_removes_or_moves_an_input_is_not_stored(cache_dir):
    for consume in (os.remove, lambda path: os.rename(path, "done")):
        Path("a").write_text("1")
        on_rank0(lambda act: act("a"))(consume)
    assert not list(cache_dir.glob("*.r0"))


def test_shards_write_their_outputs_again_alone():
    @on_shards()
    def convert(name, folder):
        folder.mkdir(exist_ok=True), (folder / name).write_text(name)
        return stamp()

    first = convert(["a", "b"], Path("out"))
    assert convert(["a", "b"], Path("out")) == first
    os.remove("out/b")
    second = convert(["a", "b"], Path("out"))
    assert second[0] == first[0] and Path("out/b").read_text() == "b"


def test_a_key_keeps_its_eight_most_recently_used_results(monkeypatch, cache_dir, capsys):
    call = stamped(lambda: os.environ["SPLIT"])

    def run(number):
        monkeypatch.setenv("SPLIT", str(number))
        return call()

    first = [run(number) for number in range(8)]
    assert [run(number) for number in (*range(1, 8), 0)] == [*first[1:], first[0]]
    run(8)
    assert len(list(cache_dir.glob("*.r0"))) == 8
    assert [run(number) == first[number] for number in (0, 7, 1)] == [True, True, False]
    monkeypatch.setenv("SPLIT", "0")
    assert call.refresh() == run(0) != first[0]

    main(["cache", "list"])
    ids = [line.split()[0] for line in capsys.readouterr().out.splitlines()[1:-1]]
    for each in ids:
        main(["cache", "show", each, "--value"])
    assert len(set(capsys.readouterr().out.splitlines())) == 8


def test_the_least_recently_used_entries_go_when_the_cache_is_too_large(monkeypatch, cache_dir):
    call = stamped(lambda number: np.full(100_000, number, np.uint8))
    monkeypatch.setenv("RANK0UTIL_CACHE_SIZE", "320K")
    stamps = {number: call(number)[1] for number in (0, 1, 2, 0, 3)}
    assert sum(entry.stat().st_size for entry in cache_dir.glob("*.r0")) <= 320 << 10
    assert [call(number)[1] == stamps[number] for number in (0, 2, 3, 1)] == [True, True, True, False]
    monkeypatch.setenv("RANK0UTIL_CACHE_SIZE", "plenty")
    with pytest.raises(Rank0Error, match="RANK0UTIL_CACHE_SIZE"):
        call(0)


def test_a_file_that_the_work_starts_afresh_and_appends_to_is_an_output():
    @on_rank0
    def save(cutoff):
        Path("all.xyz").unlink(missing_ok=True)
        with open("all.xyz", "a") as file:
            file.write(str(cutoff))

    assert [save(cutoff) or Path("all.xyz").read_text() for cutoff in (5, 6, 5)] == ["5", "6", "5"]


def test_work_that_writes_to_a_file_that_was_open_before_is_not_stored():
    for _ in range(2):
        with open("out.csv", "w") as file:
            on_rank0(functools.partial(file.write, "1"))()
        assert Path("out.csv").read_text() == "1"
