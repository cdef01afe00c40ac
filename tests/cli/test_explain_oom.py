import gzip
import subprocess
import sys

import pytest

from rank0util import adaptive_batch_size
from rank0util.cli import main

LOG = """\
Hint: if you run out of memory, lower --batch
 10%|#  | 1/10\r 20%|## | 2/10
[rank1]: Traceback (most recent call last):
[rank1]:   File "train.py", line 9, in step
[rank1]:     loss = model(x)  # MemoryError: see the notes
[rank1]: RuntimeError: cuDNN error: CUDNN_STATUS_INTERNAL_ERROR
[rank0]: torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB
[rank2]: torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB
srun: error: gpu7: task 3: Out Of Memory
"""


@pytest.fixture
def explain(tmp_path, capsys):
    def run(content):
        (tmp_path / "job.log").write_bytes(content.encode() if isinstance(content, str) else content)
        status = main(["explain-oom", str(tmp_path / "job.log")])
        captured = capsys.readouterr()
        return status, captured.out + captured.err

    return run


@pytest.mark.parametrize(
    "content",
    [
        LOG,
        LOG.replace("\n", "\r\n"),
        gzip.compress(LOG.encode()),
        LOG.encode("utf-16"),
        f"\ufeff{LOG}".encode("utf-16-be"),
        b"\xff" + LOG.encode(),
    ],
    ids=["plain", "crlf", "gzip", "utf-16", "utf-16-be", "not utf-8"],
)
def test_it_says_which_memory_where_and_what_to_try(explain, content):
    status, report = explain(content)
    assert status == 0
    assert report.startswith("Device memory")
    first, kill, vague = report.split("Also: ")
    assert "job.log, line 7, and 1 more like it" in first
    assert "expandable_segments" in first
    assert kill.startswith("Host memory") and "line 9 (rule slurm-kill)" in kill
    assert vague.startswith("Possibly device memory") and "line 6" in vague


DEVICE = "RuntimeError: CUDA error: out of memory\n"
KILL = "slurmstepd: error: Detected 1 oom_kill event in StepId=1.0.\n"
WARNING = "[W904 12:06:06 CUDACachingAllocator.cpp:3933] memory allocation failed with OOM on device 0\n"
STEP = "step 2000 loss 1.9\n"


@pytest.mark.parametrize(
    ("log", "verdict"),
    [
        ("Out of memory while the data is scanned\n" + DEVICE, "Device"),
        (DEVICE + "The job failed: out of memory\n", "Device"),
        (DEVICE.replace(" ", "\xa0"), "Device"),
        (WARNING + KILL, "Host"),
        (DEVICE + STEP + KILL, "Host"),
        (DEVICE + KILL, "Device"),
        (DEVICE + STEP + "  exitcode  : -9 (pid: 12)\n", "Device"),
        (DEVICE + 9 * STEP + "job.sh: line 9: 4242 Killed    python train.py\n", "Possibly host"),
        (DEVICE + 9 * STEP + "MemoryError\n" + 9 * STEP + DEVICE, "Device"),
    ],
)
def test_it_leads_with_what_ended_the_job(explain, log, verdict):
    assert explain(log)[1].startswith(verdict)


def allocator(asked=2, free=1, own=79, allocated=78, idle=0.2):
    return (
        f"torch.OutOfMemoryError: CUDA out of memory. Tried to allocate {asked:.2f} GiB. GPU 0 has a total "
        f"capacity of 80.00 GiB of which {free:.2f} GiB is free. Including non-PyTorch memory, this process "
        f"has {own:.2f} GiB memory in use. Of the allocated memory {allocated:.2f} GiB is allocated by "
        f"PyTorch, and {idle:.2f} GiB is reserved by PyTorch but unallocated.\n"
    )


def frames(rank, file, function):
    lines = ["Traceback (most recent call last):", f'  File "{file}", line 9, in {function}', "    work()"]
    return "".join(f"[rank{rank}]: {line}\n" for line in lines)


OLD = (
    "RuntimeError: CUDA out of memory. Tried to allocate 512.00 MiB (GPU 0; 16.00 GiB total capacity; "
    "1.00 GiB already allocated; 20.00 MiB free; 1.10 GiB reserved in total by PyTorch)\n"
)
REMEDIES = ["smaller batch. ", "expandable_segments", "nvidia-smi", "set_device", "checkpoint", "square"]


@pytest.mark.parametrize(
    ("log", "fact", "remedies"),
    [
        (allocator(), "tensors take 78.00 GiB", ["smaller batch. "]),
        (allocator(allocated=50, idle=28), "28.00 GiB is reserved", ["expandable_segments"]),
        (allocator(own=9, allocated=8), "Other processes hold 70.00 GiB", ["nvidia-smi"]),
        (OLD, "Other processes", ["nvidia-smi"]),
        (allocator(asked=900), "more than the whole device", ["square"]),
        (DEVICE + 9 * STEP, "carried on", ["smaller batch. ", "nvidia-smi"]),
        (
            frames(1, "distributed_c10d.py", "barrier") + f"[rank1]: {DEVICE}[rank3]: {DEVICE}",
            "ranks 1, 3.\n  - It happened in a collective",
            ["nvidia-smi", "set_device"],
        ),
        (frames(0, "a.py", "save_checkpoint") + f"[rank0]: {allocator()}", "while saving", ["checkpoint"]),
        (
            frames(0, "a.py", "forward") + frames(1, "a.py", "save") + f"[rank0]: {allocator()}",
            "on rank 0.",
            ["smaller batch. "],
        ),
    ],
)
def test_it_gives_only_the_advice_that_fits(explain, log, fact, remedies):
    facts, advice = explain(log)[1].split("What the log shows:")[1].split("What to try:")
    assert fact in facts
    assert [remedy for remedy in REMEDIES if remedy in advice] == remedies


def test_an_error_over_several_lines_is_found_at_any_place_in_a_long_log(explain):
    error = (
        "ncclUnhandledCudaError: Call to CUDA function failed.\nLast error:\nCuda failure 'out of memory'\n"
    )
    for before in (4093, 4094, 4095, 4096):
        assert f"line {before + 3} (rule collective)" in explain("loss 0.1\n" * before + error + "end\n")[1]


@pytest.mark.parametrize("content", ["", "all is well\n", bytes(range(256))])
def test_a_log_with_no_error(explain, content):
    status, report = explain(content)
    assert (status, report.startswith("No out-of-memory error found")) == (0, True)


def test_an_error_that_was_survived_is_not_blamed(explain, caplog):
    adaptive_batch_size(start=2)(lambda size: bytearray(2**60 * (size - 1)))()
    assert "ran out of memory" in caplog.text
    assert explain(caplog.text)[1].startswith("No out-of-memory error found")


def test_bad_files_get_a_short_message(explain, tmp_path, capsys):
    status, report = explain(gzip.compress(LOG.encode())[:-20])
    assert (status, "damaged gzip file" in report) == (1, True)
    assert main(["explain-oom", str(tmp_path / "absent.log")]) == 1
    assert "absent.log" in capsys.readouterr().err


def test_a_real_traceback_through_a_pipe():
    crash = subprocess.run([sys.executable, "-c", "bytearray(2**60)"], capture_output=True, timeout=60)
    command = [sys.executable, "-m", "rank0util", "explain-oom"]
    report = subprocess.run(command, input=crash.stderr, capture_output=True, timeout=60, check=True).stdout
    assert report.startswith(b"Host memory (RAM) ran out.\n  standard input, line ")
