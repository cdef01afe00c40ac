"""`dataset_stats`: the scan of a dataset as a call that runs once, is cached, and reaches every rank."""

import functools
import os
import time
from collections.abc import Iterable, Mapping, Sequence, Sized
from typing import Any

import numpy as np

from rank0util import codec
from rank0util.atoms.conclusions import conclude
from rank0util.atoms.frames import Frames
from rank0util.atoms.neighbors import Engine
from rank0util.atoms.neighbors.lattice import checked_cutoff
from rank0util.atoms.readers import ReadOptions, source_name
from rank0util.atoms.readers.stream import paths_or_objects
from rank0util.atoms.report import DatasetStats
from rank0util.atoms.scan.alone import scan_files, scan_objects
from rank0util.atoms.scan.choice import FrameChoice
from rank0util.atoms.scan.files import Dataset
from rank0util.atoms.scan.job import VERSION, Job
from rank0util.atoms.scan.parts import Parts
from rank0util.atoms.scan.together import scan_together
from rank0util.cache import Cache, cache_directory
from rank0util.call import call_once
from rank0util.errors import DatasetError
from rank0util.keys import call_key
from rank0util.log import logger


def dataset_stats(
    paths: str | os.PathLike[str] | Frames | Iterable[Any],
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
) -> DatasetStats:
    """Neighbor, energy and force statistics of a dataset, in one pass.

    Every rank calls this, before or after `init_process_group`. Rank 0 scans, unless the cache has the
    result for files with these contents, and every rank gets the report.

    Args:
        paths: A file or folder, or several. Or any iterable of `ase.Atoms` or `Frames`, which is not cached.
        cutoff: One neighbor cutoff, or several.
        type_map: The types of the report, in order. It also names the types of files that only number them.
        energy_key: The name of the energy label, matched exactly. By default the usual names are tried.
        forces_key: Likewise for the forces.
        frames: The frames to use, numbered from 0 through all files: a slice, indices, or a file of indices.
        device: "cpu", or an indexed device such as "cuda:0" for the torch engine.
        threads: For the CPU kernel. The default is the CPUs that the process may use.
        cache: True, False or a directory, as for `on_rank0`.
        distributed: Share the scan between all ranks, which must all see the files.
    """
    job = Job(_cutoffs(cutoff), ReadOptions(type_map, energy_key, forces_key), Engine.chosen(device, threads))
    names = job.options.type_map
    if names is not None and len(set(names)) < len(names):
        raise DatasetError(f"the type map {list(names)} holds a name twice")
    files, objects = paths_or_objects(paths)
    agree = {"paths": files, "cutoff": job.cutoffs, **vars(job.options), "frames": _comparable(frames)}

    if files is None:
        if distributed:
            raise DatasetError("distributed=True shares out files; frames in memory are scanned by rank 0")
        key = dict.fromkeys(["objects", "frames", "job"])
        outcome = call_once(
            scan_objects, (objects, frames, job), {}, cache=False, key=key, device=device, agree=agree
        )
        return DatasetStats._restore(outcome.value, lambda source: None, names, cached=False)

    dataset = Dataset(files, frames, job, cache_directory(cache))
    stored = _spread_over_ranks(dataset, agree) if distributed else _on_rank0(dataset, agree)
    relatives = stored["relatives"].split("\0")

    def file_of(source: int) -> str:
        return source_name(files[stored["arguments"][source]], relatives[source])

    return DatasetStats._restore(stored["report"], file_of, names, cached=stored["cached"])


def _entry(dataset: Dataset, cutoff: tuple[float, ...]) -> dict[str, Any]:
    """What is cached. This function's name and parameters are part of the key of entries that users keep."""
    parts = Parts(dataset)
    scan_files(parts)
    return _concluded(parts)


_entry.__qualname__ = scan_objects.__qualname__ = "dataset_stats"  # as logs and `cache list` call them
_KEY: dict[str, Any] = {"key": {"dataset": Dataset.identity}, "version": VERSION}


def _concluded(parts: Parts) -> dict[str, Any]:
    dataset = parts.dataset
    report = conclude(parts.merged(), dataset.job.cutoffs, dataset.job.options)
    parts.save()
    return {
        "report": report,
        "arguments": np.array([source.argument for source in dataset.sources], np.int64),
        "relatives": "\0".join(source.relative for source in dataset.sources),
        "cached": parts.all_cached,
    }


def _on_rank0(dataset: Dataset, agree: Mapping[str, Any]) -> dict[str, Any]:
    outcome = call_once(
        _entry,
        (dataset, dataset.job.cutoffs),
        {},
        cache=dataset.cache or False,
        device=dataset.job.engine.device,
        agree=agree,
        keep=lambda: _unchanged(dataset),
        **_KEY,
    )
    return {**outcome.value, "cached": outcome.cached or outcome.value["cached"]}


def _spread_over_ranks(dataset: Dataset, agree: Mapping[str, Any]) -> dict[str, Any]:
    """Reads and writes the very entry that `_on_rank0` does."""
    cache, started = dataset.cache and Cache(dataset.cache), time.monotonic()
    key = functools.cache(lambda: call_key(_entry, (dataset, dataset.job.cutoffs), {}, **_KEY))

    def begin() -> Parts | dict[str, Any]:
        entry = cache and cache.load(key().digest)
        return {**entry.value, "cached": True} if entry else Parts(dataset)

    def end(parts: Parts) -> dict[str, Any]:
        value = _concluded(parts)
        if cache and _unchanged(dataset):
            cache.store(key().digest, codec.encode(value, key().header(time.monotonic() - started)))
        return value

    return scan_together(dataset.job, begin, end, agree)


def _unchanged(dataset: Dataset) -> bool:
    if changed := dataset.changed():
        logger.warning("dataset_stats: the result is not cached, because %s changed meanwhile", changed[0])
    return not changed


def _cutoffs(cutoff: object) -> tuple[float, ...]:
    if getattr(cutoff, "ndim", None) is not None:  # an array or a tensor
        cutoff = cutoff.tolist()  # type: ignore[attr-defined]
    several = list(cutoff) if isinstance(cutoff, Iterable) and not isinstance(cutoff, str) else [cutoff]
    if not several:
        raise DatasetError("give at least one cutoff")
    return tuple(map(checked_cutoff, several))


def _comparable(frames: FrameChoice | None) -> object:
    """What the ranks compare of a selection. An iterator is left for rank 0 to consume."""
    if frames is None or isinstance(frames, slice | range | str | os.PathLike):
        return repr(frames)
    return frames if isinstance(frames, Sized) else None
