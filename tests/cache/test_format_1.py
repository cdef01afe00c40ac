"""Entries that format 1 wrote must open whole in every later release. Never regenerate the fixtures."""

import collections
import datetime
import types
from pathlib import Path, PurePosixPath

import numpy as np
import pytest
import torch

from rank0util import codec
from rank0util.cache import Cache
from rank0util.cli import main
from rank0util.codec.kinds import BUILDERS
from tests.codec.values import Colour, Pair, Point, Slotted, plain

FIXTURES = Path(__file__).parents[1] / "fixtures" / "cache" / "format-1"
DATA, PICKLE, VIEWS = "d" * 32, "c" * 32, "e" * 32


def every_kind_of_data():
    shared = np.arange(6, dtype=">i2").reshape(2, 3)
    return {
        "scalars": [
            None,
            True,
            -7,
            2**80,
            0.1,
            -0.0,
            float("inf"),
            float("nan"),
            1 + 2j,
            "Å",
            b"\0",
            bytearray(1),
        ],
        "containers": [
            (1,),
            {2},
            frozenset({3}),
            {4: 5},
            range(1, 9, 2),
            slice(None, 2),
            Path("/a"),
            PurePosixPath("b"),
        ],
        "collections": [
            collections.OrderedDict(b=1, a=2),
            collections.Counter("abb"),
            collections.defaultdict(list, a=[1]),
            collections.deque([1], 3),
            types.SimpleNamespace(a=1),
        ],
        "classes": [Pair(1, Slotted(2)), Point(3, 4), Colour.BLUE],
        "arrays": [shared, shared, np.tri(2).T, np.zeros((0, 2), "f4"), np.array([(1, "O")], "u1,U2")],
        "numpy": [np.float32(0.5), np.str_("H"), np.bytes_(b"H"), np.dtype("M8[s]")],
        "tensors": [torch.arange(3).bfloat16(), torch.nn.Parameter(torch.eye(2)), torch.eye(2).to_sparse()],
        "torch": [torch.Size([2]), torch.float16, torch.device("cuda:1")],
    }


class Model:
    pass


def with_objects():
    model = Model()
    model.weight, model.day = torch.arange(3.0), datetime.date(2026, 1, 1)
    model.weight.note = "kept"
    return model


@pytest.fixture
def cache(cache_dir):
    for fixture in FIXTURES.glob("*.r0"):
        (cache_dir / fixture.name).write_bytes(fixture.read_bytes())
        (cache_dir / fixture.name).chmod(0o644)
    return Cache(cache_dir)


def test_data_opens_whole(cache):
    entry = cache.load(DATA)
    assert plain(entry.value) == plain(every_kind_of_data())
    assert entry.value["arrays"][0] is entry.value["arrays"][1]
    assert (entry.header["name"], entry.header["seconds"]) == ("every_kind_of_data", 90.0)


def test_views_open_as_views(cache):
    array, tail, tensor, column = cache.load(VIEWS).value
    array += 1
    tensor += 1
    assert (tail.tolist(), column.tolist()) == ([3, 4], [2, 1])


def test_the_fixture_holds_every_kind():
    stored = b"".join(path.read_bytes() for path in FIXTURES.glob("*.r0"))
    assert [kind for kind in BUILDERS if f'["{kind}"'.encode() not in stored] == []


@pytest.mark.skipif(codec.PYTHON != "cpython-3.11", reason="a pickle opens only in the Python that wrote it")
def test_a_pickle_opens_whole(cache):
    model = cache.load(PICKLE, home=with_objects).value
    assert (type(model), model.weight.note) == (Model, "kept")
    assert plain(vars(model)) == plain(vars(with_objects()))


def test_the_commands_read_them(cache, capsys):
    assert main(["cache", "verify"]) == main(["cache", "list"]) == 0
    assert "1.5 min  every_kind_of_data" in capsys.readouterr().out
