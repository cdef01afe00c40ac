"""Which rank this process is, which node it runs on, and whether it is a rank at all."""

import contextlib
import functools
import os
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from rank0util.base import context
from rank0util.base.errors import CoordinationError
from rank0util.ranks.launchers import JOB_VARIABLES, LAUNCHERS, Launcher, integer

_MOST_RANKS_ASSUMED_ON_A_NODE = 16

_forked_with: dict[str, str] | None = None
_forked_from_group: int | None = None


@dataclass(frozen=True)
class World:
    """This process's place in its job. `source` says where that was learned."""

    rank: int
    size: int
    local_rank: int
    source: str


def world() -> World:
    """This process's rank, the number of ranks, and its rank on its node. Never imports torch."""
    if default_group() is None:
        return launched_world()
    distributed = sys.modules["torch.distributed"]
    rank = distributed.get_rank()
    return World(rank, distributed.get_world_size(), _local_rank(rank), "torch.distributed")


def launched_world() -> World:
    """The world as the environment alone describes it."""
    for launcher in LAUNCHERS:
        rank, size = integer(launcher.rank), integer(launcher.size)
        if rank is None or size is None:
            continue
        if _started_by_a_rank(launcher, rank, size):
            break
        if rank >= size:
            raise CoordinationError(
                f"{launcher.rank}={rank} does not fit {launcher.size.split()[-1]}={size}: "
                "ranks count from 0. Correct the variables, or unset them to run as one process."
            )
        return World(rank, size, _local_rank(rank), launcher.name)
    return World(0, 1, 0, "single process")


def is_multi_rank() -> bool:
    """Whether the job has other ranks, even if this process does not know its own rank."""
    return _job_size() > 1


def ranks_on_node() -> int:
    """How many of the job's ranks share this node. Where no launcher says, all do, up to 16."""
    size = _job_size()
    # A launcher that counts another size is an outer one, whose tasks started the ranks.
    counts = (launcher.ranks_on_node() for launcher in LAUNCHERS if integer(launcher.size) in (None, size))
    return next(filter(None, counts), min(size, _MOST_RANKS_ASSUMED_ON_A_NODE))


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
    return f"{machine()}/{integer(' '.join(launcher.node for launcher in LAUNCHERS)) or 0}"


def process_table() -> str:
    """Equal for processes to which a process id means the same."""
    return f"{machine()}/{_namespace('pid')}"


def acts_alone() -> bool:
    """True where the other ranks are not making the same call: inside a call, or in a rank's worker."""
    group = default_group()
    # A process that has made a group is a rank, whichever variables it has inherited.
    has_own_group = group is not None and id(group) != _forked_from_group
    if context.is_nested(None if has_own_group else rank_variables()):
        return True
    data = sys.modules.get("torch.utils.data")
    if hasattr(data, "get_worker_info") and data and data.get_worker_info() is not None:
        return True
    return _is_worker_of_a_rank() if group is None else not has_own_group


def rank_variables() -> str:
    """Equal for a process and a child that it has not given another rank."""
    return str([integer("LOCAL_RANK") or 0, *(integer(launcher.rank) for launcher in LAUNCHERS)])


def _job_size() -> int:
    """Lightning's processes have a LOCAL_RANK and a WORLD_SIZE, but no rank until their group exists."""
    own = world()
    unknown = own.source == "single process" and integer("LOCAL_RANK") is not None
    return (integer("WORLD_SIZE") or 1) if unknown else own.size


def _started_by_a_rank(launcher: Launcher, rank: int, size: int) -> bool:
    """Whether `rank` is inherited from a parent that started ranks of its own, as Lightning does.

    Lightning sets LOCAL_RANK, NODE_RANK and WORLD_SIZE for its children, and passes all else on unchanged.
    """
    local_rank, node_index = integer("LOCAL_RANK"), integer("NODE_RANK")
    if local_rank is None or node_index is None:
        return False
    if local_rank > rank or (integer("WORLD_SIZE") or 0) > size:
        return True
    # Each earlier node has at least one rank, so a true rank is never below this sum.
    if rank >= local_rank + node_index:
        return False
    parents = _environment_at_start(os.getppid())
    return integer(launcher.rank, parents) == rank and not integer("LOCAL_RANK", parents)


def _is_worker_of_a_rank() -> bool:
    """True in a multiprocessing worker that has kept the very rank that its parent was launched with."""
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
    at_start = _forked_with or _environment_at_start(os.getpid())
    parents = _environment_at_start(parent.pid if parent else os.getppid())
    return all(at_start.get(name) == os.environ.get(name) for name in JOB_VARIABLES) and any(
        (integer(launcher.rank, parents), integer(launcher.size, parents)) == (own.rank, own.size)
        for launcher in LAUNCHERS
    )


def _environment_at_start(pid: int) -> Mapping[str, str]:
    import psutil

    try:
        return psutil.Process(pid).environ()
    except psutil.Error:
        return {}


def _local_rank(rank: int) -> int:
    """From any launcher that agrees on the rank. Where none says, the job is taken to have one node."""
    agreeing = [launcher.local_rank for launcher in LAUNCHERS if integer(launcher.rank) == rank]
    local_rank = integer(" ".join(["LOCAL_RANK", *agreeing]))
    return rank if local_rank is None else local_rank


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


context.after_fork(_note_fork)
