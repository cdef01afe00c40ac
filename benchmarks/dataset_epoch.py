"""SIDE: one rank that reads 1 GiB of items for an epoch, with two workers, from "ours" or from a "list".

Rank 0 prints the memory of all ranks and workers, with the whole of the cache's files added for the page
cache. "tiny" runs the same on few items, to show what the processes take by themselves.
"""

import json
import os
import sys
from collections.abc import Iterator
from pathlib import Path

import psutil
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, DistributedSampler

from rank0util import on_rank0

ITEMS = 16_384


def items(count: int) -> Iterator[dict[str, torch.Tensor]]:
    """64 KiB each."""
    for number in range(count):
        yield {f"field_{field}": torch.full((4096,), float(number)) for field in range(4)}


if __name__ == "__main__":
    side = sys.argv[1]
    dist.init_process_group("gloo")
    data = list(items(ITEMS)) if side == "list" else on_rank0(items)(ITEMS if side == "ours" else 128)
    loader = DataLoader(data, 16, sampler=DistributedSampler(data), num_workers=2, persistent_workers=True)
    total = sum(int(batch["field_3"][:, 0].sum()) for batch in loader)
    dist.barrier()
    family = [psutil.Process(), *psutil.Process().children()]
    sums = torch.tensor([total, sum(process.memory_full_info().pss for process in family)])
    dist.all_reduce(sums)
    files = sum(file.stat().st_size for file in Path(os.environ["RANK0UTIL_CACHE_DIR"]).glob("*.r0items"))
    if dist.get_rank() == 0:
        print(json.dumps({"total": int(sums[0]), "bytes": int(sums[1]) + files}), flush=True)
    dist.destroy_process_group()
