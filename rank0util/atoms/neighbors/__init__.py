"""Neighbor statistics: engines that count, and a tally of their counts that merges."""

import numbers
from collections.abc import Sequence
from dataclasses import dataclass, replace

from rank0util.atoms.frames import Frames
from rank0util.atoms.neighbors.counts import OVERLAP, Counts
from rank0util.atoms.neighbors.lattice import checked_cutoff, prepare
from rank0util.atoms.neighbors.tally import Tally
from rank0util.atoms.places import Places
from rank0util.atoms.report import NeighborStats
from rank0util.base.errors import DatasetError, Rank0Error
from rank0util.base.limits import usable_cpus
from rank0util.processes import parse_device, require_device

__all__ = ["OVERLAP", "Counts", "Engine", "Tally", "checked_cutoff", "neighbor_stats"]

MAX_TYPES = 1024
"""The tables of closest pairs grow with the square of this."""


@dataclass(frozen=True)
class Engine:
    """Where neighbors are counted: by the numba kernel on `threads`, or by torch on any other device."""

    device: str
    threads: int
    frame_minima: bool = True
    """Whether `Counts.frame_d2` is wanted. It costs up to a fifth of the kernel's time."""

    @classmethod
    def chosen(cls, device: object, threads: int | None) -> "Engine":
        if threads is not None and (not isinstance(threads, numbers.Integral) or threads < 1):
            raise Rank0Error(f"threads must be a whole number of at least 1, not {threads!r}")
        return cls(parse_device(device), int(threads or usable_cpus()))

    def count(self, frames: Frames, cutoff: float) -> Counts:
        return self.count_each(frames, [cutoff])[0]

    def count_each(self, frames: Frames, cutoffs: Sequence[float]) -> list[Counts]:
        """The counts for each cutoff. The frames are checked, and their cells prepared, once."""
        if len(frames.type_names) > MAX_TYPES:
            raise DatasetError(f"{len(frames.type_names):,} type names are past the limit of {MAX_TYPES:,}")
        # Each engine is imported when it is first used: LLVM takes a moment to load, and torch seconds.
        lattices = prepare(frames, max(cutoffs))
        if self.device == "cpu":
            from rank0util.atoms.neighbors import cpu_engine

            return [
                cpu_engine.count(frames, lattices, cutoff, self.threads, self.frame_minima)
                for cutoff in cutoffs
            ]
        from rank0util.atoms.neighbors import torch_engine

        device = require_device(self.device)
        return [torch_engine.count(frames, lattices, cutoff, device) for cutoff in cutoffs]


def neighbor_stats(
    frames: Frames, cutoff: float, *, device: object = "cpu", threads: int | None = None
) -> NeighborStats:
    """Neighbor statistics of frames in memory, in this process and without the cache.

    A neighbor of an atom is any other atom, or any periodic image including its own, at a distance strictly
    below `cutoff`. `threads` defaults to the CPUs that the process may use. An indexed `device` such as
    "cuda:0" selects the torch engine, which gives the same result.
    """
    if not isinstance(frames, Frames):
        raise TypeError(
            f"neighbor_stats takes one Frames, not {type(frames).__name__}. "
            "For files, ase.Atoms or many Frames, call dataset_stats."
        )
    cutoff = checked_cutoff(cutoff)
    counts = replace(Engine.chosen(device, threads), frame_minima=False).count(frames, cutoff)
    fields = Tally.of(counts, Places.alone(frames)).fields(cutoff)
    return NeighborStats._restore(fields, frames.type_names, lambda source: None)
