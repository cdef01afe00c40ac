"""Files of items under the cache's commands, its size limit and RANK0UTIL_VERIFY."""

import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

from rank0util import ComputeError, on_rank0, on_shards
from rank0util.cache import Cache, item_files
from rank0util.cli import main
from rank0util.dataset import Staging, dataset_of
from tests.codec.values import plain
from tests.dataset.test_shared import item_files as files_in
from tests.launch import launch

MIB = 1 << 20
FIXTURE = Path(__file__).parents[1] / "fixtures" / "items_1"


def blocks(number):
    yield number
    yield os.urandom(MIB)


def cache(capsys, *words):
    capsys.readouterr()
    return main(["cache", *words]), capsys.readouterr().out


def test_a_listing_counts_a_file_with_each_of_its_entries_and_once_in_all(capsys):
    on_shards()(blocks)([1, 2])
    listed = json.loads(cache(capsys, "list", "--json")[1])["entries"]
    assert sorted(entry["bytes"] // MIB for entry in listed) == [1, 1, 2]
    assert "3 entries, 2.0 MiB" in cache(capsys, "list")[1]


def test_verify_finds_a_damaged_item_and_prune_removes_only_what_holds_it(capsys, cache_dir):
    on_shards()(blocks)([1, 2])
    damaged, sound = files_in(cache_dir)
    with open(damaged, "r+b") as file:
        os.pwrite(file.fileno(), b"damage", 1000)
    status, output = cache(capsys, "verify")
    assert status == 1 and "1 of 3 entries sound, 2 damaged" in output and damaged.name in output
    assert "would remove 2 entries, 1.0 MiB" in cache(capsys, "prune", "--dry-run")[1] and damaged.exists()
    cache(capsys, "prune")
    assert files_in(cache_dir) == [sound] and cache(capsys, "verify")[0] == 0


@pytest.mark.parametrize("words", [["clear"], ["prune", "--max-size", "500K"]])
def test_a_job_keeps_its_items_when_they_are_removed(capsys, cache_dir, words):
    data = on_rank0(blocks)(7)
    (cache_dir / f"{'0' * 16}-1-{'0' * 16}.r0build").mkdir()
    os.utime(next(cache_dir.glob("*.r0build")), (0, 0))
    assert "removed 1 entry, 1.0 MiB" in cache(capsys, *words)[1]
    assert not list(cache_dir.glob("*.r0*")) and data[0] == 7


def test_on_a_network_a_file_stays_for_as_long_as_it_is_read(capsys, cache_dir, monkeypatch):
    monkeypatch.setattr(item_files, "is_on_a_network", lambda directory: True)
    data = on_rank0(blocks)(7)
    cache(capsys, "clear")
    assert len(files_in(cache_dir)) == 1
    del data
    cache(capsys, "prune")
    assert not files_in(cache_dir)


def test_the_size_limit_counts_items_and_spares_the_newest(cache_dir, monkeypatch):
    monkeypatch.setenv("RANK0UTIL_CACHE_SIZE", "2.5M")
    build = on_rank0(blocks)
    first, _, used, third = (build(number)[1] for number in (1, 2, 1, 3))
    assert len(files_in(cache_dir)) == 2 and first == used == build(1)[1] and third == build(3)[1]
    assert on_shards()(blocks)([4, 5, 6])[1] == on_shards()(blocks)([4, 5, 6])[1]
    assert len(files_in(cache_dir)) == 3


def test_a_refresh_frees_the_old_items(cache_dir):
    build = on_rank0(blocks)
    old, new = build(1), build.refresh(1)
    assert len(files_in(cache_dir)) == 1 and old[1] != new[1] == build(1)[1]


def test_a_build_outlives_the_removal_of_its_earlier_shards(cache_dir, monkeypatch):
    build = on_shards()(blocks)
    build([1])
    store = Cache.store

    def store_and_clear(*args, **options):
        path = store(*args, **options)
        main(["cache", "clear"])
        return path

    monkeypatch.setattr(Cache, "store", store_and_clear)
    assert list(build([1, 2, 3])[::2]) == [1, 2, 3]


def test_verifying_compares_the_items(monkeypatch):
    steady, unsteady = on_shards()(lambda number: (n for n in range(number))), on_rank0(blocks)
    steady([2, 3]), unsteady(1)
    monkeypatch.setenv("RANK0UTIL_VERIFY", "1")
    assert list(steady([2, 3])) == [0, 1, 0, 1, 2]
    with pytest.raises(ComputeError, match=r"differ in the value\[1\]"):
        unsteady(1)


class Module:
    @on_rank0
    def setup(self):
        self.train = on_rank0(cache=False)(blocks)(4)

    @on_rank0
    def counted(self):
        self.count = 0
        for self.count in range(1, 4):
            yield self.count


def test_a_dataset_may_be_an_effect_and_a_generator_may_have_some():
    first, second = Module(), Module()
    first.setup()
    items = list(first.train)
    del first.train
    second.setup()
    assert list(second.train) == items
    for module in (Module(), Module()):
        assert list(module.counted()) == [1, 2, 3] and module.count == 3


def stored_items():
    yield {"x": torch.arange(6.0).view(2, 3), "half": torch.ones(2, dtype=torch.bfloat16), "name": "first"}
    yield [np.arange(3, dtype=np.int16), np.float32(0.5), None]


def test_what_the_first_release_with_datasets_stored_is_read(cache_dir):
    shutil.copytree(FIXTURE, cache_dir, dirs_exist_ok=True)
    items = Cache(cache_dir).load(next(FIXTURE.glob("*.r0")).stem).value
    held = [Staging.new(cache_dir).open(ref) for ref in items.files()]
    assert len(held) == 1 and plain(list(dataset_of(items))) == plain(list(stored_items()))


LATE = """
import atexit, sys
from rank0util import on_rank0

@on_rank0
def pieces(path):
    with open(path, "rb") as file:
        yield from iter(lambda: file.read(1 << 20), b"")

atexit.register(lambda: print("pieces:", len(pieces(sys.argv[1]))))
"""


def test_a_call_after_the_scripts_last_line_hashes_and_writes_without_threads(tmp_path):
    (data := tmp_path / "data.bin").write_bytes(os.urandom(3 * MIB))
    (script := tmp_path / "late.py").write_text(LATE)
    (finished,) = launch([script, data], 1)
    assert "pieces: 3" in finished.output
