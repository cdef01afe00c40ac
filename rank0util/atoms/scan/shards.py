"""A dataset's shards: large sources are cut up, and small ones are grouped.

The cuts depend on the data alone. So any number of processes makes the same entries, and a new or edited file
changes no shard but its own.
"""

import zlib
from collections.abc import Iterator
from dataclasses import dataclass, replace

from rank0util.atoms.readers import Selection, Source, split_source, within
from rank0util.atoms.scan.files import Dataset, selection_digest, text_digest
from rank0util.atoms.scan.job import Job

SHARD_BYTES = 16 << 20
_ALONE_FROM_BYTES = 256 << 10
_SOURCES_A_SHARD = ((64, 1), (1000, 16), (float("inf"), 256))
"""On average, in a dataset of up to so many sources. A shard's overhead is that of tens of tiny systems."""


@dataclass(frozen=True)
class Shard:
    job: Job
    sources: list[Source]
    selections: list[Selection]
    numbers: list[int]
    """The index of each source in the dataset."""
    size: int
    digest: str
    """Of all that decides the summary, the job aside. Empty without a cache."""

    @property
    def name(self) -> str:
        first, others = self.sources[0], len(self.sources) - 1
        if first.part is not None:
            return f"{first.name} from frame {first.part.first}"
        return f"{first.name} and {others:,} more" if others else first.name

    def identity(self) -> object:
        return self.digest.encode(), self.job.cutoffs


def shards_of(dataset: Dataset, job: Job, threads: int) -> Iterator[Shard]:
    for numbers in _groups(dataset):
        sources = [dataset.sources[number] for number in numbers]
        selections = [dataset.selections[number] for number in numbers]
        size = sum(dataset.sizes[number] for number in numbers)
        contents = [dataset.contents[number] for number in numbers] if dataset.cache else []
        digest = text_digest(*contents, *map(selection_digest, selections)) if contents else ""
        shard = Shard(job, sources, selections, numbers, size, digest)
        yield from _parts(shard, threads) if len(numbers) == 1 else [shard]


def _parts(whole: Shard, threads: int) -> Iterator[Shard]:
    parts = split_source(whole.sources[0], SHARD_BYTES, threads)
    for source in parts:
        if source.part is None:
            yield whole
            continue
        (chosen,) = whole.selections
        if chosen is not None and not len(
            chosen := within(chosen, source.part.first, source.part.stop or 2**62)
        ):
            continue
        digest = whole.digest and text_digest(whole.digest, repr(source.part))
        yield replace(
            whole, sources=[source], selections=[chosen], size=whole.size // len(parts), digest=digest
        )


def _groups(dataset: Dataset) -> Iterator[list[int]]:
    """Runs of sources. A run ends where a source's digest says so, which no other source can shift."""
    average = next(count for most, count in _SOURCES_A_SHARD if len(dataset.sources) <= most)
    group: list[int] = []
    for number, (size, chosen) in enumerate(zip(dataset.sizes, dataset.selections, strict=True)):
        if chosen is not None and not len(chosen):
            continue
        if size >= _ALONE_FROM_BYTES:
            yield from filter(None, (group, [number]))
            group = []
            continue
        group.append(number)
        token = dataset.contents[number] if dataset.cache else str(number)
        if (
            zlib.crc32(token.encode()) / 2**32 < max(1 / average, 4 * size / SHARD_BYTES)
            or len(group) >= 4 * average
        ):
            yield group
            group = []
    if group:
        yield group
