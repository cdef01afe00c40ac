"""What `dataset_stats` and `read_graphs` both make of their arguments."""

import os
from collections.abc import Sequence, Sized

from rank0util.atoms.neighbors import Engine
from rank0util.atoms.scan.choice import FrameChoice
from rank0util.atoms.scan.job import Job
from rank0util.base.errors import DatasetError
from rank0util.ranks import ranks_on_node


def cpus_of_rank(threads: int | None, distributed: bool) -> int:
    cpus = Engine.chosen("cpu", threads).threads
    if threads is None and distributed:
        return max(1, min(cpus, (os.cpu_count() or 1) // ranks_on_node()))
    return cpus


def require_distinct(type_map: Sequence[str] | None) -> None:
    if type_map is not None and len(set(type_map)) < len(type_map):
        raise DatasetError(f"the type map {list(type_map)} holds a name twice")


def to_agree_on(files: Sequence[str] | None, job: Job, frames: FrameChoice | None) -> dict[str, object]:
    """What the ranks compare."""
    return {
        "paths": files or None,
        "cutoff": job.cutoffs,
        **{name: value or None for name, value in vars(job.options).items()},
        "frames": _comparable(frames),
    }


def _comparable(frames: FrameChoice | None) -> object:
    """An iterator is left for rank 0 to consume."""
    if frames is None or isinstance(frames, slice | range | str | os.PathLike):
        return repr(frames)
    return frames if isinstance(frames, Sized) else None
