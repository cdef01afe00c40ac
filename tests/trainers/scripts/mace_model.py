"""ANSWER ARGUMENTS...: run mace_run_train, and report the statistics in the model that it saves."""

import json
import sys
from pathlib import Path

import mace.cli.run_train
import mace.modules
from mace_saved import figures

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

answer.write_text(json.dumps({"figures": figures("model.model"), "passes": passes}))
