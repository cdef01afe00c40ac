"""Real packages' own methods that change their object. Usage: effect_jobs.py PACKAGE, in an empty folder.

Each function below names the method to wrap, and returns a job that takes a learning rate and gives the
state.
"""

import logging
import os
import sys

import numpy as np
import torch

from rank0util import on_rank0
from tests.integration.package_jobs import in_new_processes


def scikit_learn():
    from sklearn.decomposition import PCA
    from sklearn.linear_model import Ridge
    from sklearn.pipeline import Pipeline, make_pipeline
    from sklearn.preprocessing import StandardScaler

    def job(lr):
        x, scaler = np.random.default_rng(0).random((20, 3)), StandardScaler()
        pipeline = make_pipeline(scaler, PCA(2), Ridge())
        same = pipeline.fit(x, x.sum(1)) is pipeline
        return same, scaler.mean_.tolist(), pipeline.predict(x).tolist()

    return Pipeline, "fit", job


def neuraloperator():
    from neuralop.data.transforms.normalizers import UnitGaussianNormalizer

    def job(lr):
        x = torch.arange(32.0).reshape(2, 1, 4, 4)
        (normalizer := UnitGaussianNormalizer(dim=[0, 2, 3])).fit(x)
        return normalizer.n_elements, normalizer.transform(x).tolist()

    return UnitGaussianNormalizer, "fit", job


def chemprop():
    from chemprop import data
    from chemprop.data.datasets import _MolGraphDatasetMixin

    def job(lr):
        targets = {"CCO": 700.0, "CCN": 1500.0, "c1ccccc1": 2100.0}
        dataset = data.MoleculeDataset(
            [data.MoleculeDatapoint.from_smi(*each[:1], np.array(each[1:])) for each in targets.items()]
        )
        scaler = dataset.normalize_targets()
        return scaler.scale_.tolist(), [dataset[index].y.tolist() for index in range(3)]

    return _MolGraphDatasetMixin, "normalize_targets", job


def chgnet():
    from chgnet.model.composition_model import AtomRef
    from pymatgen.core import Lattice, Structure

    def job(lr):
        pairs = ["Li", "O"], ["Li", "Li"], ["Fe", "O"]
        structures = [Structure(Lattice.cubic(3), pair, [[0, 0, 0], [0.5, 0.5, 0.5]]) for pair in pairs]
        optimizer = torch.optim.SGD((model := AtomRef()).parameters(), lr)
        model.fit(structures, [-4.0, -2.0, -7.0])
        held = optimizer.param_groups[0]["params"][0]
        return model.fitted, held is model.fc.weight, held.tolist()

    return AtomRef, "fit", job


def schnetpack():
    import typing

    import torch.utils.data.dataloader

    # SchNetPack 2.0 imports this name, which only an older torch has.
    torch.utils.data.dataloader.T_co = typing.TypeVar("T_co")
    from ase import Atoms
    from schnetpack.data import ASEAtomsData, AtomsDataModule

    if not os.path.exists("a.db"):
        database = ASEAtomsData.create("a.db", "Ang", {"energy": "eV"})
        frames = [Atoms("H2", [[0, 0, 0], [0, 0, 1 + n / 9]]) for n in range(8)]
        database.add_systems([{"energy": np.array([n**2.0])} for n in range(8)], frames)
        np.savez("split.npz", train_idx=range(6), val_idx=[6], test_idx=[7])

    def job(lr):
        module = AtomsDataModule("a.db", batch_size=2, num_train=6, num_val=1, num_test=1, num_workers=0)
        module.setup()
        stats = module.get_stats("energy", True, False)
        return [each.tolist() for each in stats], list(module._stats)

    return AtomsDataModule, "get_stats", job


def lightning():
    import lightning
    from torch.utils.data import DataLoader, TensorDataset, random_split

    class Data(lightning.LightningDataModule):
        def __init__(self, path, lr):
            super().__init__()
            self.save_hyperparameters()

        def setup(self, stage):
            x = torch.from_numpy(np.load(self.hparams.path))
            self.mean = x.mean()
            self.train, self.val = random_split(TensorDataset(x - self.mean), [6, 2])

        def train_dataloader(self):
            return DataLoader(self.train, 2)

    class Model(lightning.LightningModule):
        def __init__(self, lr):
            super().__init__()
            self.net, self.lr = torch.nn.Linear(1, 1), lr

        def training_step(self, batch, index):
            return self.net(batch[0]).sum()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), self.lr)

    def job(lr):
        ranks = {"devices": 2, "strategy": "ddp"} if "RANK" in os.environ else {}
        trainer = lightning.Trainer(max_steps=1, accelerator="cpu", barebones=True, **ranks)
        trainer.fit(Model(lr), datamodule=(data := Data("x.npy", lr)))
        return (
            data.mean.item(),
            data.train.indices,
            data.train.dataset is data.val.dataset,
            data.hparams.lr == lr,
        )

    np.save("x.npy", np.arange(8, dtype="f4")[:, None])
    return Data, "setup", job


def main(package):
    cls, name, job = globals()[package]()

    def seeded(lr):
        torch.manual_seed(0), np.random.seed(0)
        return job(lr), np.random.rand(), package == "lightning" or torch.rand(1).item()

    (plain,) = in_new_processes(seeded, 0.1, 1)
    setattr(cls, name, on_rank0(getattr(cls, name)))
    logging.getLogger("rank0util").addHandler(logging.StreamHandler())
    for lr in 0.1, 0.2:
        assert (found := in_new_processes(seeded, lr, 2)) == [plain, plain], (found, plain)


if __name__ == "__main__":
    main(sys.argv[1])
