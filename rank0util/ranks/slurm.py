"""Which of this node's Slurm tasks have ended, even if they never made a call.

Other launchers end a job when one of its ranks dies, but `srun` does not. A node's tasks are the children of
one `slurmstepd`, which forks them all before it lets any start. So a task that is missing has ended.
"""

import functools
import os

from rank0util.base.context import unobserved
from rank0util.ranks.identity import world
from rank0util.ranks.launchers import integer
from rank0util.ranks.presence import is_running


def ended_tasks() -> set[int]:
    """Empty unless the tasks are known to be the ranks. NODE_RANK shows ranks that Lightning started."""
    own = world()
    as_task = integer("SLURM_PROCID"), integer("SLURM_STEP_NUM_TASKS")
    if (own.rank, own.size) != as_task or "NODE_RANK" in os.environ:
        return set()
    return {task for task, pid in _tasks(os.getpid()).items() if pid is None or not is_running(pid)}


@functools.lru_cache(maxsize=1)
def _tasks(pid: int) -> dict[int, int | None]:
    """The process of each task. Empty if any cannot be told, as from inside a container."""
    import psutil

    try:
        with unobserved():
            task = psutil.Process(int(os.environ["SLURM_TASK_PID"]))
            # A task with several children may have started ranks of its own.
            is_ours = task.pid == pid or [child.pid for child in task.children()] == [pid]
            if not is_ours or not (step := task.parent()) or not step.name().startswith("slurmstepd"):
                return {}
            living = [child for child in step.children() if is_running(child.pid)]
            pids = {int(child.environ()["SLURM_PROCID"]): child.pid for child in living}
        return {number: pids.get(number) for number in map(int, os.environ["SLURM_GTIDS"].split(","))}
    except (psutil.Error, OSError, KeyError, ValueError):
        return {}
