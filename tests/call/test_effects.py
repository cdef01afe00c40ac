"""What a hit will not repeat is said on the miss, on each hit and on every rank."""

import functools
import logging
import random
import time

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

from rank0util import on_rank0, on_shards
from rank0util.call import pipeline
from tests.launch import fork_ranks
from tests.state.calls import warnings_in


class Normaliser:
    def __init__(self):
        self.values, self.seen, self.model = np.arange(4.0), [], torch.nn.Linear(1, 1).requires_grad_(False)
        self.model.weight.fill_(1), self.model.bias.fill_(1)

    @functools.cached_property
    def size(self):
        return len(self.values)

    def fit(self):
        self.mean = self.values.mean()


class Recipe:
    def __dask_graph__(self):
        return {}


def seeded(self):
    torch.manual_seed(0)
    return torch.rand(1)


WARNINGS = {
    "changed self.mean.": Normaliser.fit,
    "changed self.seen": lambda self: self.seen.append(1),
    "changed self.values.": lambda self: self.values.__isub__(1),
    "'weight'": lambda self: self.model.weight.mul_(2),
    "generator of random,": lambda self: random.random(),
    "generator of numpy,": lambda self: np.random.rand(),
    "generator of torch,": lambda self: [torch.rand(1) for _ in DataLoader([1, 2, 3], shuffle=True)],
    "lazy": lambda self: {"mean": [Recipe()]},
}


@pytest.mark.parametrize("words", WARNINGS)
def test_the_miss_and_each_hit_say_it(words, caplog):
    call = on_rank0(WARNINGS[words])
    call(Normaliser()), call(Normaliser())
    assert "cache hit" in caplog.text
    assert [words in line for line in warnings_in(caplog)] == [True, True]


@pytest.mark.parametrize(
    "work",
    [
        lambda self: self.size + self.model(torch.ones(1)),
        lambda self: [list(DataLoader(self.values, shuffle=shuffle)) for shuffle in (True, False, True)],
        lambda self: np.random.default_rng(0).random(),
        seeded,
    ],
)
def test_harmless_work_gets_no_warning(work, caplog):
    on_rank0(work)(Normaliser())
    assert warnings_in(caplog) == []


def test_shards_are_warned_of_once_and_a_merge_may_change_its_argument(caplog):
    call = on_shards(lambda total, part: total.extend(part) or total)(lambda shard: [random.random()])
    assert len(call(range(3))) == 3
    assert ["generator of random" in line for line in warnings_in(caplog)] == [True]


def fit_twice(rank):
    logging.getLogger("rank0util").setLevel(logging.WARNING)
    for _ in range(2):
        on_rank0(Normaliser.fit)(Normaliser())


def test_every_rank_says_it():
    assert [rank.output.count("changed self.mean") for rank in fork_ranks(fit_twice, 2)] == [2, 2]


@pytest.mark.parametrize("cache", [True, False])
def test_generators_among_the_arguments_are_left_where_a_hit_would_leave_them(cache):
    def generators():
        loader = DataLoader(range(9), 9, shuffle=True, generator=torch.Generator().manual_seed(1))
        return loader, {
            "new": np.random.default_rng(1),
            "old": np.random.RandomState(1),
            "own": random.Random(1),
        }

    def draw(loader, others):
        return next(iter(loader)).tolist(), [generator.random() for generator in others.values()]

    used = generators()
    assert on_rank0(cache=cache)(draw)(*used) == draw(*used) == draw(*generators())


def test_a_key_that_is_slow_says_so_and_is_a_warning_if_the_work_is_quicker(monkeypatch, caplog):
    monkeypatch.setattr(pipeline, "_SLOW_KEY_SECONDS", 0.01)
    monkeypatch.setattr(pipeline, "_PROGRESS_SECONDS", 0.01)
    call = on_rank0(key={"data": lambda data: time.sleep(0.5)})(lambda data: 1)
    call(1)
    assert "still making the cache key" in caplog.text
    assert "longer than the work" in warnings_in(caplog)[0]
