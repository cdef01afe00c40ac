"""A decorated call leaves every rank, on a miss and on a hit, as the plain function leaves rank 0."""

import argparse
import collections
import dataclasses
import functools
import itertools
import os
import random
import signal
import sqlite3
import sys
import tempfile
import threading
import time
import types
from pathlib import Path

import h5py
import numpy as np
import pandas as pd
import pytest
import torch
from torch.utils.data import DataLoader, Subset

from rank0util import ComputeError, Rank0Error, on_rank0, on_shards
from rank0util.call import pipeline
from rank0util.state import digest_of
from tests.call.scene import attempt
from tests.launch import fork_ranks, values
from tests.state.calls import stamp, stamped, warnings_in
from tests.state.conftest import in_an_empty_folder  # noqa: F401


@dataclasses.dataclass(slots=True)
class Slotted:
    mean: float = 0.0


class Data:
    limit = 1

    def __init__(self):
        torch.manual_seed(0)
        self.x, self.seen, self.tags, self.slotted = np.arange(4.0), [0], {"a"}, Slotted()
        self.order, self.counts = collections.OrderedDict(a=1, b=2), collections.Counter()
        self.model = torch.nn.Sequential(torch.nn.Linear(1, 1), torch.nn.BatchNorm1d(1))
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=0.5, momentum=0.9)
        self.table, self.raw, self.masked = (
            pd.DataFrame({"y": [1.0, 3.0]}),
            bytearray(2),
            np.ma.array([1, 2], mask=[0, 0]),
        )
        self.generators = [
            np.random.default_rng(1),
            np.random.RandomState(1),
            random.Random(1),
            torch.Generator(),
        ]
        self.generators[3].manual_seed(1)
        self.config = argparse.Namespace(nested={"auto": True})

    @functools.cached_property
    def size(self):
        return len(self.x)


def assign(self):
    self.mean, self.slotted.mean, self.train = self.x.mean(), 2.0, Subset(self.seen, [0])
    del self.tags
    return self.train, self.size


def fill(self):
    self.seen.append(self.slotted), self.tags.add("b"), self.order.move_to_end("a"), self.counts.update("aab")
    self.config.nested["shift"] = self.config.nested.pop("auto")
    self.raw[0], self.masked[1] = 7, np.ma.masked
    self.x -= 1


def train(self):
    self.model(torch.tensor([[1.0], [3.0]])).square().mul(torch.tensor([[1.0], [2.0]])).sum().backward()
    self.optimizer.step()
    self.model[0].bias.data = torch.ones(1)
    self.model.register_buffer("scale", torch.ones(2))
    return self.model.eval()


def tabulate(self):
    self.table["y"] -= 2
    self.table["z"], self.table.attrs["unit"] = ["a", "b"], "eV"


def draw(self):
    return [each.random() for each in self.generators[:3]], torch.rand(1, generator=self.generators[3])


def seed_and_draw(self):
    torch.manual_seed(5), np.random.seed(5), random.seed(5)
    return torch.rand(1), np.random.rand(), random.random()


def load(self):
    return [len(list(DataLoader(self.x, 2, shuffle=shuffle))) for shuffle in (False, True)]


def set_the_process(self):
    os.environ["MEAN"] = "3"
    torch.set_default_dtype(torch.float64)


EFFECTS = [assign, fill, train, tabulate, draw, seed_and_draw, load, set_the_process]


def state_after(function):
    """All that the program could see afterwards, identities included."""
    data = Data()
    random.seed(0), np.random.seed(0)
    held = data.x, data.seen, data.model[0].weight, data.table, data.slotted
    result = function(data)
    same = [
        a is b
        for a, b in zip(
            held,
            (data.x, data.seen, data.optimizer.param_groups[0]["params"][0], data.table, data.slotted),
            strict=True,
        )
    ]
    same += [
        result is data.model,
        data.seen[-1] is data.slotted,
        data.model[0].weight in data.optimizer.state,
    ]
    if hasattr(data, "train"):
        same += [data.train.dataset is data.seen, result[0] is data.train]
    process = (
        os.environ.pop("MEAN", None),
        torch.get_default_dtype(),
        torch.rand(1),
        np.random.rand(),
        random.random(),
    )
    torch.set_default_dtype(torch.float32)
    return same, {name: digest_of(item) for name, item in vars(data).items()}, digest_of([result, process])


def all_effects(rank, folder):
    os.chdir(folder)
    for function, cache in [*itertools.product(EFFECTS, [True, True]), (fill, False)]:
        assert state_after(on_rank0(cache=cache)(function)) == state_after(function), function


def test_every_rank_ends_as_the_plain_function_leaves_it_on_a_miss_and_on_a_hit(tmp_path):
    first, _ = fork_ranks(all_effects, 2, tmp_path, env={"RANK0UTIL_LOG": "info"})
    assert first.output.count("cache hit") == len(EFFECTS) and "warning" not in first.output


def test_the_changes_of_an_isolated_child_reach_the_parent(project):
    project.write(
        "lib.py",
        "STATS = {}\nclass Scaler:\n    def fit(self, x):\n"
        "        self.mean = STATS['mean'] = x.pop()\n        return self",
    )
    project.write(
        "job.py",
        """
        import lib
        TOTAL = 0
        @on_rank0(isolate=True)
        def setup(scaler, x):
            global TOTAL
            TOTAL += sum(x)
            return scaler.fit(x)
        scaler, x = lib.Scaler(), [1, 2]
        print(setup(scaler, x) is scaler, scaler.mean, x, lib.STATS, TOTAL)
        """,
    )
    runs = [project.run("job.py") for _ in range(2)]
    assert [(run.hit, run.out) for run in runs] == [
        (hit, "True 2 [1] {'mean': 2} 3") for hit in (False, True)
    ]


@pytest.mark.parametrize("options", ["", "version=1"])
def test_globals_closures_classes_and_modules_are_changed_on_a_hit(project, options):
    project.write("settings.py", "SCALE = 1")
    project.write(
        "job.py",
        f"""
        import settings
        TABLE = []
        class Stats: pass
        def make():
            count = 0
            @on_rank0({options})
            def setup():
                global MEAN
                nonlocal count
                MEAN, Stats.std, settings.SCALE, settings.NEW, count = 1, 2, 3, 4, 5
                TABLE.append(6)
            return setup, lambda: count
        setup, count = make()
        setup()
        print(MEAN, Stats.std, settings.SCALE, settings.NEW, count(), TABLE)
        """,
    )
    runs = [project.run("job.py") for _ in range(2)]
    assert [(run.hit, run.out) for run in runs] == [(False, "1 2 3 4 5 [6]"), (True, "1 2 3 4 5 [6]")]


class Scaler:
    def __init__(self, lr=0.1, fitted=False):
        self.lr, self.fitted, self.lock = lr, fitted, threading.Lock()

    def fit(self, x):
        self.mean, self.fitted, self.made = sum(x) / len(x), True, stamp()


class Identified(Scaler):
    def __rank0_key__(self):
        return "a scaler"


@pytest.mark.parametrize("cls", [Scaler, Identified])
def test_a_field_that_was_assigned_the_value_it_had_is_set_for_others_and_the_rest_is_left(cls):
    scalers = [cls(fitted=True), cls(), cls(lr=0.2)]
    for scaler in scalers:
        on_rank0(scaler.fit)([2, 4])
    assert [(each.lr, each.fitted, each.mean) for each in scalers] == [
        (0.1, True, 3),
        (0.1, True, 3),
        (0.2, True, 3),
    ]
    assert scalers[1].made == scalers[2].made


def test_arguments_that_are_one_object_do_not_share_changes_with_those_that_are_two():
    grow = on_rank0(lambda a, b: a.append(1) or len(b))
    assert [grow(one := [], one), grow([], []), grow(one := [], one)] == [1, 0, 1]


def with_own_data(rank):
    """Only rank 0 has loaded the data, and the ranks' models differ."""
    torch.manual_seed(rank)
    data, model, own = (
        None if rank else {"x": np.arange(3)},
        torch.nn.Linear(1, 1),
        np.random.default_rng(rank),
    )
    x = on_rank0(lambda data: data["x"].__iadd__(1))(data)
    copy = on_rank0(cache=False)(lambda model: model)(model)
    optimizer = on_rank0(cache=False)(lambda model: torch.optim.SGD(model.parameters(), lr=1))(model)
    on_rank0(lambda generator: generator.random())(own)
    assert optimizer.param_groups[0]["params"][0] is model.weight
    return x.tolist(), copy.weight.item(), own.random()


def test_a_rank_that_lacks_what_is_handed_back_gets_rank_0s_and_keeps_its_own_generator():
    first, second = values(fork_ranks(with_own_data, 2))
    assert first[:2] == second[:2] and first[0] == [1, 2, 3]
    assert (first[2], second[2]) == (np.random.default_rng(0).random(2)[1], np.random.default_rng(1).random())


class Stream:
    def setup(self):
        self.mean, self.inner.batches = 3, (index for index in range(3))


def unrepeatable(rank):
    def error(call, *args):
        with pytest.raises(Rank0Error) as caught:
            call(*args)
        return str(caught.value)

    (stream := Stream()).inner = types.SimpleNamespace()
    assert "key={'self.inner.batches': None}" in error(on_rank0(Stream.setup), stream)
    (stream := Stream()).inner = types.SimpleNamespace(batches=None)
    on_rank0(key={"self.inner.batches": None})(Stream.setup)(stream)
    assert (stream.mean, stream.inner.batches is None) == (3, rank > 0)
    stream.inner = [Stream()] * (1 - rank)
    assert "stream.inner[0]" in error(
        on_rank0(key={"stream": bool})(lambda stream: setattr(stream.inner[0], "a", 1)), stream
    )


def test_what_cannot_be_repeated_is_an_error_on_every_rank_that_names_the_field():
    fork_ranks(unrepeatable, 2)


class Rows:
    def __init__(self):
        self._opened, self._files = False, {}

    def _open(self):
        self._connection, self._opened = sqlite3.connect("a.db"), True

    def __getitem__(self, index):
        if not self._opened:
            self._open()
        if index not in self._files:
            self._files[index] = sqlite3.connect("a.db")
        return self._connection.execute("select 2").fetchone()[0] - getattr(self, "mean", 0)

    def fit(self):
        self.mean, self.made = self[0], stamp()

    def setup(self):
        self.x, self.made = h5py.File("a.h5")["x"], stamp()


def test_a_file_that_is_opened_on_first_use_stays_behind_and_another_is_opened_again():
    sqlite3.connect("a.db").execute("create table t(x)")
    with h5py.File("a.h5", "w") as file:
        file["x"] = [7]
    for method, read in (Rows.fit, lambda rows: rows[0] + 7), (Rows.setup, lambda rows: rows.x[0]):
        both = [Rows(), Rows()]
        for rows in both:
            on_rank0(method)(rows)
        assert list(map(read, both)) == [7, 7] and both[0].made == both[1].made


class Noisy:
    def __len__(self):
        return 1

    def __getitem__(self, index):
        return torch.rand(1)


@pytest.mark.parametrize(
    ("function", "follows_seed"),
    [
        (lambda: (torch.rand(1), np.random.rand(), random.random()), True),
        (lambda: (torch.rand(1), torch.manual_seed(9) and None), True),
        (lambda: list(DataLoader(range(9), 9, shuffle=True)), True),
        (lambda: list(DataLoader(Noisy(), num_workers=1)), True),
        (lambda: list(DataLoader(range(9), 9, num_workers=1)), False),
        (lambda: seed_and_draw(None), False),
        (lambda: on_rank0(seed_and_draw)(None), False),
    ],
)
def test_random_numbers_are_the_plain_programs_and_the_seed_counts_only_if_it_is_used(function, follows_seed):
    def run(call, seed):
        torch.manual_seed(seed), np.random.seed(seed), random.seed(seed)
        value, made = call()
        return digest_of([value, torch.rand(1), np.random.rand(), random.random()]), made

    decorated = stamped(function)
    found = [run(decorated, seed) for seed in (0, 1, 0)]
    assert [each for each, _ in found] == [run(decorated.__wrapped__, seed)[0] for seed in (0, 1, 0)]
    assert found[0] == found[2] and (found[0][1] != found[1][1]) == follows_seed


def test_a_call_in_the_background_rewinds_nothing():
    torch.manual_seed(0)
    (thread := threading.Thread(target=on_rank0(lambda: time.sleep(0.2)).local)).start()
    draws = []
    while thread.is_alive() or len(draws) < 2:
        draws.append(torch.rand(1).item()), time.sleep(0.005)
    draws.append(torch.rand(1).item())
    torch.manual_seed(0)
    assert draws == [torch.rand(1).item() for _ in draws]


class Lossy:
    def __init__(self, label):
        self._label = label

    def __getstate__(self):
        return {}


class Tagged(np.ndarray):
    pass


def labelled(make):
    def label(number):
        (value := make()).label = number
        return value

    return label, lambda value: value.label


@pytest.mark.parametrize(
    ("make", "read"),
    [
        (Lossy, lambda value: value._label),
        *map(
            labelled,
            [lambda: np.ones(1).view(Tagged), lambda: torch.ones(1), lambda: pd.DataFrame({"a": [1]})],
        ),
    ],
)
def test_what_an_objects_pickle_loses_counts_in_an_argument_and_is_kept_in_a_result(make, read):
    assert [on_rank0(read)(make(number)) for number in (1, 2)] == [1, 2]
    assert [read(on_rank0(make)(7)) for _ in range(2)] == [7, 7]


def test_a_miss_names_the_nested_field(caplog):
    for cutoff in (5, 6):
        on_rank0(lambda cfg: cfg)({"lr": 1, "data": argparse.Namespace(cutoff=cutoff, path="a")})
    assert "changed: argument cfg.data.cutoff)" in caplog.text


@pytest.mark.parametrize(
    ("work", "words"),
    [
        (lambda data: {"a": [1, stamp()]}, r"the value\.a\[1\]"),
        (lambda data: data.update(b=stamp()), r"the change to data\.b"),
        (lambda data: Path("out").write_text(stamp()), "the output out"),
    ],
)
def test_verify_names_the_difference(work, words, monkeypatch, cache_dir):
    on_rank0(work)({})
    monkeypatch.setenv("RANK0UTIL_VERIFY", "1")
    with pytest.raises(ComputeError, match=words):
        on_rank0(work)({})
    assert not list(cache_dir.glob("*.r0"))


def test_verify_passes_a_sound_function(monkeypatch, caplog):
    monkeypatch.setenv("RANK0UTIL_VERIFY", "1")
    assert [state_after(on_rank0(train)) for _ in range(2)] == [state_after(train)] * 2
    assert caplog.text.count("to verify") == 1


class Recipe:
    def __dask_graph__(self):
        return {}


def test_a_lazy_result_is_a_warning_on_the_miss_and_on_each_hit(caplog):
    for _ in range(2):
        on_rank0(lambda: {"mean": [Recipe()]})()
    assert "cache hit" in caplog.text and ["lazy" in line for line in warnings_in(caplog)] == [True, True]


def test_a_key_that_is_slow_says_so_and_is_a_warning_if_the_work_is_quicker(monkeypatch, caplog):
    monkeypatch.setattr(pipeline, "_SLOW_KEY_SECONDS", 0.01)
    monkeypatch.setattr(pipeline, "_PROGRESS_SECONDS", 0.01)
    call = on_rank0(key={"data": lambda data: time.sleep(0.5)})(lambda data: 1)
    call(1)
    assert "still making the cache key" in caplog.text
    assert "longer than the work" in warnings_in(caplog)[0]


def under_a_temporary_seed():
    with torch.random.fork_rng():
        torch.manual_seed(7)
        return torch.rand(1)


def leaving_no_trace():
    state = np.random.get_state()
    return np.random.rand(), np.random.set_state(state)


@pytest.mark.parametrize("function", [under_a_temporary_seed, leaving_no_trace])
def test_work_that_puts_a_generator_back_follows_each_seed(function):
    def run(call, seed):
        torch.manual_seed(seed), np.random.seed(seed)
        return digest_of([call(), torch.rand(1), np.random.rand()])

    assert [run(on_rank0(function), seed) for seed in (0, 1, 0)] == [
        run(function, seed) for seed in (0, 1, 0)
    ]


def test_an_isolated_child_draws_on_from_the_parents_generators(project):
    script = "import random\nrandom.seed(0)\nprint({}(lambda: random.random())(), random.random())"
    plain = project.run(project.write("job.py", script.format(""))).out
    runs = [project.run(project.write("job.py", script.format("on_rank0(isolate=True)"))) for _ in range(2)]
    assert [(run.hit, run.out) for run in runs] == [(False, plain), (True, plain)]


def seeded_inside(rank):
    torch.manual_seed(rank)
    on_rank0(lambda: torch.manual_seed(5) and None)()
    return torch.rand(1).item()


def test_work_that_sets_the_seed_sets_it_on_every_rank():
    torch.manual_seed(5)
    assert values(fork_ranks(seeded_inside, 2)) == [torch.rand(1).item()] * 2


SHIFT = 1


def split(data):
    data.all, data.rows = np.arange(8.0).reshape(4, 2), torch.arange(4.0)
    data.train, data.val, data.first = data.all[:3, 1], data.rows[2:], data.x[:2]
    data.model.register_forward_hook(lambda module, inputs, output: output + SHIFT)
    data.table.loc[0, "note"]["y"] = 1


def test_views_hooks_globals_and_the_objects_in_a_table_stay_connected(monkeypatch, caplog):
    for _ in range(2):
        monkeypatch.setattr(torch.utils.hooks.RemovableHandle, "next_id", 0)
        monkeypatch.setitem(globals(), "SHIFT", 1)
        data = types.SimpleNamespace(
            x=np.zeros(3), model=torch.nn.Identity(), table=pd.DataFrame({"note": [note := {}]})
        )
        on_rank0(split)(data)
        data.all -= 1
        data.rows -= 1
        data.x += 1
        monkeypatch.setitem(globals(), "SHIFT", 10)
        data.model.register_forward_hook(lambda module, inputs, output: 2 * output)
        assert (data.train.tolist(), data.val.tolist(), data.first.tolist()) == ([0, 2, 4], [1, 2], [1, 1])
        assert (data.model(0), note) == (20, {"y": 1}) and data.table.loc[0, "note"] is note
    assert "cache hit" in caplog.text


def test_an_object_that_was_assigned_to_the_field_that_held_it_is_assigned_for_others():
    def choose(self):
        self.active, self.kind = self.train, float

    for first, kind in ("train", float), ("val", int):
        data = types.SimpleNamespace(train=[1], val=[2], kind=kind)
        data.active = getattr(data, first)
        on_rank0(choose)(data)
        assert data.active is data.train and data.kind is float


def test_a_cached_property_that_was_set_by_hand_is_not_overwritten():
    (data := Data()).size = 9
    assert [on_rank0(lambda self: self.size)(each) for each in (Data(), data)] == [4, 9]


def test_a_cached_property_that_the_first_call_filled_costs_no_miss():
    data, call = Data(), on_rank0(lambda self: (self.size, stamp()))
    assert call(data) == call(data) == call(Data())
    whole = on_rank0(lambda self: (type(self).__name__, stamp()))
    assert whole(Data()) == whole(data)


def test_what_is_fitted_beside_a_lazy_handle_travels():
    class Fitted(Rows):
        def __getitem__(self, index):
            return super().__getitem__(index) - self._stats.get("mean", 0)

        def learn(self):
            self._stats["mean"] = self[0]

    sqlite3.connect("a.db").execute("create table t(x)")
    for _ in range(2):
        (rows := Fitted())._stats = {}
        on_rank0(lambda rows: rows.learn())(rows)
        assert rows[0] == 0


@pytest.mark.parametrize("way", ["wrapper", "method", "parent"])
def test_a_change_through_a_reference_back_to_the_argument_travels(way):
    class Metric:
        def __init__(self):
            self.seen = []
            self.update = {
                "wrapper": torch.no_grad()(self.add),
                "method": self.add,
                "parent": functools.partial(lambda owner, x: owner.seen.append(x), self),
            }[way]

        def add(self, x):
            self.seen.append(x)

    fit = on_rank0(lambda metric: metric.update(3) or stamp())
    first, second = Metric(), Metric()
    assert fit(first) == fit(second)
    assert first.seen == second.seen == [3]


def share(data):
    data.model[1].weight.data = data.model[0].weight.data
    data.rows.t_()
    data.epoch = torch.zeros(1).share_memory_()
    data.count.share_memory_()


def test_tied_transposed_and_shared_tensors_are_so_on_a_hit(caplog):
    for _ in range(2):
        torch.manual_seed(0)
        model, flat = torch.nn.Sequential(torch.nn.Linear(1, 1), torch.nn.Linear(1, 1)), torch.arange(4.0)
        data = types.SimpleNamespace(model=model, flat=flat, rows=flat.view(2, 2), count=torch.ones(1))
        on_rank0(lambda data: share(data))(data)
        model[0].weight.data.fill_(7), flat.add_(1)
        assert (model[1].weight.item(), data.rows.tolist()) == (7, [[1, 3], [2, 4]])
        assert data.epoch.is_shared() and data.count.is_shared()
    assert "cache hit" in caplog.text


def parts_of(x):
    new = np.arange(4.0)
    return x[1:3], x[::-2], torch.from_numpy(x), new, new[2:]


def views_on_a_rank(rank):
    for x in np.arange(4.0), np.arange(4.0), np.arange(4.0) if rank == 0 else None:
        middle, back, tensor, new, tail = on_rank0(parts_of)(x)
        shift = 0 if x is None else 10
        np.add(new, 1, out=new), x is None or np.add(x, shift, out=x)
        assert [(part - shift).tolist() for part in (middle, back, tensor)] == [[1, 2], [3, 1], [0, 1, 2, 3]]
        assert tail.tolist() == [3, 4]


def test_a_returned_view_is_of_the_ranks_own_array_or_is_a_copy_where_it_has_none():
    first, _ = fork_ranks(views_on_a_rank, 2, env={"RANK0UTIL_LOG": "info"})
    assert first.output.count("cache hit") == 2


def test_a_view_of_an_array_that_lies_otherwise_is_computed_again():
    row = on_rank0(lambda x: x[0])
    x = np.arange(4.0).reshape(2, 2)
    assert [row(each).tolist() for each in (x, np.asfortranarray(x))] == [[0, 1]] * 2


def test_arguments_that_overlap_do_not_share_changes_with_those_that_do_not():
    bump = on_rank0(lambda a, b: np.add(a, 1, out=a).size and b.sum().item())
    assert [bump(np.zeros(2), np.zeros(2)), bump(x := np.zeros(2), x[:]), bump(np.zeros(2), np.zeros(2))] == [
        0,
        2,
        0,
    ]


@pytest.mark.parametrize("part", [lambda whole: whole, lambda whole: whole[1:]])
def test_a_returned_memory_map_writes_to_its_file(part):
    for number in 1, 2:
        mapped = on_rank0(lambda: part(np.lib.format.open_memmap("a.npy", "w+", "f8", (2,))))()
        assert not mapped.any()
        mapped[-1] = number
        mapped.flush()
        assert np.load("a.npy").tolist() == [0, number]


@pytest.mark.parametrize("options", [{}, {"isolate": True}])
def test_returned_functions_share_their_cells_with_the_caller_and_each_other(options, caplog):
    def make():
        count = 0

        def bump():
            nonlocal count
            count += step

        return bump, lambda: count

    for _ in range(2):
        step = 1
        bump, read = on_rank0(**options)(make)()
        step = 5
        bump()
        assert read() == 5
    assert "cache hit" in caplog.text


def test_a_temporary_directory_that_outlives_the_call_is_refused():
    with pytest.raises(ComputeError, match="TemporaryDirectory that outlives"):
        on_rank0(lambda: [tempfile.TemporaryDirectory()])()


def test_a_write_to_a_database_is_never_lost_under_a_version():
    def insert():
        connection.execute("insert into t values (1)")

    (connection := sqlite3.connect("a.db")).execute("create table t(x)")
    for _ in range(2):
        on_rank0(version=1)(insert)()
    assert connection.execute("select count(*) from t").fetchone() == (2,)
    (connection := sqlite3.connect(":memory:")).execute("create table t(x)")
    with pytest.raises(ComputeError, match="changed closure variable connection"):
        on_rank0(version=2)(insert)()


class Module(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.head = torch.nn.Linear(1, 1)

    def setup(self):
        self.loader = DataLoader(torch.ones(4), num_workers=1, persistent_workers=True)
        self.head.bias.data.fill_(sum(batch.item() for batch in self.loader))
        with open("a.txt", "w") as self.file:
            pass


def with_own_weights(rank, folder):
    os.chdir(folder)
    torch.manual_seed(rank)
    module = Module()
    torch.manual_seed(0)
    on_rank0(module.setup)()
    return module.head.bias.item(), len(list(module.loader)), module.file.closed, torch.rand(1).item()


def test_ranks_with_their_own_weights_get_a_used_loader_and_a_closed_file_and_stay_in_step(tmp_path):
    first, second = finished = fork_ranks(with_own_weights, 2, tmp_path, env={"RANK0UTIL_LOG": "info"})
    assert first.value == second.value and first.value[:3] == (4, 4, True)
    assert not any("warning" in rank.output for rank in finished)


def prepare(model):
    model.double()  # A recurrent layer holds weak references to its weights.
    model.weight_ih_l0.register_hook(torch.zeros_like)
    torch.set_float32_matmul_precision("high")


def test_hooks_on_weights_and_torchs_numerical_settings_are_there_on_a_hit(caplog):
    for _ in range(2):
        torch.manual_seed(0)
        on_rank0(prepare)(model := torch.nn.GRU(1, 1))
        precision = torch.get_float32_matmul_precision()
        torch.set_float32_matmul_precision("highest")
        model(torch.ones(1, 1).double())[0].sum().backward()
        assert precision == "high" and model.bias_ih_l0.grad.any() and not model.weight_ih_l0.grad.any()
    assert "cache hit" in caplog.text


def going_on(rank):
    def batches():
        yield from range(5)

    next(stream := batches())
    assert on_rank0(version=2)(lambda: stream is not None)()
    return [attempt(on_rank0(version=1)(lambda: next(stream))) for _ in range(2)]


def test_going_on_with_an_older_generator_never_hits_and_is_refused_among_ranks():
    assert going_on(0) == [1, 2]
    for raised, _ in values(fork_ranks(going_on, 2)):
        assert "changed closure variable stream" in raised.message


def test_many_windows_of_an_argument_are_views_and_pass_verification(monkeypatch):
    windows = on_rank0(lambda x: [y[at : at + 500] for y in (x, x + 1) for at in range(2000)])
    for verifies in "01":
        monkeypatch.setenv("RANK0UTIL_VERIFY", verifies)
        found = windows(x := np.arange(2500))
        assert np.shares_memory(found[1999], x) and found[2001][0] == 2


def first_epoch(loader):
    return torch.cat(list(loader)).tolist()


def two_epochs(decorate, generator):
    torch.manual_seed(0)
    own = torch.Generator().manual_seed(1) if generator else None
    loader = DataLoader(range(9), 3, shuffle=True, num_workers=1, persistent_workers=True, generator=own)
    first = decorate(first_epoch)(loader)
    return first, torch.cat(list(loader)).tolist(), torch.rand(1).item()


@pytest.mark.parametrize("generator", [False, True])
def test_the_epoch_after_one_with_persistent_workers_is_the_plain_programs(generator, caplog):
    plain = two_epochs(lambda function: function, generator)
    assert two_epochs(on_rank0, generator) == two_epochs(on_rank0, generator) == plain
    assert "cache hit" in caplog.text


def test_a_loader_without_workers_does_not_serve_one_that_keeps_them():
    torch.manual_seed(0)
    on_rank0(first_epoch)(DataLoader(range(9), 3, shuffle=True))
    assert two_epochs(on_rank0, False) == two_epochs(lambda function: function, False)


class Augmented(torch.utils.data.Dataset):
    def __len__(self):
        return 3

    def __getitem__(self, index):
        return int(torch.randint(10**9, ()))


def test_restarted_workers_draw_anew_in_each_epoch():
    runs = []
    for _ in ("miss", "hit"):
        torch.manual_seed(0)
        loader = DataLoader(Augmented(), 3, num_workers=1, persistent_workers=True)
        runs.append([*(on_rank0(first_epoch)(loader) for _ in range(3)), first_epoch(loader)])
    assert runs[0] == runs[1] and len(set(map(tuple, runs[0]))) == 4


def unlock(own, view, locked):
    own.setflags(write=True)
    own += 1
    own.setflags(write=False)
    view.setflags(write=True)
    view += 2
    locked.setflags(write=False)
    np.seterr(over="raise")
    sys.path.append("plugins")


def test_flags_numpys_errors_and_the_import_path_are_there_on_a_hit(caplog, monkeypatch):
    for earlier, under in ([], "ignore"), (["own", "folders"], "warn"):
        monkeypatch.setattr(sys, "path", [*earlier, *(folder for folder in sys.path if folder != "plugins")])
        arrays = [np.zeros(1), np.zeros(2)[:1], np.zeros(1)]
        arrays[0].flags.writeable = arrays[1].flags.writeable = False
        with np.errstate(over="warn", under=under):
            on_rank0(unlock)(*arrays)
            assert (np.geterr()["over"], np.geterr()["under"]) == ("raise", under)
        assert [(array[0], array.flags.writeable) for array in arrays] == [(1, False), (2, True), (0, False)]
        assert sys.path[-1] == "plugins"
    assert "cache hit" in caplog.text


def test_arrays_are_unlocked_from_the_base_up_and_locked_after_they_are_written(caplog):
    @on_rank0
    def relock(view, base, of_tensor, names):
        base.setflags(write=True), view.setflags(write=True)
        view += 1
        of_tensor -= 1
        of_tensor.flags.writeable = names.flags.writeable = False

    for _ in ("miss", "hit"):
        (base := np.zeros(2)).setflags(write=False)
        relock(*(arrays := [base[:1], base, torch.zeros(1).numpy(), np.array(["a"])]))
        assert [array.tolist() for array in arrays] == [[1], [1, 0], [-1], ["a"]]
        assert [array.flags.writeable for array in arrays] == [True, True, False, False]
    assert "cache hit" in caplog.text


@pytest.mark.parametrize("wanted", [False, True])
def test_setting_a_flag_that_was_set_is_no_hit_for_an_array_with_the_other(wanted):
    set_flag = on_rank0(lambda arrays: arrays[-1].setflags(write=wanted))
    for before in (wanted, not wanted):
        (array := np.zeros(2)).setflags(write=before)
        set_flag([np.ones(2), array])
        assert array.flags.writeable is wanted


def set_shape(array):
    array.shape = (3, -1)


def set_dtype(array):
    array.dtype = np.int64


@pytest.mark.filterwarnings("ignore:Setting the (shape|dtype)")
@pytest.mark.parametrize("size", [6, 6000])
@pytest.mark.parametrize(
    "edit", [set_shape, set_dtype, lambda it: it.put(-1, -0.0), lambda it: it.setflags(write=False)]
)
def test_one_changed_array_among_many_frames_is_changed_on_a_hit(edit, size, caplog):
    def work(frames):
        edit(frames[70][1])
        return frames[3][0], frames[4][1][2:]

    def after(function):
        frames = [(np.arange(3) + number, np.zeros(size)) for number in range(100)]
        first, view = function(frames)
        assert first is frames[3][0] and np.shares_memory(view, frames[4][1])
        return [(it.tobytes(), it.dtype, it.shape, it.flags.writeable) for frame in frames for it in frame]

    assert after(on_rank0(work)) == after(on_rank0(work)) == after(work)
    assert "cache hit" in caplog.text


LABELLED = []


class Labeller:
    def __call__(self):
        LABELLED.append(1)


@pytest.mark.parametrize("version", [None, 1])
@pytest.mark.parametrize("make", [Labeller, lambda: Labeller().__call__])
def test_a_global_that_only_code_deep_in_an_argument_names_is_changed_on_a_hit(make, version, caplog):
    @on_rank0(version=version)
    def label(frames):
        frames[1][1]["labeller"]()

    for _ in ("miss", "hit"):
        LABELLED.clear()
        label([(np.ones(2), {}), (np.ones(2), {"labeller": make()})])
        assert LABELLED == [1]
    assert "cache hit" in caplog.text


STOP = threading.Event()
FLAGS = {"stop": STOP}
RUN = types.SimpleNamespace(options=argparse.Namespace(events=[STOP]))


@pytest.mark.parametrize("event", [lambda: STOP, lambda: FLAGS["stop"], lambda: RUN.options.events[0]])
def test_work_during_which_an_event_was_set_is_not_stored(event):
    @on_rank0
    def count_until_stopped():
        signal.raise_signal(signal.SIGUSR1)
        return 7 if event().is_set() else 20

    previous = signal.signal(signal.SIGUSR1, lambda *_: STOP.set())
    try:
        assert count_until_stopped() == 7
        STOP.clear()
        signal.signal(signal.SIGUSR1, lambda *_: None)
        assert count_until_stopped() == 20
    finally:
        signal.signal(signal.SIGUSR1, previous)


def test_a_column_that_was_copied_lazily_stays_a_copy(caplog):
    @on_rank0
    def keep_raw(table):
        table["raw"] = table["y"]
        made = pd.DataFrame({"a": [1.0, 2.0]})
        made["b"] = made["a"]
        return made

    for _ in ("miss", "hit"):
        made = keep_raw(table := pd.DataFrame({"x": [1.0, 2.0], "y": [3.0, 4.0]}))
        table.loc[0, "y"] = made.loc[0, "a"] = 0.0
        assert table["raw"].tolist() == [3, 4] and made["b"].tolist() == [1, 2]
    assert "cache hit" in caplog.text


def edit_cells(table):
    table.iloc[0, 1] = 7.0


def replace_a_column(table):
    table["a"] = table["a"] + 1
    table.iloc[1, 2] = 9.0


def insert_a_column(table):
    table.iloc[1, 0] = 8.0
    table.insert(0, "name", ["x", "y"])


def edit_the_series(series):
    series.iloc[0] = 6.0


def sharing_memory(edit, is_lazily_copied):
    array = np.zeros((2, 3))
    table = pd.DataFrame(array, columns=list("abc"), copy=False)
    table = pd.Series(array[1], copy=False) if edit.__name__ == "edit_the_series" else table
    copy = table.copy(deep=not is_lazily_copied)
    edit(table)
    after_the_call = array.tolist()
    array += 100
    return after_the_call, table.to_numpy().tolist(), copy.to_numpy().tolist()


@pytest.mark.parametrize("edit", [edit_cells, replace_a_column, insert_a_column, edit_the_series])
def test_a_changed_table_keeps_sharing_memory_with_an_array(edit, caplog):
    for _ in range(2):
        assert sharing_memory(on_rank0(edit), False) == sharing_memory(edit, False)
    assert "cache hit" in caplog.text


@pytest.mark.parametrize("edit", [edit_cells, edit_the_series])
def test_a_hit_leaves_a_lazy_copy_of_a_table_as_the_plain_program_does(edit, caplog):
    sharing_memory(on_rank0(edit), False)
    assert sharing_memory(on_rank0(edit), True)[::2] == sharing_memory(edit, True)[::2]
    assert "cache hit" in caplog.text


def test_a_shards_change_to_a_table_is_taken_back_in_the_array_that_it_shares():
    @on_shards(merge=lambda one, other: one + other)
    def widths(shard, table):
        table.iloc[0, -1] += 1
        table.insert(0, shard, 5)
        return 1

    array = np.arange(4.0).reshape(2, 2)
    assert widths(["c", "d"], table := pd.DataFrame(array, copy=False)) == 2
    assert array.tolist() == table.to_numpy().tolist() == [[0, 1], [2, 3]]
    assert np.shares_memory(array, table.to_numpy())


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_a_nested_tensor_is_returned_with_its_parts():
    @on_rank0
    def ragged():
        return (nested := torch.nested.nested_tensor([torch.ones(2, 3), torch.ones(5, 3)])), nested.unbind()

    for _ in ("miss", "hit"):
        nested, parts = ragged()
        assert [len(part) for part in (*nested.unbind(), *parts)] == [2, 5, 2, 5]
