"""Which rank this process is, which node it runs on, and whether it is a rank at all."""

import contextlib
import functools
import os
import sys
import threading
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from rank0util.errors import CoordinationError


@dataclass(frozen=True)
class World:
    """This process's place in its job. `source` says where that was learned."""

    rank: int
    size: int
    local_rank: int
    source: str


class Launcher(NamedTuple):
    """The environment variables through which a launcher tells a process its place."""

    name: str
    rank: str
    size: str
    local_rank: str


# Innermost first: under `srun torchrun`, Slurm's variables describe the agents. SLURM_NTASKS and a lone
# WORLD_SIZE are left out because a batch script that runs one process has them too.
LAUNCHERS = (
    Launcher("environment", "RANK", "WORLD_SIZE", "LOCAL_RANK"),
    Launcher("Open MPI", "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK"),
    Launcher("PMI", "PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID"),
    Launcher("Slurm", "SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID"),
)
_NODE_VARIABLES = ("GROUP_RANK", "NODE_RANK", "CROSS_RANK", "SLURM_NODEID")
RANK_VARIABLES = (
    *(variable for launcher in LAUNCHERS for variable in launcher[1:]),
    "LOCAL_WORLD_SIZE",
    "MASTER_ADDR",
    "MASTER_PORT",
    "TORCHELASTIC_RUN_ID",
    "TORCHELASTIC_USE_AGENT_STORE",
)
_INSIDE_CALL = "RANK0UTIL_INSIDE_CALL"

_open_calls: list[tuple[int, bool]] = []  # Each one's thread, and whether other ranks take part.
_forked_with: dict[str, str] | None = None
_forked_from_group: int | None = None


def world() -> World:
    """This process's rank, the number of ranks, and its rank on its node. Never imports torch."""
    if default_group() is None:
        return launched_world()
    distributed = sys.modules["torch.distributed"]
    rank = distributed.get_rank()
    return World(rank, distributed.get_world_size(), _local_rank(rank), "torch.distributed")


def launched_world() -> World:
    """What the environment alone says."""
    for launcher in LAUNCHERS:
        rank, size = _integer(launcher.rank), _integer(launcher.size)
        if rank is None or size is None:
            continue
        if rank >= size:
            raise CoordinationError(
                f"{launcher.rank}={rank} does not fit {launcher.size}={size}: ranks count from 0. "
                "Correct the variables, or unset them to run as one process."
            )
        return World(rank, size, _local_rank(rank), launcher.name)
    return World(0, 1, 0, "single process")


def is_multi_rank() -> bool:
    """Whether the job has other ranks. Lightning's own children have a LOCAL_RANK but no RANK."""
    return world().size > 1 or ((_integer("WORLD_SIZE") or 1) > 1 and _integer("LOCAL_RANK") is not None)


def default_group() -> object | None:
    """The initialised default process group. There is none while torch has not been imported."""
    distributed = sys.modules.get("torch.distributed")
    if distributed is None or not hasattr(distributed, "is_initialized") or not distributed.is_initialized():
        return None
    group: object = distributed.group.WORLD
    return group


@functools.cache
def machine() -> str:
    """Equal for processes that can reach each other on loopback."""
    import platform

    boot = ""
    with contextlib.suppress(OSError):
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    return f"{platform.node()}/{boot}/{_namespace('net')}"


def node() -> str:
    """Equal for processes on one machine that their launcher also counts as one node."""
    index = next((os.environ[name] for name in _NODE_VARIABLES if os.environ.get(name)), "0")
    return f"{machine()}/{index}"


def process_table() -> str:
    """Equal for processes to which a process id means the same."""
    return f"{machine()}/{_namespace('pid')}"


@contextlib.contextmanager
def inside_call(*, joint: bool) -> Iterator[None]:
    """Mark this process, its threads and any process that it starts as busy with a decorated call."""
    call, pid = (threading.get_ident(), joint), str(os.getpid())
    _open_calls.append(call)
    os.environ.setdefault(_INSIDE_CALL, pid)
    try:
        yield
    finally:
        _open_calls.remove(call)
        if not _open_calls and os.environ.get(_INSIDE_CALL) == pid:
            os.environ.pop(_INSIDE_CALL, None)


def acts_alone() -> bool:
    """True where the other ranks are not making the same call: inside a call, or in a rank's child."""
    if _nested():
        return True
    data = sys.modules.get("torch.utils.data")
    if hasattr(data, "get_worker_info") and data and data.get_worker_info() is not None:
        return True
    group = default_group()
    if group is not None:
        return id(group) == _forked_from_group
    return _inherited_rank()


def _nested() -> bool:
    """Any thread may be working for an open call, except that the main thread does not work for another."""
    if os.environ.get(_INSIDE_CALL) not in (None, str(os.getpid())):
        return True
    main = threading.current_thread() is threading.main_thread()
    return any(joint or not main or thread == threading.get_ident() for thread, joint in list(_open_calls))


def _inherited_rank() -> bool:
    """True in a worker process that has kept the very rank that its parent was launched with."""
    own = launched_world()
    if own.size == 1:
        return False
    multiprocessing = sys.modules.get("multiprocessing")
    # A spawned worker runs the top level of its parent's script before it knows that it has a parent.
    if multiprocessing and getattr(multiprocessing.current_process(), "_inheriting", False):
        return True
    parent = multiprocessing.parent_process() if multiprocessing else None
    if parent is None and _forked_with is None:
        return False
    import psutil

    try:
        at_start = _forked_with or psutil.Process().environ()
        parents = psutil.Process(parent.pid if parent else os.getppid()).environ()
    except psutil.Error:
        return False
    return all(at_start.get(name) == os.environ.get(name) for name in RANK_VARIABLES) and any(
        (_integer(launcher.rank, parents), _integer(launcher.size, parents)) == (own.rank, own.size)
        for launcher in LAUNCHERS
    )


def _local_rank(rank: int) -> int:
    """From any launcher that agrees on the rank. Where none says, the job is taken to have one node."""
    agreeing = [launcher.local_rank for launcher in LAUNCHERS if _integer(launcher.rank) == rank]
    return next((n for n in map(_integer, ["LOCAL_RANK", *agreeing]) if n is not None), rank)


def _integer(variable: str, environment: Mapping[str, str] = os.environ) -> int | None:
    """None also for -1, which some launchers write for "not distributed"."""
    text = environment.get(variable, "").strip()
    return int(text) if text.isdecimal() else None


def _namespace(kind: str) -> int:
    try:
        return os.stat(f"/proc/self/ns/{kind}").st_ino
    except OSError:
        return 0


def _note_fork() -> None:
    global _forked_with, _forked_from_group
    machine.cache_clear()
    group = default_group()
    _forked_with, _forked_from_group = dict(os.environ), None if group is None else id(group)


os.register_at_fork(after_in_child=_note_fork)
