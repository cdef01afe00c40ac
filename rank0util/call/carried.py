"""What one process keeps from shard to shard, in a memo, an attribute, a global or an import.

Its later shards use that without reading it, so their records must be told. And when the call ends, the
process is put back as it began, since what a rank kept depends on which shards it happened to take.
"""

import copy
import math
import os
import re
import sys
import time
from collections.abc import Iterator
from pathlib import PurePath
from typing import Any

from rank0util.base.errors import ComputeError
from rank0util.base.heap import instances_of
from rank0util.base.origins import Origins, class_names
from rank0util.codec import Body
from rank0util.observe import Record, Row
from rank0util.state import Invocation, digest_of
from rank0util.state.calls import FACTS
from rank0util.state.changes import WAYS, Change, is_generator, state_of
from rank0util.state.handles import without_first_use
from rank0util.state.snapshot import Snapshot
from rank0util.state.variables import ABSENT, Variable
from rank0util.state.walk import LRU_CACHE

_KEPT_BYTES = 256 << 20
"""Of the arguments' arrays, so that a change can be taken back. A change to any other is an error."""
_CHEAP_SECONDS = 0.02
"""A slower look for changes is made only once the shards have taken as long.

Until then they count as changing.
"""
_MOST_COPIED = 200
"""Inputs that each later shard's record repeats. Beyond them, it names the earlier shard's record."""
_WORDS = re.compile(r"[^\W\d_]+|\d+")


class Carried:
    """It is made before the work is sent to the workers, and so each process has its own."""

    def __init__(self, title: str, call: Invocation, parameter: str) -> None:
        self._title, self._call, self._parameter = title, call, parameter
        self._first: Snapshot | None = None
        self._own: Snapshot | None = None
        """Of the shard that is running, or has failed."""
        self._reads, self._undecided = Record(), Record()
        self._after: str | None = None
        self._count, self._next_look = 0, 0.0

    def before_shard(self, shard: Any, *, undoes: bool) -> None:
        """`undoes` is False in a worker, which ends with the call."""
        if self._first is None:
            reached = self._call.reach(skim=True)
            self._variables, self._helpers, self._origins = (
                reached.variables,
                reached.functions,
                self._call.origins(),
            )
            self._first = self._last = Snapshot(self._variables, self._call.ignored, _KEPT_BYTES * undoes)
            generators = [
                seen for seen in self._first if is_generator(seen.value) and _is_argument(seen.label())
            ]
            self._generators = [(seen.value, copy.deepcopy(state_of(seen.value))) for seen in generators]
            self._memos = _Memos(self._origins)
        self._shard, self._own = (
            shard,
            Snapshot({self._parameter: Variable(shard)}, (), math.inf if undoes else 0),
        )
        self._undoes = undoes

    def after_shard(self, value: Any, body: Body, record: Record | None) -> dict[str, Any]:
        """Add to its `record` what earlier shards may have kept. Returns what its header must hold."""
        for generator, state in self._generators:  # Or the draws would depend on who took which shard.
            WAYS["restore"](generator, None, copy.deepcopy(state))
        assert self._own is not None
        own, self._own = self._own, None
        of_shard = own.changes()
        if self._undoes and of_shard:
            body.detach()  # It may hold the shard's memory.
            self._take_back(own, of_shard)
        reads = self._reads_of(record) if record is not None else Record()
        changes = self._look() if value is None or reads.stamps or reads.rows or not self._count else None
        self._refuse_if_lost([*of_shard, *(changes or ())], value, record)
        self._count += 1
        return {} if record is None else self._pass_on(record, reads, changes)

    def undo(self) -> None:
        snapshots, self._own, self._first = (self._own, self._first), None, None
        for snapshot in snapshots:
            if snapshot is not None:
                self._take_back(snapshot, snapshot.changes())

    def _look(self) -> list[Change] | None:
        """The changes since the last look, or None if it is too early for another."""
        if (start := time.monotonic()) < self._next_look:
            return None
        if changes := self._last.changes():
            now = {
                label: variable._replace(value=variable.now()) for label, variable in self._variables.items()
            }
            self._last = Snapshot(now, self._call.ignored)
        if (seconds := time.monotonic() - start) > _CHEAP_SECONDS:
            self._next_look = start + 3 * seconds
        return changes

    def _reads_of(self, record: Record) -> Record:
        """Those of its inputs that are not carried yet.

        The shard's own paths become rows that any shard can hold.
        """
        stamps = {
            path: stamp
            for path, stamp in record.stamps.items()
            if path not in record.outputs and self._reads.stamps.get(path) != stamp
        }
        rows = {row for row in record.rows if row.kind not in (*FACTS, "library")}
        for row in record.rows:
            if row.kind == "named" and row.detail.partition(".")[0] == f"argument {self._parameter}":
                rows.add(Row("tree", row.name, digest_of([[row.name], [row.state]])))
        contents = {path: record.contents[path] for path in stamps if path in record.contents}
        return Record(stamps, contents, rows=rows - self._reads.rows, problem=record.problem)

    def _pass_on(self, record: Record, reads: Record, changes: list[Change] | None) -> dict[str, Any]:
        record.include(self._reads)
        record.include(self._undecided)
        header = {"shard": {"id": os.urandom(8).hex(), "after": self._after}}
        if not (reads.stamps or reads.rows or reads.problem):
            return header
        by_user, by_library = self._memos.have_grown()
        if changes or by_user:
            self._undecided.include(reads)
            self._reads.include(self._undecided)
        elif (
            by_library or self._count == 1
        ):  # A library's own cache cannot be seen, and is mostly filled at once.
            self._reads.include(self._shared(reads))
        if changes is None:
            self._undecided.include(reads)
        else:
            self._undecided = Record()
        if len(self._reads.stamps) + len(self._reads.rows) > _MOST_COPIED:
            self._after, self._reads = header["shard"]["id"], Record(problem=self._reads.problem)
        return header

    def _shared(self, reads: Record) -> Record:
        """Without the files that are named after the shard."""
        parts = self._shard if type(self._shard) is tuple else [self._shard]
        stems = [PurePath(str(part)).stem for part in parts if issubclass(type(part), str | int | PurePath)]
        marks = [set(_words(stem)) for stem in stems if stem]

        def is_shared(path: str) -> bool:
            place = PurePath(path)
            return place.parent.name not in stems and not any(
                mark <= set(_words(place.name)) for mark in marks
            )

        stamps = {path: stamp for path, stamp in reads.stamps.items() if is_shared(path)}
        rows = {row for row in reads.rows if row.kind != "tree" and is_shared(row.name)}
        return Record(
            stamps,
            {path: reads.contents[path] for path in stamps if path in reads.contents},
            rows=rows,
            problem=reads.problem,
        )

    def _refuse_if_lost(self, changes: list[Change], value: Any, record: Record | None) -> None:
        """Refuse a change that is the shard's purpose, as against a memo or a model loaded on first use."""
        assert self._first is not None
        for change in changes:
            if change.is_of_content and "numpy memmap" in class_names(change.target.cls):
                raise ComputeError(
                    f"{self._title} wrote to the memory map {change.label}, and no change outlives the call. "
                    "Open the file inside the function."
                )
        has_written = record is not None and record.outputs
        for change in without_first_use(changes, self._first, self._helpers) if value is None else ():
            is_first_use = change.how == "assign" and (change.old is None or change.old is ABSENT)
            if _is_argument(change.label) or not (has_written or is_first_use):
                raise ComputeError(
                    f"{self._title} changed {change.label} and returned nothing. Each process has its own "
                    "copy, and no change outlives the call. Return each shard's part, and combine them with "
                    "merge=."
                )

    def _take_back(self, snapshot: Snapshot, changes: list[Change]) -> None:
        for change in reversed(changes):
            if change.how == "assign":
                snapshot.variables[change.target].assign(change.old, change.name)
            elif change.is_of_content and change.old is None:
                raise ComputeError(
                    f"{self._title} changed {change.label} in place, which cannot be taken back, so the "
                    "ranks would now differ. Change a copy, or pass "
                    f"key={{{change.label.partition('[')[0]!r}: None}}."
                )
            else:
                change.take_back()
        for seen in {change.target for change in changes if change.how == "item" and change.new is ABSENT}:
            WAYS["order"](seen.value, None, list(seen.items))


class _Memos:
    """The `lru_cache`s of the user's code and of libraries, and the user's modules."""

    def __init__(self, origins: Origins) -> None:
        self._origins, self._modules = origins, set(sys.modules)
        self._misses: dict[Any, int] | None = None

    def have_grown(self) -> tuple[bool, bool]:
        """Since the last time: the user's, and the libraries'.

        The first time, any that is filled has grown.
        """
        new = (
            [sys.modules.get(name) for name in sys.modules.keys() - self._modules]
            if len(sys.modules) != len(self._modules)
            else []
        )
        if self._misses is None or new:
            self._modules = set(sys.modules)
            caches = instances_of(LRU_CACHE)
            packages = {cache: str(cache.__module__).partition(".")[0] for cache in caches}
            ours = {"rank0util", *sys.stdlib_module_names}
            self._misses = {cache: 0 for cache in caches if packages[cache] not in ours} | (
                self._misses or {}
            )
        grown = {
            cache: misses
            for cache, before in self._misses.items()
            if (misses := cache.cache_info()[1]) != before
        }
        self._misses |= grown
        namespaces = [getattr(module, "__dict__", {}) for module in new if getattr(module, "__file__", None)]
        namespaces += [getattr(cache.__wrapped__, "__globals__", {"__name__": "builtins"}) for cache in grown]
        return any(map(self._origins.is_at_home, namespaces)), bool(namespaces)


def _is_argument(label: str) -> bool:
    return " " not in label.partition(".")[0].partition("[")[0]


def _words(text: str) -> Iterator[str]:
    return (word.lstrip("0") if word.isdigit() else word for word in _WORDS.findall(text))
