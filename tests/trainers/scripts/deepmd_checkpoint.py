"""ANSWER CHECKPOINT: the statistics in a checkpoint."""

import json
import sys
from pathlib import Path

import torch

state = torch.load(sys.argv[2], weights_only=True)["model"]
answer = {
    "sel": state["_extra_state"]["model_params"]["descriptor"]["sel"],
    "min_nbor_dist": float(state.get("model.Default.min_nbor_dist", 0)),
    "bias": state["model.Default.atomic_model.out_bias"].ravel().tolist(),
    "steps": state["_extra_state"]["train_infos"]["step"],
    "finite": all(value.isfinite().all() for value in state.values() if torch.is_tensor(value)),
    **{name: value.ravel().tolist() for name, value in state.items() if name.endswith((".mean", ".stddev"))},
}
Path(sys.argv[1]).write_text(json.dumps(answer))
