"""A one-node Slurm cluster of the test's own, on loopback."""

import contextlib
import os
import shlex
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from tests.integration.reports import JOB, address, check_job, program, require_root
from tests.launch import free_port, run_commands, wait_for

CONFIGURATION = """
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort={controller_port}
SlurmdPort={node_port}
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
SlurmUser=root
AuthType=auth/munge
CredType=cred/munge
AuthInfo=socket={folder}/munge.socket
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
JobAcctGatherType=jobacct_gather/none
MpiDefault=none
MailProg=/bin/true
ReturnToService=2
SchedulerParameters=batch_sched_delay=0,sched_interval=1
SlurmdParameters=config_overrides
NodeName={host} NodeAddr=127.0.0.1 CPUs=4
PartitionName=test Nodes={host} Default=YES State=UP
"""


@contextlib.contextmanager
def daemon(command, env, log):
    with log.open("ab") as output:
        process = subprocess.Popen(command, env=env, stdin=subprocess.DEVNULL, stdout=output, stderr=output)
    try:
        yield process
    finally:
        process.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(20)
        process.kill()
        process.wait()


@pytest.fixture(scope="module")
def cluster():
    """The environment in which Slurm's commands find it."""
    require_root()
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        folder.chmod(0o755)
        (folder / "munge.key").touch(0o600)
        (folder / "munge.key").write_bytes(os.urandom(128))
        ports = {"controller_port": free_port(), "node_port": free_port()}
        host = socket.gethostname().partition(".")[0]
        (folder / "slurm.conf").write_text(CONFIGURATION.format(host=host, folder=folder, **ports))
        own = {"SLURM_CONF": str(folder / "slurm.conf")}
        env, log = {**os.environ, **own}, folder / "daemons.log"

        files = [f"--{kind}-file={folder}/munge.{kind}" for kind in ("key", "pid", "seed")]
        munged = [program("munged"), "--foreground", f"--socket={folder}/munge.socket", *files]
        daemons = [stack.enter_context(daemon(munged, env, log))]

        def running():
            assert all(process.poll() is None for process in daemons), log.read_text()
            return True

        def idle():
            state = subprocess.run([program("sinfo"), "-ho", "%T"], env=env, capture_output=True, timeout=60)
            return state.stdout.strip() == b"idle"

        wait_for(lambda: running() and (folder / "munge.socket").exists())
        daemons += [
            stack.enter_context(daemon([program(n), "-D"], env, log)) for n in ("slurmctld", "slurmd")
        ]
        wait_for(lambda: running() and idle(), deadline=60)
        yield own


def test_srun_without_an_address_shares_through_the_cache(cluster, tmp_path):
    run_commands([([program("srun"), "-n", 3, sys.executable, JOB, tmp_path, "without_a_group"], cluster)])
    check_job(tmp_path, 3, source="Slurm", meets_early=False)


def test_srun_with_an_address(cluster, tmp_path):
    command = [program("srun"), "-n", 2, sys.executable, JOB, tmp_path, "with_torch"]
    run_commands([(command, cluster)], env=address())
    check_job(tmp_path, 2, source="Slurm", heads=[0, 0])


def test_a_batch_script_without_srun_is_one_process(cluster, tmp_path):
    script = tmp_path / "job.sh"
    command = shlex.join(map(str, [sys.executable, JOB, tmp_path, "without_a_group"]))
    script.write_text(f'#!/bin/sh\nexport WORLD_SIZE="$SLURM_NTASKS"\n{command}\n')
    run_commands([([program("sbatch"), "--wait", "-n", 4, script], cluster)], env=address(), cwd=tmp_path)
    check_job(tmp_path, 1, source="single process")


LOSES_A_RANK = """
import os, sys, time
from rank0util import CoordinationError, on_rank0

task, victim, delay = int(os.environ["SLURM_PROCID"]), int(sys.argv[1]), float(sys.argv[2])
if task == victim:
    time.sleep(delay)
    os._exit(0)
try:
    on_rank0(lambda: 1)()
except CoordinationError as error:
    print(f"task {task}: {error}")
"""


@pytest.mark.parametrize(("victim", "delay", "shell"), [(0, 0, False), (1, 5, False), (1, 0, True)])
def test_a_task_that_ends_before_the_first_call_is_noticed(cluster, tmp_path, victim, delay, shell):
    (tmp_path / "job.py").write_text(LOSES_A_RANK)
    words = [*["sh", "-c", '"$@"; true', "sh"] * shell, sys.executable, "job.py", victim, delay]
    (job,) = run_commands([([program("srun"), "-n", 2, *words], cluster)], env=address(), cwd=tmp_path)
    assert f"task {1 - victim}: <lambda>: rank {victim} died" in job.output


STARTS_ITS_OWN_RANKS = """
import os, subprocess, sys, time
from rank0util import on_rank0

if "RANK" in os.environ:
    time.sleep(5 * int(os.environ["RANK"]))
    print("got", on_rank0(lambda: 7)())
elif os.environ["SLURM_PROCID"] == "0":
    environments = [{**os.environ, "RANK": rank, "WORLD_SIZE": "2"} for rank in "01"]
    ranks = [subprocess.Popen([sys.executable, __file__], env=own) for own in environments]
    sys.exit(any([rank.wait() for rank in ranks]))
"""


def test_a_task_that_is_no_rank_may_end(cluster, tmp_path):
    (tmp_path / "job.py").write_text(STARTS_ITS_OWN_RANKS)
    command = [program("srun"), "-n", 2, sys.executable, "job.py"]
    (job,) = run_commands([(command, cluster)], env=address(), cwd=tmp_path)
    assert job.output.count("got 7") == 2
