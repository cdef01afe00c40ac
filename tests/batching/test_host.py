"""Real limits on host memory, each in a process of its own."""

import json
import signal

import pytest

from tests.limited import MIB, child_cgroup, run_script

JOB = """
import itertools
import numpy as np
from rank0util.batching import BatchExecutor
from rank0util.base.limits import oom_kill_count

sizes = []
def arrays(batch):
    sizes.append(len(batch))
    np.ones((len(batch), 2 * MIB), np.uint8)
    return batch

def small_objects(batch):
    sizes.append(len(batch))
    kept = [bytes([i % 256]) * 4096 for i in range(len(batch) * 512)]
    return batch

def all_pairs(batch):
    sizes.append(len(batch))
    np.ones((len(batch), len(batch), MIB // 24), np.uint8)
    return batch

def loaded(count):
    return (np.full(2 * MIB, i % 256, np.uint8) for i in range(count))

def first_bytes(batch):
    sizes.append(len(batch))
    return [int(item[0]) for item in batch]
"""
REPORT = "\nprint(json.dumps([[item for batch in results for item in batch], sizes]))"


def finished(process):
    assert process.returncode == 0, process.stderr
    return json.loads(process.stdout)


@pytest.mark.parametrize(
    "call",
    ["arrays, range(256)", "small_objects, range(256)", "all_pairs, range(256)", "first_bytes, loaded(256)"],
)
def test_a_job_that_is_killed_at_a_fixed_size_completes_under_the_executor(call):
    code = f"{JOB}\njoin_cgroup()\nresults = BatchExecutor(256).map({call}){REPORT}"
    with child_cgroup(96 * MIB) as cgroup:
        assert run_script(code, cgroup=cgroup, RANK0UTIL_BATCH_SIZE="256").returncode == -signal.SIGKILL
        items, sizes = finished(run_script(code, cgroup=cgroup))
    assert items == list(range(256))
    assert 8 <= max(sizes) < 48


def test_neither_an_old_peak_nor_a_costly_first_batch_keeps_batches_small():
    code = f"""{JOB}
np.ones(400 * MIB, np.uint8)
join_cgroup()
loaded_once = []
def work(batch):
    loaded_once[:] = loaded_once or [np.ones(90 * MIB, np.uint8)]
    return arrays(batch)
results = BatchExecutor().map(work, range(200)){REPORT}"""
    with child_cgroup(160 * MIB) as cgroup:
        items, sizes = finished(run_script(code, cgroup=cgroup))
    assert items == list(range(200))
    assert max(sizes) >= 8


def test_batches_shrink_as_kept_results_use_up_the_headroom():
    code = f"""{JOB}
join_cgroup()
kept = []
def work(batch):
    kept.append(np.ones((len(batch), MIB // 2), np.uint8))
    return arrays(batch)
results = BatchExecutor().map(work, range(220)){REPORT}"""
    with child_cgroup(128 * MIB) as cgroup:
        items, sizes = finished(run_script(code, cgroup=cgroup))
    assert items == list(range(220))
    assert max(sizes[-3:]) < max(sizes) / 2


def test_each_function_is_measured_anew_and_ranks_share_the_node():
    code = f"""{JOB}
join_cgroup()
executor = BatchExecutor()
list(executor.map(len, range(5000)))
results = executor.map(arrays, range(100)){REPORT}"""
    with child_cgroup(128 * MIB) as cgroup:
        _, alone = finished(run_script(code, cgroup=cgroup))
        _, shared = finished(run_script(code, cgroup=cgroup, LOCAL_WORLD_SIZE="4"))
    assert max(shared) < max(alone) / 2


@pytest.mark.parametrize("first", [100, 20_000])
def test_items_that_keep_growing_do_not_get_the_process_killed(first):
    code = f"""{JOB}
join_cgroup()
def work(batch):
    sizes.append(len(batch))
    np.ones(sum(batch), np.uint8)
    return batch
growing = itertools.takewhile(lambda size: size < MIB, (int({first} * 1.005**i) for i in itertools.count()))
results = BatchExecutor(4096).map(work, growing){REPORT}"""
    with child_cgroup(48 * MIB) as cgroup:
        items, sizes = finished(run_script(code, cgroup=cgroup))
    assert items[-1] > 0.99 * MIB
    assert len(sizes) < 60


def test_a_kill_raises_the_cgroups_count():
    code = f"{JOB}\njoin_cgroup()\nprint(oom_kill_count(), flush=True)\narrays(range(64))"
    with child_cgroup(32 * MIB) as cgroup:
        assert [run_script(code, cgroup=cgroup).stdout.strip() for _ in range(2)] == ["0", "1"]


def test_real_allocator_failures_are_retried():
    # Memory that is never touched costs no resident pages, so only the allocator's refusal can stop it.
    code = """
        import mmap, numpy as np, torch
        from rank0util import BatchTooLargeError
        from rank0util.batching import BatchExecutor, adaptive_batch_size
        from rank0util.oom import classify_oom

        allocators = [
            lambda n: np.empty(n, np.uint8), lambda n: torch.empty(n, dtype=torch.uint8), bytes,
            lambda n: mmap.mmap(-1, n),
        ]
        limit_address_space(200 * MIB)
        report = []
        for allocate in allocators:
            tried = []
            def work(batch):
                tried.append(len(batch))
                allocate(len(batch) * 16 * MIB)
                return batch
            items = [item for batch in BatchExecutor().map(work, range(100)) for item in batch]
            size = adaptive_batch_size(start=64)(lambda n: (allocate(n * 16 * MIB), n)[1])()
            try:
                list(BatchExecutor().map(lambda batch: allocate(max(batch) * MIB) is None, [1, 2, 999, 3]))
            except BatchTooLargeError as error:
                report.append([items, max(tried), size, str(error), classify_oom(error).memory])
        print(json.dumps(report))
    """
    report = finished(run_script(code))
    assert len(report) == 4
    for items, largest, size, message, memory in report:
        assert (items, size, memory) == (list(range(100)), 8, "host")
        assert largest > 12
        assert message.startswith("item 2 (999) runs out of host memory")
