"""Normalise a weather-like dataset with channel statistics that are computed once.

    python examples/channel_stats.py
    torchrun --nproc-per-node 2 examples/channel_stats.py

Rank 0 streams the whole dataset through a DataLoader, every rank gets the result, and the next run finds it
in the cache.
"""

import tempfile
from pathlib import Path

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset

from rank0util import by_content, on_rank0, world
from rank0util.arrays import Moments, array_stats

CHANNELS = {"temperature": (288.0, 15.0), "pressure": (101325.0, 10.0), "wind": (0.0, 5.0)}
LATITUDES = np.linspace(-87.0, 87.0, 30)


class Snapshots(Dataset):
    """One [channel, latitude, longitude] field a file."""

    def __init__(self, folder: Path):
        self.files = sorted(folder.glob("*.npy"))

    def __len__(self):
        return len(self.files)

    def __getitem__(self, index):
        return torch.from_numpy(np.load(self.files[index]))


# The result depends on what the files hold, and neither on where they are nor on how they are batched.
@on_rank0(key={"folder": by_content, "batch_size": None})
def channel_stats(folder: Path, batch_size: int = 16) -> Moments:
    loader = DataLoader(Snapshots(folder), batch_size=batch_size)  # All of it: no DistributedSampler.
    area = np.cos(np.radians(LATITUDES))[:, None]
    return array_stats(loader, axis=1, weights=area)


def write_snapshots(folder: Path) -> None:
    random = np.random.default_rng(0)
    for index in range(64):
        field = [random.normal(mean, std, (len(LATITUDES), 60)) for mean, std in CHANNELS.values()]
        np.save(folder / f"{index:03}.npy", np.array(field, dtype=np.float32))


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        write_snapshots(folder)
        stats = channel_stats(folder)
        sample = Snapshots(folder)[world().rank].numpy()

    normalised = (sample - stats.mean[:, None, None]) / stats.std[:, None, None]
    if world().rank == 0:
        for channel, mean, std in zip(CHANNELS, stats.mean, stats.std, strict=True):
            print(f"{channel:12} mean {mean:10.2f}  std {std:6.2f}")
        print(f"a normalised sample has mean {normalised.mean():.2f} and std {normalised.std():.2f}")


if __name__ == "__main__":
    main()
