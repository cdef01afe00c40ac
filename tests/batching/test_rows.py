"""Batches as models take them: split by row and rebuilt as they were."""

import copy
from collections import OrderedDict, UserDict, defaultdict, namedtuple
from dataclasses import dataclass
from functools import cached_property
from types import MappingProxyType

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

from rank0util import BatchExecutor, InexactSplitError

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


def test_a_list_that_can_be_read_in_two_ways_is_not_split():
    batch = [np.ones((9, 3)), np.ones((9, 1))]
    assert len(executor(2).run(list, batch)) == 2
    with pytest.raises(ValueError, match="make it a tuple"):
        executor(1).run(list, batch)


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


@pytest.mark.parametrize(("rows", "size"), [(10, 4), (8, 2), (2, 1)])
def test_a_list_of_heads_is_told_from_a_list_of_rows(rows, size):
    x = torch.rand(rows, 2)
    torch.testing.assert_close(executor(size).run(lambda x: [2 * x, x.sum(1)], x), [2 * x, x.sum(1)])
    torch.testing.assert_close(executor(size).run(list, x), list(x))


@pytest.mark.parametrize(("rows", "size"), [(10, 4), (8, 4), (6, 3), (4, 1)])
def test_an_output_that_ignores_the_rows_is_refused_and_one_that_only_seems_to_is_joined(rows, size):
    x = np.arange(3.0 * rows).reshape(rows, 3)
    with pytest.raises(ValueError, match="length of 3 whatever the size"):
        executor(size).run(lambda x: x.sum(0), x)
    assert executor(size).run(np.ravel, x).tolist() == x.ravel().tolist()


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


def test_a_tuple_that_may_hold_items_is_refused():
    with pytest.raises(ValueError, match=r"batch\['pos'\] is a tuple of as many arrays as there are rows"):
        executor(2).run(lambda part: part["y"], {"y": torch.zeros(4), "pos": tuple(torch.zeros(4, 4, 3))})


class Centre(torch.nn.Module):
    def forward(self, x):
        return x - x.mean(0)


@pytest.mark.parametrize("layer", [torch.nn.BatchNorm1d(3), Centre()])
@pytest.mark.parametrize("output", [torch.clone, torch.Tensor.tolist])
def test_a_model_in_training_mode_whose_rows_interact_gets_them_all(layer, output):
    model, plain, x = copy.deepcopy(layer), copy.deepcopy(layer), torch.rand(20, 3)
    torch.testing.assert_close(BatchExecutor().run(lambda x: output(model(x)), x), output(plain(x)))
    torch.testing.assert_close(model.state_dict(), plain.state_dict())
    with pytest.raises(InexactSplitError, match=r"model\.eval\(\)"):
        BatchExecutor().run(lambda x: model(x) if len(x) < 9 else bytearray(2**60), x)


def test_dropout_does_not_keep_a_model_from_being_split():
    model = torch.nn.Sequential(torch.nn.LazyLinear(50), torch.nn.Dropout())
    outputs = executor(8).run(lambda x: model(x) if len(x) < 5 else bytearray(2**60), torch.rand(20, 3))
    assert outputs.shape == (20, 50) and 0.3 < (outputs == 0).float().mean() < 0.7
