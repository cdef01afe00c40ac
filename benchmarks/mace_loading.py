"""SIDE: one rank of `mace_run_train` on train.xyz, "stock" or "ours", up to where its data is loaded.

It runs in MACE's environment. Rank 0 prints the seconds, the memory that the data adds on all ranks, and a
sum over the first batches.
"""

import itertools
import json
import logging
import os
import sys
import time
from pathlib import Path
from typing import NoReturn

import psutil
import torch
import torch.distributed as dist
from mace.cli import run_train

from rank0util.integrations.mace import main

START = {}


class Starter(logging.Filter):
    def filter(self, record: logging.LogRecord) -> bool:
        if "LOADING INPUT DATA" in str(record.msg):
            dist.barrier()
            START.update(memory=psutil.Process().memory_full_info().pss, time=time.perf_counter())
        return True


def loaded(heads: object, args: object, loader: object, device: object) -> NoReturn:
    dist.barrier()
    seconds = time.perf_counter() - START["time"]
    added = torch.tensor(psutil.Process().memory_full_info().pss - START["memory"])
    dist.all_reduce(added)
    # An epoch brings all of the cache's files of items into the page cache.
    files = Path(os.environ["RANK0UTIL_CACHE_DIR"]).glob("*.r0items") if sys.argv[0] == "ours" else ()
    total = sum(float(batch.shifts.abs().sum() + batch.energy.sum()) for batch in itertools.islice(loader, 5))
    if dist.get_rank() == 0:
        print(
            json.dumps([seconds, int(added) + sum(file.stat().st_size for file in files), total]), flush=True
        )
    dist.barrier()
    os._exit(0)


if __name__ == "__main__":
    logging.root.filters.insert(0, Starter())
    run_train.get_avg_num_neighbors = loaded
    data = ["--train_file=train.xyz", "--energy_key=energy", "--forces_key=forces", "--E0s=average"]
    job = ["--name=model", "--r_max=6.0", "--batch_size=32", "--distributed", "--launcher=torchrun"]
    sys.argv[:] = [sys.argv[1], *data, *job, "--device=cpu", "--log_level=ERROR"]
    run_train.main() if sys.argv[0] == "stock" else main()
