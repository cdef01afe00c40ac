"""ANSWER STEPS: the model settings that nequip-train resolves from its config."""

import sys

from forked import answer_each
from nequip.scripts import train

import rank0util.integrations.nequip


class Found(BaseException):
    pass


def outcome(side, arguments):
    sys.path.insert(0, "")
    stock = train.instantiate

    def instantiate(config, **options):
        if "info_dict" in options:
            raise Found(config["model"])
        return stock(config, **options)

    train.instantiate = instantiate
    try:
        train.main() if side == "stock" else rank0util.integrations.nequip.main()
    except Found as found:
        return {"figures": found.args[0]}


answer_each(outcome)
