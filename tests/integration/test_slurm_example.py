"""The pair of batch scripts in examples/slurm, submitted as their header says."""

import os
import sys

from tests.integration.reports import address, program
from tests.integration.test_slurm import cluster  # noqa: F401
from tests.launch import ROOT, run_commands


def test_the_training_job_finds_what_the_precompute_job_left(cluster, tmp_path):  # noqa: F811
    path = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])
    env = {**cluster, **address(), "PATH": path, "PET_LOCAL_ADDR": "127.0.0.1"}

    def run(*words):
        return run_commands([(words, env)], cwd=ROOT)[0].output.strip()

    def submit(name, *flags):
        script, log = f"examples/slurm/{name}.sbatch", tmp_path / f"{name}.log"
        return run(program("sbatch"), "--parsable", "--output", log, *flags, script, tmp_path / "data")

    run(sys.executable, "examples/make_dataset.py", tmp_path / "data")
    submit("train", "--wait", f"--dependency=afterok:{submit('precompute')}")
    assert "dataset_stats  stored" in (tmp_path / "precompute.log").read_text()
    assert (tmp_path / "train.log").read_text().count("statistics found in the cache") == 2
