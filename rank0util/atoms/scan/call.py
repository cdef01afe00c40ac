"""The scan of files as one sharded call."""

import dataclasses
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from rank0util.atoms.finalize import finalize
from rank0util.atoms.neighbors import OVERLAP, Engine
from rank0util.atoms.per_frame import FrameResults
from rank0util.atoms.readers import read_chunks
from rank0util.atoms.scan.files import Dataset
from rank0util.atoms.scan.job import VERSION, Job
from rank0util.atoms.scan.shards import SHARD_BYTES, Shard, shards_of
from rank0util.atoms.summary import Summary
from rank0util.base.errors import DatasetError
from rank0util.call import Call, Options, ShardedCall
from rank0util.processes import WorkerOptions, current_device
from rank0util.state import CallKey, call_key

_BYTES_WORTH_A_WORKER = 24 << 20
"""A worker takes about as long to start as this much data takes to scan."""


def _scan_shard(shard: Shard, threads: int, alone: bool) -> dict[str, Any] | None:
    """`alone` says that no other shard runs beside this one, so a long one may show its own progress."""
    chunks = read_chunks(shard.sources, shard.job.options, shard.selections)
    engine = Engine(current_device() or "cpu", threads)
    names = [source.name for source in shard.sources]
    summary = Summary.merged(
        shard.job.summaries(chunks, names, engine, progress=alone and shard.size > 4 * SHARD_BYTES)
    )
    return None if summary is None else summary.to_data()


def _report(dataset: Dataset, cutoff: tuple[float, ...]) -> None:
    """Never called. Its parameters are what the report's key is made of, and what a miss names."""


_scan_shard.__qualname__ = _report.__qualname__ = "dataset_stats"  # as logs and `cache list` call them


class DatasetCall(ShardedCall):
    """Only the first rank looks at the dataset. Each shard carries all that another rank needs."""

    observed = False
    self_explanatory = (DatasetError,)
    _dataset: Dataset

    def compared(self) -> dict[str, str | None]:
        return Call.compared(self)

    def changed_inputs(self, key: CallKey) -> list[str]:
        return self._dataset.changed()

    def changed_in_shard(self, index: int) -> list[str]:
        return self._dataset.changed(self.shards[index].numbers)

    def name_of(self, shard: Shard) -> str:
        return shard.name


class Scan(DatasetCall):
    def __init__(
        self,
        dataset: Dataset,
        job: Job,
        *,
        device: object,
        threads: int,
        distributed: bool,
        agree: Mapping[str, Any],
        per_frame: FrameResults | None = None,
        may_fork: bool = False,
    ) -> None:
        key = {"shard": Shard.identity, "threads": None, "alone": None}
        options = Options(
            device, cache=dataset.cache or False, key=key, version=VERSION, sharded=True, workers=threads
        )
        super().__init__(_scan_shard, (None,), {"threads": threads, "alone": True}, options, agree)
        self.all_ranks_work = distributed
        self.worker_options = WorkerOptions(lean=True, may_fork=may_fork)
        self.metadata = {"paths": dataset.paths, "type_map": job.options.type_map}
        self.reuses_whole = per_frame is None
        self._dataset, self._job, self._per_frame = dataset, job, per_frame

    @cached_property
    def shards(self) -> Sequence[Shard]:
        job = dataclasses.replace(self._job, cutoffs=self._counted_cutoffs)
        return list(shards_of(self._dataset, job, self.options.workers))

    @cached_property
    def _counted_cutoffs(self) -> tuple[float, ...]:
        """Those of an earlier scan of this data, if they include all that are asked for now."""
        wanted = self._job.cutoffs
        if self.cache is None or max(wanted) < OVERLAP:  # Overlaps are found within the largest cutoff.
            return wanted
        return next((cutoffs for cutoffs in self._earlier_cutoffs() if set(wanted) <= set(cutoffs)), wanted)

    def _earlier_cutoffs(self) -> list[tuple[float, ...]]:
        entry = self.cache and self.cache.load(self._key_at(()).digest)
        return entry.value if entry else []

    def _note_cutoffs(self) -> None:
        cutoffs = self._counted_cutoffs
        if (
            self.cache is not None
            and len(cutoffs) > 1
            and cutoffs not in (earlier := self._earlier_cutoffs())
        ):
            self.cache.save(
                self._key_at(()).digest, [cutoffs, *earlier], name="cutoffs of dataset_stats", seconds=0
            )

    def _key_at(self, cutoffs: tuple[float, ...]) -> CallKey:
        return call_key(
            _report, (self._dataset, cutoffs), {}, key={"dataset": Dataset.identity}, version=VERSION
        )

    def key(self, directory: Path) -> CallKey:
        """Made without cutting up any file, so that a hit opens none."""
        return self._key_at(self._job.cutoffs)

    def useful_workers(self, pending: Sequence[Shard]) -> int:
        if self.device() != "cpu":  # Each worker would hold a context of its own on the accelerator.
            return 1
        return min(len(pending), sum(shard.size for shard in pending) // _BYTES_WORTH_A_WORKER)

    def keywords(self, workers: int) -> Mapping[str, Any]:
        return {"threads": self.options.workers // workers, "alone": workers == 1}

    def reduce(self, results: Sequence[Any]) -> dict[str, Any]:
        dataset, cutoffs = self._dataset, self._job.cutoffs
        chosen = [self._counted_cutoffs.index(cutoff) for cutoff in cutoffs]
        summaries = (
            Summary.from_data(data).renumbered(shard.numbers).at_cutoffs(chosen, max(cutoffs))
            for shard, data in zip(self.shards, results, strict=True)
            if data is not None
        )
        sources = dataset.sources
        names = [source.name for source in sources]
        each_block = (
            self._per_frame.collector(cutoffs, names, dataset.first_frames) if self._per_frame else None
        )
        report = finalize(summaries, cutoffs, self._job.options, names, self.options.workers, each_block)
        self._note_cutoffs()
        return {
            "report": report,
            "arguments": np.array([source.argument for source in sources], np.int64),
            "relatives": "\0".join(source.relative for source in sources),
        }
