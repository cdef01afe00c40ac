"""The launchers that do not come with torch, on one machine."""

import re
import shutil
import sys
from pathlib import Path

import pytest

from tests.integration.reports import JOB, address, check_job, program
from tests.launch import ROOT, free_port, launch, run_commands

BIN = Path(sys.executable).parent


def mpirun(ranks):
    loopback = ["--mca", "oob_tcp_if_include", "lo", "--mca", "btl_tcp_if_include", "lo"]
    return [program("mpirun"), "--allow-run-as-root", "--oversubscribe", *loopback, "-n", ranks]


def test_mpirun_without_an_address_shares_through_the_cache(tmp_path):
    run_commands([([*mpirun(3), sys.executable, JOB, tmp_path, "without_a_group"], {})])
    check_job(tmp_path, 3, source="Open MPI", meets_early=False)


def test_mpirun_with_an_address(tmp_path):
    run_commands([([*mpirun(2), sys.executable, JOB, tmp_path, "with_torch"], address())])
    check_job(tmp_path, 2, source="Open MPI", heads=[0, 0])


def test_accelerate_launch(tmp_path):
    # Accelerate starts several processes itself only in its multi-GPU mode. The script then picks the CPU.
    options = ["--multi_gpu", "--num_processes=2", "--main_process_ip=127.0.0.1"]
    command = [BIN / "accelerate", "launch", *options, f"--main_process_port={free_port()}"]
    run_commands([([*command, JOB, tmp_path, "with_accelerate"], {"HF_HOME": tmp_path / "hf"})])
    check_job(tmp_path, 2, source="environment", heads=[0, 0])


def test_the_deepspeed_launcher(tmp_path):
    options = ["--no_local_rank", "--num_gpus=2", "--master_addr=127.0.0.1", f"--master_port={free_port()}"]
    command = [BIN / "deepspeed", f"--hostfile={tmp_path / 'none'}", *options]
    own = {"DS_ACCELERATOR": "cpu", "TRITON_CACHE_DIR": tmp_path / "triton"}
    run_commands([([*command, JOB, tmp_path, "with_torch"], own)], cwd=tmp_path)
    check_job(tmp_path, 2, source="environment", heads=[0, 0])


def test_lightning_before_and_after_it_launches(tmp_path):
    run_commands([([sys.executable, JOB, tmp_path, "with_lightning"], address())])
    check_job(tmp_path, 2, source="single process", heads=[0, 0])


def test_lightning_on_two_nodes_with_node_rank_set_and_rank_unset(tmp_path):
    command = [sys.executable, JOB, tmp_path, "with_lightning"]
    nodes = [(command, {"NODE_RANK": node}) for node in range(2)]
    run_commands(nodes, env={**address(), "NODES": 2, "WORLD_SIZE": 4}, deadline=280)
    check_job(tmp_path, 4, source="single process", heads=[0, 0, 2, 2])


@pytest.mark.parametrize(
    "inherited",
    [{"RANK": 0}, {"SLURM_PROCID": 0, "SLURM_STEP_NUM_TASKS": 1, "SLURM_JOB_NAME": "bash"}],
    ids=["RANK", "Slurm"],
)
def test_lightnings_children_do_not_claim_their_parents_rank(tmp_path, inherited):
    script = """if True:
        from lightning.fabric import Fabric
        from rank0util import on_rank0, world
        print(on_rank0(join_timeout=5)(lambda: "value")(), world().source)
        Fabric(accelerator="cpu", strategy="ddp", devices=2).launch()
    """
    (tmp_path / "train.py").write_text(script)
    (finished,) = run_commands(
        [([sys.executable, tmp_path / "train.py"], {**address(), "WORLD_SIZE": 1, **inherited})]
    )
    assert finished.output.count("value single process") == 1
    assert finished.output.count("cache hit") == 1


def test_the_lightning_example(tmp_path):
    example = ROOT / "examples" / "lightning_module.py"
    (finished,) = run_commands([([sys.executable, example], address())], cwd=tmp_path)
    means = dict(re.findall(r"rank (\d) normalises with mean (\d+\.\d{4})", finished.output))
    assert means["0"] == means["1"]
    assert 48 < float(means["0"]) < 52
    assert finished.output.count("normalisation: computing") == 1


def test_the_unpacking_example_unpacks_again_only_once_the_disk_is_wiped(tmp_path):
    example, disk = ROOT / "examples" / "unpack_per_node.py", tmp_path / "disk"
    disk.mkdir()

    def unpacks_alone():
        (finished,) = run_commands([([sys.executable, example], {"TMPDIR": disk})])
        assert "sample 7" in finished.output
        return "unpack: computing" in finished.output

    first, second = launch([example], 2, env={"TMPDIR": disk})
    assert ("unpack: computing" in first.output, "unpack: computing" in second.output) == (True, False)
    assert "rank 1 of 2 reads ['sample 1', 'sample 3', 'sample 5', 'sample 7']" in second.output
    assert not unpacks_alone()
    shutil.rmtree(*disk.glob("rank0util-example-*"))
    assert unpacks_alone()


def test_no_collective_of_a_default_group_that_is_not_gloo_is_called(tmp_path):
    launch([JOB, tmp_path, "with_a_backend_that_refuses"], 2)
    check_job(tmp_path, 2, source="environment", heads=[0, 0])
