"""Real CUDA out-of-memory errors, provoked by capping this process's share of the device."""

import gc
import subprocess
import sys
import weakref
from contextlib import contextmanager

import pytest
import torch

from rank0util import BatchTooLargeError
from rank0util.batching import BatchExecutor, adaptive_batch_size
from rank0util.oom import OomMatch, classify_oom

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")

DEVICE = "cuda:0"
MIB = 2**20


@contextmanager
def room_for(size):
    """Let the allocator reserve `size` bytes more than it holds now."""
    torch.cuda.init()
    gc.collect()
    torch.cuda.empty_cache()
    total = torch.cuda.get_device_properties(0).total_memory
    torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved(0) + size) / total, 0)
    try:
        yield
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0, 0)
        torch.cuda.empty_cache()


def take(mebibytes):
    return torch.ones(mebibytes * MIB, dtype=torch.uint8, device=DEVICE)


def test_a_real_error_is_certain_and_retryable():
    with room_for(64 * MIB), pytest.raises(torch.cuda.OutOfMemoryError) as caught:
        take(128)
    assert classify_oom(caught.value) == OomMatch(True, True, "device", "device-allocator")
    assert classify_oom(str(caught.value)) == classify_oom(caught.value)


def test_the_executor_frees_shrinks_and_grows_again():
    tried, alive = [], []

    def work(batch):
        assert not any(reference() is not None for reference in alive)
        assert torch.cuda.memory_allocated(0) == before
        tried.append(len(batch))
        first = take(len(batch))
        alive.append(weakref.ref(first))
        second = take(len(batch))
        assert first[-1] == second[-1]
        return batch

    with room_for(250 * MIB):
        before = torch.cuda.memory_allocated(0)
        batches = list(BatchExecutor(1024, device=DEVICE).map(work, range(3000)))
    assert [item for batch in batches for item in batch] == list(range(3000))
    assert tried[:5] == [1024, 512, 256, 128, 64]
    assert 64 < max(map(len, batches)) <= 125
    assert len(tried) - len(batches) <= 10


def test_run_finds_the_started_device_and_joins_its_tensors():
    rows = torch.arange(500.0, device=DEVICE)
    with room_for(128 * MIB):
        doubled = BatchExecutor().run(lambda x: x * 2 * take(len(x))[0], rows)
    assert torch.equal(doubled, 2 * rows)


def test_one_item_that_is_too_large_leaves_no_memory_behind():
    def work(batch):
        kept = take(16)
        return int(kept[0] + take(max(batch))[0])

    with room_for(128 * MIB):
        before = torch.cuda.memory_allocated(0)
        with pytest.raises(BatchTooLargeError, match=r"item 2 \(512\) runs out of device memory") as caught:
            list(BatchExecutor(device=DEVICE).map(work, [1, 2, 512, 3]))
        assert caught.value.__cause__.__traceback__ is not None
        assert torch.cuda.memory_allocated(0) == before


def test_adaptive_batch_size():
    with room_for(200 * MIB):
        assert adaptive_batch_size(start=1024)(lambda size: len(take(size)) // MIB)() == 128


def test_a_device_assert_is_not_retried():
    # In a process of its own, because the device is unusable afterwards.
    code = (
        "import torch; from rank0util.batching import BatchExecutor\n"
        "def work(batch):\n"
        "    print('tried', flush=True)\n"
        "    return torch.ones(3, device='cuda:0')[torch.tensor([9], device='cuda:0')]\n"
        "list(BatchExecutor(8, device='cuda:0').map(work, range(8)))"
    )
    process = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=240)
    assert process.returncode != 0
    assert process.stdout.split().count("tried") == 1
    assert "BatchTooLargeError" not in process.stderr
