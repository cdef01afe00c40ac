import sys

import pytest

from rank0util import CoordinationError, world
from rank0util.ranks import JOB_VARIABLES, World, ranks_on_node
from rank0util.ranks.identity import is_multi_rank
from rank0util.ranks.store import find_store
from tests.launch import run_commands

ALONE = World(0, 1, 0, "single process")
SRUN = "SLURM_PROCID=5 SLURM_STEP_NUM_TASKS=8 SLURM_NTASKS=8 SLURM_LOCALID=1"


@pytest.fixture
def environment(monkeypatch):
    def use(text):
        for name in JOB_VARIABLES:
            monkeypatch.delenv(name, raising=False)
        for assignment in text.split():
            monkeypatch.setenv(*assignment.split("="))

    return use


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ("", ALONE),
        ("RANK=5 WORLD_SIZE=8 LOCAL_RANK=1", World(5, 8, 1, "environment")),
        ("RANK=1 WORLD_SIZE=2", World(1, 2, 1, "environment")),
        (
            "OMPI_COMM_WORLD_RANK=5 OMPI_COMM_WORLD_SIZE=8 OMPI_COMM_WORLD_LOCAL_RANK=1",
            World(5, 8, 1, "Open MPI"),
        ),
        ("PMI_RANK=5 PMI_SIZE=8 MPI_LOCALRANKID=1", World(5, 8, 1, "PMI")),
        ("PMI_RANK=5 PMI_SIZE=8 PALS_RANKID=5 PALS_LOCAL_RANKID=1", World(5, 8, 1, "PMI")),
        ("PALS_RANKID=5 PALS_LOCAL_RANKID=1 WORLD_SIZE=8", World(5, 8, 1, "Cray PALS")),
        ("FLUX_TASK_RANK=5 FLUX_JOB_SIZE=8 FLUX_TASK_LOCAL_ID=1", World(5, 8, 1, "Flux")),
        (
            "MV2_COMM_WORLD_RANK=5 MV2_COMM_WORLD_SIZE=8 MV2_COMM_WORLD_LOCAL_RANK=1",
            World(5, 8, 1, "MVAPICH"),
        ),
        (f"{SRUN} NODE_RANK=1 LOCAL_RANK=1 WORLD_SIZE=8", World(5, 8, 1, "Slurm")),
        ("RANK=5 NODE_RANK=1 LOCAL_RANK=1 WORLD_SIZE=8", World(5, 8, 1, "environment")),
        ("RANK=0 NODE_RANK=0 LOCAL_RANK=1 WORLD_SIZE=8", ALONE),
        ("SLURM_PROCID=1 SLURM_STEP_NUM_TASKS=2 NODE_RANK=1 LOCAL_RANK=1 WORLD_SIZE=8", ALONE),
        (SRUN, World(5, 8, 1, "Slurm")),
        (f"{SRUN} PMI_RANK=5 PMI_SIZE=8", World(5, 8, 1, "PMI")),
        (f"{SRUN} RANK=2 WORLD_SIZE=32 LOCAL_RANK=2", World(2, 32, 2, "environment")),
        ("SLURM_PROCID=0 SLURM_NTASKS=8 SLURM_LOCALID=0", ALONE),
        ("WORLD_SIZE=8", ALONE),
        ("NODE_RANK=1 LOCAL_RANK=1 WORLD_SIZE=8", ALONE),
        ("RANK=-1 WORLD_SIZE=-1", ALONE),
        ("RANK= WORLD_SIZE=", ALONE),
    ],
)
def test_world_reads_each_launcher(environment, variables, expected):
    environment(variables)
    assert world() == expected


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ("", 1),
        ("SLURM_PROCID=0 SLURM_NTASKS=8 SLURM_TASKS_PER_NODE=8", 1),
        (f"{SRUN} SLURM_STEP_TASKS_PER_NODE=8 SLURM_NODEID=0", 8),
        (f"{SRUN} SLURM_STEP_TASKS_PER_NODE=3(x2),2 SLURM_NODEID=1", 3),
        (f"{SRUN} SLURM_STEP_TASKS_PER_NODE=3(x2),2 SLURM_NODEID=2", 2),
        (f"{SRUN} SLURM_STEP_TASKS_PER_NODE=1(x8) RANK=2 WORLD_SIZE=32 LOCAL_WORLD_SIZE=4", 4),
        ("OMPI_COMM_WORLD_RANK=5 OMPI_COMM_WORLD_SIZE=8 OMPI_COMM_WORLD_LOCAL_SIZE=4", 4),
        ("PMI_RANK=5 PMI_SIZE=8 PMI_LOCAL_SIZE=4", 4),
        ("PALS_RANKID=5 PALS_LOCAL_SIZE=12 PALS_NODEID=3", 12),
        ("PMI_RANK=5 PMI_SIZE=7 FLUX_TASK_RANK=5 FLUX_JOB_SIZE=7 FLUX_JOB_NNODES=2", 4),
        (
            f"{SRUN} SLURM_STEP_TASKS_PER_NODE=4(x2) NODE_RANK=0 LOCAL_RANK=1 WORLD_SIZE=16 LOCAL_SIZE=8",
            8,
        ),
        ("RANK=1 WORLD_SIZE=4096", 16),
    ],
)
def test_the_ranks_on_a_node_come_from_the_launcher_that_started_them(environment, variables, expected):
    environment(variables)
    assert ranks_on_node() == expected


def test_a_child_of_lightning_on_a_later_node_does_not_claim_its_parents_rank():
    child = "import rank0util; print(rank0util.world().source)"
    parent = (
        f"import os, subprocess as s; os.environ['LOCAL_RANK'] = '1'; s.run({[sys.executable, '-c', child]})"
    )
    (finished,) = run_commands(
        [([sys.executable, "-c", parent], {"RANK": 1, "NODE_RANK": 1, "WORLD_SIZE": 4})]
    )
    assert finished.output.strip() == "single process"


def test_a_lightning_child_is_multi_rank_and_a_batch_script_has_none(environment):
    environment("LOCAL_RANK=1 WORLD_SIZE=8")
    assert is_multi_rank()
    environment("WORLD_SIZE=8")
    assert not is_multi_rank()


@pytest.mark.parametrize(
    ("variables", "words"),
    [
        ("RANK=2 WORLD_SIZE=2", "RANK=2 does not fit WORLD_SIZE=2"),
        ("RANK=0 WORLD_SIZE=2 MASTER_ADDR=127.0.0.1 MASTER_PORT=http", "is not a port"),
        ("RANK=0 WORLD_SIZE=2 MASTER_ADDR=127.0.0.1 MASTER_PORT=70000", "is not a port"),
    ],
)
def test_impossible_variables_are_refused(environment, variables, words):
    environment(variables)
    with pytest.raises(CoordinationError, match=words):
        find_store(None)
