"""`read_graphs`: a dataset's neighbor lists as a call that runs once, is cached, and reaches every rank."""

import os
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

from rank0util.atoms.frames import Frames
from rank0util.atoms.graphs.build import TITLE, Build, assembled, graphs_of
from rank0util.atoms.neighbors import checked_cutoff
from rank0util.atoms.readers import ReadOptions, paths_or_objects, read_objects
from rank0util.atoms.scan import Dataset, FrameChoice, Job, chosen_chunks, parse_choice
from rank0util.atoms.scan.request import cpus_of_rank, require_distinct, to_agree_on
from rank0util.base.errors import DatasetError
from rank0util.base.log import logger
from rank0util.cache import cache_directory
from rank0util.call import Call, Options
from rank0util.dataset import Items, Staging, consumed

if TYPE_CHECKING:
    import torch
    from typing_extensions import Unpack

    from rank0util.atoms.graphs.dataset import GraphDataset
    from rank0util.atoms.readers.options import Reading


def read_graphs(
    paths: str | os.PathLike[str] | Frames | Iterable[Any] | None,
    cutoff: float,
    *,
    dtype: "torch.dtype | None" = None,
    type_map: Sequence[str] | None = None,
    energy_key: str | None = None,
    forces_key: str | None = None,
    frames: FrameChoice | None = None,
    threads: int | None = None,
    cache: bool | str | os.PathLike[str] = True,
    distributed: bool = False,
    **reading: "Unpack[Reading]",
) -> "GraphDataset":
    """A dataset's frames with their neighbor lists, as a `SharedDataset`. Every rank calls this.

    An item is a dict of tensors: `positions` [N, 3] as stored, `types` [N], `cell` [3, 3], `pbc` [3],
    `edge_index` [2, E] and `shifts` [E, 3], and those of `energy`, `forces`, `stress` and `virial` that the
    frame has. Where any atom of the dataset is held in place, all items have `fixed` [N].

    Edge (i, j) has the vector `positions[j] - positions[i] + shifts @ cell`, which is shorter than `cutoff`.
    Each pair is listed in both directions, in the order of i.

    The dataset has `type_names`, and the arrays `num_atoms` and `num_edges`. `dtype` is torch.float64, the
    default, or torch.float32. The other arguments are as for `dataset_stats`.
    """
    import torch

    from rank0util.atoms.graphs.dataset import GraphDataset

    if dtype not in (None, torch.float32, torch.float64):
        raise TypeError(f"dtype must be torch.float32 or torch.float64, not {dtype!r}")
    job = Job((checked_cutoff(cutoff),), ReadOptions(type_map, energy_key, forces_key, **reading))
    call = _call(paths, job, frames, threads, cache, distributed)
    call.dataset = lambda items, about: GraphDataset(
        items, _type_names(items, about["type_map"]), dtype or torch.float64
    )
    graphs: GraphDataset = call.run().value
    return graphs


def _call(
    paths: Any,
    job: Job,
    frames: FrameChoice | None,
    threads: int | None,
    cache: bool | str | os.PathLike[str],
    distributed: bool,
) -> Call:
    cpus = cpus_of_rank(threads, distributed)
    files, objects = ([], ()) if paths is None else paths_or_objects(paths)
    agree = to_agree_on(files, job, frames)
    call: Call
    if files is not None:
        dataset = Dataset(files, frames, job.options, cache_directory(cache))
        call = Build(dataset, job, threads=cpus, distributed=distributed, agree=agree)
    elif distributed:
        raise DatasetError("distributed=True shares out files; frames in memory are read by rank 0")
    else:
        ignored = dict.fromkeys(["objects", "frames", "job", "threads", "staging"])
        call = Call(_graphs_of_objects, (), {}, Options(cache=False, key=ignored), agree)
        call.args = objects, frames, job, cpus, call.files.staging
    call.metadata = {"type_map": job.options.type_map}
    return call


def _graphs_of_objects(
    objects: Iterable[Any], frames: FrameChoice | None, job: Job, threads: int, staging: Staging
) -> Items:
    chunks = read_objects(objects, job.options)
    if frames is not None:
        chunks = chosen_chunks(chunks, parse_choice(frames))
    items = consumed(graphs_of(chunks, job.cutoffs[0], None, threads), staging, TITLE)
    return assembled([(items, [0])], ["the frames"], job.options, staging)


_graphs_of_objects.__qualname__ = TITLE  # as logs call it, and as the ranks that pass None do


def _type_names(items: Items, type_map: Sequence[str] | None) -> list[str]:
    for note in items.returned["notes"]:
        logger.info("%s: %s", TITLE, note)
    if type_map is None:
        return list(items.returned["types"])
    require_distinct(type_map)
    if missing := [name for name in items.returned["types"] if name not in type_map]:
        raise DatasetError(f"the data has the types {missing}, which the type map {list(type_map)} lacks")
    return list(type_map)
