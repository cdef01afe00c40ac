"""A generator's dataset in one process: what it gives, and what becomes of its files."""

import copy
import dataclasses
import logging
import os
import pickle
import resource
import shutil
import signal
import threading

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, Dataset, DistributedSampler, random_split

from rank0util import ComputeError, DatasetError, SharedDataset, on_rank0, on_shards
from rank0util.base import progress
from rank0util.cache.item_files import mark_in_use
from rank0util.dataset import parts
from tests.launch import fork_ranks, values


def rows(count, width=3):
    made = os.urandom(4).hex()
    for number in range(count):
        yield {"x": torch.full((width,), number), "made": made}


def numbers(dataset):
    return [int(item["x"][0]) for item in dataset]


def item_files(directory):
    return sorted(directory.glob("*.r0items"))


def staging_folders(directory):
    return list(directory.glob("*.r0build"))


@pytest.fixture
def temporary(tmp_path, monkeypatch):
    (folder := tmp_path / "temporary").mkdir()
    monkeypatch.setattr("tempfile.tempdir", str(folder))
    return folder


def test_it_is_indexed_as_a_list_is_and_a_second_call_is_a_hit(cache_dir):
    data = on_rank0(rows)(10)
    assert isinstance(data, SharedDataset) and isinstance(data, Dataset) and numbers(data) == list(range(10))
    assert numbers(data[index] for index in (-1, np.int32(2), torch.tensor(3))) == [9, 2, 3]
    chosen = data[7:], data[::-4], data[[5, -1]], data[torch.arange(10) < 2], data[[]]
    assert list(map(numbers, chosen)) == [[7, 8, 9], [9, 5, 1], [5, 9], [0, 1], []]
    for index, error in ((10, IndexError), (-11, IndexError), (1.0, TypeError), ("x", TypeError)):
        with pytest.raises(error):
            data[index]
    assert on_rank0(rows)(10)[0]["made"] == data[0]["made"]
    assert len(item_files(cache_dir)) == 1 and not staging_folders(cache_dir)


def test_torchs_splits_and_samplers_take_it():
    data = on_rank0(rows)(10)
    assert sorted(numbers(sum(random_split(data, [0.7, 0.3]), start=data[:0]))) == list(range(10))
    loader = DataLoader(data, 5, sampler=DistributedSampler(data, 2, 1, shuffle=False))
    assert next(iter(loader))["x"][:, 0].tolist() == [1, 3, 5, 7, 9]


def test_no_items_and_no_shards_give_an_empty_dataset():
    for data in (on_rank0(rows)(0), on_shards()(rows)([]), on_shards()(rows)([0, 0])):
        assert isinstance(data, SharedDataset) and list(data) == []


def test_a_function_that_returns_a_generator_counts_as_one():
    assert list(on_rank0(lambda count: (n * n for n in range(count)))(3)) == [0, 1, 4]


def test_an_item_is_stored_as_it_was_when_yielded_and_read_anew_each_time():
    @on_rank0
    def reused():
        buffer = np.zeros(2)
        for buffer[:] in range(3):
            yield buffer

    data = reused()
    data[1][:] = 7
    assert [item.tolist() for item in data] == [[0, 0], [1, 1], [2, 2]]


def test_a_local_class_is_the_callers_own_on_a_hit_too():
    @dataclasses.dataclass
    class Sample:
        number: int

    @on_rank0
    def samples():
        yield from map(Sample, range(2))

    assert list(samples()) == list(samples()) == [Sample(0), Sample(1)]


def test_what_the_generator_reads_is_an_input_and_its_own_files_are_not(tmp_path):
    @on_rank0
    def lines():
        yield os.urandom(4)
        yield from (tmp_path / "lines").read_text().split()

    (tmp_path / "lines").write_text("a b")
    assert list(lines()) == list(lines())
    (tmp_path / "lines").write_text("c")
    assert list(lines()[1:]) == ["c"]


def test_shards_cannot_be_merged_otherwise_or_be_of_two_kinds():
    with pytest.raises(TypeError, match="joined in order"):
        on_shards(max)(rows)
    with pytest.raises(TypeError, match="shard 1 a NoneType"):
        on_shards()(lambda count: rows(count) if count else None)([1, 0])


@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt])
def test_a_build_that_stops_leaves_nothing(cache_dir, error):
    @on_rank0
    def failing():
        yield np.ones(1 << 18)
        raise error

    with pytest.raises(error):
        failing()
    assert [path for path in cache_dir.iterdir() if ".r0" in path.name] == []


def test_an_item_that_cannot_be_stored_is_named():
    with pytest.raises(ComputeError, match="item 1 cannot be stored: cannot pickle '_thread"):
        on_rank0(lambda: (item for item in (1, threading.Lock())))()


def be_killed(rank):
    @on_rank0
    def killed():
        yield np.ones(1 << 18)
        os.kill(os.getpid(), signal.SIGKILL)

    killed()


def test_the_next_build_removes_what_a_killed_one_left(cache_dir):
    fork_ranks(be_killed, [{}], check=False)
    assert len(staging_folders(cache_dir)) == 1 and not item_files(cache_dir)
    on_rank0(rows)(1)
    assert not staging_folders(cache_dir)


def test_another_machines_build_is_removed_only_if_it_is_idle_and_holds_no_lock(cache_dir):
    locked, recent, idle = (cache_dir / f"{'0' * 16}-1-{digit * 16}.r0build" for digit in "abc")
    for folder in (locked, recent, idle):
        folder.mkdir()
        (folder / "in-use").touch()
    for path in (locked, idle, locked / "in-use", idle / "in-use"):
        os.utime(path, (0, 0))
    with open(locked / "in-use") as lock:
        mark_in_use(lock.fileno())
        on_rank0(rows)(1)
    assert sorted(staging_folders(cache_dir)) == [locked, recent]


def fill_the_disk(rank):
    resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, 1 << 20))
    with pytest.raises(DatasetError) as caught:
        on_rank0(rows)(10, 100_000)
    return str(caught.value)


def test_a_write_that_fails_says_where_and_what_to_do(cache_dir):
    (message,) = values(fork_ranks(fill_the_disk, [{}]))
    assert f"items to {cache_dir}: File too large" in message and "RANK0UTIL_CACHE_DIR" in message
    assert [path for path in cache_dir.iterdir() if ".r0" in path.name] == []


def test_no_flipped_bit_gives_a_wrong_item(cache_dir):
    data = on_rank0(lambda: (np.full(2, number) for number in range(3)))()
    (path,) = item_files(cache_dir)
    with open(path, "r+b", buffering=0) as file:
        for place, byte in enumerate(file.read()):
            os.pwrite(file.fileno(), bytes([byte ^ 1 << place % 8]), place)
            refused = 0
            for number in range(3):
                try:
                    assert data[number].tolist() == [number] * 2
                except DatasetError:
                    refused += 1
            assert refused, place
            os.pwrite(file.fileno(), bytes([byte]), place)


def test_a_file_that_another_is_copied_over_gives_none_of_that_ones_items(cache_dir):
    data = on_rank0(rows)(3)
    (own,) = item_files(cache_dir)
    on_rank0(version=2)(rows)(3)
    shutil.copyfile(*set(item_files(cache_dir)) - {own}, own)
    with pytest.raises(DatasetError, match="damaged"):
        data[0]


def test_after_damage_the_next_call_builds_again(cache_dir):
    steady = on_rank0(lambda: (bytes([number]) * 100 for number in range(5)))
    data = steady()
    (path,) = item_files(cache_dir)
    with open(path, "r+b") as file:
        file.write(b"damage")
    with pytest.raises(DatasetError, match=rf"{path.name} is damaged.*Run again"):
        data[0]
    assert steady()[0] == bytes(100)
    os.truncate(path, 200)
    assert steady()[4] == bytes([4]) * 100


def test_pickles_that_another_user_could_have_written_are_not_read(cache_dir):
    build = on_rank0(lambda: (item for item in [range(3), os.urandom(4)]))
    first = build()[1]
    item_files(cache_dir)[0].chmod(0o666)
    assert build()[1] != first


@pytest.mark.parametrize("cache", [True, False])
def test_workers_read_it_when_no_file_has_a_name(cache_dir, temporary, cache):
    data = on_rank0(cache=cache)(rows)(6)
    shutil.rmtree(cache_dir)
    assert not list(temporary.iterdir()) and numbers(copy.deepcopy(data)) == list(range(6))
    assert numbers(DataLoader(data, None, num_workers=1, multiprocessing_context="fork")) == list(range(6))
    assert values(fork_ranks(read_in_a_new_process, [{}], data)) == [list(range(6))]


def read_in_a_new_process(rank, data):
    return numbers(data)


def test_a_pickle_that_outlives_the_items_loads_and_says_so_when_read():
    data = pickle.loads(pickle.dumps(on_rank0(cache=False)(rows)(2)))
    assert len(data) == 2
    with pytest.raises(DatasetError, match="call the function that made it again"):
        data[0]


def test_a_cache_that_cannot_be_written_still_gives_the_dataset(tmp_path, temporary, caplog):
    (tmp_path / "file").touch()
    assert numbers(on_rank0(cache=tmp_path / "file" / "cache")(rows)(3)) == [0, 1, 2]
    assert "cannot write to the cache" in caplog.text and not list(temporary.iterdir())


def test_many_small_shards_take_one_descriptor(monkeypatch):
    monkeypatch.setattr(parts, "_FEW_FILES", 2)
    before = len(os.listdir("/proc/self/fd"))
    data = on_shards()(rows)([1, 2, 0, 3, 2])
    assert numbers(data) == [0, 0, 1, 0, 1, 2, 0, 1] and len(os.listdir("/proc/self/fd")) <= before + 1


def open_many_large_shards(rank):
    parts._SMALL_FILE_BYTES = 0
    resource.setrlimit(resource.RLIMIT_NOFILE, (300, 4096))
    data = on_shards(cache=False)(rows)([1] * 400)
    return len(numbers(data)), os.open(os.devnull, os.O_RDONLY)


def test_many_large_shards_leave_the_low_descriptors_free():
    ((length, descriptor),) = values(fork_ranks(open_many_large_shards, [{}]))
    assert length == 400 and descriptor < 300


def test_as_an_argument_it_counts_by_its_items():
    total = on_rank0(lambda data: (sum(data), os.urandom(4)))
    ones = on_rank0(cache=False)(lambda count: (1 for _ in range(count)))
    assert total(ones(3)) == total(ones(3)) and total(ones(4))[0] == 4


@pytest.mark.parametrize("inner_cache", [True, False])
def test_a_result_that_holds_datasets_is_a_hit_only_with_their_items(cache_dir, inner_cache):
    inner = on_rank0(cache=inner_cache)(rows)
    splits = on_rank0(lambda: {"train": inner(4)[1:]})
    made = splits()["train"][0]["made"]
    assert splits()["train"][0]["made"] == made
    item_files(cache_dir)[0].unlink()
    again = splits()["train"]
    assert numbers(again) == [1, 2, 3] and again[0]["made"] != made


def test_a_long_build_shows_progress(monkeypatch, caplog):
    monkeypatch.setattr(progress, "_FIRST_LINE_SECONDS", 0)
    with caplog.at_level(logging.INFO, "rank0util"):
        on_rank0(rows)(2)
    assert "rows: 1 items done" in caplog.text
