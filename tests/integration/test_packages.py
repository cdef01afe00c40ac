"""The statistics step of real packages hits in a new process, misses after an edit, and is right on ranks.

And the executor splits a batch of MACE's.
"""

import json
from pathlib import Path

import pytest

from tests.launch import ROOT, free_port, run_commands

PYTHON = ROOT / ".venv-packages" / "bin" / "python"
PACKAGES = ["mace", "pyg", "neuraloperator", "anemoi", "hugging_face", "hugging_face_streaming"]


@pytest.mark.parametrize("package", [*PACKAGES, "lightning_under_hydra"])
def test_a_real_statistics_step(package, tmp_path):
    logs = []
    for seed, run in enumerate(["first", "second"]):
        environment = {
            "MASTER_ADDR": "127.0.0.1",
            "MASTER_PORT": str(free_port()),
            "PYTHONHASHSEED": str(seed),
            "RANK0UTIL_LOG": "info",
            "HF_HOME": str(tmp_path / "hf"),
            "HF_HUB_OFFLINE": "1",
        }
        command = [PYTHON, Path(__file__).with_name("package_jobs.py"), package, run]
        logs.append(run_commands([(command, environment)], cwd=tmp_path, deadline=140)[0].output)
    first, second = (json.loads((tmp_path / f"{run}.json").read_text()) for run in ("first", "second"))
    assert first["ranks"] == 2 * first["plain"] and second["again"] == first["plain"]
    assert second["ranks"] == 2 * second["plain"] != first["ranks"]
    assert [(log.count("cache miss"), log.count("cache hit")) for log in logs] == [(1, 0), (1, 1)], logs
    assert not any("not cached" in log for log in logs), logs


@pytest.mark.parametrize(
    "package", ["scikit_learn", "neuraloperator", "chemprop", "chgnet", "schnetpack", "lightning"]
)
def test_a_real_method_leaves_the_state_of_the_undecorated_run_on_two_ranks(package, tmp_path):
    environment = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), "RANK0UTIL_LOG": "info"}
    command = [PYTHON, Path(__file__).with_name("effect_jobs.py"), package]
    log = run_commands([(command, environment)], cwd=tmp_path, deadline=140)[0].output
    once = 2 if package == "schnetpack" else 1  # With it imported, two handlers print each line.
    assert (log.count("cache miss"), log.count("cache hit"), "not cached" in log) == (once, once, False), log


MACE_STEP = """
import torch, ase.build, numpy as np
from mace import data, modules, tools
from e3nn import o3
from rank0util import BatchExecutor

torch.set_default_dtype(torch.float64)
table, block = tools.AtomicNumberTable([1, 6, 8]), modules.RealAgnosticResidualInteractionBlock
configs = [data.config_from_atoms(ase.build.molecule(name)) for name in ("H2O", "CH4", "H", "C6H6", "CO")]
graphs = [data.AtomicData.from_config(config, table, 3.0) for config in configs]
batch = next(iter(tools.torch_geometric.dataloader.DataLoader(graphs, batch_size=5)))
model = modules.MACE(
    r_max=3.0, num_bessel=4, num_polynomial_cutoff=5, max_ell=1, interaction_cls=block,
    interaction_cls_first=block, num_interactions=2, num_elements=3, hidden_irreps=o3.Irreps("4x0e"),
    MLP_irreps=o3.Irreps("4x0e"), atomic_energies=np.ones(3), avg_num_neighbors=3, atomic_numbers=table.zs,
    correlation=2, gate=torch.nn.functional.silu,
)

def predict(part):
    output = model(part.to_dict(), training=True)
    return output["energy"], output["forces"]

def loss(model, part):
    if part.num_graphs > 2:
        raise torch.OutOfMemoryError("CUDA out of memory")
    return predict(part)[1].square().mean()

torch.testing.assert_close(BatchExecutor(size=2).run(predict, batch.clone()), predict(batch.clone()))
predict(batch.clone())[1].square().mean().backward()
plain = [parameter.grad for parameter in model.parameters()]
model.zero_grad()
BatchExecutor().accumulate(model, loss, batch, weight=lambda part: len(part.positions))
torch.testing.assert_close([parameter.grad for parameter in model.parameters()], plain)
print("equal")
"""


def test_the_executor_splits_maces_own_batches(tmp_path):
    (finished,) = run_commands([([PYTHON, "-c", MACE_STEP], {})], cwd=tmp_path, deadline=140)
    assert finished.output.splitlines()[-1] == "equal"
