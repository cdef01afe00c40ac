import collections
import contextvars
import copy
import dataclasses
import datetime
import decimal
import fractions
import pickle
import re
import struct
import threading
import warnings

import h5py
import numba
import numpy as np
import pytest
import torch
from hypothesis import assume, given, settings

from rank0util import CacheKeyError, on_rank0
from rank0util.state import call_key
from tests.codec.values import Pair, Point, plain, values
from tests.state.calls import argument_digests


def take(value):
    return value


def key_of(value):
    """With the digests of the files that it names, which a record would hold."""
    key = call_key(take, (value,), {})
    return key.digest, *(key.scope.facts["named"][place] for _, place, _ in key.scope.named)


def key_reaching(value):
    return call_key(lambda: value, (), {}).digest


class Plain:
    def __init__(self, **attributes):
        vars(self).update(attributes)


class Identified(Plain):
    def __rank0_key__(self):
        return self.name


def network(seed):
    torch.manual_seed(seed)
    return torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.ReLU())


def loader(size, **options):
    return torch.utils.data.DataLoader(torch.utils.data.TensorDataset(torch.arange(size)), **options)


def distinct_values():
    loop = []
    loop.append(loop)
    return [
        *(None, 0, 1, 1.0, True, 1 + 0j, 0.0, -0.0, float("nan"), float("inf"), 10**5000),
        *("1", b"1", ..., NotImplemented, fractions.Fraction(3, 2)),
        *([], (), {}, set(), frozenset(), "", b"", bytearray(), [[]], [None], loop, range(1), slice(1)),
        *(["ab", "c"], ["a", "bc"], [[1], 2], [1, [2]], {"a": 1, "b": 2}, {"b": 2, "a": 1}, {"a": 2, "b": 1}),
        *((1, 2), Point(1, 2), Pair(1, 2), Pair(2, 1), Plain(first=1, second=2), Plain(first=1)),
        *(collections.OrderedDict(a=1), collections.Counter(a=1), collections.defaultdict(int, a=1)),
        *(np.float32(1), np.float64(1), np.int64(1), np.ones(()), np.ones(1), np.ones((1, 1)), np.str_("1")),
        *(np.zeros(2), np.zeros(2, int), np.zeros(2, ">f8"), np.zeros((0, 2)), np.zeros((2, 0))),
        *(np.tri(2), np.tri(2).T, np.zeros(1, "M8[s]"), np.zeros(1, "M8[D]"), np.array([[1], "a"], object)),
        *(np.ma.masked_array([1, 2], [0, 1]), np.ma.masked_array([1, 2], [1, 0]), np.dtype("f4"), np.float32),
        *(np.ones(2, np.longdouble), np.ones(2, np.longdouble) + np.finfo(np.longdouble).eps),
        *(torch.ones(1), torch.ones(1).double(), torch.ones(1).bfloat16(), torch.nn.Parameter(torch.ones(1))),
        *(torch.eye(2).to_sparse(), (2 * torch.eye(2)).to_sparse(), torch.float32, torch.Size([1, 2])),
        *(network(0), network(1), network(0).eval(), torch.nn.UninitializedBuffer()),
        *(torch.ones(1, device="meta"), *map(torch.nn.utils.parametrizations.orthogonal, network(0)[:1])),
        *(loader(3), loader(4), loader(3, batch_size=2, drop_last=True), torch.Generator().manual_seed(1)),
        *(np.random.default_rng(0), np.random.default_rng(1), np.sin, np.cos, np.add.reduce, np.mean),
        *(torch.sin, torch.cos, torch.nn.functional.relu, len, "a".upper, "b".upper, str.upper, int, np),
        *(datetime.date(2026, 1, 1), datetime.date(2026, 1, 2), decimal.Decimal("1.5")),
        *(re.compile("a"), re.compile("b"), lambda: 1, lambda: 2, {1: 2}.keys(), memoryview(b"1"), list[int]),
    ]  # fmt: skip


def test_different_values_have_different_keys_and_rebuilt_values_the_same():
    first, second = (list(map(key_of, distinct_values())) for _ in range(2))
    assert [index for index, key in enumerate(first) if first.count(key) > 1] == []
    assert [index for index, key in enumerate(first) if second[index] != key] == []


@settings(max_examples=120)
@given(values, values)
def test_keys_are_equal_exactly_when_values_are(one, other):
    assume(not re.search("['\"](~|[.]*/)", repr([one, other])))  # Stay out of the machine's own folders.
    assert key_of(one) == key_of(copy.deepcopy(one))
    if "nan" not in repr([one, other]):  # One NaN is as good as another.
        assert (key_of(one) == key_of(other)) == (plain(one) == plain(other))


def test_layout_sharing_and_padding_do_not_count():
    array, row = np.arange(3_000_000.0).reshape(1000, -1), [1]
    padded = np.dtype("u1,f8", align=True)
    dirty = np.full(16, 255, np.uint8).view(padded)
    dirty["f0"] = dirty["f1"] = 0
    for one, other in [
        (array, np.asfortranarray(array)),
        (array[::-2], array[::-2].copy()),
        (torch.ones(3, 2).t(), torch.ones(10)[:6].reshape(2, 3)),
        ([row, row], [[1], [1]]),
        (dirty, np.zeros(1, padded)),
        ({0, 8}, {8, 0}),
        (network(0), pickle.loads(pickle.dumps(network(0)))),
        (torch.device("cpu"), torch.device("cuda:1")),
        (loader(3), loader(3, num_workers=1, pin_memory=True)),
        (Identified(name="a", lock=threading.Lock()), Identified(name="a")),
    ]:
        assert key_of(one) == key_of(other)


@pytest.mark.parametrize("index", [0, 1_234_567, -1])
def test_one_element_of_a_large_array_counts(index):
    array = np.zeros(3_000_000, np.float32)
    views = [array, array.reshape(1000, -1).T, torch.from_numpy(array)]
    before = set(map(key_of, views))
    array[index] = 1e-45
    assert before.isdisjoint(map(key_of, views))


def test_arguments_are_bound_to_the_signature():
    def f(a, b=2, *rest, c=3, **extra):
        pass

    def key(*args, **kwargs):
        return call_key(f, args, kwargs, key={"workers": None, "c": abs}).digest

    assert key(1) == key(1, 2) == key(c=-3, b=2, a=1) == key(1, workers=8)
    assert len({key(1), key(1, 3), key(1, 2, 3), key(1, c=4), key(1, d=3), key(1, e=3)}) == 6


def test_only_a_device_under_a_device_name_is_left_out():
    def key(**arguments):
        return call_key(lambda **arguments: None, (), arguments).digest

    assert key(device="cpu") == key(device="cuda:3") == key(device=torch.device("cuda"))
    assert key(device="scanner-a") != key(device="scanner-b")
    assert key(vendor="cpu") != key(vendor="cuda")


@pytest.mark.parametrize("value", [threading.Lock(), (x for x in ()), [Plain(lock=threading.Lock())]])
def test_state_that_cannot_be_hashed_names_the_argument_and_the_fix(value):
    with pytest.raises(CacheKeyError, match=r"take: .*'value'.*(lock|generator).*key=.*__rank0_key__"):
        key_of(value)
    assert call_key(take, (value,), {}, key={"value": None}).digest


def test_an_open_hdf5_file_counts_by_its_content_and_the_place_in_it(tmp_path):
    keys = []
    for number in (1, 2):
        with h5py.File(tmp_path / "data.h5", "w") as file:
            file["x"] = file["y"] = [number]
        with h5py.File(tmp_path / "data.h5") as file:
            keys += [key_of(file), key_of(file["x"]), key_of(file["y"])]
    assert len(set(keys)) == 6


def test_too_deep_a_value_is_an_error_of_ours():
    value = []
    for _ in range(5000):
        value = [value]
    with pytest.raises(CacheKeyError, match="nested too deeply"):
        key_of(value)


def plus_one(x):
    return x + 1


def plus_two(x):
    return x + 2


@pytest.mark.parametrize(
    "wrap",
    [
        numba.njit,
        numba.vectorize,
        torch.no_grad(),
        torch.autocast("cpu"),
        torch.jit.script,
        torch.vmap,
        np.errstate(all="ignore"),
    ],
)
def test_a_library_wrapper_counts_by_what_it_wraps_and_not_by_its_use(wrap):
    def disguised(function):
        clone = type(function)(function.__code__, function.__globals__, "helper")
        clone.__qualname__ = "helper"
        return clone

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        one, again, two = (wrap(disguised(function)) for function in (plus_one, plus_one, plus_two))
        again(np.ones(2) if "numba" in wrap.__module__ else torch.ones(2))
    assert key_reaching(one) == key_reaching(again) != key_reaching(two)


def test_a_wrappers_settings_count():
    assert key_reaching(numba.njit(plus_one)) != key_reaching(numba.njit(fastmath=True)(plus_one))
    half, brain = (torch.autocast("cpu", dtype)(plus_one) for dtype in (torch.float16, torch.bfloat16))
    assert key_reaching(half) != key_reaching(brain)


def test_what_vectorize_was_given_counts_and_not_what_it_has_kept():
    settings = [{}, {"signature": "(n)->(n)"}, {"excluded": [0]}, {"otypes": "f"}]
    wrappers = [np.vectorize(plus_one, **each) for each in settings]
    keys = list(map(key_reaching, wrappers))
    wrappers[-1]([1])
    assert len(set(keys)) == len(settings) and key_reaching(wrappers[-1]) == keys[-1]


def test_a_memoryview_counts_with_its_lock():
    assert key_reaching(memoryview(bytes(2))) != key_reaching(memoryview(bytearray(2)))


def test_using_a_class_does_not_change_its_key():
    @dataclasses.dataclass
    class Config:
        size: int = 1

    before = key_of(Config())
    copy.copy(Config()), repr(Config()), Config.__annotations__
    assert key_of(Config()) == before


def test_ranks_compare_plain_data_and_nothing_else(tmp_path):
    def f(data, model, device, workers, nothing=None):
        pass

    def digests(data):
        return argument_digests(f, (data, Plain(), "cuda:1", 4), {}, key={"workers": None})

    assert {**digests(1), "data": 1} == {
        "data": 1,
        "model": None,
        "device": None,
        "workers": None,
        "nothing": "None",
    }
    assert digests({"a": 1, "b": Plain(rank=0)}) == digests({"b": Plain(rank=1), "a": 1})
    assert digests(Pair(np.ones(2))) != digests(Pair(np.zeros(2)))
    before = digests([tmp_path / "x", str(tmp_path / "x")])
    (tmp_path / "x").write_text("x")
    assert digests([tmp_path / "x", str(tmp_path / "x")]) == before


def test_a_long_string_is_not_written_to_the_header(tmp_path):
    key = call_key(take, (["s3cr3t" * 6, str(tmp_path), np.ones(2), 6.0],), {})
    assert key.header(1.0)["arguments"] == {"value": f"[<str>, '{tmp_path}', <ndarray float64 [2]>, 6.0]"}


def with_gradient(number):
    tensor = torch.ones(1, requires_grad=True)
    (tensor * number).backward()
    return tensor


def thread_local(number):
    local = threading.local()
    local.number = number
    return local


@pytest.mark.parametrize(
    "make",
    [
        with_gradient,
        thread_local,
        lambda number: contextvars.ContextVar("name", default=number),
        lambda number: struct.Struct(f"{number}i"),
        lambda number: np.frompyfunc(lambda x: x + number, 1, 1),
    ],
)
def test_state_that_pickle_does_not_see_counts(make):
    assert key_of(make(1)) == key_of(make(1)) != key_of(make(2))


def test_an_open_npz_counts_by_its_file(tmp_path):
    keys = []
    for number in (1, 2):
        np.savez(tmp_path / "data.npz", x=number)
        with np.load(tmp_path / "data.npz") as arrays:
            keys.append(key_of(arrays))
            with pytest.raises(CacheKeyError):
                key_of(arrays.f)  # It raises when asked for its class.
    assert keys[0] != keys[1]


def test_the_default_dtype_counts_only_for_code_that_uses_torch():
    functions = [lambda n: torch.ones(n), lambda n: np.ones(n)]
    before = [on_rank0(function).__rank0__.call((1,), {}).key(None).digest for function in functions]
    torch.set_default_dtype(torch.float64)
    try:
        assert [
            on_rank0(function).__rank0__.call((1,), {}).key(None).digest in before for function in functions
        ] == [False, True]
    finally:
        torch.set_default_dtype(torch.float32)
