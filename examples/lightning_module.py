"""A Lightning module that normalises its input with statistics computed once for all ranks.

pip install lightning
python examples/lightning_module.py
"""

import lightning
import torch
from torch.utils.data import DataLoader, TensorDataset

from rank0util import on_rank0


def load_data(samples: int) -> tuple[torch.Tensor, torch.Tensor]:
    """A stand-in for your dataset."""
    inputs = 50 + 10 * torch.randn(samples, 4, generator=torch.Generator().manual_seed(0))
    return inputs, (inputs.sum(dim=1, keepdim=True) - 200) / 20


@on_rank0
def normalisation(samples: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Reads the whole dataset. A DataLoader from the trainer would show it only one rank's shard."""
    inputs, _ = load_data(samples)
    return inputs.mean(dim=0), inputs.std(dim=0)


class Regressor(lightning.LightningModule):
    def __init__(self, samples: int) -> None:
        super().__init__()
        self.samples = samples
        self.linear = torch.nn.Linear(4, 1)
        self.register_buffer("mean", torch.zeros(4))
        self.register_buffer("std", torch.ones(4))

    def setup(self, stage: str) -> None:
        # Lightning calls `setup` on every rank. It calls `prepare_data` on only some.
        self.mean, self.std = normalisation(self.samples)
        print(f"rank {self.global_rank} normalises with mean {self.mean[0]:.4f}")

    def train_dataloader(self) -> DataLoader:
        return DataLoader(TensorDataset(*load_data(self.samples)), batch_size=32)

    def training_step(self, batch: list[torch.Tensor]) -> torch.Tensor:
        inputs, targets = batch
        return torch.nn.functional.mse_loss(self.linear((inputs - self.mean) / self.std), targets)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), lr=0.1)


if __name__ == "__main__":
    trainer = lightning.Trainer(accelerator="cpu", devices=2, strategy="ddp", max_epochs=2, barebones=True)
    trainer.fit(Regressor(samples=512))
