"""Time the torch engine beside the CPU kernel and vesin's CUDA path: python benchmarks/gpu.py

Every side starts from arrays in host memory and ends with counts in host memory, and all must agree.
"""

import argparse
import itertools
from functools import partial

import numpy as np
import torch
import vesin
from measure import median_times, report, require_equal
from numpy.typing import NDArray
from workloads import CUTOFF, WORKLOADS

from rank0util.atoms import Frames
from rank0util.atoms.neighbors import cpu_engine, torch_engine
from rank0util.atoms.neighbors.lattice import prepare
from rank0util.base.limits import usable_cpus

Histogram = NDArray[np.int64]
"""How many atoms have each number of neighbors."""


def by_kernel(frames: Frames, threads: int) -> Histogram:
    return cpu_engine.count(frames, prepare(frames, CUTOFF), CUTOFF, threads).totals


def by_torch(frames: Frames, device: str) -> Histogram:
    return torch_engine.count(frames, prepare(frames, CUTOFF), CUTOFF, device).totals


def by_vesin(frames: Frames, device: str) -> Histogram:
    positions, cells, pbc = (
        torch.tensor(a, device=device) for a in (frames.positions, frames.cells, frames.pbc)
    )
    search = vesin.NeighborList(cutoff=CUTOFF, full_list=False)
    totals = []
    for frame, (first, last) in enumerate(itertools.pairwise(frames.offsets.tolist())):
        (pairs,) = search.compute(positions[first:last], cells[frame], pbc[frame], "P", copy=False)
        totals.append(torch.bincount(pairs.reshape(-1), minlength=last - first))
    return torch.bincount(torch.cat(totals)).cpu().numpy()


def compare(name: str, frames: Frames, device: str, rounds: int) -> None:
    print(f"{name}, {len(frames.types):,} atoms: the torch engine is this many times as fast as")
    ours = partial(by_torch, frames, device)
    others = {
        "the CPU kernel on one thread": partial(by_kernel, frames, 1),
        f"the CPU kernel on all {usable_cpus()} CPUs": partial(by_kernel, frames, usable_cpus()),
        f"vesin on {device}": partial(by_vesin, frames, device),
    }
    # These first runs also compile kernels and find batch sizes.
    answers = [ours()]
    for label, side in list(others.items()):
        try:
            answers.append(side())
        except RuntimeError as error:
            if side.func is not by_vesin:
                raise
            print(f"  {label} refuses these frames: {error}")
            del others[label]
    require_equal(name, [np.trim_zeros(answer, "b").tolist() for answer in answers])
    mine, *theirs = (1e6 * s / len(frames.types) for s in median_times(ours, *others.values(), rounds=rounds))
    for label, each in zip(others, theirs, strict=True):
        report(label, each / mine, f"{mine:.3f} against {each:.3f} µs an atom")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda:0", help="'cpu' tries this script out without a GPU")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--frames", type=int, help="frames in each workload (default: the workload's own)")
    args = parser.parse_args()
    if args.device != "cpu" and not torch.cuda.is_available():
        print("No CUDA device is available, so there is nothing to time.")
        return
    device_name = "the CPU" if args.device == "cpu" else torch.cuda.get_device_name(args.device)
    print(f"torch {torch.__version__} and vesin {vesin.__version__} on {device_name}, cutoff {CUTOFF}")
    for name, generate in WORKLOADS.items():
        compare(name, generate(args.frames) if args.frames else generate(), args.device, args.rounds)


if __name__ == "__main__":
    main()
