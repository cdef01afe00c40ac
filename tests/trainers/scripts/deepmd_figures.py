"""ANSWER STEPS: the state of the model that `dp --pt train` saves, and how often it sampled the data."""

import json
from pathlib import Path

import deepmd.main
import deepmd.pt.entrypoints.main
import torch
from forked import answer_each

import rank0util.integrations.deepmd


def outcome(side, arguments):
    # Other runs keep this process's random state, since with an LMDB DeePMD-kit does not seed torch.
    if "seed" not in json.loads(Path("input.json").read_text())["training"]:
        torch.seed()
    assert not (deepmd.main.main if side == "stock" else rank0util.integrations.deepmd.main)(arguments)
    state = torch.load("model.ckpt.pt", weights_only=True)["model"]
    settings = state.pop("_extra_state")["model_params"]
    tensors = {name: value.ravel().tolist() for name, value in state.items() if torch.is_tensor(value)}
    return {
        "figures": {
            **tensors,
            "observed_types": [
                each.get("info") for each in settings.get("model_dict", {"": settings}).values()
            ],
        }
    }


answer_each(outcome)
