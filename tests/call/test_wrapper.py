"""The decorator in one process."""

import concurrent.futures
import functools
import inspect
import os
import pickle
import signal
import subprocess
import sys
import time
from pathlib import Path

import cloudpickle
import pytest
import torch

from rank0util import ComputeError, on_rank0
from tests.call.scene import entries_in, mark, marks, scene
from tests.launch import ROOT


@on_rank0
def add(a: int, b: int = 1) -> int:
    """Add."""
    mark("add")
    return a + b


def test_a_second_call_is_a_hit_however_the_arguments_are_passed(caplog):
    assert [add(1), add(1, 1), add(b=1, a=1), add.local(1)] == [2] * 4
    assert len(marks("add")) == 1
    assert "add: cache hit" in caplog.text
    assert add(2) == 3
    assert "argument a" in caplog.text


def test_refresh_and_wrapped_compute_again(cache_dir):
    assert add.__wrapped__(1) == 2
    assert entries_in(cache_dir) == []
    assert [add(1), add.refresh(1), add(1)] == [2] * 3
    assert len(marks("add")) == 3


def test_it_still_looks_like_the_function():
    assert (add.__name__, add.__doc__) == ("add", "Add.")
    assert str(inspect.signature(add)) == "(a: int, b: int = 1) -> int"
    assert pickle.loads(pickle.dumps(add)) is add
    assert pickle.loads(pickle.dumps(add.local)) is add.local
    assert pickle.loads(cloudpickle.dumps(on_rank0(lambda x: -x)))(2) == -2


def test_parameters_may_have_the_names_of_options():
    @on_rank0
    def echo(self=0, function=0, local=0, refresh=0, cache=0):
        return self, function, local, refresh, cache

    assert echo(self=1, function=2, local=3, refresh=4, cache=5) == (1, 2, 3, 4, 5)


class Scaler:
    factor = 10

    def __init__(self, offset):
        self.offset = offset

    @on_rank0
    def shift(self, x):
        mark("shift")
        return x + self.offset

    @on_rank0
    @classmethod
    def inside_class(cls, x):
        return x * cls.factor

    @classmethod
    @on_rank0
    def outside_class(cls, x):
        return x * cls.factor

    @on_rank0
    @staticmethod
    def inside_static(x):
        return -x

    @staticmethod
    @on_rank0
    def outside_static(x):
        return -x


def test_methods_bind_with_all_their_variants():
    one = Scaler(1)
    assert [one.shift(1), Scaler(1).shift(1), one.shift.local(1), Scaler.shift(one, 1)] == [2] * 4
    assert len(marks("shift")) == 1
    assert [Scaler(2).shift(1), one.shift.refresh(1), one.shift.__wrapped__(1)] == [3, 2, 2]
    assert len(marks("shift")) == 4
    assert str(inspect.signature(one.shift)) == "(x)"
    assert pickle.loads(pickle.dumps(one.shift))(5) == 6


@pytest.mark.parametrize("owner", [Scaler, Scaler(0)])
def test_class_and_static_methods_work_in_either_order(owner):
    assert [owner.inside_class(2), owner.inside_class.refresh(2), owner.outside_class(2)] == [20] * 3
    assert [owner.inside_static(2), owner.inside_static.local(2), owner.outside_static.local(2)] == [-2] * 3


def test_a_bound_decorated_method_is_a_key_of_its_instance():
    @on_rank0
    def apply(method):
        return method(0)

    assert [apply(Scaler(1).shift), apply(Scaler(2).shift)] == [1, 2]


def test_other_callables_can_be_decorated():
    assert on_rank0(functools.partial(pow, 2))(5) == 32
    assert on_rank0(functools.partial(pow, 3))(5) == 243
    assert [on_rank0(sorted)([3, 20], key=kind) for kind in (str, int)] == [[20, 3], [3, 20]]


def test_a_librarys_layer_can_be_decorated_and_its_weights_count(cache_dir):
    layer, ones = torch.nn.Linear(2, 1).requires_grad_(False), torch.ones(2)
    decorated = on_rank0(layer)
    for _ in range(2):
        layer.weight += 1
        assert decorated(ones) == decorated(ones) == layer(ones)
    assert len(entries_in(cache_dir)) == 2


def test_the_cache_option_chooses_the_directory(cache_dir, tmp_path):
    assert on_rank0(cache=False)(add.__wrapped__)(1) == 2
    assert on_rank0(cache=str(tmp_path / "own"))(add.__wrapped__)(1) == 2
    assert (len(entries_in(cache_dir)), len(entries_in(tmp_path / "own"))) == (0, 1)


def test_without_a_cache_arguments_need_no_identity():
    with open(os.devnull) as file:
        assert on_rank0(cache=False)(lambda stream: stream.read())(file) == ""


def test_a_version_stands_for_the_code():
    def first():
        return 1

    def second():
        return 2

    second.__qualname__ = first.__qualname__
    assert [on_rank0(version=1)(first)(), on_rank0(version=1)(second)()] == [1, 1]
    assert on_rank0(version=2)(second)() == 2


def test_a_result_is_not_stored_if_its_input_changed_or_the_caller_declines(cache_dir, caplog):
    @on_rank0
    def append(path: Path):
        path.write_text(path.read_text() + "x")
        return 1

    scene("input").write_text("")
    assert append(scene("input")) == 1
    assert "changed during the work" in caplog.text
    assert entries_in(cache_dir) == []


def test_a_result_that_existed_before_is_that_object_on_a_miss_as_on_a_hit():
    for own in [1, 2], [1, 2]:
        assert on_rank0(lambda x: [x])(own)[0] is own


@on_rank0(timeout=0.2)
def spin():
    while True:
        time.sleep(0.01)


def test_a_timeout_works_in_any_thread_and_leaves_signal_handlers_alone():
    handlers = [signal.getsignal(number) for number in (signal.SIGURG, signal.SIGALRM)]
    with pytest.raises(TimeoutError, match=r"timeout=0\.2 s"):
        spin()
    with concurrent.futures.ThreadPoolExecutor(1) as threads, pytest.raises(ComputeError):
        threads.submit(spin).result()
    assert [signal.getsignal(number) for number in (signal.SIGURG, signal.SIGALRM)] == handlers


def test_an_outer_timeout_ends_an_inner_call():
    inner = on_rank0(timeout=3600, cache=False)(spin.__wrapped__)
    with pytest.raises(TimeoutError, match=r"timeout=0\.1 s"):
        on_rank0(timeout=0.1, cache=False)(lambda: inner())()


def test_work_within_its_timeout_is_left_in_peace():
    assert on_rank0(timeout=float("inf"))(add.__wrapped__)(1) == 2


async def asynchronous():
    pass


@pytest.mark.parametrize(
    ("options", "function", "words"),
    [
        ({"device": "cuda"}, add, "has no index"),
        ({"device": 0}, add, "is not a device"),
        ({"cache": None}, add, "cache must be"),
        ({"timeout": 0}, add, "above 0"),
        ({"timeout": float("nan")}, add, "above 0"),
        ({"join_timeout": None}, add, "number of seconds"),
        ({"key": ["a"]}, add, "key must map"),
        ({"key": {"c": None}}, add, "the parameters of add are: a, b"),
        ({}, asynchronous, "is async"),
        ({}, "cuda:0", "options are keywords"),
    ],
)
def test_mistakes_are_refused_at_decoration(options, function, words):
    with pytest.raises((TypeError, ValueError), match=words):
        on_rank0(**options)(function)


@pytest.mark.parametrize("environment", [{}, {"WORLD_SIZE": "4", "SLURM_NTASKS": "4", "SLURM_PROCID": "0"}])
def test_one_process_never_imports_torch(environment):
    code = "import sys, rank0util; print(rank0util.on_rank0(lambda: 1)(), 'torch' in sys.modules)"
    address = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "29500"}
    env = {**os.environ, **address, **environment}
    result = subprocess.run([sys.executable, "-c", code], env=env, capture_output=True, text=True, timeout=60)
    assert result.stdout.split() == ["1", "False"], result.stderr


TYPED = """
from rank0util import on_rank0

@on_rank0
def plain(x: int) -> str: return ""

class Data:
    @on_rank0(cache=False)
    def method(self, x: int) -> float: return 0.0

a: str = plain(1) + plain.refresh(1) + plain.local(x=1) + plain.__wrapped__(1)
b: float = Data().method(1) + Data().method.refresh(1) + Data.method(Data(), 1)
plain("wrong")
Data().method("wrong")
c: int = plain.local(1)
"""


def test_type_checkers_see_the_signature(tmp_path):
    (tmp_path / "typed.py").write_text(TYPED)
    # Following only the wrapper keeps mypy from reading all of torch.
    (tmp_path / "mypy.ini").write_text(
        "[mypy]\nfollow_imports = skip\n[mypy-rank0util,rank0util.call,rank0util.call.decorators]\n"
        "follow_imports = silent\n"
    )
    command = [sys.executable, "-m", "mypy", "typed.py"]
    env = {**os.environ, "MYPYPATH": str(ROOT)}
    result = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True, timeout=250)
    wrong = [int(line.split(":")[1]) for line in result.stdout.splitlines() if ": error:" in line]
    assert wrong == [13, 14, 15], result.stdout
