"""Small input files for DeePMD-kit."""

import json

RELEASES = ["deepmd", "deepmd31", "deepmd30"]
"""The environments of 3.2, 3.1 and 3.0."""
SE_E2_A = {"type": "se_e2_a", "neuron": [2, 4], "axis_neuron": 2}
SE_ATTEN = {"type": "se_atten", "neuron": [2, 4], "axis_neuron": 2, "attn_layer": 0}


def descriptor(kind=SE_E2_A, rcut=4.0, sel="auto"):
    return {**kind, "rcut": rcut, "rcut_smth": 0.5, "sel": sel}


def input_for(systems, described=None, type_map=("O", "H"), **data):
    """`data` adds to `training_data`."""
    model = {"descriptor": described or descriptor(), "fitting_net": {"neuron": [4]}, "data_stat_nbatch": 1}
    return {
        "model": {**model, "type_map": list(type_map)} if type_map else model,
        "learning_rate": {"type": "exp", "start_lr": 1e-3, "stop_lr": 1e-4, "decay_steps": 1},
        "loss": {"type": "ener"},
        "training": {"training_data": {"systems": systems, "batch_size": 1, **data}, "numb_steps": 3},
    }


def multi_task(**tasks):
    models = {name: {**task["model"], "type_map": "types"} for name, task in tasks.items()}
    return {
        "model": {"shared_dict": {"types": ["O", "H"]}, "model_dict": models},
        "learning_rate": next(iter(tasks.values()))["learning_rate"],
        "loss_dict": {name: task["loss"] for name, task in tasks.items()},
        "training": {
            "data_dict": {
                name: {"training_data": task["training"]["training_data"]} for name, task in tasks.items()
            },
            "model_prob": dict.fromkeys(tasks, 1.0),
            "numb_steps": 3,
        },
    }


def saved(config, path):
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps(config))
    return path
