import gc
import itertools
import math
import weakref
from collections import OrderedDict, namedtuple

import numpy as np
import pytest
import scipy.sparse
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from rank0util import BatchTooLargeError
from rank0util.batching import BatchExecutor

GPU = "cuda:0"
"""Only the policy depends on this name: nothing here touches a device."""


def oom():
    return torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB")


def vague():
    return RuntimeError("cuDNN error: CUDNN_STATUS_EXECUTION_FAILED")


class Fits:
    """Work that fails above a capacity, and notes each size that it is given."""

    def __init__(self, capacity, error=oom, cost=len):
        self.capacity, self.error, self.cost = capacity, error, cost
        self.tried, self.failed = [], []

    def __call__(self, batch):
        self.tried.append(self.cost(batch))
        if self.cost(batch) > self.capacity:
            self.failed.append(self.cost(batch))
            raise self.error()
        return batch


def flat(batches):
    return [int(item) for batch in batches for item in batch]


@settings(max_examples=200)
@given(
    costs=st.lists(st.sampled_from([0, 0.25, 1, 2, 7, 300]), max_size=60),
    failures=st.lists(st.sampled_from([None, oom, vague, MemoryError]), max_size=30),
    container=st.sampled_from([list, tuple, iter, np.array, torch.tensor]),
    size=st.integers(1, 200),
    device=st.sampled_from([None, "cpu", GPU]),
    budgeted=st.booleans(),
)
def test_every_item_is_processed_once_and_in_order(costs, failures, container, size, device, budgeted):
    schedule, completed = iter(failures), []
    cost = (lambda item: costs[int(item)]) if budgeted else None

    def work(batch):
        items = flat([batch])
        assert len(items) == 1 or sum(map(cost or (lambda _: 1), items)) <= size
        assert type(batch) is (type(source) if container in (np.array, torch.tensor) else list)
        if isinstance(batch, list):
            batch.clear()
        if len(items) > 1 and (error := next(schedule, None)):
            raise error()
        completed.extend(items)
        return items

    source = container(list(range(len(costs))))
    results = BatchExecutor(size, max_size=size, device=device).map(work, source, cost=cost)
    assert flat(results) == completed == list(range(len(costs)))


@given(power=st.integers(0, 24), capacity=st.integers(1, 2**24), device=st.sampled_from(["cpu", GPU]))
def test_failures_are_logarithmic_and_not_soon_repeated(power, capacity, device):
    work, executor = Fits(capacity), BatchExecutor(2**power, device=device)
    items = np.broadcast_to(0, 60 * capacity)
    assert sum(map(len, itertools.islice(executor.map(work, items), 60))) > 0
    assert len(work.failed) <= power + 5
    for index, size in enumerate(work.tried):
        assert size < min((past for past in work.tried[:index] if past > capacity), default=math.inf)


def test_it_remembers_what_worked_and_does_not_grow_on_the_cpu():
    work, executor = Fits(50), BatchExecutor(1024)
    assert flat(executor.map(work, range(1000))) == list(range(1000))
    work.tried.clear()
    list(executor.map(work, range(320)))
    assert work.tried == [executor.size] * 10 == [32] * 10


def test_it_grows_again_on_an_accelerator_up_to_the_failure_or_the_limit():
    work = Fits(120)
    list(BatchExecutor(1024, device=GPU).map(work, range(5000)))
    assert work.tried[:6] == [1024, 512, 256, 128, 64, 64]
    assert 100 < work.tried[-2] <= 120

    work = Fits(math.inf)
    list(BatchExecutor(4, max_size=50, device=GPU).map(work, range(160)))
    assert work.tried == [4, 8, 16, 32, 50, 50]


@pytest.mark.parametrize("device", ["cpu", GPU])
def test_the_size_recovers_after_long_items(device):
    batches = list(BatchExecutor(device=device).map(Fits(6400, cost=sum), [4000] * 4 + [10] * 3000))
    assert sum(map(len, batches)) == 3004
    assert len(batches) < 200


@pytest.mark.parametrize("capacity", [1, 7, 64, 1000])
@pytest.mark.parametrize("device", ["cpu", GPU])
@pytest.mark.parametrize("spread", [0, 0.9])
def test_probing_a_steady_limit_costs_few_failures(capacity, device, spread):
    lengths = np.random.default_rng(0).uniform(1 - spread, 1, 500 * capacity)
    work = Fits(capacity, cost=np.sum)
    list(BatchExecutor(device=device).map(work, lengths))
    assert len(work.failed) <= 0.05 * len(work.tried)


@pytest.mark.parametrize(("start", "device", "worked"), [(8, GPU, 64), (1024, "cpu", 64)])
def test_an_unknown_error_after_its_own_growth_sends_it_back(start, device, worked, caplog):
    work = Fits(100, lambda: ValueError("no such extent"))
    assert flat(BatchExecutor(start, device=device).map(work, range(20_000))) == list(range(20_000))
    assert work.tried[work.tried.index(work.failed[0]) + 1] == worked
    (warning,) = [record.getMessage() for record in caplog.records if record.levelname == "WARNING"]
    assert "no such extent" in warning and f"back to {worked}" in warning


def test_an_unknown_error_that_a_smaller_batch_repeats_passes_through():
    tried = []

    def work(batch):
        tried.append(len(batch))
        return 1 / (25 not in batch)

    executor = BatchExecutor(8, device=GPU)
    with pytest.raises(ZeroDivisionError):
        list(executor.map(work, range(100)))
    assert (tried, executor.size) == ([8, 16, 32, 16], 32)


@pytest.mark.parametrize("power", [1, 2])
def test_it_grows_by_the_free_memory_of_a_device_that_never_raises(device, monkeypatch, power):
    total, state = 10**6, {"peak": 10**6}  # An old peak, from other work.

    def work(batch):
        state["peak"] = max(state["peak"], len(batch) ** power)
        return len(batch)

    monkeypatch.setattr(torch.cuda, "memory_allocated", lambda device: 0)
    monkeypatch.setattr(torch.cuda, "memory_reserved", [0, 1].__getitem__)
    monkeypatch.setattr(torch.cuda, "max_memory_allocated", lambda device: state["peak"])
    monkeypatch.setattr(torch.cuda, "reset_peak_memory_stats", lambda device: state.update(peak=0))
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (total, total))
    monkeypatch.setattr("rank0util.batching.host.process_memory", dict)
    sizes = list(itertools.islice(BatchExecutor(8).map(work, np.broadcast_to(0, 10**9)), 40))
    assert total / 2 < max(sizes) ** power < total


def test_batches_are_budgeted_by_cost():
    executor = BatchExecutor(10, max_size=10, device=GPU)
    assert list(executor.map(list, iter([4, 6, 1, 30, 5, 5, 1]), cost=int)) == [
        [4, 6],
        [1],
        [30],
        [5, 5],
        [1],
    ]


def test_it_reads_no_further_than_the_batch():
    source = itertools.count()
    results = BatchExecutor(3, device=GPU).map(list, source)
    assert next(source) == 0
    assert next(results) == [1, 2, 3]
    assert next(source) == 4


def test_a_dataset_is_read_up_to_its_length():
    class Endless(torch.utils.data.Dataset):
        def __len__(self):
            return 5

        def __getitem__(self, index):
            return index % 5

    assert flat(BatchExecutor().map(list, Endless())) == [0, 1, 2, 3, 4]


@pytest.mark.parametrize("keeper", ["cycle", "cause", "context", "stored error"])
def test_a_failed_batch_is_freed_before_the_retry(keeper):
    alive, stored = [], []

    def allocate():
        tensor = torch.ones(10)
        alive.append(weakref.ref(tensor))
        if keeper == "cycle":
            tensor.itself = tensor
        raise oom()

    def work(batch):
        assert not any(reference() is not None for reference in alive)
        if len(batch) <= 2:
            result = torch.tensor(batch)
            alive.append(weakref.ref(result))
            return result
        try:
            allocate()
        except RuntimeError as error:
            if keeper == "cause":
                raise ValueError("the model failed") from error
            if keeper == "context":
                raise oom()  # noqa: B904
            if keeper == "stored error":
                stored.append(error)
            raise

    gc.disable()
    try:
        assert sum(map(len, BatchExecutor(16, device=GPU).map(work, range(16)))) == 16
    finally:
        gc.enable()
    assert len(alive) > 8


def test_one_item_that_is_too_large_is_named_and_teaches_nothing():
    executor, seen = BatchExecutor(8, max_size=8, device=GPU), []
    names = ["ab", "cd", "e" * 20, "f"]
    with pytest.raises(BatchTooLargeError, match=r"item 2 \('e+', cost 20\) .* device memory") as caught:
        for batch in executor.map(Fits(10, cost=lambda batch: len("".join(batch))), names, cost=len):
            seen += batch
    assert seen == ["ab", "cd"]
    assert isinstance(caught.value.__cause__, torch.OutOfMemoryError)
    with pytest.raises(BatchTooLargeError, match="item 0 runs out"):
        executor.run(Fits(0), np.zeros((50, 2)))
    assert executor.size == 8


def test_an_uncertain_error_is_retried_and_then_raised_as_it_was():
    assert flat(BatchExecutor(8, device=GPU).map(Fits(2, vague), range(8))) == list(range(8))
    error = vague()
    work = Fits(0, lambda: error)
    with pytest.raises(RuntimeError) as caught:
        list(BatchExecutor(8, device=GPU).map(work, range(8)))
    assert (caught.value, error.__cause__, error.__context__) == (error, None, None)
    assert work.tried == [8, 4, 2, 1]


@pytest.mark.parametrize(
    "error",
    [
        ValueError("bad input"),
        KeyboardInterrupt(),
        RuntimeError("NCCL error: ncclUnhandledCudaError\nLast error:\nCuda failure 'out of memory'"),
        RuntimeError("DataLoader worker (pid 5) is killed by signal: Killed."),
    ],
)
def test_other_errors_pass_through_untouched(error):
    work = Fits(0, lambda: error)
    with pytest.raises(type(error)) as caught:
        list(BatchExecutor(8, device=GPU).map(work, range(8)))
    assert (caught.value, error.__cause__, work.tried) == (error, None, [8])
    assert caught.traceback[-1].locals["batch"] == list(range(8))


def test_an_error_of_the_iterator_is_not_mistaken_for_its_end():
    def items():
        yield from range(3)
        raise MemoryError

    with pytest.raises(MemoryError):
        list(BatchExecutor().map(list, items()))


@pytest.fixture
def device(monkeypatch):
    """Stands in for a started GPU, whose errors arrive at the next synchronisation."""
    errors = []

    def synchronize(device):
        assert device == 1, "this would start a GPU that the job does not use"
        if errors:
            raise errors.pop()

    def empty_cache():
        raise oom()

    for name, stand_in in {"is_initialized": lambda: True, "empty_cache": empty_cache}.items():
        monkeypatch.setattr(torch.cuda, name, stand_in)
    monkeypatch.setattr(torch.cuda, "synchronize", synchronize)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "memory_reserved", [0, 2**21].__getitem__)
    return errors


def test_a_late_error_fails_its_own_batch_and_a_started_device_lets_batches_grow(device):
    def work(batch):
        device.extend([oom()] * (len(batch) > 20))
        return batch

    batches = list(BatchExecutor(2).map(work, range(200)))
    assert flat(batches) == list(range(200))
    assert 16 <= max(map(len, batches)) <= 20


def test_a_dead_device_is_not_retried(device):
    def work(batch):
        if len(batch) > 1:
            device.append(RuntimeError("CUDA error: an illegal memory access was encountered"))
            raise vague()

    with pytest.raises(RuntimeError, match="CUDNN_STATUS"):
        list(BatchExecutor().map(work, range(9)))


def test_the_environment_fixes_the_size(monkeypatch, caplog):
    monkeypatch.setenv("RANK0UTIL_BATCH_SIZE", "5")
    for name in (None, GPU):
        assert list(BatchExecutor(2, max_size=3, device=name).map(len, range(17))) == [5, 5, 5, 2]
    with pytest.raises(torch.OutOfMemoryError):
        list(BatchExecutor().map(Fits(4), range(17)))
    assert "RANK0UTIL_BATCH_SIZE" in caplog.text
    monkeypatch.setenv("RANK0UTIL_BATCH_SIZE", "-5")
    with pytest.raises(ValueError, match="RANK0UTIL_BATCH_SIZE must be a positive integer"):
        BatchExecutor().map(len, [])


Pair = namedtuple("Pair", "left right")


@pytest.mark.parametrize("length", [0, 1, 37])
def test_run_joins_what_one_call_would_return(length):
    def model(x, y, names):
        Fits(5)(x)
        return {"pair": Pair(2 * x, y + 1), "more": (names, None)}

    arrays = np.arange(3.0 * length).reshape(length, 3), torch.arange(length), [str(i) for i in range(length)]
    joined = BatchExecutor().run(model, *arrays)
    np.testing.assert_array_equal(joined["pair"].left, 2 * arrays[0], strict=True)
    assert torch.equal(joined["pair"].right, arrays[1] + 1)
    assert joined["more"] == (arrays[2], None)


@pytest.mark.parametrize(
    ("misuse", "error", "words"),
    [
        (lambda: BatchExecutor(0), ValueError, "size must be at least 1"),
        (lambda: BatchExecutor(max_size=2.5), TypeError, "max_size must be an integer"),
        (lambda: BatchExecutor(device=0), ValueError, "device must be a name"),
        (lambda: list(BatchExecutor().map(len, [1, -1], cost=int)), ValueError, "cost of item 1 is -1"),
        (lambda: list(BatchExecutor().map(len, [math.nan], cost=float)), ValueError, "cost of item 0"),
        (lambda: BatchExecutor().run(max, np.ones(2), np.ones(3)), ValueError, r"one length .* \[2, 3\]"),
        (lambda: BatchExecutor().run(lambda x: {"a": x.sum()}, np.ones(9)), TypeError, r"output\['a'\]"),
        (lambda: BatchExecutor().run(lambda x: np.eye(len(x)), np.ones(9)), ValueError, "pad every batch"),
        (lambda: BatchExecutor().run(len, {"x": np.ones(2), "y": np.ones(3)}), ValueError, "'y'. has 3 rows"),
        (lambda: BatchExecutor().run(len, {"x": 1}), ValueError, "no array or list"),
        (lambda: BatchExecutor().run(len, iter([1])), TypeError, "cannot split a list_iterator"),
        (lambda: BatchExecutor().run(lambda x: {len(x): x}, np.ones(9)), ValueError, "differs"),
    ],
)
def test_misuse_is_named(misuse, error, words):
    with pytest.raises(error, match=words):
        misuse()


def test_run_keeps_the_types_that_models_return():
    joined = BatchExecutor(2).run(lambda x: OrderedDict(top=x.max(1)), torch.eye(5))
    assert type(joined) is OrderedDict
    assert joined["top"].indices.tolist() == [0, 1, 2, 3, 4]


def test_a_sparse_matrix_is_sliced():
    rows = scipy.sparse.eye(5, format="csr")
    assert (BatchExecutor(2).run(lambda x: x.toarray(), rows) == np.eye(5)).all()
    assert sum(BatchExecutor(2).map(lambda x: x.nnz, rows)) == 5


def test_run_keeps_outputs_that_the_next_batch_overwrites():
    buffer = np.empty(8)

    def double(x):
        return {"y": np.multiply(x, 2, out=buffer[: len(x)])}

    assert BatchExecutor(8).run(double, np.arange(50.0))["y"].tolist() == list(range(0, 100, 2))


def test_without_the_allocators_statistics_it_runs_and_does_not_grow(device, monkeypatch):
    def pluggable(*_):
        raise RuntimeError("CUDAPluggableAllocator does not yet support getDeviceStats")

    monkeypatch.setattr(torch.cuda, "memory_reserved", pluggable)
    monkeypatch.setattr(torch.cuda, "memory_allocated", pluggable)
    monkeypatch.setattr(torch._C, "_cuda_hasPrimaryContext", [False, True].__getitem__, raising=False)
    assert max(BatchExecutor(8).map(len, range(200))) == 8
