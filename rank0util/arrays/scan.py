"""The statistics of files as one sharded call."""

import contextlib
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from rank0util.arrays import plan as planning
from rank0util.arrays.contents import Contents
from rank0util.arrays.fields import Field, naming
from rank0util.arrays.files import Fields, is_zarr_store, open_fields
from rank0util.arrays.moments import Moments, from_data, to_data
from rank0util.arrays.pieces import Part, Piece, measure
from rank0util.arrays.plan import Plan, Planned
from rank0util.arrays.request import Request, View
from rank0util.base.errors import DatasetError
from rank0util.base.threads import ThreadPool
from rank0util.call import Call, Options, ShardedCall
from rank0util.processes import WorkerOptions
from rank0util.state import CallKey, call_key, digest_of

VERSION = 2
"""Raise it with any change to the results. The key does not cover our own code."""

_VALUES_WORTH_A_WORKER = 1 << 27
"""A worker takes about as long to start as this many compressed values take to scan."""


@dataclass(frozen=True)
class Shard:
    """Pieces of one file, with all that another rank needs to measure them."""

    pieces: tuple[Piece, ...]
    paths: Mapping[int, str]
    view: View
    contents: object

    def identity(self) -> bytes:
        how = [(each.axes, each.weights, each.is_lag, each.diff) for each in self.pieces]
        pairs = [[(one.slot, one.later, one.before_axes) for one in each.pairs] for each in self.pieces]
        return _as_bytes((self.contents, how, pairs, tuple(self.view)))

    @property
    def values(self) -> int:
        return sum(map(_values, self.pieces))


def _measure_shard(shard: Shard, has_spare_cpu: bool) -> list[list[dict[str, Any]]]:
    with contextlib.ExitStack() as stack:
        opened: dict[int, Fields] = {}
        for source, path in shard.paths.items():
            with naming(path):
                opened[source] = stack.enter_context(open_fields(path, shard.view.zeros))

        # zarr decompresses without the GIL, and so alongside the sums.
        reads_ahead = has_spare_cpu and all(map(is_zarr_store, shard.paths.values()))
        reader = stack.enter_context(ThreadPool(1)) if reads_ahead else None

        def field_of(part: Part) -> Field:
            return shard.view.of(opened[part.source][part.name])

        results = []
        for piece in shard.pieces:
            with naming(shard.paths[piece.part.source]), naming(piece.part.name or "the array"):
                results.append(list(map(to_data, measure(piece, field_of, reader))))
        return results


def _report(
    files: object,
    keys: object,
    axis: object,
    keep: object,
    select: object,
    diff: object,
    lags: object,
    weights: object,
    rename: object,
    zeros: object,
    same_units: object,
    axis_is_default: object,
) -> None:
    """Never called. Its parameters are what the result's key is made of, and what a miss names."""


_measure_shard.__qualname__ = _report.__qualname__ = "array_stats"  # as logs and `cache list` call them


@dataclass(frozen=True)
class Scanned:
    by_lag: list[dict[str | None, Moments]]
    notes: list[str]
    ambiguity: str | None
    named: bool
    """Whether the arrays were asked for by name, so that none may be left out."""
    units: dict[str | None, str | None]

    @property
    def arrays(self) -> dict[str | None, Moments]:
        return self.by_lag[0]


class ArrayScan(ShardedCall):
    """Only the first rank plans. With `single`, a file of several arrays is refused before it is scanned."""

    observed = False
    worker_options = WorkerOptions(lean=True)
    self_explanatory = (DatasetError,)

    def __init__(
        self,
        paths: Sequence[str],
        request: Request,
        *,
        single: bool,
        cache: Any,
        workers: int,
        distributed: bool,
    ) -> None:
        key = {"shard": Shard.identity, "has_spare_cpu": None}
        options = Options(cache=cache, key=key, version=VERSION, sharded=True, workers=workers)
        agree = {"paths": list(paths), **request.identity()}
        super().__init__(_measure_shard, (None,), {"has_spare_cpu": False}, options, agree)
        self.all_ranks_work = distributed
        self._paths, self._request = paths, request
        self._plan = Plan(request, paths, single=single)
        self._planned: list[list[Planned]] = []

    def scanned(self, *, local: bool) -> Scanned:
        stored = self.run(local=local).value
        by_lag = [{name: from_data(data) for name, data in arrays} for arrays in stored["by_lag"]]
        return Scanned(
            by_lag, stored["notes"], stored["ambiguity"], bool(self._request.keys), dict(stored["units"])
        )

    @cached_property
    def shards(self) -> Sequence[Shard]:
        if self._from_all_arrays:
            return []
        for source, path in enumerate(self._paths):
            with naming(path), open_fields(path, self._request.zeros) as fields:
                self._plan.add(source, fields)
        # Opening a file takes a while, so its small arrays go together. A block of a large one goes alone.
        groups: dict[int, list[Planned]] = {}
        for planned in self._plan.pieces():
            group = groups.setdefault(planned.piece.part.source, [])
            if group and sum(_values(each.piece) for each in [*group, planned]) <= planning.PIECE_VALUES:
                group.append(planned)
            else:
                groups[planned.piece.part.source] = group = [planned]
                self._planned.append(group)
        return [self._shard(tuple(planned.piece for planned in group)) for group in self._planned]

    def compared(self) -> dict[str, str | None]:
        return Call.compared(self)

    def key(self, directory: Path) -> CallKey:
        """Made without opening any file as arrays, so that a hit imports no reader."""
        return self._key_for(self._request)

    def changed_inputs(self, key: CallKey) -> list[str]:
        return self._plan.external or self._contents.changed()

    def changed_in_shard(self, index: int) -> list[str]:
        parts = (part for piece in self.shards[index].pieces for part in piece.parts)
        return self._plan.external or self._contents.changed(parts)

    def name_of(self, shard: Shard) -> str:
        part = shard.pieces[0].part
        return ": ".join(filter(None, [shard.paths[part.source], part.name]))

    def useful_workers(self, pending: Sequence[Shard]) -> int:
        return min(len(pending), sum(shard.values for shard in pending) // _VALUES_WORTH_A_WORKER)

    def keywords(self, workers: int) -> Mapping[str, Any]:
        return {"has_spare_cpu": self.options.workers >= 2 * workers}

    def reduce(self, results: Sequence[Any]) -> dict[str, Any]:
        if self._from_all_arrays:
            return self._from_all_arrays
        totals = self._plan.merged(
            (planned, list(map(from_data, data)))
            for group, result in zip(self._planned, results, strict=True)
            for planned, data in zip(group, result, strict=True)
        )
        return {
            "by_lag": [[(name, to_data(moments)) for name, moments in arrays.items()] for arrays in totals],
            "units": list(self._plan.units().items()),
            "notes": list(self._plan.notes.values()),
            "ambiguity": self._plan.ambiguity,
            "partial": self._plan.in_some_sources_only(),
        }

    @cached_property
    def _from_all_arrays(self) -> dict[str, Any] | None:
        """The named arrays' share of an earlier result for all the arrays."""
        keys = set(self._request.keys)
        entry = self.cache and keys and self.cache.load(self._key_for(replace(self._request, keys=())).digest)
        if not entry or keys & set(entry.value["partial"]):
            return None
        by_lag = [[(name, data) for name, data in arrays if name in keys] for arrays in entry.value["by_lag"]]
        notes = [note for note in entry.value["notes"] if "leaving out" not in note]
        return (
            entry.value | {"by_lag": by_lag, "notes": notes, "ambiguity": None}
            if len(by_lag[0]) == len(keys)
            else None
        )

    @cached_property
    def _contents(self) -> Contents:
        assert self.cache is not None
        return Contents(self._paths, self.cache.directory)

    def _key_for(self, request: Request) -> CallKey:
        arguments = {"files": self._contents.identity(), **request.identity()}
        return call_key(_report, (), arguments, key=dict.fromkeys(arguments, _as_bytes), version=VERSION)

    def _shard(self, pieces: tuple[Piece, ...]) -> Shard:
        parts = [part for piece in pieces for part in piece.parts]
        contents = None if self.cache is None else [self._contents.identity_of(part) for part in parts]
        return Shard(
            pieces, {part.source: self._paths[part.source] for part in parts}, self._request.view, contents
        )


def _as_bytes(value: object) -> bytes:
    """A key would take a variable's name for a path, if a file of that name happened to exist."""
    return digest_of(value).encode()


def _values(piece: Piece) -> int:
    return math.prod(map(len, piece.part.index))
