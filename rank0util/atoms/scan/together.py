"""The scan spread over all ranks.

It runs in rounds. Rank 0 lays the next sources end to end, cuts them into one equal share of bytes for each
rank, and stores what comes back. So a file of any size is shared, and an interrupted run loses one round.
"""

import functools
import itertools
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from rank0util.atoms.readers import Chunk, Source, count_frames, read_chunks
from rank0util.atoms.readers.selection import Selection
from rank0util.atoms.scan.files import Dataset
from rank0util.atoms.scan.job import Job
from rank0util.atoms.scan.parts import Group, Parts
from rank0util.atoms.scan.progress import progress_bar
from rank0util.atoms.summary import Summary
from rank0util.call import spread
from rank0util.ranks import world

_ROUND_BYTES = 1 << 30
"""For each rank."""

_T = TypeVar("_T")


@dataclass(frozen=True)
class _Piece:
    """Some frames of source number `member` of the round's group number `group`."""

    group: int
    member: int
    source: Source
    frames: Selection


def scan_together(
    job: Job, begin: Callable[[], Parts | _T], end: Callable[[Parts], _T], agree: Mapping[str, Any]
) -> _T:
    """Every rank calls this and gets what `end` returns. Both functions run on rank 0 alone.

    `begin` gives the parts to complete, or at once the result.
    """
    leader = _Leader(begin, end)

    def work(shares: list[list[_Piece]], rank: int, size: int, check: Callable[[], object]) -> list[Any]:
        return list(_scan(job, shares[rank] if rank < len(shares) else [], check, show=rank == 0))

    while True:
        result: list[_T] = spread("dataset_stats", leader.plan, work, leader.finish, agree=agree)
        if result:
            return result[0]


class _Leader(Generic[_T]):
    def __init__(self, begin: Callable[[], Parts | _T], end: Callable[[Parts], _T]) -> None:
        self._begin, self._end = functools.cache(begin), end
        self._round: list[Group] = []

    def plan(self) -> list[list[_Piece]]:
        parts, ranks = self._begin(), world().size
        self._round, held = [], 0
        if not isinstance(parts, Parts):
            return []
        while parts.pending and held < ranks * _ROUND_BYTES:
            self._round.append(parts.pending.pop(0))
            held += sum(parts.dataset.sizes[index] for index in self._round[-1])
        return _shares(parts.dataset, self._round, ranks)

    def finish(self, shares: object, results: list[list[Any]]) -> list[_T]:
        """The final result, in a list that is empty while rounds remain."""
        parts = self._begin()
        if not isinstance(parts, Parts):
            return [parts]
        pieces = defaultdict(list)
        for number, data, seconds in itertools.chain.from_iterable(results):
            pieces[number].append((Summary.from_data(data), seconds))
        for number, done in pieces.items():
            summaries, times = zip(*done, strict=True)
            parts.add(self._round[number], Summary.merged(summaries), sum(times))
        if not parts.pending:
            return [self._end(parts)]
        parts.save()
        return []


def _shares(dataset: Dataset, groups: list[Group], ranks: int) -> list[list[_Piece]]:
    shares: list[list[_Piece]] = [[] for _ in range(ranks)]
    # On this scale each rank's share is `total` long.
    total, start = sum(dataset.sizes[index] + 1 for group in groups for index in group), 0
    for number, group in enumerate(groups):
        for member, index in enumerate(group):
            source, frames = dataset.sources[index], dataset.selections[index]
            length = (dataset.sizes[index] + 1) * ranks
            owners = range(start // total, (start + length - 1) // total + 1)
            if len(owners) > 1 and frames is None:
                frames = range(count_frames(source)) or None
            if frames is None:
                shares[owners[0]].append(_Piece(number, member, source, None))
            else:
                cuts = [
                    0,
                    *((rank * total - start) * len(frames) // length for rank in owners[1:]),
                    len(frames),
                ]
                for rank, (first, last) in zip(owners, itertools.pairwise(cuts), strict=True):
                    shares[rank].append(_Piece(number, member, source, frames[first:last]))
            start += length
    return shares


def _scan(
    job: Job, share: list[_Piece], check: Callable[[], object], show: bool
) -> Iterator[tuple[Any, ...]]:
    with progress_bar(lambda: None, wanted=show and bool(share)) as advance:

        def after(chunk: Chunk) -> None:
            advance(chunk)
            check()

        for number, members in itertools.groupby(share, lambda piece: piece.group):
            pieces, started = list(members), time.monotonic()
            chunks = read_chunks([p.source for p in pieces], job.options, [p.frames for p in pieces])
            summary = job.summarize(chunks, [piece.source.name for piece in pieces], after)
            if summary is not None:
                data = summary.renumbered([piece.member for piece in pieces]).to_data()
                yield number, data, time.monotonic() - started
