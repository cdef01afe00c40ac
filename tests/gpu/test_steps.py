"""Split training steps on a real CUDA device."""

import copy
import subprocess
import sys

import pytest
import torch
import torch.distributed as dist
from torch import nn

from rank0util import BatchExecutor
from rank0util.processes.local import accelerator_identity
from tests.gpu.test_oom import MIB, room_for
from tests.launch import fork_ranks

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


def squared(model, x):
    return model(x).square().mean()


def test_a_real_error_gives_the_whole_gradient_and_dropout_is_allowed(caplog):
    model = nn.Sequential(nn.Linear(2, 1024), nn.Tanh(), nn.Dropout(0), nn.Linear(1024, 1)).cuda()
    plain, x, executor = copy.deepcopy(model), torch.rand(256, 256, 2, device="cuda"), BatchExecutor()
    squared(plain, x).backward()
    with room_for(200 * MIB):
        executor.accumulate(model, squared, x)
        torch.testing.assert_close(model[0].weight.grad, plain[0].weight.grad, rtol=1e-3, atol=1e-5)
        model[2].p = 0.5
        executor.accumulate(model, squared, x)
    assert executor.size < 256


def on_a_side_stream(rank):
    dist.init_process_group("gloo")
    module = nn.Linear(1, 1, bias=False).cuda()
    with torch.cuda.stream(torch.cuda.Stream()):
        model = nn.parallel.DistributedDataParallel(module, device_ids=[0])
    torch.cuda.synchronize()
    executor, x = BatchExecutor(), torch.full((4, 1), rank + 1.0, device="cuda")
    with model.no_sync():
        executor.accumulate(model, lambda model, x: model(x).mean(), x)

    # Holds back the addition of the earlier gradient, which the reducer must wait for.
    add = torch.Tensor.add_
    torch.Tensor.add_ = lambda *args: torch.cuda._sleep(10**9) or add(*args)
    executor.accumulate(model, lambda model, x: model(x).mean(), x)
    assert module.weight.grad.item() == 3


def test_ddp_built_on_a_side_stream_reduces_the_earlier_gradients_too():
    fork_ranks(on_a_side_stream, 2)


def test_a_pluggable_allocator_which_keeps_no_statistics():
    pytest.importorskip("rmm")
    code = """if True:
        import torch
        from rmm.allocators.torch import rmm_torch_allocator
        from rank0util import BatchExecutor
        torch.cuda.memory.change_current_allocator(rmm_torch_allocator)
        x = torch.ones(100, 1, device="cuda")
        assert max(BatchExecutor(8).map(len, x)) == 8
        assert BatchExecutor(8).accumulate(torch.nn.Linear(1, 1).cuda(), lambda m, x: m(x).mean(),
        x).isfinite()
    """
    subprocess.run([sys.executable, "-c", code], check=True, timeout=240)


def test_growth_has_a_limit_on_a_device_without_an_index():
    free, taken = torch.cuda.mem_get_info(0)[0], []

    def work(rows):
        taken.append(len(rows) * (free // 100))
        return len(torch.empty(taken[-1], dtype=torch.uint8, device="cuda"))

    list(BatchExecutor(1, device="cuda").map(work, range(1000)))
    assert free / 10 < max(taken) < free


def test_a_device_is_known_by_its_uuid():
    assert len(accelerator_identity("cuda:0")) >= 32
