"""Run a script under a real memory limit: a child of this process's own cgroup, or RLIMIT_AS."""

import os
import subprocess
import sys
import textwrap
import uuid
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest

from rank0util.base import limits

MIB = 2**20

_PRELUDE = """
import json, os, resource
from pathlib import Path
from rank0util.base.limits import process_memory
MIB = 2**20

def limit_address_space(more):
    resource.setrlimit(resource.RLIMIT_AS, (process_memory()["VmSize"] + more, resource.RLIM_INFINITY))

def join_cgroup():
    "Only what is allocated from here on is charged, so call this after the imports."
    Path(os.environ["TEST_CGROUP"], "cgroup.procs").write_text(str(os.getpid()))
"""


def run_script(code, *, cgroup=None, **environment):
    if sys.platform != "linux":
        pytest.skip("needs Linux")
    environment = os.environ | {"TEST_CGROUP": str(cgroup), "OMP_NUM_THREADS": "1"} | environment
    command = [sys.executable, "-c", _PRELUDE + textwrap.dedent(code)]
    root = Path(__file__).parents[1]
    return subprocess.run(command, capture_output=True, text=True, timeout=240, env=environment, cwd=root)


@contextmanager
def child_cgroup(size):
    """A new memory cgroup of `size` bytes and no swap. Skips the test where none can be made."""
    version, parent = next(limits._cgroups("memory"), (None, None))
    if parent is None:
        pytest.skip("no memory cgroup is mounted")
    limit, swap, no_swap = {
        "cgroup": ("memory.limit_in_bytes", "memory.memsw.limit_in_bytes", size),
        "cgroup2": ("memory.max", "memory.swap.max", 0),
    }[version]
    folder = parent / f"rank0util-test-{uuid.uuid4().hex}"
    try:
        try:
            folder.mkdir()
            with open(folder / limit, "r+") as file:
                file.write(str(size))
        except OSError as error:
            pytest.skip(f"cannot make a child memory cgroup: {error}")
        with suppress(OSError):
            (folder / swap).write_text(str(no_swap))
        yield folder
    finally:
        with suppress(OSError):
            folder.rmdir()
