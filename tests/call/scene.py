"""What the ranks of one test share: a folder for signals, and ways to start a group and record a call.

Every worker and isolated child of these tests imports this, so torch is imported only where it is used.
"""

import contextlib
import os
import time
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path

import psutil

from rank0util.base.context import unobserved
from tests.launch import rank_environments, wait_for

# torch 2.4 can deadlock in destroy_process_group if Gloo's thread holds the last reference to a tensor.
_totals = []


def scene(name):
    with unobserved():
        return Path(os.environ["SCENE"], name)


def mark(name):
    with scene(name).open("a") as file:
        file.write(f"{os.getpid()}\n")


def marks(name):
    with unobserved():  # The ranks' signals are no input of the work.
        return [int(line) for line in scene(name).read_text().split()] if scene(name).exists() else []


def wait_for_marks(name, count=1):
    wait_for(lambda: len(marks(name)) >= count)
    return marks(name)


def start_group(how, seconds=120):
    """`how` is "none", "tcp" (rank 0 hosts the store) or "file" (the store outlives every rank)."""
    import torch.distributed as dist

    if how != "none":
        dist.init_process_group(
            "gloo",
            init_method="env://" if how == "tcp" else scene("store").as_uri(),
            rank=int(os.environ["RANK"]),
            world_size=int(os.environ["WORLD_SIZE"]),
            timeout=timedelta(seconds=seconds),
        )


def on_nodes(nodes, folder=None):
    """Rank i is on node `nodes[i]`. With a `folder`, each node has a cache of its own in it."""
    return [
        {**own, "GROUP_RANK": node, **({"RANK0UTIL_CACHE_DIR": folder / node} if folder else {})}
        for own, node in zip(rank_environments(len(nodes)), nodes, strict=True)
    ]


def line_up(name="line"):
    """A barrier that uses no part of torch."""
    mark(name)
    wait_for_marks(name, int(os.environ["WORLD_SIZE"]))


def group_works():
    import torch
    import torch.distributed as dist

    if not dist.is_initialized():
        start_group("tcp")
    _totals.append(total := torch.ones(1))
    dist.all_reduce(total)
    dist.barrier()
    return total.item() == dist.get_world_size()


@dataclass(frozen=True)
class Raised:
    kinds: tuple[str, ...]
    message: str
    at: float

    @property
    def kind(self):
        return self.kinds[0]


def attempt(function, *args, **kwargs):
    """The value, or what was raised."""
    try:
        return function(*args, **kwargs)
    except BaseException as error:
        return Raised(tuple(kind.__name__ for kind in type(error).__mro__), str(error), time.time())


def is_running(pid):
    with contextlib.suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    return False


def files_in(directory):
    return sorted(path.name for path in directory.iterdir() if path.is_file())


def entries_in(directory):
    return sorted(directory.glob("*.r0"))
