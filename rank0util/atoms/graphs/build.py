"""Building graphs: one shard's as a generator, and a dataset's as one sharded call."""

from collections.abc import Generator, Iterable, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from rank0util.atoms.frames import PADDING, FrameError, Frames
from rank0util.atoms.graphs.edges import NeighborLists, neighbor_lists
from rank0util.atoms.graphs.layout import encoded
from rank0util.atoms.readers import Chunk, ReadOptions, read_chunks
from rank0util.atoms.remarks import Remarks
from rank0util.atoms.scan import Dataset, DatasetCall, Job
from rank0util.atoms.scan import job as scan_job
from rank0util.atoms.scan.shards import Shard, shards_of
from rank0util.base.errors import DatasetError
from rank0util.call import Options
from rank0util.dataset import Items, Staging, consumed, joined
from rank0util.processes import WorkerOptions
from rank0util.scan.memory import keep_freed_blocks
from rank0util.state import CallKey, call_key

VERSION = scan_job.VERSION, 3
"""Part of every key: the readers' version, and the graphs' own. Raise that when a fix changes any graph."""
TITLE = "read_graphs"
_BYTES_WORTH_A_WORKER = 16 << 20

Summary = dict[str, Any]


def graphs_of(
    chunks: Iterable[Chunk], cutoff: float, sources: Sequence[str] | None, threads: int
) -> Generator[bytes, None, Summary]:
    """Each frame's bytes. Its types are numbered as in the summary's `names`."""
    keep_freed_blocks()
    numbers: dict[str, int] = {}
    present: set[str] = set()
    labels: set[str] = set()
    atoms, edges, remarks = [np.zeros(0, np.int64)], [np.zeros(0, np.int64)], []

    def counted(run: NeighborLists) -> NeighborLists:
        edges.append(2 * np.diff(run.edges.ends, prepend=0))
        return run

    for chunk in chunks:
        frames = without_padding(chunk.frames)
        table = np.array([numbers.setdefault(name, len(numbers)) for name in frames.type_names], np.int32)
        try:
            runs = map(counted, neighbor_lists(frames, cutoff, threads))
            yield from encoded(frames, table[frames.types], runs)
        except FrameError as error:
            file = "" if sources is None else f"{sources[chunk.source[error.frame]]}, "
            raise DatasetError(f"{file}frame {chunk.index[error.frame]}: {error.fault}") from None
        present.update(frames.type_names[kind] for kind in np.flatnonzero(np.bincount(frames.types)))
        atoms.append(np.diff(frames.offsets))
        remarks.append(Remarks.of(chunk))
        found = {"energy": frames.has_energy, "forces": frames.has_forces, "fixed": frames.fixed}
        labels.update(name for name, has in found.items() if has is not None and has.any())
    return {
        "names": list(numbers),
        "present": present,
        "sizes": np.stack([np.concatenate(atoms), np.concatenate(edges)]),
        "remarks": Remarks.merged(remarks) if remarks else None,
        "labels": labels,
    }


def without_padding(frames: Frames) -> Frames:
    real = frames.types != PADDING
    if real.all():
        return frames
    fields: dict[str, Any] = dict(
        vars(frames), offsets=np.concatenate([[0], np.cumsum(real)])[frames.offsets]
    )
    for name in ("positions", "types", "forces", "fixed"):
        fields[name] = None if fields[name] is None else fields[name][real]
    return Frames(**fields)


def assembled(
    shards: Iterable[tuple[Items, Sequence[int]]],
    sources: Sequence[str],
    options: ReadOptions,
    staging: Staging,
) -> Items:
    """The dataset of the shards, each with its sources' numbers. A last part holds the frames' sizes."""
    filled = [(items, numbers) for items, numbers in shards if items.parts]
    if not filled:
        raise DatasetError("there are no frames to read")
    summaries = [items.returned for items, _ in filled]
    remarks = Remarks.merged([items.returned["remarks"].renumbered(numbers) for items, numbers in filled])
    present, labels = (set().union(*(each[name] for each in summaries)) for name in ("present", "labels"))
    remarks.require_one_key_a_source(sources)
    remarks.require_one_unit(sources, options)
    for label, key in {"energy": options.energy_key, "forces": options.forces_key}.items():
        if key is not None and label not in labels:
            raise DatasetError(f"no frame has the {label} key {key!r}")
    sizes = np.concatenate([summary["sizes"] for summary in summaries], axis=1)
    last = consumed((row for row in sizes), staging, TITLE, alone=False)
    returned = {
        "names": [summary["names"] for summary in summaries],
        "types": [name for name in remarks.type_order(sorted(present)) if name in present],
        "fixed": "fixed" in labels,
        "notes": [note["text"] for note in remarks.source_notes()],
    }
    return joined([*(items for items, _ in filled), last], staging, TITLE)._replace(returned=returned)


def _shard_graphs(shard: Shard, threads: int) -> Generator[bytes, None, Summary]:
    chunks = read_chunks(shard.sources, shard.job.options, shard.selections)
    return graphs_of(chunks, shard.job.cutoffs[0], [source.name for source in shard.sources], threads)


def _whole(dataset: Dataset, cutoff: float) -> None:
    """Never called. Its parameters are what the dataset's key is made of, and what a miss names."""


_shard_graphs.__qualname__ = _whole.__qualname__ = TITLE  # as logs and `cache list` call them


class Build(DatasetCall):
    worker_options = WorkerOptions(lean=True)

    def __init__(
        self, dataset: Dataset, job: Job, *, threads: int, distributed: bool, agree: Mapping[str, Any]
    ) -> None:
        key = {"shard": Shard.identity, "threads": None}
        options = Options(
            cache=dataset.cache or False, key=key, version=VERSION, sharded=True, workers=threads
        )
        super().__init__(_shard_graphs, (None,), {"threads": threads}, options, agree)
        self.all_ranks_work = distributed
        self._dataset, self._job = dataset, job

    @cached_property
    def shards(self) -> Sequence[Shard]:
        return list(shards_of(self._dataset, self._job, self.options.workers))

    def key(self, directory: Path) -> CallKey:
        """Made without cutting up any file, so that a hit opens none."""
        arguments = self._dataset, self._job.cutoffs[0]
        return call_key(_whole, arguments, {}, key={"dataset": Dataset.identity}, version=VERSION)

    def useful_workers(self, pending: Sequence[Shard]) -> int:
        return min(len(pending), sum(shard.size for shard in pending) // _BYTES_WORTH_A_WORKER)

    def keywords(self, workers: int) -> Mapping[str, Any]:
        return {"threads": self.options.workers // workers}

    def reduce(self, results: Sequence[Any]) -> Items:
        shards = zip(results, (shard.numbers for shard in self.shards), strict=True)
        names = [source.name for source in self._dataset.sources]
        return assembled(shards, names, self._job.options, self.files.staging)
