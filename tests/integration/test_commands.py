"""`launch` and `precompute` with Lightning and torchrun."""

import re
import sys

from tests.launch import free_port, run_commands, torchrun

SCRIPT = """
import os, sys, torch
import {package} as lightning

class Scaler:
    def fit(self, data):
        print("fitting", flush=True)
        self.mean = data.mean().item()

class Net(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Sequential(torch.nn.Linear(1, 1), torch.nn.BatchNorm1d(1))
    def setup(self, stage):
        (scaler := Scaler()).fit(torch.arange(5.0))
        print(f"mean {{scaler.mean}} of {{torch.distributed.get_world_size()}}", flush=True)
    def training_step(self, x):
        return self.layer(x).mean()
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)

if __name__ == "__main__":
    options = dict(accelerator="cpu", devices=2)
    if sys.argv[1:]:
        options = dict(accelerator="gpu", devices=8, num_nodes=2, strategy=sys.argv[1], sync_batchnorm=True)
    trainer = lightning.Trainer(max_epochs=1, barebones=True, **options)
    trainer.fit(Net(), torch.utils.data.DataLoader(torch.ones(8, 1), 2))
    print("trained")
"""
WRAP = ["--wrap", "train:Scaler.fit", "--", "train.py"]


def run(folder, *words, start=(sys.executable,)):
    own = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
    return run_commands([([*start, "-m", "rank0util", *words], own)], cwd=folder, deadline=280)[0].output


def test_the_ranks_that_lightning_starts_are_wrapped(tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT.format(package="lightning"))
    output = run(tmp_path, "launch", *WRAP)
    assert (output.count("fitting"), output.count("mean 2.0 of 2")) == (1, 2), output


def test_precompute_takes_a_gpu_job_and_torchrun_finds_its_result(tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT.format(package="pytorch_lightning"))
    output = run(tmp_path, "precompute", *WRAP, "fsdp")
    assert re.search(r"Scaler.fit +stored", output) and "trained" not in output, output
    output = run(tmp_path, "launch", *WRAP, start=torchrun(2))
    assert (output.count("fitting"), output.count("mean 2.0 of 2")) == (0, 2), output
