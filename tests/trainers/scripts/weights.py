"""ANSWER CHECKPOINT KEY: every floating-point tensor under that key of a checkpoint."""

import importlib.util
import json
import sys
from pathlib import Path

import torch

if importlib.util.find_spec("metatomic"):
    import metatomic.torch  # noqa: F401 (its classes are in metatrain's checkpoints)

state = torch.load(sys.argv[2], weights_only=False)[sys.argv[3]]
weights = {
    name: value.flatten().tolist()
    for name, value in state.items()
    if isinstance(value, torch.Tensor) and value.is_floating_point()
}
Path(sys.argv[1]).write_text(json.dumps(weights))
