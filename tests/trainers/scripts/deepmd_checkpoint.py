"""ANSWER CHECKPOINT: the statistics in a checkpoint."""

import json
import sys
from pathlib import Path

import torch

state = torch.load(sys.argv[2], weights_only=True)["model"]
answer = {
    "sel": state["_extra_state"]["model_params"]["descriptor"]["sel"],
    "min_nbor_dist": state["model.Default.min_nbor_dist"].item(),
    "bias": state["model.Default.atomic_model.out_bias"].ravel().tolist(),
    "steps": state["_extra_state"]["train_infos"]["step"] + 1,
}
Path(sys.argv[1]).write_text(json.dumps(answer))
