"""One process, without what macOS or Windows lacks. Neither system itself is tested."""

import sys

from tests.launch import run_commands

SCRIPT = """
import mmap, os, signal, sys, time
from pathlib import Path

import numpy as np


def hide_proc(event, arguments):
    if event in ("open", "os.listdir") and str(arguments[0]).startswith(("/proc", "/sys", "/dev/fd")):
        raise FileNotFoundError(arguments[0])


import psutil  # It has a module of its own for each system.

memory = psutil.virtual_memory()
psutil.virtual_memory = lambda: memory
sys.addaudithook(hide_proc)
for name in "fork register_at_fork sched_getaffinity geteuid getuid O_NONBLOCK pread".split():
    delattr(os, name)
for name in "SIGURG SIGKILL SIGALRM pthread_kill".split():
    delattr(signal, name)
del mmap.MAP_PRIVATE
sys.modules.update(fcntl=None, resource=None, pwd=None)

from rank0util import BatchExecutor, depends_on, on_rank0, on_shards
from rank0util.base import files
from rank0util.observe import journal

journal.LIBRARY, files._MEMFD_CREATE = Path("not built"), {}


@on_rank0
def scan(path):
    depends_on(path)
    return np.full(1 << 18, len(path.read_text())), os.urandom(8)


@on_rank0(timeout=0.1)
def endless():
    while True:
        time.sleep(0.01)


def double(items):
    if len(items) > 2:
        raise MemoryError
    return [2 * item for item in items]


Path("data").write_text("abc")
first, second = scan(Path("data")), scan(Path("data"))
assert first[0][-1] == 3 and first[1] == second[1]
assert on_shards()(lambda shard: shard + 1)([1, 2]) == [2, 3]
assert sum(BatchExecutor().map(double, list(range(5))), []) == [0, 2, 4, 6, 8]
try:
    endless()
except TimeoutError:
    print("all as expected")
"""


def test_a_cached_call_and_the_executor_need_nothing_of_linux(tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    (finished,) = run_commands([([sys.executable, "script.py"], {})], cwd=tmp_path)
    assert "all as expected" in finished.output
