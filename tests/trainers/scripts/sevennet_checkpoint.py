"""ANSWER CHECKPOINT: the statistics in a checkpoint's configuration."""

import json
import sys
from pathlib import Path

import torch

checkpoint = torch.load(sys.argv[2], weights_only=False)
assert all(value.isfinite().all() for value in checkpoint["model_state_dict"].values())
keys = ["chemical_species", "cutoff", "conv_denominator", "shift", "scale"]
Path(sys.argv[1]).write_text(json.dumps({key: checkpoint["config"][key] for key in keys}))
