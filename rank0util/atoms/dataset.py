"""`dataset_stats`: the scan of a dataset as a call that runs once, is cached, and reaches every rank."""

import os
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

from rank0util.atoms.finalize import finalize
from rank0util.atoms.frames import Frames
from rank0util.atoms.neighbors import Engine, checked_cutoff
from rank0util.atoms.per_frame import FrameResults
from rank0util.atoms.readers import ReadOptions, paths_or_objects, read_objects, source_name
from rank0util.atoms.report import DatasetStats
from rank0util.atoms.scan import Dataset, FrameChoice, Job, Scan, chosen_chunks, parse_choice
from rank0util.atoms.scan.request import cpus_of_rank, require_distinct, to_agree_on
from rank0util.base.errors import DatasetError
from rank0util.cache import cache_directory
from rank0util.call import Call, Options

if TYPE_CHECKING:
    from typing_extensions import Unpack

    from rank0util.atoms.readers.options import Reading


def dataset_stats(
    paths: str | os.PathLike[str] | Frames | Iterable[Any] | None,
    cutoff: float | Iterable[float],
    *,
    type_map: Sequence[str] | None = None,
    energy_key: str | None = None,
    forces_key: str | None = None,
    frames: FrameChoice | None = None,
    device: object = "cpu",
    threads: int | None = None,
    cache: bool | str | os.PathLike[str] = True,
    distributed: bool = False,
    **reading: "Unpack[Reading]",
) -> DatasetStats:
    """Neighbor, energy and force statistics of a dataset, in one pass.

    Every rank calls this, before or after `init_process_group`. Rank 0 scans, unless the cache has the
    result for files with these contents, and every rank gets the report.

    Args:
        paths: A file or folder, or several. Or an iterable of `ase.Atoms` or `Frames`, or a torch or PyG
            dataset, which is not cached. Ranks other than the first may pass None.
        cutoff: One neighbor cutoff, or several.
        type_map: The types of the report, in order. It also names the types of files that only number them.
        energy_key: The name of the energy label, matched exactly. By default the usual names are tried.
        forces_key: Likewise for the forces.
        frames: The frames to use, numbered from 0 through all files: a slice, indices, or a file of indices.
        device: "cpu"; or, for the torch engine, an indexed device such as "cuda:0" or with `distributed`
            "local", each rank's own.
        threads: The CPUs of this rank's scan, reading included. The default is those that it may use, and
            with `distributed` at most its share of the node's.
        cache: True, False or a directory, as for `on_rank0`.
        distributed: Share the scan between all ranks, which must all see the files.
        **reading: `cell`, `units`, `exclude` and `unfinished`, which settle what a file leaves open. An error
            says when one is needed.
    """
    options = ReadOptions(type_map, energy_key, forces_key, **reading)
    return scan_dataset(
        paths, cutoff, options, frames, device=device, threads=threads, cache=cache, distributed=distributed
    )


def scan_dataset(
    paths: Any,
    cutoff: object,
    reading: ReadOptions,
    frames: FrameChoice | None = None,
    *,
    device: object = "cpu",
    threads: int | None = None,
    cache: bool | str | os.PathLike[str],
    distributed: bool = False,
    per_frame: FrameResults | None = None,
    may_fork: bool = False,
) -> DatasetStats:
    """`dataset_stats`, which on rank 0 also fills `per_frame`. A command `may_fork` its workers."""
    job = Job(_cutoffs(cutoff), reading)
    cpus = cpus_of_rank(threads, distributed)
    names = job.options.type_map
    require_distinct(names)
    files, objects = ([], ()) if paths is None else paths_or_objects(paths)
    agree = to_agree_on(files, job, frames)

    call: Call
    if files is not None:
        dataset = Dataset(files, frames, job.options, cache_directory(cache))
        call = Scan(
            dataset,
            job,
            device=device,
            threads=cpus,
            distributed=distributed,
            agree=agree,
            per_frame=per_frame,
            may_fork=may_fork,
        )
    elif distributed:
        raise DatasetError("distributed=True shares out files; frames in memory are scanned by rank 0")
    else:
        options = Options(device, cache=False, key=dict.fromkeys(["objects", "frames", "job", "engine"]))
        call = Call(_scan_objects, (objects, frames, job, Engine.chosen(device, cpus)), {}, options, agree)
        call.metadata = {"paths": None, "type_map": names}
    stored, cached, first_ranks = call.run()
    relatives = stored["relatives"].split("\0")

    def file_of(source: int) -> str | None:
        given = first_ranks["paths"]
        return None if given is None else source_name(given[stored["arguments"][source]], relatives[source])

    return DatasetStats._restore(stored["report"], file_of, first_ranks["type_map"], cached=cached)


def is_cached(paths: Sequence[str], cutoff: float, type_map: Sequence[str]) -> bool:
    """Whether the default cache has every shard of this scan. It involves no other rank."""
    job = Job(_cutoffs(cutoff), ReadOptions(type_map))
    dataset = Dataset(paths, None, job.options, cache_directory(True))
    return Scan(dataset, job, device="cpu", threads=1, distributed=False, agree={}).is_cached()


def _scan_objects(
    objects: Iterable[Any], frames: FrameChoice | None, job: Job, engine: Engine
) -> dict[str, Any]:
    chunks = read_objects(objects, job.options)
    if frames is not None:
        chunks = chosen_chunks(chunks, parse_choice(frames))
    summaries = job.summaries(chunks, None, engine, progress=True)
    report = finalize(summaries, job.cutoffs, job.options, ["the frames"], engine.threads)
    return {"report": report, "relatives": ""}


_scan_objects.__qualname__ = "dataset_stats"  # as logs call it, and as the ranks that pass None do


def _cutoffs(cutoff: object) -> tuple[float, ...]:
    if getattr(cutoff, "ndim", None) is not None:  # an array or a tensor
        cutoff = cutoff.tolist()  # type: ignore[attr-defined]
    several = list(cutoff) if isinstance(cutoff, Iterable) and not isinstance(cutoff, str) else [cutoff]
    if not several:
        raise DatasetError("give at least one cutoff")
    return tuple(map(checked_cutoff, several))
