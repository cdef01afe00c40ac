import json

import numpy as np
import pytest
import torch
from hypothesis import given, settings

from rank0util import BatchTooLargeError, Rank0Error
from rank0util.atoms import Frames
from rank0util.atoms.neighbors import torch_engine
from tests.atoms.brute_force import CUTOFFS, hard_frames
from tests.atoms.neighbors.engines import EDGE_CASES, by_kernel, by_torch, liquid
from tests.limited import MIB, child_cgroup, run_script


@pytest.fixture(autouse=True)
def fresh_executors():
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    torch_engine._executors.cache_clear()
    yield
    torch_engine._executors.cache_clear()
    torch.set_num_threads(threads)


@settings(max_examples=100)
@given(hard_frames(), CUTOFFS)
def test_equals_the_kernel_to_the_bit(frames, cutoff):
    assert by_torch(frames, cutoff, "cpu") == by_kernel(frames, cutoff)


@pytest.mark.parametrize("size", ["", "7"])
@pytest.mark.parametrize("case", EDGE_CASES)
def test_edge_cases_at_any_batch_size(case, size, monkeypatch):
    monkeypatch.setenv("RANK0UTIL_BATCH_SIZE", size)
    assert by_torch(EDGE_CASES[case], 6.0, "cpu") == by_kernel(EDGE_CASES[case], 6.0)


def test_every_tensor_is_made_on_the_chosen_device():
    # A tensor left to the default device would be "meta" here, and could not mix with the others.
    frames = liquid(40, frames=2)
    with torch.device("meta"):
        assert by_torch(frames, 4.0, "cpu") == by_kernel(frames, 4.0)


def test_failures_at_both_levels_count_nothing_twice(monkeypatch):
    def neighbors(cells, centres, cutoff, real=torch_engine.neighbors):
        if len(cells.atom) + len(centres) > 100 and centres[-1] > 20:
            raise torch.OutOfMemoryError("CUDA out of memory.")
        return real(cells, centres, cutoff)

    monkeypatch.setattr(torch_engine, "neighbors", neighbors)
    monkeypatch.setattr("gc.collect", lambda: 0)
    assert by_torch(liquid(40, frames=9), 4.0, "cpu") == by_kernel(liquid(40, frames=9), 4.0)
    with pytest.raises(BatchTooLargeError, match="a frame of 100 atoms does not fit"):
        by_torch(liquid(100), 4.0, "cpu")


def test_a_device_without_float64_is_refused():
    with pytest.raises(Rank0Error, match="float64"):
        by_torch(liquid(4), 4.0, "mps:0")


LIMITED = """
    from tests.atoms.neighbors.engines import by_torch, liquid, torch_engine

    sizes = []
    def neighbors(cells, centres, cutoff, real=torch_engine.neighbors):
        sizes.append(len(centres))
        return real(cells, centres, cutoff)

    frames = liquid(8000)
    by_torch(liquid(50), 5.0, "cpu")
    torch_engine.neighbors = neighbors
    {}
    print(json.dumps([by_torch(frames, 6.0, "cpu"), sizes]))
"""


def assert_split_and_equal(process):
    assert process.returncode == 0, process.stderr
    counts, sizes = json.loads(process.stdout)
    assert counts == by_kernel(liquid(8000), 6.0)
    assert max(sizes[-3:]) < 2000
    return sizes


def test_one_frame_is_split_to_fit_in_a_cgroup():
    with child_cgroup(64 * MIB) as cgroup:
        code = LIMITED.format("join_cgroup()")
        assert run_script(code, cgroup=cgroup, RANK0UTIL_BATCH_SIZE="8000").returncode == -9
        assert_split_and_equal(run_script(code, cgroup=cgroup))


def test_one_frame_is_split_after_real_allocator_failures():
    # Without its measurements the executor meets the limit as it would on a GPU: by failing.
    unmeasured = "import rank0util.batching.host as host; host.process_memory = dict"
    sizes = assert_split_and_equal(run_script(LIMITED.format(f"{unmeasured}; limit_address_space(64 * MIB)")))
    assert sizes[:2] == [8000, 4000]


def test_no_operator_is_one_that_cuda_compiles_at_run_time():
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        by_torch(liquid(40), 6.0, "cpu")
    used = {event.name.removeprefix("aten::") for event in profile.events()}
    assert "searchsorted" in used
    assert not used & {"prod", "gcd", "lcm", "erfinv", "lgamma", "digamma", "sinc", "exp2"}


@pytest.mark.parametrize("seed", range(3))
def test_large_skewed_frames_with_many_pairs_at_the_cutoff(seed):
    random = np.random.default_rng(seed)
    cell = 24 * (np.eye(3) + random.uniform(-0.3, 0.3, (3, 3)))
    positions = np.round(2 * random.random((1500, 3)) @ cell) / 2 + seed * random.normal(0, 1e-6, (1500, 3))
    frames = Frames(positions, random.integers(0, 3, 1500), [0, 1500], [cell], None, list("ABC"))
    assert by_kernel(frames, 4.5) == by_torch(frames, 4.5, "cpu")
