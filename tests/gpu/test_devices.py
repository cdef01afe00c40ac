"""Pinning and isolation on a real GPU. Each scenario runs in forked ranks, where CUDA has not started."""

import pytest
import torch
import torch.distributed as dist

from rank0util import on_rank0, pinned_device
from tests.launch import fork_ranks, values

GPUS = torch.cuda.device_count()
LAST = f"cuda:{max(GPUS - 1, 0)}"

pytestmark = pytest.mark.skipif(GPUS == 0, reason="needs a CUDA GPU")


def multiply():
    matrix = torch.ones(2048, 2048)
    where = str(matrix.device), str(pinned_device()), torch.cuda.current_device(), torch.cuda.device_count()
    return where, (matrix @ matrix)[0, :2]


def pin(rank, isolate):
    where, product = on_rank0(device=LAST, isolate=isolate)(multiply)()
    started = torch.cuda.is_initialized()
    return {
        "where": where,
        "product": (product.device.type, product.tolist()),
        "default": torch.empty(1).device.type,
        "started": started,
        "reserved": torch.cuda.memory_reserved(LAST) if started else 0,
    }


def test_pinned_work_returns_its_memory_and_waiting_ranks_never_start_cuda():
    for rank, facts in enumerate(values(fork_ranks(pin, 3, False))):
        assert facts == {
            "where": (LAST, LAST, GPUS - 1, GPUS),
            "product": ("cpu", [2048, 2048]),
            "default": "cpu",
            "started": rank == 0,
            "reserved": 0,
        }


def test_isolated_work_sees_one_gpu_and_no_rank_starts_cuda():
    for facts in values(fork_ranks(pin, 2, True)):
        assert facts["where"] == ("cuda:0", "cuda:0", 0, 1)
        assert facts["product"] == ("cpu", [2048, 2048])
        assert not facts["started"]


def test_isolation_on_the_cpu_hides_every_gpu():
    assert on_rank0(isolate=True)(lambda: torch.cuda.device_count())() == 0


def fail_on_the_gpu(rank):
    @on_rank0(device=LAST)
    def fail():
        held = torch.ones(1 << 24)
        raise ValueError(len(held))

    with pytest.raises(ValueError) as kept:
        fail()
    return kept.value.args, torch.cuda.memory_reserved(LAST)


def test_a_failure_returns_its_memory_while_the_traceback_lives():
    assert values(fork_ranks(fail_on_the_gpu, 1)) == [((1 << 24,), 0)]


def stray(rank):
    return on_rank0(lambda: torch.ones(1).cuda())().device.type


def test_work_pinned_to_the_cpu_that_starts_cuda_is_reported():
    (finished,) = fork_ranks(stray, 1)
    assert finished.value == "cpu"
    assert "pinned to the CPU but started CUDA" in finished.output


def draw_around_a_call(rank):
    torch.manual_seed(0)
    on_rank0(device=LAST, cache=False)(lambda: torch.rand(8))()
    after_first_start = torch.rand(4, device=LAST).tolist()
    torch.manual_seed(0)
    on_rank0(device=LAST, cache=False)(lambda: torch.rand(8))()
    after_later_call = torch.rand(4, device=LAST).tolist()
    torch.manual_seed(0)
    return after_first_start, after_later_call, torch.rand(4, device=LAST).tolist()


def test_the_gpus_random_stream_is_restored():
    ((first, later, undisturbed),) = values(fork_ranks(draw_around_a_call, 1))
    assert first == later == undisturbed


def call_beside_nccl(rank):
    dist.init_process_group("nccl")
    value = on_rank0(lambda: torch.arange(1 << 20))().sum().item()
    started = torch.cuda.is_initialized()
    if dist.get_world_size() <= GPUS:
        torch.cuda.set_device(rank)
        total = torch.ones(1, device=rank)
        dist.all_reduce(total)
        assert total.item() == dist.get_world_size()
    dist.destroy_process_group()
    return value, started


def test_an_nccl_default_group_is_left_alone():
    # On one GPU, any NCCL collective between two ranks would fail.
    assert values(fork_ranks(call_beside_nccl, 2)) == [(sum(range(1 << 20)), False)] * 2
