"""WORKLOAD: print the seconds of a process's first miss on "crystals" or "molecules", and then of a list."""

import gc
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
import vesin
import workloads
from measure import require_equal
from peer import each_frame
from torch_geometric.data import Data

from rank0util import on_rank0

COUNT = 5000


def crystal_graphs(frames: list[tuple[Any, ...]]) -> Iterator[Data]:
    """As trainers build them, with the fastest of their neighbor lists."""
    search = vesin.NeighborList(cutoff=4.0, full_list=True, n_threads=1)
    for positions, types, cell, pbc in frames:
        i, j, shifts, vectors = search.compute(positions, cell, pbc, "ijSD")
        fields = {"pos": positions, "cell": cell, "shifts": shifts, "edge_vec": vectors, "y": positions.sum()}
        yield Data(
            z=torch.tensor(types, dtype=torch.long),
            edge_index=torch.tensor(np.stack([i, j]).astype(np.int64)),
            **{name: torch.tensor(value, dtype=torch.float32) for name, value in fields.items()},
        )


def molecule_graphs(positions: np.ndarray) -> Iterator[Data]:
    """As little work as a graph takes: a distance matrix of 21 atoms."""
    for frame in positions:
        points, z = torch.tensor(frame, dtype=torch.float32), torch.ones(21).long()
        edge_index = (torch.cdist(points, points) < 5).fill_diagonal_(False).nonzero().T.contiguous()
        vectors = points[edge_index[1]] - points[edge_index[0]]
        yield Data(pos=points, z=z, edge_index=edge_index, edge_attr=vectors, y=points.sum())


def timed(build: Callable[[], Any]) -> tuple[float, Any]:
    gc.collect()  # Or one side would pay for the collection that earlier objects bring on.
    start = time.perf_counter()
    dataset = build()
    return time.perf_counter() - start, dataset


if __name__ == "__main__":
    graphs: Any = molecule_graphs
    if sys.argv[1] == "crystals":
        graphs, frames = crystal_graphs, list(each_frame(workloads.crystals(COUNT)))
    else:
        frames = workloads.molecules(COUNT).positions.reshape(COUNT, -1, 3)
    for _ in graphs(frames):  # The first pass is slower, whoever makes it: vesin makes a type for each size.
        pass
    ours, dataset = timed(lambda: on_rank0(graphs)(frames))
    plain, items = timed(lambda: list(graphs(frames)))
    require_equal("the edges", [side[-1].edge_index.tolist() for side in (dataset, items)])
    print(ours, plain)
