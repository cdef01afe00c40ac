"""ANSWER STEPS: a digest of each graph that mace_run_train would train and validate on."""

import hashlib

import torch
from forked import answer_each
from mace import tools
from mace.cli import run_train

import rank0util.integrations.mace


class Found(Exception):
    pass


def digest(graph):
    fields = [
        (name, value.dtype, value.shape, (value + 0).tolist()) if torch.is_tensor(value) else (name, value)
        for name, value in vars(graph).items()
    ]
    return hashlib.sha256(repr((type(graph), fields)).encode()).hexdigest()


def outcome(side, arguments):
    def train(train_loader, valid_loaders, **rest):
        raise Found(*train_loader.dataset.datasets, *(loader.dataset for loader in valid_loaders.values()))

    tools.train = train
    try:
        run_train.main() if side == "stock" else rank0util.integrations.mace.main()
    except Found as found:
        graphs = [[digest(dataset[index]) for index in range(len(dataset))] for dataset in found.args]
        return {"graphs": graphs, "kinds": sorted({type(dataset).__name__ for dataset in found.args})}


answer_each(outcome)
