import builtins
import json
import re
import subprocess
import sys
import traceback
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from rank0util.oom import OomMatch, OomRule, classify_oom, is_oom, register_oom_rule
from rank0util.oom.rule import check
from rank0util.oom.rules import RULES
from rank0util.oom.search import occurrences

OOM = "CUDA out of memory. Tried to allocate 3.00 GiB"


def verdict(error):
    match = classify_oom(error)
    if match is None:
        return "not"
    return f"{'oom' if match.certain else 'maybe'} {match.memory}{'' if match.retryable else ' final'}"


def named(qualified, base):
    module, _, name = qualified.rpartition(".")
    return type(name, (base,), {"__module__": module})


def rebuilt(row):
    if row["kind"] == "log":
        return row["message"]
    base = getattr(builtins, row["base"])
    kind = named(row["type"], named(row["parent"], base) if row.get("parent") else base)
    kind.__str__ = lambda self: row["message"]
    error = kind()
    for attribute in {"errno", "winerror"} & set(row):
        setattr(error, attribute, row[attribute])
    return error


@pytest.mark.parametrize("name", ["messages.jsonl", "more.jsonl", "third.jsonl"])
def test_every_collected_message_gets_its_label(real_data, name):
    rows = [json.loads(line) for line in (real_data / "oom" / name).read_text("utf-8").splitlines()]
    assert rows
    for row in rows:
        match = classify_oom(rebuilt(row))
        label = "not" if match is None else "oom" if match.certain else "maybe"
        assert label == row["label"], row
        if name != "more.jsonl" or row["kind"] == "exception":
            assert bool(match and match.retryable) == row["retry"], row
        if match and "BFCArena" not in row["message"]:  # That arena has one wording for every memory.
            assert match.memory == row["memory"] or row["memory"] is None, row


# Model-labelled: other software's wordings with other figures, and sentences made up to test context.
MESSAGES = {
    "oom device": [
        "DeePMD-kit Error: DeePMD-kit OOM!",
        "[NCC_EOOM002] Maximum peak HBM usage of 30.10GB exceeds HBM limit of 24.00GB",
        "ERROR  TDRV:log_dev_mem  Failed to allocate 64.000MB (usage: tensors) on ND 0:NC 1",
        "Failed to allocate request for 2.00GiB (2147483648B) on device ordinal 0",
        "Memory not enough: current free memory size[1024] is smaller than required size[4096]",
        "Allocate workspace memory failed",
        "CUDA out of memory. Giving up after retrying 3 times",
        "CUDA out of memory, retrying with half the batch also failed",
        "Current platform can NOT allocate memory block with size larger than 4GB! Tried to allocate 6.85 "
        "GiB",
        "Insufficient Memory (00000008:kIOGPUCommandBufferCallbackErrorOutOfMemory)",
        "torch._inductor.exc.InductorError: OutOfMemoryError: CUDA out of memory.",
        "Memory allocation failed on device: cuda for 120 bytes",
        "MUSA out of memory. Tried to allocate 896.00 MiB.",
        "NVJPEG_STATUS_ALLOCATOR_FAILURE",
        "cublas runtime error : resource allocation failed",
        "Out of Memory: Not enough space to allocate 580596 B DRAM buffer across 12 banks",
        "ggml_vulkan: vk::Device::allocateMemory: ErrorOutOfDeviceMemory",
        "ggml_gallocr_reserve_n_impl: failed to allocate Vulkan0 buffer of size 875352",
        'nrt_load_collectives status=4 message="Allocation Failure"',
        "Failed to alloc device memory",
        "[malloc_or_wait] Unable to allocate 124367104 bytes.",
        "XPU no enough memory",
        "Cannot malloc 512.0 MB GPU memory.",
        "Call rtMalloc fail, purpose: page caching, type = 2",
        "Requested amount of GPU memory (1024 bytes) could not be allocated.",
        "failed to create cublas handle: the resource allocation failed",
        "Check failed: error == cudaSuccess (2 vs. 0)  out of memory",
        f'{{"level": "error", "message": "{OOM}"}}',
        f"job 7 failed: OutOfMemoryError('{OOM}')",
        f"\x1b[31m{OOM}\x1b[0m",
    ],
    "oom device final": [
        f"{OOM}\nCUDA error: an illegal memory access was encountered",
        f"-- Process 1 terminated with the following error:\nRuntimeError: {OOM}",
    ],
    "oom host": [
        "Native API returns: -6 (PI_ERROR_OUT_OF_HOST_MEMORY)",
        "*** Error in PARDISO memory allocation: BEFORE_REORDERING, allocation of 4096 bytes failed",
        "init_dgelsd failed init",
        "fork: Невозможно выделить память",
        "mmap: 无法分配内存",
        "unable to mmap 4096 bytes from file <a.pt>: a language that glibc lacks (12)",
        "Error tokenizing data. C error: out of memory",
        "Out of Memory Error: failed to allocate data of size 2.0 GiB",
        "java.lang.OutOfMemoryError: Java heap space",
        "Could not allocate bytes object!",
        "ResourceExhaustedError: Fail to alloc memory of 4096 size, error code is 12.",
        "Allocation would exceed memory limit",
        'File "/torch/cuda/amp.py", line 3, in on_device\n  f()\nMemoryError: Unable to allocate 9 GiB',
    ],
    "oom None": [
        "the server does not have enough memory",
        "Could not load the model because of insufficient memory",
        "RuntimeError: Out of memory",
        "Failed to allocate memory: 4096",
    ],
    "oom host final": [
        'job 7.1 exceeds job hard limit "h_vmem" of queue "all.q@n1" (9.1 > limit:8.0) - sending SIGKILL',
        "failed 46 : execd enforced h_vmem limit",
        "Cgroup mem limit exceeded: python",
        "TERM_SWAP: job killed after reaching LSF swap usage limit",
        "slurmstepd: error: StepId=7.batch exceeded memory limit (9000 > 8000), being killed",
        "=>> PBS: job killed: mem 38427376kb exceeded limit 33554432kb",
        "State: OUT_OF_MEMORY (exit code 0)",
        "forrtl: severe (41): insufficient virtual memory",
        "python invoked oom-killer: gfp_mask=0x6200ca",
        "2 Workers (tasks / actors) killed due to memory pressure (OOM)",
        "memory allocation of 8000000000 bytes failed",
        "It most likely ran out of memory: the kernel counted an OOM kill meanwhile.",
        "terminate called after throwing an instance of 'std::bad_alloc'",
    ],
    "oom shm final": ["NCCL WARN Error: failed to extend /dev/shm/nccl-x to 5967876 bytes"],
    "maybe device": [
        "the launch failed, possibly because the GPU is out of memory",
    ],
    "maybe host final": ["job.sh: line 9: 4242 Killed    python train.py", "  exitcode  : -9 (pid: 12)"],
    "maybe None": ["CUDA error: invalid configuration argument", "numel: integer multiplication overflow"],
    "not": [
        'job 7.1 exceeds job hard limit "h_cpu" of queue "all.q@n1" (9.1 > limit:8.0)',
        "=>> PBS: job killed: walltime 3630 exceeded limit 3600",
        "CGROUP: OOM detected 0 job and 0 step kills",
        "RESOURCE_EXHAUSTED: Quota exceeded for quota metric 'Requests'",
        "RESOURCE_EXHAUSTED: Shared memory size limit exceeded: requested 131072, available: 101376",
        "UCX  ERROR ibv_reg_mr(length=26400) failed: Cannot allocate memory",
        "NCCL WARN Call to ibv_create_cq failed with error Cannot allocate memory",
        "warning: failed to mlock 4096-byte buffer: Cannot allocate memory",
        "Ran out of memory when regular VAE decoding, retrying with tiled VAE decoding.",
        "Recovered from CUDA out of memory at step 7",
        "libgomp.so.1: ne peut allouer de la mémoire dans un bloc statique TLS",
        "Triton Error [CUDA]: invalid argument",
        "cuMemAlloc failed: invalid device context",
        "unable to mmap 12 bytes from file <a.pt>: Kein passendes Gerät gefunden (19)",
        "Reduce the batch size to avoid CUDA out of memory errors",
        "If you run out of memory, set --low-memory",
        "could not convert string to float: 'out of memory'",
        "'CUDA out of memory' is not a valid choice",
        "cannot open /logs/cuda_out_of_memory/run.txt",
        "cannot open '/logs/my CUDA out of memory runs'",
        "DID NOT RAISE <class 'torch.OutOfMemoryError'>",
        "cannot import name 'OutOfMemoryError' from 'torch'",
        "libgomp.so.1: cannot allocate memory in static TLS block",
        "cudaMallocManaged failed: an illegal memory access was encountered.",
        "cuMemHostAlloc failed: OS call failed or operation not supported on this OS",
        "CUBLAS_STATUS_EXECUTION_FAILED after: device-side assert triggered",
        "Allocator (GPU_0_bfc) ran out of memory. The caller indicates that this is not a failure",
        "Allocation of 123456 exceeds 10% of free system memory.",
        "could not create a primitive descriptor for the matmul primitive",
        "Unknown config key handle_out_of_memory",
        "No out-of-memory error found in job.log.",
        "srun: error: Unable to allocate resources: Memory specification can not be satisfied",
        "failed to allocate 2.00G from device: CUDA_ERROR_NOT_INITIALIZED",
        "0/3 nodes are available: 1 Insufficient nvidia.com/gpu, 2 Insufficient memory.",
        "Local disk is full: the local object store is full and the disk is over capacity",
        "SharedMemoryError: the segment is closed",
        '"OOMKilled": false',
        "The node was low on resource: ephemeral-storage.",
        "CUDA error 209: no kernel image is available",
        f'[rank1]:   File "a.py", line 2, in f\n[rank1]:     log("{OOM}")\n[rank1]: ValueError: no',
        f'----> 3 raise RuntimeError("{OOM}")\nValueError: no',
    ],
}


@pytest.mark.parametrize(("expected", "message"), [(k, m) for k, group in MESSAGES.items() for m in group])
def test_wordings_as_text_and_wrapped(expected, message):
    wrapped = (
        "Caught RuntimeError in replica 0.\nOriginal Traceback (most recent call last):\n"
        f'  File "model.py", line 9, in forward\n    y = f(x)  # {OOM}\nRuntimeError: {message}\n'
    )
    assert verdict(message) == expected
    assert "\n" in message or verdict(RuntimeError(wrapped)) == expected


def raised_in_handler(outer, how):
    try:
        try:
            raise torch.OutOfMemoryError(OOM)
        except RuntimeError as error:
            if how == "context":
                raise outer  # noqa: B904
            raise outer from (error if how == "cause" else None)
    except BaseException as error:
        return error


@pytest.mark.parametrize(
    ("outer", "how", "as_error", "as_text"),
    [
        (ValueError("step 3"), "cause", "oom device", "oom device"),
        (RuntimeError("step 3 failed"), "context", "maybe device", "not"),
        (RuntimeError("step 3 failed"), "hidden", "not", "not"),
        (KeyError("failed"), "context", "not", "not"),
        (RuntimeError("no checkpoint to resume from"), "context", "not", "not"),
        (KeyboardInterrupt(), "context", "not", "not"),
        (RuntimeError("an illegal memory access"), "cause", "oom device final", "oom device final"),
    ],
)
def test_chains(outer, how, as_error, as_text):
    error = raised_in_handler(outer, how)
    assert verdict(error) == as_error
    assert verdict("".join(traceback.format_exception(error))) == as_text


@pytest.mark.skipif(sys.version_info < (3, 11), reason="needs exception groups")
def test_groups():
    group = builtins.ExceptionGroup(
        "tasks", [ValueError(), builtins.ExceptionGroup("inner", [MemoryError()])]
    )
    assert verdict(group) == verdict("".join(traceback.format_exception(group))) == "oom host"
    assert verdict(builtins.ExceptionGroup("tasks", [ValueError()])) == "not"


def test_cycles_and_long_chains_end():
    first = last = ValueError()
    for _ in range(2000):
        last.__cause__ = last = ValueError()
    last.__cause__ = first
    assert not is_oom(first)
    last.args = (OOM,)
    assert is_oom(first)


def test_real_errors_and_wrappers():
    class Huge(torch.utils.data.Dataset):
        def __getitem__(self, index):
            return bytearray(2**60) if index else {}["out of memory"]

    def from_worker(index):
        workers = {"num_workers": 1, "timeout": 120, "multiprocessing_context": "fork"}
        batches = iter(torch.utils.data.DataLoader(Huge(), sampler=[index], **workers))
        try:
            next(batches)
        finally:
            batches._shutdown_workers()  # Left to the garbage collector, this takes 5 s.

    for call, expected in [
        (lambda: torch.empty(2**58), "oom host"),
        (lambda: torch.empty(2**40, 2**40), "maybe None"),
        (lambda: from_worker(1), "oom host"),
        (lambda: from_worker(0), "not"),
    ]:
        with pytest.raises((RuntimeError, MemoryError, KeyError)) as caught:
            call()
        assert verdict(caught.value) == expected, caught.value


def test_hostile_objects_do_not_make_it_raise():
    class Hostile(MemoryError):
        def __str__(self):
            raise ValueError

        errno = exceptions = __cause__ = property(lambda self: 1 / 0)

    assert is_oom(Hostile())
    assert not any(map(is_oom, [None, 7, MemoryError, "", "\0\udcff"]))


@given(
    st.lists(
        st.text("ab \n\r:/\x1b[é\0", max_size=8)
        | st.sampled_from([OOM, "\n", 'File "a", line 1', "'", "Traceback "])
    )
)
def test_a_report_on_its_own_line_survives_any_text_after_it(pieces):
    assert is_oom(f"RuntimeError: {OOM}\n{''.join(pieces)}")


@pytest.mark.parametrize(
    "filler",
    [
        "x",
        " ",
        "'",
        "key '",
        "/a",
        "1",
        "failed to allocate ",
        "if out of memory ",
        'File "',
        "task 1",
        "a\n",
    ],
)
def test_megabytes_are_searched_to_their_end(filler):
    # Quadratic matching would take hours here, far past the test's deadline.
    assert is_oom(f"{filler * (2**20 // len(filler))}\nRuntimeError: {OOM}")


@pytest.mark.parametrize(
    ("pattern", "text"),
    [
        ("abc|d", "d"),
        ("abcd?e", "abce"),
        (r"a\x62c", "abc"),
        ("(?x) a b", "ab"),
        ("a[]bcd]", "a]"),
        ("AB{0}", "a"),
    ],
)
def test_the_search_for_plain_text_hides_no_match(pattern, text):
    assert [match[0] for match in occurrences(pattern, text)] == [text]


def test_users_add_and_replace_rules():
    before = list(RULES)
    try:
        register_oom_rule(OomRule("acme", r"Acme pool \d+ is empty"))
        register_oom_rule(OomRule("acme", r"Acme pool \d+ is empty", memory="shm", retryable=False))
        assert classify_oom(OSError("ACME pool 3 is empty")) == OomMatch(True, False, "shm", "acme")
        assert len(RULES) == len(before) + 1
    finally:
        RULES[:] = before


@pytest.mark.parametrize(
    "fields", [{"patterns": "("}, {"patterns": "a|"}, {"patterns": ()}, {"memory": "gpu"}]
)
def test_a_faulty_rule_is_refused(fields):
    with pytest.raises(ValueError, match="OomRule 'acme'"):
        register_oom_rule(OomRule(**{"name": "acme", "patterns": "a"} | fields))


@pytest.mark.parametrize("rule", RULES, ids=lambda rule: rule.name)
def test_each_rule_decides_its_own_example(rule):
    assert classify_oom(rule.example) == OomMatch(rule.certain, rule.retryable, rule.memory, rule.name)


def test_each_rule_has_its_own_name_a_vendor_and_a_source():
    assert len({rule.name for rule in RULES}) == len(RULES)
    for rule in RULES:
        check(rule)
        assert rule.vendor and rule.source


def test_no_framework_is_imported():
    code = (
        "import sys, rank0util as b; b.is_oom(MemoryError());"
        "list(b.BatchExecutor().map(len, 'ab')); print(*sys.modules)"
    )
    modules = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=60).stdout
    assert "rank0util.oom" in modules
    assert not re.search(r"(?:^| )(?:torch|numba|jax|tensorflow)\b", modules)


def test_the_documented_table_is_current():
    docs = Path(__file__).parents[2] / "docs"
    page = subprocess.run([sys.executable, docs / "oom_rules.py"], capture_output=True, text=True, timeout=60)
    assert page.stdout == (docs / "oom-rules.md").read_text(), "python docs/oom_rules.py > docs/oom-rules.md"
