"""How many CPUs and how much memory this process may really use.

A batch job sees the whole node's cores and memory, but is held to its cgroup, to each ancestor of that
cgroup, and to its rlimits. A limit that cannot be read counts as absent.
"""

import math
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

_PROC = Path("/proc")


@dataclass(frozen=True)
class _MemoryFiles:
    """What one version of the cgroup interface calls its memory figures."""

    limits: tuple[str, ...]
    usage: str
    page_cache: tuple[str, ...]
    events: str


_MEMORY_FILES = {
    "cgroup": _MemoryFiles(
        limits=("memory.limit_in_bytes",),
        usage="memory.usage_in_bytes",
        page_cache=("total_active_file", "total_inactive_file"),
        events="memory.oom_control",
    ),
    # Above memory.high a process is not killed but throttled, which looks like a hang.
    "cgroup2": _MemoryFiles(
        limits=("memory.max", "memory.high"),
        usage="memory.current",
        page_cache=("active_file", "inactive_file"),
        events="memory.events",
    ),
}


def usable_cpus() -> int:
    """The CPUs in this process's affinity mask, or its cgroup's quota rounded up if that is less."""
    counts = [len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1]
    for _, folder in _cgroups("cpu"):
        words = _words(folder / "cpu.max") or (
            _words(folder / "cpu.cfs_quota_us") + _words(folder / "cpu.cfs_period_us")
        )
        if len(words) == 2 and all(word.isdigit() and int(word) > 0 for word in words):
            counts.append(math.ceil(int(words[0]) / int(words[1])))
    return min(counts)


def memory_headroom() -> int:
    """Bytes that this process can still allocate and touch before it is killed or refused, without swap."""
    return max(0, min([_available_memory(), *_cgroup_headrooms(), *_rlimit_headrooms()]))


def oom_kill_count() -> int | None:
    """How many processes the kernel has killed for memory in this process's cgroup, else on this machine.

    Read it before and after a child dies of SIGKILL: a rise says that memory was the likely cause. None where
    the kernel keeps no count.
    """
    for version, folder in _cgroups("memory"):
        count = _table(folder / _MEMORY_FILES[version].events).get("oom_kill")
        if count is not None:
            return count
    return _table(_PROC / "vmstat").get("oom_kill")


def process_memory() -> dict[str, int]:
    """The kernel's figures for this process in bytes: VmRSS, VmHWM, VmSize and so on. Empty without /proc."""
    return {name: kib * 1024 for name, kib in _table(_PROC / "self/status").items() if name.startswith("Vm")}


def _available_memory() -> int:
    kib = _table(_PROC / "meminfo").get("MemAvailable")
    if kib is not None:
        return kib * 1024
    import psutil

    return psutil.virtual_memory().available


def _cgroup_headrooms() -> Iterator[int]:
    for version, folder in _cgroups("memory"):
        files = _MEMORY_FILES[version]
        usage = _number(folder / files.usage)
        if usage is None:
            continue
        stat = _table(folder / "memory.stat")
        # The kernel drops cached file pages before it kills, so reading a dataset uses up no head-room.
        held = max(0, usage - sum(stat.get(name, 0) for name in files.page_cache))
        # Version 1 also reports the tightest limit among ancestors that a container hides.
        limits = [stat.get("hierarchical_memory_limit"), *(_number(folder / name) for name in files.limits)]
        yield from (limit - held for limit in limits if limit is not None)


def _rlimit_headrooms() -> Iterator[int]:
    if os.name != "posix":
        return
    import resource

    for kind, figure in ((resource.RLIMIT_AS, "VmSize"), (resource.RLIMIT_DATA, "VmData")):
        soft, _ = resource.getrlimit(kind)
        if soft != resource.RLIM_INFINITY:
            yield soft - process_memory().get(figure, 0)


def _cgroups(controller: str) -> Iterator[tuple[str, Path]]:
    """The version and folder of this process's cgroup for `controller`, then of each visible ancestor."""
    paths = {}
    for line in _read(_PROC / "self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            paths["cgroup" if controllers else "cgroup2"] = PurePosixPath(path)
    if not paths:
        return
    version = "cgroup" if "cgroup" in paths else "cgroup2"
    for root, mount_point in _mounts(version, controller):
        # A container mounts only its own part of the tree, which `root` names.
        if paths[version].is_relative_to(root):
            below = paths[version].relative_to(root)
            yield from ((version, mount_point / part) for part in (below, *below.parents))
            return


def _mounts(version: str, controller: str) -> Iterator[tuple[str, Path]]:
    for line in _read(_PROC / "self/mountinfo").splitlines():
        place, _, filesystem = line.partition(" - ")
        if filesystem.startswith(f"{version} ") and (
            version == "cgroup2" or controller in filesystem.split()[-1].split(",")
        ):
            root, mount_point = (_unescape(field) for field in place.split()[3:5])
            yield root, Path(mount_point)


def _unescape(field: str) -> str:
    return re.sub(r"\\([0-7]{3})", lambda code: chr(int(code[1], 8)), field)


def _table(path: Path) -> dict[str, int]:
    """The lines of a file that start with a name and a number."""
    return {name: int(value) for name, value in re.findall(r"(?m)^(\w+):?[ \t]+(\d+)", _read(path))}


def _number(path: Path) -> int | None:
    text = _read(path).strip()
    return int(text) if text.isdigit() else None


def _words(path: Path) -> list[str]:
    return _read(path).split()


def _read(path: Path) -> str:
    try:
        return os.fsdecode(path.read_bytes())
    except OSError:
        return ""
