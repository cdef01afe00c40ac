"""Batches as models take them: split by row and rebuilt as they were."""

from collections import OrderedDict, UserDict, defaultdict, namedtuple
from dataclasses import dataclass
from functools import cached_property
from types import MappingProxyType

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

from rank0util import BatchExecutor

Pair = namedtuple("Pair", "x y")


@dataclass(frozen=True)
class Sample:
    x: object
    y: object
    unit: str = "eV"


class Attributes(dict):
    def __init__(self, **fields):
        super().__init__(fields)
        self.__dict__ = self


def executor(size=4):
    return BatchExecutor(size, max_size=size, device="meta")


def by_key(batch):
    return batch["x"], batch["y"]


LAYOUTS = {
    "dict": (lambda x, y: {"x": x, "y": y, "scale": torch.tensor(2.0), "mask": None}, by_key),
    "ordered": (lambda x, y: OrderedDict(x=x, y=y), by_key),
    "default": (lambda x, y: defaultdict(list, x=x, y=y), by_key),
    "user": (lambda x, y: UserDict(x=x, y=y), by_key),
    "read-only": (lambda x, y: MappingProxyType({"x": x, "y": y}), by_key),
    "attributes": (lambda x, y: Attributes(x=x, y=y), lambda b: (b.x, b.y)),
    "tuple": (lambda x, y: (x, y), tuple),
    "list": (lambda x, y: [x, y], tuple),
    "named": (Pair, tuple),
    "dataclass": (Sample, lambda b: (b.x, b.y)),
    "nested": (lambda x, y: ({"a": Sample(x, [y, y])}, y), lambda b: (b[0]["a"].x, b[0]["a"].y[1])),
    "names": (lambda x, y: {"x": x, "y": y.tolist()}, lambda b: (b["x"], torch.tensor(b["y"]))),
}


@pytest.mark.parametrize(("make", "read"), LAYOUTS.values(), ids=LAYOUTS)
def test_each_layout_is_split_by_row(make, read, caplog):
    x, y = torch.arange(30.0).reshape(10, 3), torch.arange(10)
    batch, sizes = make(x, y), []

    def model(part):
        assert type(part) is type(batch)
        x, y = read(part)
        sizes.append(len(x))
        return x.sum(1) + y

    assert torch.equal(executor().run(model, batch), x.sum(1) + y)
    assert torch.equal(torch.cat(list(executor().map(model, batch))), x.sum(1) + y)
    assert sizes == [4, 4, 2] * 2
    assert len(read(batch)[0]) == 10
    assert not caplog.text


def test_a_data_loaders_batch():
    samples = [({"x": torch.ones(3) * i, "pair": [i, -i]}, f"name {i}", i) for i in range(10)]
    (batch,) = DataLoader(samples, batch_size=10)
    joined = executor().run(lambda b: (b[0]["pair"][1], list(b[1]), b[2]), batch)
    assert (joined[0].tolist(), joined[1]) == ([-i for i in range(10)], list(batch[1]))


@pytest.mark.parametrize("kind", [list, tuple])
def test_sequences_of_items_stay_items(kind):
    for items in ([np.ones((5, 3))] * 10, [np.ones((n, 3)) for n in (2, 3)], [{"x": np.ones(5)}] * 10):
        assert sum(executor().map(len, kind(items))) == len(items)
        assert len(executor().run(list, kind(items))) == len(items)


def test_a_mapping_that_is_no_batch_is_iterated():
    for items in ({"a": 1, "b": 2}, {"a": np.ones(2), "b": np.ones(3)}):
        assert list(executor().map(list, items)) == [["a", "b"]]


def test_a_list_that_can_be_read_in_two_ways_is_reported_when_it_is_split(caplog):
    batch = [np.ones((9, 3)), np.ones((9, 1))]
    executor(2).run(list, batch)
    assert not caplog.text
    executor(1).run(list, batch)
    assert "make it a tuple" in caplog.text


def test_cost_sees_one_row_of_each_argument():
    batch, extra = {"length": np.array([3, 3, 9, 1, 1])}, np.array([0, 1, 0, 0, 0])
    sizes = executor(7).run(lambda b, e: [len(e)] * len(e), batch, extra, cost=lambda b, e: b["length"] + e)
    assert sizes == [2, 2, 1, 2, 2]


def test_a_part_that_the_function_changes_is_whole_on_the_retry():
    def model(part):
        labels = part.pop("labels")
        return labels if len(labels) < 3 else bytearray(2**60)

    assert executor(8).run(model, {"x": np.ones(5), "labels": np.arange(5)}).tolist() == [0, 1, 2, 3, 4]


def test_outputs_keep_their_types():
    joined = executor().run(lambda x: Sample(UserDict(x=x), 2 * x, None), np.arange(9))
    assert (type(joined.x), joined.y.tolist()) == (UserDict, list(range(0, 18, 2)))


def test_a_list_of_heads_is_joined_by_head_with_advice(caplog):
    heads = executor().run(lambda x: [2 * x, x.sum(1)], torch.ones(10, 3))
    assert [head.shape for head in heads] == [(10, 3), (10,)]
    assert "as a tuple" in caplog.text


def test_an_output_that_ignores_the_rows_is_reported(caplog):
    executor().run(lambda x: x.sum(0), np.ones((10, 3)))
    assert "depends on how the rows were split" in caplog.text


@dataclass
class Derived:
    x: object

    def __post_init__(self):
        self.twice = 2 * self.x

    @cached_property
    def thrice(self):
        return 3 * self.x


def test_arrays_that_a_dataclass_derives_follow_its_fields():
    batch = Derived(torch.arange(10))
    assert len(batch.thrice) == 10
    output = executor().run(lambda part: Derived(part.twice + part.thrice), batch)
    assert output.twice.tolist() == list(range(0, 100, 10))


def test_a_tuple_that_may_hold_items_gets_a_warning(caplog):
    executor(2).run(lambda part: part["y"], {"y": torch.zeros(4), "pos": tuple(torch.zeros(4, 4, 3))})
    assert "batch['pos'] is a tuple of as many arrays as there are rows" in caplog.text
