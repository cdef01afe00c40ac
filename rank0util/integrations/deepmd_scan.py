"""Neighbor statistics of exactly the frames that DeePMD-kit would scan.

`data` is its `DeepmdDataSystem`, or the look-alike that holds its sample of an LMDB. The files are read by
`dataset_stats`, and so cached, where some list of paths provably means those systems and nothing else.
Otherwise the kernel counts the frames as DeePMD-kit loads them.
"""

import math
import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import PurePath
from typing import Any

import numpy as np

from rank0util.atoms import DatasetStats, Frames, NeighborStats, dataset_stats
from rank0util.atoms.dataset import is_cached
from rank0util.atoms.readers import Source, find_sources
from rank0util.base.errors import DatasetError
from rank0util.base.log import logger
from rank0util.call import Call, Options

_BLOCK_ATOMS = 100_000
_WIDER_CUTOFFS = (3.0, 10.0)
"""DeePMD-kit's smallest distance is not limited by the cutoff, but is never more than 10."""


@dataclass(frozen=True)
class Request:
    cutoff: float
    types: int
    mixed_type: bool
    type_map: list[str]
    """The model's, which may be empty."""
    configured: list[str]
    """`systems` as the input file has it, and so as the user is likely to have given it to `stats`."""


@dataclass(frozen=True)
class Extremes:
    most_neighbors: list[int]
    """For each type, or one number for a mixed-type descriptor."""
    min_distance: float
    closest_in: str


def shared_extremes(data: Any, request: Request) -> Extremes:
    """Every rank calls this. Rank 0 does the work."""
    agree = {"systems": sorted(map(str, data.system_dirs)), **vars(request)}
    key = dict.fromkeys(["data", "request"])
    extremes: Extremes = (
        Call(deepmd_neighbor_stat, (data, request), {}, Options(cache=False, key=key), agree).run().value
    )
    return extremes


def deepmd_neighbor_stat(data: Any, request: Request) -> Extremes:
    neighbors, most = _scan(data, request, request.cutoff)
    closest = neighbors.closest
    for cutoff in _WIDER_CUTOFFS:
        if closest is None and cutoff > request.cutoff:
            closest = _scan(data, request, cutoff)[0].closest
    return Extremes(
        [neighbors.max_total] if request.mixed_type else most,
        math.inf if closest is None else closest.distance,
        f"{closest.file}, frame {closest.frame}" if closest and closest.file else "the training data",
    )


def _scan(data: Any, request: Request, cutoff: float) -> tuple[NeighborStats, list[int]]:
    """The statistics at `cutoff`, and their `max_per_type` by DeePMD-kit's type numbers."""
    if hasattr(data, "get_type_map"):  # the sample of an LMDB has none, and no paths
        names = list(data.get_type_map() or request.type_map)
        try:
            report = _from_files(data, request.configured, names, cutoff)
        except DatasetError as error:
            logger.warning("counting the frames as DeePMD-kit loads them, without the cache: %s", error)
        else:
            how = "cache hit, nothing was scanned" if report.cached else "scanned"
            logger.info("neighbor statistics of %d frames at %g: %s", report.frames, cutoff, how)
            return _numbered(report, names, request.types)
    return _numbered(dataset_stats(_loaded_frames(data, request.types), cutoff), [], request.types)


def _numbered(report: DatasetStats, names: list[str], types: int) -> tuple[NeighborStats, list[int]]:
    """A type that no file names is called by its number."""
    (neighbors,) = report.neighbors
    most = [0] * types
    for name, count in neighbors.max_per_type.items():
        if count:
            most[names.index(name) if name in names else int(name)] = count
    return neighbors, most


def _from_files(data: Any, configured: list[str], names: list[str], cutoff: float) -> DatasetStats:
    """Patterns, batch-size filters, links and stray files all make a folder mean other frames to us."""
    systems = sorted(map(str, data.system_dirs), key=lambda system: PurePath(system).parts)
    sizes = zip(map(os.path.realpath, data.system_dirs), data.data_systems, strict=True)
    frames = sum({place: int(system.nframes) for place, system in sizes}.values())
    for paths in filter(None, [configured, systems]):
        try:
            sources = find_sources(paths)
        except DatasetError:
            if paths is systems:
                raise
            continue
        if _places(source.name for source in sources) == _places(systems):
            report = dataset_stats(paths, cutoff, type_map=_type_map(paths, sources, names, cutoff))
            if report.frames == frames:  # an HDF5 file can hold more groups than those in use
                return report
    raise DatasetError("the systems hold other data than DeePMD-kit reads from them")


def _places(systems: Iterable[str]) -> set[str]:
    """The folders and HDF5 files that these systems are."""
    return {os.path.realpath(name if os.path.isdir(name) else name.partition("#")[0]) for name in systems}


def _type_map(paths: list[str], sources: list[Source], names: list[str], cutoff: float) -> list[str] | None:
    """`--type-map` is part of the key of files that may lack names. Follow an earlier `stats` run in that."""
    if not names or not any(source.needs_type_names for source in sources):
        return None
    if any(map(str.isdigit, names)):  # an unnamed type's number could be taken for one of them
        return names
    return names if is_cached(paths, cutoff, names) else None


def _loaded_frames(data: Any, types: int) -> Iterator[Frames]:
    names = [str(number) for number in range(types)]
    for system in data.data_systems:
        atoms = system.get_natoms()
        step = max(1, _BLOCK_ATOMS // atoms)
        for folder in system.dirs:
            arrays = system._load_set(folder)
            for start in range(0, len(arrays["coord"]), step):
                rows = slice(start, start + step)
                positions, count = arrays["coord"][rows].reshape(-1, 3), len(arrays["coord"][rows])
                cells = arrays["box"][rows].reshape(count, 3, 3) if system.pbc else np.zeros((count, 3, 3))
                pbc = np.repeat(cells.any(axis=(1, 2)), 3).reshape(count, 3)  # an LMDB's way to say nopbc
                offsets = np.arange(count + 1) * atoms
                yield Frames(positions, arrays["type"][rows].ravel(), offsets, cells, pbc, names)
