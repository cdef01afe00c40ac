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
        b"\xff" + LOG.encode(),
    ],
    ids=["plain", "crlf", "gzip", "utf-16", "not utf-8"],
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
