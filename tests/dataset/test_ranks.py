"""A generator's dataset on several ranks, nodes and processes."""

import os
import tempfile
from pathlib import Path

import numpy as np
import pytest

from rank0util import on_rank0, on_shards
from rank0util.dataset import Intake, files, transfer
from tests.call.scene import attempt, mark, wait_for_marks
from tests.launch import fork_ranks, rank_environments, values


def rows(first):
    for number in range(first, first + 3):
        yield np.full(1000, number), os.getpid()


def rows_on_every_rank(first):
    mark("working")
    wait_for_marks("working", int(os.environ["WORLD_SIZE"]))
    yield from rows(first)


def described(data):
    """The items' numbers, who made them, and the files that they are read from."""
    inodes = {file.handle().inode for file in data._files}
    return [int(row[-1]) for row, _ in data], {pid for _, pid in data}, inodes


def on_nodes(folder, *nodes):
    """Each node has its own cache and TMPDIR."""
    for node in nodes:
        (folder / f"tmp {node}").mkdir(exist_ok=True)
    return [
        own
        | {"GROUP_RANK": node, "SCENE": folder, "TMPDIR": folder / f"tmp {node}"}
        | {"RANK0UTIL_CACHE_DIR": folder / f"cache {node}"}
        for own, node in zip(rank_environments(len(nodes)), nodes, strict=True)
    ]


def build_apart(rank, cache):
    tempfile.tempdir = None
    files.BLOCK_BYTES = transfer.BLOCK_BYTES = 10_000
    # The first rank cannot see other ranks' files, as across machines.
    answer = Intake.answer
    Intake.answer = lambda self, path, block: answer(self, f"/elsewhere{path}", block)
    data = on_shards(cache=cache)(rows_on_every_rank)([0, 3, 6])
    return described(data)


@pytest.mark.parametrize("cache", [True, False])
def test_all_ranks_build_and_a_node_with_its_own_disk_is_sent_one_copy(tmp_path, cache):
    first, second, third = values(fork_ranks(build_apart, on_nodes(tmp_path, 0, 1, 1), cache))
    assert first[:2] == second[:2] and first[0] == list(range(9)) and len(first[1]) == 3
    assert second == third and not first[2] & second[2]
    left = {path.parent.name for path in tmp_path.glob("*/*") if path.suffix in (".r0items", ".r0build")}
    assert left == ({"cache 0"} if cache else set())


def build_together(rank):
    found = [described(on_shards()(rows_on_every_rank)([0, 3])), described(on_rank0(cache=False)(rows)(0))]
    nested = on_shards(cache=False)(lambda first: on_rank0(cache=False)(rows)(first))([0, 3])
    return [*found, [described(data) for data in nested], described(on_rank0(per_node=True)(rows)(5))]


def test_the_ranks_of_a_node_read_the_same_files(tmp_path):
    first, second = values(fork_ranks(build_together, on_nodes(tmp_path, 0, 0)))
    assert first == second and first[0][0] == list(range(6)) and len(first[0][1]) == 2
    assert [numbers for numbers, *_ in first[2]] == [[0, 1, 2], [3, 4, 5]] and first[3][0] == [5, 6, 7]


def lack_room(rank):
    if rank:
        tempfile.tempdir = str(Path(os.environ["TMPDIR"], "missing"))
    return attempt(on_rank0(rows), 0).message


def test_a_node_that_cannot_keep_its_copy_stops_the_call_with_the_cause(tmp_path):
    for message in values(fork_ranks(lack_room, on_nodes(tmp_path, 0, 1))):
        assert "cannot keep this node's copy" in message and "TMPDIR" in message


def test_an_isolated_child_and_workers_write_the_items():
    def words(text):
        yield from ((word, os.getpid()) for word in text.split())

    isolated = on_rank0(isolate=True, cache=False)(words)("a b")
    by_workers = on_shards(workers=2)(words)(["c", "", "d e"])
    assert [word for word, pid in [*isolated, *by_workers] if pid != os.getpid()] == list("abcde")
