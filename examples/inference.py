"""Inference in batches that fit, on a GPU if there is one: python examples/inference.py"""

import torch

from rank0util import BatchExecutor

device = "cuda:0" if torch.cuda.is_available() else "cpu"
torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Linear(16, 512), torch.nn.SiLU(), torch.nn.Linear(512, 1))
model = model.to(device).eval()


@torch.no_grad()
def predict(features: torch.Tensor) -> torch.Tensor:
    # Results move to the host, so that they do not fill the device as they pile up.
    return model(features.to(device))[:, 0].cpu()


def energies(structures: list[torch.Tensor]) -> list[float]:
    per_atom = predict(torch.cat(structures))
    return [float(part.sum()) for part in per_atom.split([len(atoms) for atoms in structures])]


# Rows of one size: `run` slices the input and joins the outputs.
rows = torch.randn(50_000, 16)
predictions = BatchExecutor(device=device).run(predict, rows)
torch.testing.assert_close(predictions[-100:], predict(rows[-100:]))
print(f"{len(predictions):,} rows, mean prediction {predictions.mean():.4f}")

# Structures of many sizes, read once from a stream: `map` budgets each batch in atoms.
stream = (torch.randn(int(atoms), 16) for atoms in torch.randint(2, 200, (500,)))
batches = list(BatchExecutor(8192, device=device).map(energies, stream, cost=len))
print(f"{sum(map(len, batches))} structures in {len(batches)} batches on {device}")
