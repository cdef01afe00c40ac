"""State that outlives one shard, or that a new process would lack: memos, lazy globals and settings."""

import operator
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

from rank0util import ComputeError, on_shards
from rank0util.call import shard_queue
from tests.call.scene import attempt
from tests.launch import fork_python, fork_ranks, run_commands, values


@pytest.fixture
def run(tmp_path):
    def run(script, *arguments, **files):
        for name, text in {"job.py": script, **files}.items():
            (tmp_path / name).write_text(text)
        environment = {"RANK0UTIL_LOG": "warning", "PYTHONDONTWRITEBYTECODE": "1"}
        command = [sys.executable, "job.py", *map(str, arguments)]
        return run_commands([(command, environment)], cwd=tmp_path)[0].output.splitlines()

    return run


KEPT = """
import functools, importlib, sys, memos, rank0util

class Data:
    @functools.cached_property
    def scale(self):
        return memos.read()

@functools.lru_cache
def in_the_script(depth):
    return in_the_script(depth - 1) if depth else memos.read()

WAYS = {
    "script": lambda data: in_the_script(2),
    "lru_cache": lambda data: memos.remembered(),
    "cached_property": lambda data: data.scale,
    "global": lambda data: memos.lazy(),
    "dict": lambda data: memos.TABLE.get("scale") or memos.TABLE.setdefault("scale", memos.read()),
    "import": lambda data: importlib.import_module("plug" + "in").SCALE,
}

def scale(shard, data, way):
    return WAYS[way](data)

for way in WAYS:
    print(way, rank0util.on_shards(workers=int(sys.argv[1]))(scale)(range(4), Data(), way))
"""
MEMOS = """
import functools

def read():
    return int(open("SCALE".lower()).read())

TABLE, _scale = {}, None

@functools.lru_cache
def remembered():
    return read()

def lazy():
    global _scale
    _scale = _scale or read()
    return _scale
"""


@pytest.mark.parametrize("workers", [1, 2])
def test_a_shard_depends_on_what_an_earlier_one_read_and_kept(run, workers):
    for scale in 1, 22:
        lines = run(KEPT, workers, scale=str(scale), **{"memos.py": MEMOS, "plugin.py": f"SCALE = {scale}"})
        assert [line.partition(" ")[2] for line in lines] == [str([scale] * 4)] * 6, lines


def test_a_memo_is_seen_to_fill_when_the_collector_is_frozen_as_in_a_worker(run):
    script = """
import gc, memos, rank0util
gc.freeze()
print(rank0util.on_shards(lambda shard: shard and memos.remembered())(range(3)))
"""
    assert [run(script, scale=scale, **{"memos.py": MEMOS}) for scale in "12"] == [
        ["[0, 1, 1]"],
        ["[0, 2, 2]"],
    ]


def test_shards_that_keep_nothing_depend_on_their_own_reads_alone(run):
    script = """
import rank0util
print(rank0util.on_shards()(lambda shard: print("ran") or open(f"part{shard}").read())(range(3)))
"""
    run(script, part0="a", part1="b", part2="c")
    assert run(script, part0="AA") == ["ran", "['AA', 'b', 'c']"]


def test_there_is_no_limit_to_what_is_carried(run):
    script = """
import rank0util
seen = []
@rank0util.on_shards(max)
def read(shard):
    return print(shard) or seen.append(int(open(f"p{shard}").read())) or sum(seen)
print(read(range(210)), seen)
"""
    assert run(script, **{f"p{shard}": "1" for shard in range(210)})[-1] == "210 []"
    assert run(script) == ["210 []"]
    assert run(script, p0="2") == [*map(str, range(210)), "211 []"]


def test_a_shard_depends_on_what_the_first_read_into_a_librarys_own_cache(run):
    script = """
import json, rank0util
def scale(shard):
    if not hasattr(json, "scale"):
        json.scale = int(open("SCALE".lower()).read())
    return json.scale
print(rank0util.on_shards()(scale)(range(3)))
"""
    assert [run(script, scale=scale) for scale in "12"] == [["[1, 1, 1]"], ["[2, 2, 2]"]]


def test_a_change_serves_the_later_shards_and_is_then_taken_back():
    shards, seen, array = [{"name": "a"}, {"name": "b"}], {}, np.zeros(1)
    count = on_shards()(
        lambda shard, seen, array: seen.update({shard.pop("name"): array.fill(1)}) or len(seen)
    )
    assert count(shards, seen, array) == [1, 2]
    assert (shards, seen, array[0]) == ([{"name": "a"}, {"name": "b"}], {}, 0)
    with pytest.raises(ComputeError, match=r"changed seen\.a and returned nothing"):
        on_shards()(lambda shard, seen: seen.update(a=shard))([1, 2], seen)
    assert seen == {}


@pytest.mark.parametrize("size", [2, 100_000])
@pytest.mark.parametrize("library", [np, torch])
def test_a_shard_that_is_changed_in_place_and_returned_has_the_changed_values(library, size):
    @on_shards
    def centred(rows):
        rows -= 1
        return rows, rows[1:]

    for _ in range(2):
        shards = [library.zeros(size), library.ones(size)]
        assert [(rows[0], view[0]) for rows, view in centred(shards)] == [(-1, -1), (0, 0)]
        assert [rows[0] for rows in shards] == [0, 1]


@pytest.fixture
def large_batches(monkeypatch):
    monkeypatch.setattr(shard_queue, "_BATCH_SECONDS", 1e6)
    monkeypatch.setattr(shard_queue, "_LEAST_BATCHES", 2)


@pytest.mark.parametrize("workers", [1, 2])
def test_a_shard_that_fails_after_a_change_is_not_run_again_on_it(workers, large_batches):
    @on_shards(workers=workers)
    def scaled(numbers, failed):
        numbers[0] /= 10
        if numbers[0] > 1 and not failed:
            failed.append(True)
            raise ValueError("out of range")
        return numbers

    shards = [[50 if number == 4 else number / 100] for number in range(20)]
    with pytest.raises(ValueError, match=r"shard 4 .*out of range"):
        scaled(shards, [])
    assert shards[3:5] == [[0.03], [50]]


@pytest.mark.parametrize("workers", [1, 2])
def test_shards_that_share_an_object_each_find_it_as_it_was_given(workers, large_batches):
    shared = []
    count = on_shards(workers=workers)(lambda shard: shard[1].append(0) or len(shard[1]))
    assert count([(number, shared) for number in range(20)]) == [1] * 20


def test_a_merge_in_place_spoils_no_shards_entry():
    total = on_shards(merge=operator.iadd)(lambda number: np.full(100_000, number))
    assert [total(shards)[0] for shards in ([1, 2], [1, 3], [1], [1, 2])] == [3, 4, 1, 3]


def test_the_merge_depends_on_what_it_had_memoised(run):
    script = """
import memos, rank0util
memos.remembered()
print(rank0util.on_shards(lambda a, b: a + memos.remembered() * b)(lambda shard: shard)([1, 1]))
"""
    assert [run(script, scale=scale, **{"memos.py": MEMOS}) for scale in ("1", "50")] == [["2"], ["51"]]


SETTINGS = """
import numpy as np
SCALE, OPTIONS, WORLD_SIZE, TABLE, _UNSET = 1, {"shift": 0}, 1, np.zeros(1), object()

class Config:
    power = 1
    def apply(self, x, fallback=_UNSET):
        return x**self.power if fallback is _UNSET else None

def scaled(x):
    return activation(x * SCALE + OPTIONS["shift"])

def activation(x):
    return x * activation.sign

activation.sign = 1
"""


def test_new_processes_get_what_was_set_in_the_users_modules(run):
    script = """
import numpy as np, rank0util, settings
settings.SCALE, settings.OPTIONS["shift"], settings.Config.power, settings.WORLD_SIZE = 10, 1, 2, 4
settings.activation.sign = -1

def work(x, config):
    return settings.scaled(x), config.apply(x)

print(rank0util.on_shards(workers=2)(work)([2, 3], settings.Config()))
print(rank0util.on_rank0(isolate=True, cache=False)(work)(2, settings.Config()))
settings.TABLE = np.zeros(3)
print(rank0util.on_rank0(isolate=True, cache=False)(lambda: (settings.WORLD_SIZE, len(settings.TABLE)))())
"""
    assert run(script, **{"settings.py": SETTINGS}) == ["[(-21, 4), (-31, 9)]", "(-21, 4)", "(4, 3)"]


LAZY = """
AUTO, _loaded, _table, STATE = object(), False, None, {"ready": False}
OPTIONS = {"cutoff": AUTO, "verbose": False}

def total(options=OPTIONS):
    global _loaded, _table
    if not _loaded and not STATE["ready"]:
        _table, _loaded, STATE["ready"] = [1, 2], True, True
    return sum(_table), options["cutoff"] is AUTO, options["verbose"]

def scaler(factor):
    return lambda x: x * factor

transform = scaler(1)
"""


def test_new_processes_keep_their_own_flags_aliases_and_sentinels(run):
    script = """
import lazy, rank0util
lazy.total()
lazy.OPTIONS["verbose"] = True
print(rank0util.on_rank0(isolate=True)(lambda: lazy.total())())
"""
    assert run(script, **{"lazy.py": LAZY})[-1] == "(3, True, True)"


def test_a_new_process_imports_what_the_work_will_and_no_more(run):
    script = """
import heavy, rank0util, settings
settings.SCALE = 10
print(rank0util.on_rank0(isolate=True)(heavy.make())())
"""
    heavy = """
print("imported")
X = 2

def make():
    def work():
        from settings import scaled
        return scaled(X)
    return work
"""
    assert run(script, **{"settings.py": SETTINGS, "heavy.py": heavy}) == ["imported", "20"]


def test_a_function_that_was_replaced_in_a_module_reaches_a_new_process(run):
    script = """
import lazy, rank0util
lazy.transform = lazy.scaler(10)
print(rank0util.on_rank0(isolate=True)(lambda: lazy.transform(1))())
"""
    assert run(script, **{"lazy.py": LAZY}) == ["10"]


def test_new_processes_do_not_run_code_that_was_edited_after_the_import(run):
    script = """
import pathlib, time, rank0util, settings
scaled = rank0util.on_shards(workers=2, cache=False)(lambda x: settings.scaled(x))
time.sleep(0.05)
for old, new in ("SCALE, ", "# remark\\nSCALE, "), ("x * SCALE", "x / SCALE"):
    (file := pathlib.Path("settings.py")).write_text(file.read_text().replace(old, new))
    try:
        print(scaled([1, 2]))
    except rank0util.ComputeError as error:
        print(error)
"""
    same, edited = run(script, **{"settings.py": SETTINGS})
    assert same == "[1, 2]" and "settings.scaled cannot be made as this process has it" in edited


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_a_shard_in_a_worker_may_start_a_pool(run, method):
    script = """
import multiprocessing, sys, rank0util

def square(x):
    return x * x

@rank0util.on_shards(workers=2)
def squares(shard):
    with multiprocessing.Pool(1) as pool:
        return pool.map(square, [shard])

if __name__ == "__main__":
    multiprocessing.set_start_method(sys.argv[1])
    print(squares([2, 3]))
"""
    assert run(script, method) == ["[[4], [9]]"]


def test_a_global_that_differs_between_ranks_is_an_error(tmp_path):
    (tmp_path / "job.py").write_text("""
import os, rank0util
RANK = int(os.environ["RANK"])
SEED, SCALE = [100 + RANK], 2
rank0util.on_shards()(lambda shard: (RANK, SCALE, SEED))(range(4))
""")
    for rank in fork_python([tmp_path / "job.py"], 2, check=False):
        assert (
            rank.code
            and "the global SEED differs" in rank.output
            and "key={'global SEED': None}" in rank.output
        )


def test_mistakes_that_would_give_a_wrong_value_are_refused():
    with pytest.raises(ValueError, match="all shards would share one result"):
        on_shards(key={"shard": None})(lambda shard: shard)
    with pytest.raises(TypeError, match="merge returned None"):
        on_shards(dict.update)(lambda shard: {shard: 1})([1, 2])
    with pytest.raises(TypeError, match="not a DataFrame"):
        on_shards()(lambda shard: shard)(pd.DataFrame({"path": [Path("a")]}))


@pytest.mark.parametrize("cache", [True, False])
def test_a_shard_that_only_fills_a_variable_or_writes_to_a_mapped_argument_is_refused(cache, tmp_path):
    found, out = {}, np.memmap(tmp_path / "out", "f8", "w+", shape=2)
    with pytest.raises(ComputeError, match=r"changed closure variable found\.a and returned nothing"):
        on_shards(cache=cache)(lambda shard: found.update(a=shard))([1, 2])
    with pytest.raises(ComputeError, match="wrote to the memory map out"):
        on_shards(cache=cache)(lambda shard, out: out.fill(1) or shard)([1, 2], out)


def drawing_in_shards(rank, ranks):
    np.random.seed(0)
    seeded = on_shards(lambda shard: np.random.seed(shard) or np.random.rand())([1, 2])
    assert seeded == [np.random.RandomState(shard).rand() for shard in (1, 2)]
    draws = attempt(on_shards(lambda shard: np.random.rand()), [1, 2])
    return draws if ranks == 1 else draws.message, np.random.rand()


def test_shards_draw_from_a_global_generator_as_a_plain_loop_does_or_not_at_all():
    *plain, after = np.random.RandomState(0).rand(3)
    assert values(fork_ranks(drawing_in_shards, 1, 1)) == [(plain, after)]
    for message, draw in values(fork_ranks(drawing_in_shards, 2, 2)):
        assert "drew from the global generator of numpy" in message and draw == plain[0]
