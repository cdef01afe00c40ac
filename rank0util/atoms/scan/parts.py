"""Summaries of single files, kept in the cache: a new file costs only its own scan, and a run can resume.

Very many small files share entries, since writing an entry takes longer than scanning one of them. An entry
is filed under its first source's digest and lists the others. It is used only if all of them are still there.
"""

import time
from collections.abc import Iterator

from rank0util.atoms.scan.files import Dataset
from rank0util.atoms.summary import Summary
from rank0util.cache import Cache
from rank0util.log import logger

_ENTRY_EACH_UP_TO = 64
_SHARED_ENTRIES = 16
_MOST_SOURCES, _MOST_BYTES = 1000, 16 << 20
"""What one shared entry may cover, and so what is scanned again when one of its files changes."""
_SAVE_AFTER = 1.0
"""Seconds. A scan that meets a bad file sooner than this has nothing worth keeping, and leaves no entry."""

Group = list[int]
"""Rising indices of sources."""


class Parts:
    """The summaries of a dataset's parts so far, and the groups of sources that are still to be scanned."""

    def __init__(self, dataset: Dataset) -> None:
        self.dataset = dataset
        self._summaries: list[Summary] = []
        self._unsaved: list[tuple[Group, Summary, float]] = []
        self._first_added: float | None = None
        wanted = [i for i, chosen in enumerate(dataset.selections) if chosen is None or len(chosen)]
        self._cache = None if dataset.cache is None else Cache(dataset.cache)
        if self._cache is None:
            self.pending, self.all_cached = [wanted], False
            return
        self._digests = dataset.part_digests()
        left = self._load(self._cache, wanted)
        self.pending, self.all_cached = list(self._grouped(left)), not left
        if left and self._summaries:
            logger.info(
                "scanning %d of %d files; the results of the others are cached", len(left), len(wanted)
            )

    def add(self, group: Group, summary: Summary | None, seconds: float) -> None:
        """Take the summary of a group, whose sources it numbers from 0."""
        if summary is None:
            return
        self._summaries.append(summary.renumbered(group))
        self._unsaved.append((group, summary, seconds))
        self._first_added = self._first_added or time.monotonic()
        self.save_if_due()

    def save_if_due(self) -> None:
        if self._first_added is not None and time.monotonic() - self._first_added > _SAVE_AFTER:
            self.save()

    def save(self) -> None:
        while self._unsaved:
            group, summary, seconds = self._unsaved.pop(0)
            if self._cache is not None and not self.dataset.changed(group):
                members = " ".join(self._digests[index] for index in group)
                value = {"sources": members, "summary": summary.to_data()}
                more = f" and {len(group) - 1:,} more" * (len(group) > 1)
                name = f"part of dataset_stats: {self.dataset.sources[group[0]].name}{more}"
                self._cache.save(self._digests[group[0]], value, name=name, seconds=seconds)

    def merged(self) -> Summary | None:
        return Summary.merged(self._summaries.pop() for _ in range(len(self._summaries)))

    def _load(self, cache: Cache, wanted: list[int]) -> list[int]:
        """Load what is stored, and return the sources that it does not cover."""
        left = {self._digests[index]: index for index in wanted}
        stored = cache.digests()
        for digest in [digest for digest in left if digest in stored]:
            entry = cache.load(digest) if digest in left else None
            if entry is None:
                continue
            members = entry.value["sources"].split()
            group = [left.get(member, -1) for member in members]
            if min(group) >= 0 and group == sorted(group):
                self._summaries.append(Summary.from_data(entry.value["summary"]).renumbered(group))
                for member in members:
                    del left[member]
        return list(left.values())

    def _grouped(self, sources: list[int]) -> Iterator[Group]:
        most = 1 if len(sources) <= _ENTRY_EACH_UP_TO else min(len(sources) // _SHARED_ENTRIES, _MOST_SOURCES)
        group: Group = []
        held = 0
        for source in sources:
            size = self.dataset.sizes[source]
            if group and (len(group) >= most or held + size > _MOST_BYTES):
                yield group
                group, held = [], 0
            group.append(source)
            held += size
        if group:
            yield group
