"""The statistics steps of real packages. Usage: package_jobs.py PACKAGE first|second, in an empty folder.

Each function below returns what writes its data, and what runs its step through a given decorator.
"""

import json
import multiprocessing
import os
import sys
from pathlib import Path

import numpy as np
import torch

from rank0util import on_rank0


def mace():
    import ase.io
    from mace import data, modules, tools

    def write(scale):
        frames = [ase.Atoms("H4", np.eye(4, 3) * (scale + n / 9), info={"REF_energy": n}) for n in range(4)]
        ase.io.write("train.xyz", frames)

    def step(decorate):
        keys = data.KeySpecification.from_defaults()
        table = tools.AtomicNumberTable([1])
        graphs = [
            data.AtomicData.from_config(config, table, cutoff=2.5)
            for config in data.load_from_xyz("train.xyz", keys)[1]
        ]
        loader = tools.torch_geometric.dataloader.DataLoader(graphs, batch_size=2, shuffle=True)
        return decorate(modules.compute_avg_num_neighbors)(loader)

    return write, step


def pyg():
    from torch_geometric.data import Data, InMemoryDataset
    from torch_geometric.loader import DataLoader
    from torch_geometric.nn import PNAConv

    def write(scale):
        stars = [torch.tensor([range(n * scale), [0] * n * scale]) for n in range(1, 5)]
        InMemoryDataset.save([Data(edge_index=edges, num_nodes=9) for edges in stars], "graphs.pt")

    def step(decorate):
        dataset = InMemoryDataset()
        dataset.load("graphs.pt")
        if os.environ.get("RANK") is None:
            dataset[0]  # This fills a cache inside it.
        return decorate(PNAConv.get_degree_histogram)(DataLoader(dataset, batch_size=2)).tolist()

    return write, step


def neuraloperator():
    from neuralop.data.datasets.pt_dataset import PTDataset

    def write(scale):
        fields = scale * torch.arange(64.0).reshape(4, 4, 4)
        os.makedirs("darcy", exist_ok=True)
        torch.save({"x": fields, "y": fields}, "darcy/darcy_train_4.pt")

    def normalizer(samples):
        dataset = PTDataset("darcy", "darcy", samples, [], 2, [], train_resolution=4, test_resolutions=[])
        return dataset.data_processor.out_normalizer

    return write, lambda decorate: decorate(normalizer)(4).mean.item()


def anemoi():
    import zarr
    from anemoi.datasets import open_dataset
    from anemoi.datasets.usage import store as opening

    # Its usage reports have a process pool, for which a forked rank would wait at exit.
    opening.collect_analytics = lambda *args, **kwargs: None

    def write(scale):
        store = zarr.open_group("era5.zarr", mode="w")
        store["data"] = scale * np.arange(24.0).reshape(4, 2, 1, 3)
        store["dates"] = np.datetime64("2020-01-01T00:00:00") + np.arange(4) * np.timedelta64(6, "h")
        store["latitudes"] = store["longitudes"] = np.arange(3.0)
        for name in ("mean", "stdev", "minimum", "maximum"):
            store[name] = np.array([1.0, scale])
        store.attrs.update(variables=["t", "z"], frequency="6h", resolution="o96", field_shape=[3])

    def statistics(dataset):
        return dataset.statistics["mean"].tolist(), float(np.diff(dataset[:], axis=0).mean())

    return write, lambda decorate: decorate(statistics)(open_dataset("era5.zarr", select=["z"]))


def hugging_face(streaming=False):
    import datasets

    def write(scale):
        Path("train.jsonl").write_text(
            "".join(json.dumps({"text": "a" * n * scale}) + "\n" for n in range(5))
        )

    def lengths(dataset):
        return [row["length"] for row in dataset.map(lambda row: {"length": len(row["text"])})]

    def step(decorate):
        dataset = datasets.load_dataset("json", data_files="train.jsonl", split="train", streaming=streaming)
        return decorate(lengths)(dataset)

    return write, step


def hugging_face_streaming():
    return hugging_face(streaming=True)


def lightning_under_hydra():
    import hydra
    import lightning

    def write(scale):
        np.save("water.npy", scale * np.arange(8.0, dtype="f4"))
        Path("config.yaml").write_text(
            "lr: 0.1\ndata: {name: water, stem: '${hydra:runtime.cwd}/${.name}'}\n"
        )

    def step(decorate):
        class Data(lightning.LightningDataModule):
            def __init__(self, stem, lr):
                super().__init__()
                self.save_hyperparameters()

            @decorate
            def statistics(self):
                return float(np.load(f"{self.hparams.stem}.npy").mean())

            def setup(self, stage):
                self.mean = self.statistics()

            def train_dataloader(self):
                return torch.utils.data.DataLoader(torch.ones(2, 1))

        class Model(lightning.LightningModule):
            def __init__(self):
                super().__init__()
                self.net = torch.nn.Linear(1, 1)

            def training_step(self, batch, index):
                return self.net(batch).sum()

            def configure_optimizers(self):
                return torch.optim.SGD(self.parameters(), 0.1)

        found = []

        @hydra.main(config_path=os.getcwd(), config_name="config", version_base=None)
        def train(cfg):
            data = Data(cfg.data.stem, cfg.lr)
            ranks = {"devices": 2, "strategy": "ddp"} if "RANK" in os.environ else {}
            quiet = {"logger": False, "enable_progress_bar": False, "enable_checkpointing": False}
            lightning.Trainer(max_steps=1, accelerator="cpu", **ranks, **quiet).fit(Model(), datamodule=data)
            found.append(data.mean)

        # Every run has another learning rate, and another working directory.
        sys.argv[1:] = [f"lr=0.{os.getpid()}", "hydra.job.chdir=true", f"hydra.run.dir=runs/{os.getpid()}"]
        train()
        return found[0]

    return write, step


def in_new_processes(step, decorate, ranks):
    """Each rank's value."""

    def run(rank):
        if ranks > 1:
            os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(ranks))
        torch.manual_seed(0)
        results.put(step(decorate))

    context = multiprocessing.get_context("fork")
    results = context.SimpleQueue()
    processes = [context.Process(target=run, args=(rank,)) for rank in range(ranks)]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    assert not any(process.exitcode for process in processes)
    return [results.get() for _ in processes]


def main(package, run):
    write, step = globals()[package]()
    results = {}
    if run == "second":
        results["again"] = in_new_processes(step, on_rank0, 1)
    write(1 if run == "first" else 2)
    results["plain"] = in_new_processes(step, lambda function: function, 1)
    results["ranks"] = in_new_processes(step, on_rank0, 2)
    Path(f"{run}.json").write_text(json.dumps(results))


if __name__ == "__main__":
    main(*sys.argv[1:])
