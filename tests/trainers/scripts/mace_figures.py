"""ANSWER STEPS: the figures that mace_run_train builds its model from, and its first batch."""

from forked import answer_each
from mace.cli import run_train
from mace.tools import model_script_utils

import rank0util.integrations.mace


class Found(Exception):
    pass


def outcome(side, arguments):
    stock_configure, loaders = run_train.configure_model, []

    def configure(args, loader, *rest):
        loaders.append(loader)
        return stock_configure(args, loader, *rest)

    def build(args, config, *rest):
        figures = {"mean": args.mean, "std": args.std, "first_batch": next(iter(loaders[0])).energy}
        figures |= {name: config[name] for name in ("avg_num_neighbors", "atomic_energies", "atomic_numbers")}
        raise Found(figures)

    run_train.configure_model, model_script_utils._build_model = configure, build
    try:
        run_train.main() if side == "stock" else rank0util.integrations.mace.main()
    except Found as found:
        return {"figures": found.args[0]}


answer_each(outcome)
