"""A machine has one cgroup version, so both are also read from copies of the kernel's file layout."""

import os
import subprocess
import sys

import pytest

from rank0util.base import limits

MIB = 2**20
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")


@pytest.fixture
def kernel(tmp_path, monkeypatch):
    def lay_out(files):
        defaults = {"proc/meminfo": f"MemTotal: 99999999 kB\nMemAvailable: {8192 * 1024} kB\n"}
        for name, text in (defaults | files).items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(str(text).replace("TOP", str(tmp_path)))

    monkeypatch.setattr(limits, "_PROC", tmp_path / "proc")
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(64)), raising=False)
    return lay_out


def output_of(code):
    command = [sys.executable, "-c", f"import os, resource; from rank0util.base import limits\n{code}"]
    return int(subprocess.run(command, capture_output=True, check=True, timeout=60).stdout)


def test_version_2_takes_the_tightest_ancestor_and_ignores_page_cache(kernel):
    kernel(
        {
            "proc/self/cgroup": "0::/job/step\n",
            "proc/self/mountinfo": "30 20 0:26 / TOP/c\\040g rw shared:4 - cgroup2 cgroup2 rw,nsdelegate\n",
            "c g/job/memory.max": 1000 * MIB,
            "c g/job/memory.current": 900 * MIB,
            "c g/job/memory.stat": f"anon 1\nactive_file {100 * MIB}\ninactive_file {200 * MIB}\n",
            "c g/job/cpu.max": "250000 100000\n",
            "c g/job/step/memory.max": "max\n",
            "c g/job/step/memory.current": 10 * MIB,
            "c g/job/step/memory.events": "low 0\noom 5\noom_kill 3\n",
            "c g/job/step/cpu.max": "max 100000\n",
        }
    )
    assert (limits.memory_headroom(), limits.usable_cpus(), limits.oom_kill_count()) == (400 * MIB, 3, 3)
    kernel({"c g/job/step/memory.high": 60 * MIB})
    assert limits.memory_headroom() == 50 * MIB
    kernel({"c g/job/step/memory.high": 5 * MIB})
    assert limits.memory_headroom() == 0


def test_version_1_in_a_container_that_hides_the_limiting_ancestor(kernel):
    kernel(
        {
            "proc/self/cgroup": "4:memory:/docker/a\n2:cpu,cpuacct:/docker/a\n1:cpuset:/\n0::/\n",
            "proc/self/mountinfo": "1 0 0:1 / TOP/cpuset rw - cgroup cgroup rw,cpuset\n"
            "2 0 0:2 /docker/a TOP/cpu rw - cgroup cgroup rw,cpu,cpuacct\n"
            "3 0 0:3 /docker/a TOP/memory rw - cgroup cgroup rw,memory\n"
            "4 0 0:4 / TOP/unified rw - cgroup2 cgroup2 rw\n",
            "cpu/cpu.cfs_quota_us": 50000,
            "cpu/cpu.cfs_period_us": 100000,
            "memory/memory.limit_in_bytes": 2**63 - 4096,
            "memory/memory.usage_in_bytes": 300 * MIB,
            "memory/memory.stat": f"hierarchical_memory_limit {512 * MIB}\ntotal_inactive_file {MIB}\n",
            "memory/memory.oom_control": "oom_kill_disable 0\nunder_oom 0\noom_kill 2\n",
        }
    )
    assert (limits.memory_headroom(), limits.usable_cpus(), limits.oom_kill_count()) == (213 * MIB, 1, 2)
    kernel({"cpu/cpu.cfs_quota_us": -1})
    assert limits.usable_cpus() == 64


def test_without_cgroups_the_machine_is_the_limit(kernel):
    kernel({})
    assert (limits.memory_headroom(), limits.usable_cpus(), limits.oom_kill_count()) == (8192 * MIB, 64, None)
    kernel({"proc/vmstat": "pgfault 9\noom_kill 7\n"})
    assert limits.oom_kill_count() == 7


def test_without_proc_psutil_gives_the_available_memory(kernel):
    assert limits.memory_headroom() > 0


@linux_only
def test_affinity_limits_the_cpus():
    pin = "os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])"
    assert output_of(f"{pin}; print(limits.usable_cpus())") == 1


@linux_only
@pytest.mark.parametrize(("kind", "figure"), [("RLIMIT_AS", "VmSize"), ("RLIMIT_DATA", "VmData")])
def test_an_rlimit_limits_the_headroom(kind, figure):
    limit = f"resource.setrlimit(resource.{kind}, (limits.process_memory()['{figure}'] + {64 * MIB},) * 2)"
    assert 56 * MIB < output_of(f"{limit}; print(limits.memory_headroom())") <= 66 * MIB
