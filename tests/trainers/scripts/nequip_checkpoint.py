"""ANSWER CHECKPOINT: the settings that a checkpoint's model was built with, and the steps it has taken."""

import json
import sys
from pathlib import Path

import torch

checkpoint = torch.load(sys.argv[2], weights_only=False)
model = checkpoint["hyper_parameters"]["info_dict"]["training_module"]["model"]
finite = all(value.isfinite().all() for value in checkpoint["state_dict"].values() if torch.is_tensor(value))
Path(sys.argv[1]).write_text(
    json.dumps({"model": model, "steps": checkpoint["global_step"], "finite": finite})
)
