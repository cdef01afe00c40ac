"""The launchers that we know, and what their environment variables say about this process."""

import os
import re
from collections.abc import Mapping
from typing import NamedTuple


class Launcher(NamedTuple):
    """A launcher's environment variables. Where a field lists several, the first that is set counts."""

    name: str
    rank: str
    size: str
    local_rank: str
    local_size: str = ""
    node: str = ""
    """The index of this node."""
    nodes: str = ""
    """The number of nodes, if the launcher gives no `local_size`."""
    others: str = ""
    """Libraries take these too as a sign that they run in a job."""

    def ranks_on_node(self) -> int | None:
        text = next(filter(None, map(os.environ.get, self.local_size.split())), "")
        # Slurm lists every node's count, and writes 2,2,2,1 as "2(x3),1".
        runs = re.findall(r"(\d+)(?:\(x(\d+)\))?", text)
        if counts := [int(count) for count, times in runs for _ in range(int(times or 1))]:
            return counts[min(integer(self.node) or 0, len(counts) - 1)]
        size, nodes = integer(self.size), integer(self.nodes)
        return -(-size // nodes) if size and nodes else None


# Innermost first: under `srun torchrun`, Slurm's variables describe the agents. SLURM_NTASKS and a lone
# WORLD_SIZE say nothing, because a batch script that runs one process has them too.
LAUNCHERS = (
    Launcher(
        "environment",
        rank="RANK",
        size="WORLD_SIZE",
        local_rank="LOCAL_RANK",
        local_size="LOCAL_WORLD_SIZE LOCAL_SIZE",
        node="GROUP_RANK NODE_RANK CROSS_RANK",
        nodes="GROUP_WORLD_SIZE CROSS_SIZE",
        others="MASTER_ADDR MASTER_PORT ROLE_RANK ROLE_WORLD_SIZE "
        "TORCHELASTIC_RUN_ID TORCHELASTIC_USE_AGENT_STORE",
    ),
    Launcher(
        "Open MPI",
        rank="OMPI_COMM_WORLD_RANK",
        size="OMPI_COMM_WORLD_SIZE",
        local_rank="OMPI_COMM_WORLD_LOCAL_RANK",
        local_size="OMPI_COMM_WORLD_LOCAL_SIZE",
    ),
    Launcher(
        "PMI",
        rank="PMI_RANK",
        size="PMI_SIZE",
        local_rank="MPI_LOCALRANKID PMI_LOCAL_RANK",
        local_size="MPI_LOCALNRANKS PMI_LOCAL_SIZE",
    ),
    Launcher(
        "MVAPICH",
        rank="MV2_COMM_WORLD_RANK",
        size="MV2_COMM_WORLD_SIZE",
        local_rank="MV2_COMM_WORLD_LOCAL_RANK",
        local_size="MV2_COMM_WORLD_LOCAL_SIZE",
    ),
    Launcher(
        "Flux",
        rank="FLUX_TASK_RANK",
        size="FLUX_JOB_SIZE",
        local_rank="FLUX_TASK_LOCAL_ID",
        nodes="FLUX_JOB_NNODES",
    ),
    Launcher(
        "Slurm",
        rank="SLURM_PROCID",
        size="SLURM_STEP_NUM_TASKS",
        local_rank="SLURM_LOCALID",
        local_size="SLURM_STEP_TASKS_PER_NODE SLURM_NTASKS_PER_NODE",
        node="SLURM_NODEID",
        nodes="SLURM_STEP_NUM_NODES",
        others="SLURM_NTASKS",
    ),
    # PALS has no variable of its own for the size. Flux and Slurm imitate it on a Cray, so it comes last.
    Launcher(
        "Cray PALS",
        rank="PALS_RANKID",
        size="PMI_SIZE WORLD_SIZE",
        local_rank="PALS_LOCAL_RANKID",
        local_size="PALS_LOCAL_SIZE",
        node="PALS_NODEID",
    ),
)
JOB_VARIABLES = frozenset(name for launcher in LAUNCHERS for names in launcher[1:] for name in names.split())


def integer(variables: str, environment: Mapping[str, str] = os.environ) -> int | None:
    """The first of `variables` that holds a count. Some launchers write -1 for "not distributed"."""
    texts = (environment.get(name, "").strip() for name in variables.split())
    return next((int(text) for text in texts if text.isdecimal()), None)
