"""Pinning and isolation on a real GPU. Each scenario runs in forked ranks, where CUDA has not started."""

import pytest
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, TensorDataset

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


def load_on_the_gpu(rank, workers, gpu_generator):
    @on_rank0(device=LAST, cache=False)
    def total():
        summed, generator = torch.zeros(()), torch.Generator(LAST) if gpu_generator else None
        data = TensorDataset(torch.arange(8.0, device="cpu"))
        options = {"num_workers": workers, "multiprocessing_context": "fork"} if workers else {}
        for (batch,) in DataLoader(data, 2, shuffle=True, pin_memory=True, generator=generator, **options):
            summed += batch.to(pinned_device()).sum()
        return str(summed.device), summed.item()

    return total()


@pytest.mark.parametrize(("workers", "gpu_generator"), [(0, False), (2, False), (2, True)])
def test_a_shuffled_data_loader_works(workers, gpu_generator):
    assert values(fork_ranks(load_on_the_gpu, 1, workers, gpu_generator)) == [(LAST, 28)]


def work_on_the_cpu_under_a_default_gpu(rank):
    torch.set_default_device("cuda")
    return on_rank0(lambda: torch.ones(1).device.type)(), torch.cuda.is_initialized()


def test_a_default_gpu_is_not_started_by_work_on_the_cpu():
    assert values(fork_ranks(work_on_the_cpu_under_a_default_gpu, 1)) == [("cpu", False)]


def send_a_model(rank, device):
    model = torch.nn.Linear(3, 1, device=LAST)

    @on_rank0(device=device, isolate=True, cache=False)
    def apply(model):
        return str(model.weight.device), model(torch.ones(3)).item()

    return apply(model), model(torch.ones(3, device=LAST)).item()


@pytest.mark.parametrize(("device", "there"), [("cpu", "cpu"), (LAST, "cuda:0"), ("cuda:0", "cuda:0")])
def test_isolation_takes_a_model_that_is_on_a_gpu(device, there):
    ((result, expected),) = values(fork_ranks(send_a_model, 1, device))
    assert result == (there, pytest.approx(expected, abs=1e-5))


def count_isolated(rank, device):
    return on_rank0(device=device, isolate=True, cache=False)(
        lambda: (torch.cuda.device_count(), torch._C._cuda_getDeviceCount(), torch.xpu.device_count())
    )()


@pytest.mark.parametrize(("device", "count"), [("cpu", 0), ("cuda:0", 1)])
def test_the_mask_holds_under_slurms_rocm_variable(device, count):
    env = {"ROCR_VISIBLE_DEVICES": ",".join(map(str, range(GPUS)))}
    assert values(fork_ranks(count_isolated, 1, device, env=env)) == [(count, count, 0)]
