"""ANSWER MODEL...: the statistics in models that MACE saved."""

import json
import sys
from pathlib import Path

import mace  # noqa: F401 (lets e3nn load its constants)
import torch


def figures(path):
    model = torch.load(path, weights_only=False)
    return {
        "atomic_numbers": model.atomic_numbers.tolist(),
        "atomic_energies": model.atomic_energies_fn.atomic_energies.ravel().tolist(),
        "avg_num_neighbors": float(model.interactions[0].avg_num_neighbors),
        "mean": model.scale_shift.shift.tolist(),
        "std": model.scale_shift.scale.tolist(),
        "r_max": model.r_max.item(),
    }


if __name__ == "__main__":
    Path(sys.argv[1]).write_text(json.dumps([figures(path) for path in sys.argv[2:]]))
