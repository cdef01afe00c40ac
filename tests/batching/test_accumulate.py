"""`accumulate` gives the gradient of a plain step, whatever fails. The meta device stands for a GPU."""

import contextlib
import gc
import resource

import pytest
import torch
import torch.distributed as dist
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.nn.parallel import DistributedDataParallel

from rank0util import BatchExecutor, BatchTooLargeError, ComputeError, InexactSplitError
from rank0util.base.limits import process_memory
from tests.launch import fork_ranks, values

OOM = "CUDA out of memory. Tried to allocate 2.00 GiB"


class Potential(nn.Module):
    """Has a buffer, a parameter that only some rows use and one that none does, and fails on schedule."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.last = nn.Linear(3, 4), nn.Linear(4, 1)
        self.rare, self.unused = nn.Parameter(torch.ones(())), nn.Parameter(torch.ones(2))
        self.register_buffer("shift", torch.zeros(()))
        self.failures, self.most = iter(()), 10**9
        self.double()

    def forward(self, x):
        failure = next(self.failures, None) if len(x) > 1 else None
        failure = "backward" if len(x) > self.most else failure
        if failure == "forward":
            raise torch.OutOfMemoryError(OOM)
        x = x.detach().requires_grad_()
        hidden = self.first(x)
        energy = self.last(hidden.tanh())[:, 0] + self.shift
        if (x[:, 0] > 0.9).any():
            energy = energy + self.rare * (x[:, 0] > 0.9)
        (force,) = torch.autograd.grad(energy.sum(), x, create_graph=True)
        if failure == "backward":
            hidden.register_hook(run_out)  # By then the last layer has its gradient.
        return energy, force


def run_out(_):
    raise torch.OutOfMemoryError(OOM)


def force_loss(model, batch):
    energy, force = model(batch["x"])
    return ((energy - batch["y"]).square() + force.square().sum(1)).mean()


def data(count, seed=0):
    generator = torch.Generator().manual_seed(seed)
    x = torch.rand(count, 3, generator=generator, dtype=torch.float64)
    return {"x": x, "y": x.sum(1), "tokens": (3 * x[:, 1]).floor()}


def assert_same_gradients(model, reference):
    torch.testing.assert_close(*([p.grad for p in each.parameters()] for each in (model, reference)))


FAILURES = st.lists(st.sampled_from([None, "forward", "backward"]), max_size=8)


@settings(max_examples=40)
@given(st.lists(st.integers(1, 12), min_size=1, max_size=3), FAILURES, st.integers(1, 16), st.booleans())
def test_the_gradient_is_the_whole_batchs_whatever_fails(counts, failures, size, costed):
    model, reference, executor = Potential(), Potential(), BatchExecutor(size, device="meta")
    model.failures = iter(failures)
    cost = (lambda row: row["tokens"]) if costed else None
    for seed, count in enumerate(counts):
        loss = executor.accumulate(model, force_loss, data(count, seed), cost=cost)
        (expected := force_loss(reference, data(count, seed))).backward()
        torch.testing.assert_close(loss, expected.detach())
        assert_same_gradients(model, reference)


def test_parts_are_weighted_by_their_tokens_and_the_loss_may_have_weights_of_its_own():
    def loss_with(scale):
        return lambda model, b: scale * (model(b["x"])[0] * b["tokens"]).sum() / b["tokens"].sum()

    model, reference, scales = Potential(), Potential(), nn.ParameterList([torch.ones(()), torch.ones(())])
    model.most, batch = 2, data(20)
    batch["tokens"][:4] = 0
    executor = BatchExecutor(device="meta")
    for _ in range(2):
        executor.accumulate(model, loss_with(scales[0]), batch, weight=lambda part: part["tokens"].sum())
        loss_with(scales[1])(reference, batch).backward()
    assert_same_gradients(model, reference)
    torch.testing.assert_close(scales[0].grad, scales[1].grad)


@pytest.mark.parametrize(
    ("loss_fn", "error", "words"),
    [
        (force_loss, BatchTooLargeError, "item 0 runs out of device memory"),
        (lambda model, batch: model(batch["x"])[0], TypeError, r"one element, not one of shape \(6,\)"),
    ],
)
def test_an_error_leaves_the_earlier_gradients(loss_fn, error, words):
    model, reference = Potential(), Potential()
    for each in (model, reference):
        force_loss(each, data(5)).backward()
    model.most = 0
    with pytest.raises(error, match=words):
        BatchExecutor().accumulate(model, loss_fn, data(6))
    assert_same_gradients(model, reference)


def test_a_split_that_is_asked_for_leaves_no_single_row():
    model, sizes = nn.Sequential(nn.Linear(3, 1), nn.BatchNorm1d(1)), []

    def loss_fn(model, part):
        x, y = part
        sizes.append(len(x))
        return (model(x) - y).square().mean()

    for size in (None, 4):
        BatchExecutor(size).accumulate(model, loss_fn, [torch.rand(9, 3), torch.rand(9, 1)], exact=False)
    assert sizes == [9, 3, 3, 3]


def test_one_large_batch_does_not_get_the_next_split_and_many_are_seldom_tried_whole():
    model, executor, whole = nn.Linear(1, 1), BatchExecutor(), []

    def loss_fn(model, x):
        whole.append(len(x) == 8)
        return run_out(x) if x.sum() > 8 else model(x).mean()

    for value in (2.0, 1.0):
        whole.clear()
        executor.accumulate(model, loss_fn, torch.full((8, 1), value), exact=False)
    assert whole == [True]
    for _ in range(100):
        executor.accumulate(model, loss_fn, torch.full((8, 1), 2.0), exact=False)
    assert sum(whole) < 12


def test_autocast_and_a_scaler():
    def step(backward):
        torch.manual_seed(0)
        model, x, scaler = nn.Linear(8, 1), torch.rand(12, 8), torch.amp.GradScaler("cpu", init_scale=256.0)
        with torch.autocast("cpu", torch.bfloat16):
            backward(model, lambda model, x: scaler.scale(model(x).float().square().mean()), x)
        scaler.step(torch.optim.SGD(model.parameters(), 0.1))
        return model.weight.grad

    plain = step(lambda model, loss_fn, x: loss_fn(model, x).backward())
    torch.testing.assert_close(step(BatchExecutor(5).accumulate), plain, rtol=0.02, atol=0.005)


def ddp_pair(**options):
    return [DistributedDataParallel(Potential(), **options) for _ in range(2)]


def matches_plain_ddp(rank):
    """Each rank draws the same examples, and takes its own part of each."""

    @settings(max_examples=12, derandomize=True, deadline=None, database=None, phases=["generate"])
    @given(st.tuples(FAILURES, FAILURES), st.tuples(*[st.integers(1, 9)] * 2), st.booleans(), st.booleans())
    def check(failures, counts, views, finds_unused):
        model = DistributedDataParallel(
            Potential(), gradient_as_bucket_view=views, find_unused_parameters=finds_unused
        )
        reference = DistributedDataParallel(Potential(), find_unused_parameters=True)
        model.module.failures, executor = iter(failures[rank]), BatchExecutor(device="meta")
        for step, synchronised in enumerate([True, False, True, True]):
            batch = data(counts[rank], seed=2 * step + rank)
            for each in (model, reference):
                each.module.shift += rank + 1
                if step == 3:
                    each.zero_grad()
                with contextlib.nullcontext() if synchronised else each.no_sync():
                    if each is model:
                        executor.accumulate(each, force_loss, batch)
                    else:
                        force_loss(each, batch).backward()
            assert_same_gradients(model, reference)

    check()


def fails_everywhere_and_goes_on(rank):
    model, reference = ddp_pair(find_unused_parameters=True)
    reductions, executor = [], BatchExecutor()
    model.register_comm_hook(None, lambda _, bucket: reductions.append(1) or allreduce_hook(None, bucket))
    for each in (model, reference):
        force_loss(each, data(4, rank)).backward()

    model.module.most = 0 if rank else 100
    with pytest.raises(BatchTooLargeError, match="item 0 runs out"):
        executor.accumulate(model, force_loss, data(4))
    model.module.most = 100
    with pytest.raises(ComputeError if rank else KeyError, match="'y'"):
        executor.accumulate(model, force_loss, data(4) if rank else {"x": data(4)["x"]})
    assert_same_gradients(model, reference)

    before = len(reductions)
    executor.accumulate(model, force_loss, data(5, rank))
    assert len(reductions) > before
    force_loss(model, data(6, rank)).backward()
    for count in (5, 6):
        force_loss(reference, data(count, rank)).backward()
    assert_same_gradients(model, reference)


def refuses_models_that_communicate(rank):
    def contrastive(model, batch):
        dist.all_gather([torch.empty_like(batch["x"]) for _ in range(2)], batch["x"])

    from torch.distributed._composable.fsdp import fully_shard
    from torch.distributed.device_mesh import init_device_mesh

    for model, loss_fn, words in [
        (DistributedDataParallel(Potential()), contrastive, "runs all_gather"),
        (nn.SyncBatchNorm(3), force_loss, "SyncBatchNorm"),
        (DistributedDataParallel(Potential(), static_graph=True), force_loss, "static_graph"),
        (fully_shard(nn.Linear(4, 4), mesh=init_device_mesh("cpu", (2,))), force_loss, "FSDP"),
    ]:
        with pytest.raises(TypeError, match=words):
            BatchExecutor(2 + rank).accumulate(model, loss_fn, data(6))


def refuses_the_module_inside_a_wrapper(rank):
    module, executor = Potential(), BatchExecutor()
    executor.accumulate(module, force_loss, data(4))
    wrapper = DistributedDataParallel(module)
    gc.freeze()
    for inner, loss_fn in [(module, force_loss), (module.first, lambda layer, b: layer(b["x"]).mean())]:
        with pytest.raises(TypeError, match="Pass the wrapper"):
            executor.accumulate(inner, loss_fn, data(4))
    executor.accumulate(Potential(), force_loss, data(4))
    del wrapper


def one_ranks_inexact_split_is_an_error_on_all(rank):
    model = DistributedDataParallel(nn.Sequential(nn.Linear(3, 1), nn.BatchNorm1d(1)).double())

    def loss_fn(model, x):
        return run_out(x) if rank and len(x) > 8 else model(x).pow(3).mean()

    with pytest.raises(InexactSplitError, match="batch norm"):
        BatchExecutor().accumulate(model, loss_fn, data(16)["x"])
    assert (model.module[1].num_batches_tracked, model.module[0].weight.grad) == (0, None)


def survives_a_real_limit(rank):
    def loss_fn(model, x):
        return model(x).square().mean()

    x = torch.rand(512, 128, 2, generator=torch.Generator().manual_seed(rank))
    torch.manual_seed(0)
    model = DistributedDataParallel(nn.Sequential(nn.Linear(2, 256), nn.Tanh(), nn.Linear(256, 1)))
    loss_fn(model, x).backward()
    expected = [parameter.grad for parameter in model.parameters()]
    model.zero_grad()
    if rank:
        resource.setrlimit(resource.RLIMIT_AS, (process_memory()["VmSize"] + 80 * 2**20, -1))
    (executor := BatchExecutor()).accumulate(model, loss_fn, x)
    torch.testing.assert_close([p.grad for p in model.parameters()], expected, rtol=1e-3, atol=1e-5)
    return min(512, executor.size)


def on_each_rank(rank, *checks):
    dist.init_process_group("gloo")
    gc.freeze()
    results = [check(rank) for check in checks]
    dist.barrier()
    return results


def test_ddp_ranks_split_alone_fail_together_and_refuse_other_collectives():
    checks = matches_plain_ddp, fails_everywhere_and_goes_on, refuses_models_that_communicate
    checks += refuses_the_module_inside_a_wrapper, one_ranks_inexact_split_is_an_error_on_all
    fork_ranks(on_each_rank, 2, *checks)


def test_ddp_with_one_rank_under_a_real_address_space_limit():
    (free,), (limited,) = values(fork_ranks(on_each_rank, 2, survives_a_real_limit))
    assert limited < free == 512


class Lookup(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.scale = nn.Embedding(3, 1, sparse=True), nn.Parameter(torch.ones(1))

    def forward(self, rows, looks_up):
        return (self.table(rows).sum(1) if looks_up else 0) + self.scale * rows


def sparse_and_hooked(rank):
    dist.init_process_group("gloo")
    (module := Lookup()).scale.register_hook(lambda gradient: gradient + 10)
    model = DistributedDataParallel(module)
    for _ in range(2):
        model.zero_grad()
        BatchExecutor().accumulate(model, lambda net, rows: net(rows, rank == 0).mean(), torch.tensor([0, 2]))
    return module.table.weight.grad.to_dense().ravel().tolist(), module.scale.grad.item()


def test_a_sparse_table_that_one_rank_does_not_use_and_a_gradient_hook():
    assert values(fork_ranks(sparse_and_hooked, 2)) == [([0.25, 0, 0.25], 11)] * 2
