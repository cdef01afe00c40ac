"""The torch engine on a real GPU gives the CPU kernel's result, to the bit."""

import logging

import pytest
import torch
from hypothesis import given, settings

from rank0util.atoms import neighbor_stats
from rank0util.atoms.neighbors import torch_engine
from tests.atoms.brute_force import CUTOFFS, hard_frames
from tests.atoms.neighbors.engines import EDGE_CASES, by_kernel, by_torch, liquid
from tests.gpu.test_oom import DEVICE, MIB, room_for
from tests.launch import fork_ranks, values

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


@pytest.fixture(autouse=True)
def fresh_executors():
    torch_engine._executors.cache_clear()
    yield
    torch_engine._executors.cache_clear()


@settings(max_examples=200)
@given(hard_frames(), CUTOFFS)
def test_hard_frames(frames, cutoff):
    assert by_torch(frames, cutoff, DEVICE) == by_kernel(frames, cutoff)


@pytest.mark.parametrize("case", EDGE_CASES)
def test_edge_cases(case):
    assert by_torch(EDGE_CASES[case], 6.0, DEVICE) == by_kernel(EDGE_CASES[case], 6.0)


def test_the_public_function_gives_the_same_report():
    frames = liquid(192, frames=100)
    assert neighbor_stats(frames, 6.0, device=DEVICE).to_dict() == neighbor_stats(frames, 6.0).to_dict()


def test_one_frame_is_split_when_the_device_runs_out(caplog):
    frames = liquid(24_000)
    with room_for(96 * MIB), caplog.at_level(logging.INFO, "rank0util"):
        before = torch.cuda.memory_allocated(0)
        assert by_torch(frames, 6.0, DEVICE) == by_kernel(frames, 6.0)
        assert torch.cuda.memory_allocated(0) == before
    assert "ran out of memory" in caplog.text


def count_with_a_kernel_cache(rank):
    return by_torch(liquid(40), 6.0, DEVICE) == by_kernel(liquid(40), 6.0)


def test_no_kernel_is_compiled_at_run_time(tmp_path):
    env = {"PYTORCH_KERNEL_CACHE_PATH": tmp_path, "USE_PYTORCH_KERNEL_CACHE": 1}
    assert values(fork_ranks(count_with_a_kernel_cache, 1, env=env)) == [True]
    assert not list(tmp_path.iterdir())
