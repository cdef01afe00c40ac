import pytest

from rank0util import CoordinationError, world
from rank0util.ranks import JOB_VARIABLES, World
from rank0util.ranks.identity import is_multi_rank
from rank0util.ranks.store import find_store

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
