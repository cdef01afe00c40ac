"""ANSWER ARGUMENTS...: run mace_run_train, and report the statistics in the model that it saves."""

import json
import sys
from pathlib import Path

import mace.cli.run_train
import mace.modules
import torch

answer = Path(sys.argv.pop(1))
passes = []


def recorded(function):
    def record(*arguments):
        passes.append(function.__name__)
        return function(*arguments)

    return record


mace.modules.compute_avg_num_neighbors = recorded(mace.modules.compute_avg_num_neighbors)
mace.modules.scaling_classes.update({name: recorded(f) for name, f in mace.modules.scaling_classes.items()})
mace.cli.run_train.main()

model = torch.load("model.model", weights_only=False)
figures = {
    "atomic_numbers": model.atomic_numbers.tolist(),
    "atomic_energies": model.atomic_energies_fn.atomic_energies.ravel().tolist(),
    "avg_num_neighbors": float(model.interactions[0].avg_num_neighbors),
    "mean": model.scale_shift.shift.item(),
    "std": model.scale_shift.scale.item(),
    "r_max": model.r_max.item(),
}
answer.write_text(json.dumps({"figures": figures, "passes": passes}))
