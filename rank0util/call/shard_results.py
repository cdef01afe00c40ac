"""The shards' results on the first rank. They wait in the cache or in a spool, not in memory."""

import os
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol

from rank0util import codec
from rank0util.base.errors import CoordinationError
from rank0util.base.log import logger
from rank0util.cache import Cache, Entry
from rank0util.call import entries
from rank0util.call.shard_runner import ShardWork, Task
from rank0util.call.verify import Verification, is_verifying
from rank0util.call.work import Produced, Work
from rank0util.dataset import CallFiles, Items
from rank0util.observe import Present, Record
from rank0util.state import CallKey, Invocation

_SPOOL_IN_MEMORY = 16 << 20


class Sharded(Protocol):
    """What the results need of a `ShardedCall`."""

    title: str
    function: Callable[..., Any]
    cache: Cache | None
    files: CallFiles
    refresh: bool
    observed: bool

    @property
    def shards(self) -> Sequence[Any]: ...
    @property
    def keys(self) -> list[CallKey]: ...
    @property
    def common_key(self) -> CallKey: ...
    def present(self) -> Present | None: ...
    def header(self, key: CallKey) -> dict[str, Any]: ...
    def name_of(self, shard: Any) -> str: ...
    def changed_in_shard(self, index: int) -> list[str]: ...
    def work(self, header: Mapping[str, Any] | None) -> Work: ...
    def shard_work(self, workers: int) -> ShardWork: ...
    def reduce(self, results: Sequence[Any]) -> Any: ...
    def decode(self, buffer: codec.Buffer) -> Any: ...


class ShardResults(Sequence[Any]):
    def __init__(self, call: Sharded) -> None:
        self._call = call
        self._started = time.monotonic()
        self._cached: dict[int, tuple[str, str]] = {}
        """The name and checksum of each shard's entry."""
        self._decoded: dict[int, Any] = {}
        """The first few megabytes of those entries' values, until they are merged."""
        self._record = Record()
        self._checks: dict[int, Verification] = {}
        self._written_in: set[str] = set()
        """The paths in the arguments that hold the shards' outputs."""
        self._spooled: dict[int, tuple[int, int]] = {}
        self._spool = tempfile.SpooledTemporaryFile(_SPOOL_IN_MEMORY)  # noqa: SIM115
        # The inputs that all shards share can be a whole tree of files, too many to look at for each.
        self._shared_changes: set[str] = set()
        self._next_look = 0.0
        self._stored_since_look: list[tuple[Path, set[str]]] = []

    def pending(self) -> list[int]:
        """The indices of the shards that the cache lacks."""
        call = self._call
        if call.cache is not None and not call.refresh:
            self._take_hits(call.cache)
        pending = [index for index in range(len(self)) if index not in self._cached]
        if self._cached and not pending:
            logger.info("%s: cache hit for every shard, so only the merge is left", call.title)
        elif self._cached:
            logger.info(
                "%s: computing %d of %d shards; the others are cached", call.title, len(pending), len(self)
            )
        return pending

    def task(self, index: int) -> Task:
        call, shard = self._call, self._call.shards[index]
        return Task(index, call.name_of(shard), shard, call.header(call.keys[index]) if call.cache else None)

    def add(self, index: int, encoded: codec.Encoded) -> None:
        call, path = self._call, None
        if check := self._checks.pop(index, None):
            check.compare(encoded)
        self._inherit(encoded.header)
        call.files.expect(encoded.header)
        written_in = set(encoded.header.get("written_in", ()))
        is_sound = call.cache is not None and self._changed_shared_inputs() <= written_in
        if (
            call.cache is not None
            and is_sound
            and not entries.why_not_stored(encoded, call.changed_in_shard(index))
        ):
            present = call.present() if call.refresh or check else None
            path = entries.store(
                call.cache, call.keys[index], encoded, present, call.files.staging.folders, sync=False
            )
        if path is not None:
            self._stored_since_look.append((path, written_in))
        start = self._spool.seek(0, os.SEEK_END)
        if path is None or start + encoded.nbytes <= _SPOOL_IN_MEMORY:
            encoded.write_to(self._spool)
            self._spooled[index] = start, encoded.nbytes
        else:
            self._cached[index] = Cache.name_of(path), encoded.checksum

    def require_all(self) -> None:
        if missing := len(self) - len(self._cached.keys() | self._spooled.keys()):
            raise CoordinationError(f"{self._call.title}: {missing} of {len(self)} shards gave no result")

    def merged(self, header: Mapping[str, Any] | None, finished: Callable[[], None]) -> Produced:
        call = self._call
        work = call.work(header and {**header, "written_in": sorted(self._written_in)})
        work = work._replace(
            call=Invocation(call.reduce, (self,), {}, {}), merges=(call.function, self._started, self._record)
        )
        return work.produce("cpu", finished)

    def close(self) -> None:
        self._spool.close()
        if self._stored_since_look:
            self._next_look = 0.0
            self._changed_shared_inputs()

    def __len__(self) -> int:
        return len(self._call.shards)

    def __getitem__(self, index: Any) -> Any:
        call, index = self._call, range(len(self))[index]
        for value in self._kept(index):
            if type(value) is not Items or all(map(call.files.staging.has, value.files())):
                return value
        # Somebody has removed or replaced the entry meanwhile.
        with (work := call.shard_work(1)).in_this_process():
            call.files.expect((encoded := work.produce(call.shards[index], None)).header)
            return call.decode(encoded.joined())

    def _kept(self, index: int) -> list[Any]:
        """The shard's value, or nothing."""
        call = self._call
        if index in self._decoded:
            return [self._decoded.pop(index)]
        if index in self._spooled:
            start, size = self._spooled[index]
            self._spool.seek(start)
            return [call.decode(self._spool.read(size))]
        assert call.cache is not None
        name, checksum = self._cached[index]
        entry = call.cache.open(name)
        return [call.decode(entry.buffer)] if entry and codec.checksum_of(entry.buffer) == checksum else []

    def _take_hits(self, cache: Cache) -> None:
        call, present, room = self._call, self._call.present(), _SPOOL_IN_MEMORY
        headers = {}
        for index, key in enumerate(call.keys):
            entry: Entry | None = entries.look_up(cache, key, present).entry
            if entry is not None and call.observed and is_verifying():
                self._checks[index] = Verification(
                    f"{call.title}, shard {index}", entry, call.function, call.files
                )
            elif (
                entry is not None
                and call.files.expect(entry.header)
                and (decoded := cache.decoded(entry, call.function))
            ):
                self._cached[index], headers[index] = (entry.name, decoded.checksum), entry.header
                if (room := room - len(entry.buffer)) > 0:
                    self._decoded[index] = decoded.value
        for index in _holding(headers):
            self._inherit(headers.pop(index))
        for index in headers:
            del self._cached[index]
            self._decoded.pop(index, None)

    def _inherit(self, header: Mapping[str, Any]) -> None:
        """The merged result depends on all that a shard read and wrote."""
        if "record" in header:
            self._record.include(Record.from_json(header["record"]))
            self._written_in.update(header["written_in"])

    def _changed_shared_inputs(self) -> set[str]:
        """As of the last look. What was stored since the one before goes, unless its own work wrote there."""
        start, key = time.monotonic(), self._call.common_key
        if start >= self._next_look:
            changed, roots = key.changed_inputs(), [path for path, *_ in key.scope.named]
            self._shared_changes = {
                root for root in roots if entries.beside_outputs(changed, [root]) != changed
            }
            self._shared_changes.update(entries.beside_outputs(changed, roots))
            for path, written_in in self._stored_since_look:
                if not self._shared_changes <= written_in:
                    path.unlink(missing_ok=True)
            self._stored_since_look.clear()
            self._next_look = start + 20 * (time.monotonic() - start)
        return self._shared_changes


def _holding(headers: Mapping[int, Mapping[str, Any]]) -> list[int]:
    """A shard that ran after another, and may have used what that one kept, holds only if that one does."""
    followers: dict[str | None, list[int]] = {}
    for index, header in headers.items():
        followers.setdefault(header.get("shard", {}).get("after"), []).append(index)
    holding = followers.pop(None, [])
    for index in holding:
        holding += followers.pop(headers[index].get("shard", {}).get("id"), [])
    return holding
