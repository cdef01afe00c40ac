"""Run the CPU benchmarks: all of them, or those named on the command line.

Each generates its workload, checks that both sides give the same answer, and prints a ratio from this run.
"""

import compileall
import logging
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import batches
import cache
import command
import files
import formats
import grid_exports
import grids
import kernel
import parallel
import shared_dataset
import steps
import trainers

BENCHMARKS: dict[str, Callable[[Path], object]] = {
    "kernel": lambda folder: kernel.against_vesin(),
    "threads": lambda folder: kernel.two_threads(),
    "extxyz": files.extxyz,
    "formats": formats.against_usual_readers,
    "growth": files.growth,
    "systems": files.many_systems,
    "cpus": parallel.two_cpus,
    "serial": parallel.serial_share,
    "incremental": parallel.one_more_file,
    "memory": parallel.memory_a_frame,
    "command": command.against_deepmd,
    "accumulate": steps.against_plain,
    "lightning": steps.in_lightning,
    "sampler": batches.packing,
    "balanced": batches.two_ranks,
    "grids": grids.against_dask,
    "well": grid_exports.well,
    "anemoi": grid_exports.anemoi,
    "neural-lam": grid_exports.neural_lam,
    "mllam": grid_exports.mllam,
    "deepmd": trainers.deepmd_start_up,
    "mace": lambda folder: trainers.statistics_pass("mace", folder),
    "nequip": lambda folder: trainers.statistics_pass("nequip", folder),
    "items": shared_dataset.open_and_read,
    "miss": shared_dataset.a_miss,
    "copies": shared_dataset.copies_in_memory,
    "graphs": shared_dataset.graphs_against_vesin,
    "mace-loading": shared_dataset.mace_loading,
    "cache": cache.run,
    "observer": cache.checked_files,
    "objects": cache.small_objects,
    "step": cache.training_step,
    "delivery": lambda folder: subprocess.run(
        [sys.executable, Path(__file__).with_name("delivery.py")], check=True
    ),
}

if __name__ == "__main__":
    if unknown := set(sys.argv[1:]) - set(BENCHMARKS):
        sys.exit(f"unknown: {' '.join(unknown)}. Choose from: {' '.join(BENCHMARKS)}")
    compileall.compile_dir(Path(__file__).parents[1] / "rank0util", quiet=1)  # as an install does
    logging.getLogger("rank0util").setLevel(logging.WARNING)
    for name in sys.argv[1:] or BENCHMARKS:
        with tempfile.TemporaryDirectory() as scratch:
            BENCHMARKS[name](Path(scratch))
        print(flush=True)
