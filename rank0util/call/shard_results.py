"""The shards' results on the first rank. They wait in the cache or in a spool, not in memory."""

import os
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rank0util import codec
from rank0util.base.errors import CoordinationError
from rank0util.base.log import logger
from rank0util.call import entries
from rank0util.state import Record

if TYPE_CHECKING:
    from rank0util.call.shards import ShardedCall

_SPOOL_IN_MEMORY = 16 << 20
_NOTES = 4


class ShardResults(Sequence[Any]):
    def __init__(self, call: "ShardedCall") -> None:
        self._call = call
        self._started = time.monotonic()
        self._cached: dict[int, str] = {}
        """The checksum of each shard's entry."""
        self._decoded: dict[int, Any] = {}
        """The first few megabytes of those entries' values, until they are merged."""
        self._record = Record()
        self._notes: dict[str, None] = {}
        self._spooled: dict[int, tuple[int, int]] = {}
        self._spool = tempfile.SpooledTemporaryFile(_SPOOL_IN_MEMORY)  # noqa: SIM115
        # The inputs that all shards share can be a whole tree of files, too many to look at for each.
        self._shared_changes: list[str] = []
        self._next_look = 0.0
        self._stored_since_look: list[Path] = []

    def pending(self) -> list[int]:
        """The indices of the shards that the cache lacks."""
        call, room = self._call, _SPOOL_IN_MEMORY
        if call.cache is not None and not call.refresh:
            for index, key in enumerate(call.keys):
                if entry := call.look_up(key).entry:
                    self._cached[index] = codec.checksum_of(entry.buffer)
                    self._inherit(entry.header)
                    if (room := room - len(entry.buffer)) > 0:
                        self._decoded[index] = entry.value
        pending = [index for index in range(len(self)) if index not in self._cached]
        if self._cached and not pending:
            logger.info("%s: cache hit for every shard, so only the merge is left", call.title)
        elif self._cached:
            logger.info(
                "%s: computing %d of %d shards; the others are cached", call.title, len(pending), len(self)
            )
        return pending

    def header(self, index: int) -> Mapping[str, Any] | None:
        call = self._call
        return None if call.cache is None else call.keys[index].header(0, observed=call.observed)

    def add(self, index: int, encoded: codec.Encoded) -> None:
        call, path = self._call, None
        self._inherit(encoded.header)
        if call.cache is not None and not self._look_at_shared_inputs():
            path = entries.store(
                call.cache, call.keys[index], encoded, call.changed_in_shard(index), sync=False
            )
        if path is not None:
            self._stored_since_look.append(path)
        start = self._spool.seek(0, os.SEEK_END)
        if path is None or start + encoded.nbytes <= _SPOOL_IN_MEMORY:
            encoded.write_to(self._spool)
            self._spooled[index] = start, encoded.nbytes
        else:
            self._cached[index] = encoded.checksum

    def require_all(self) -> None:
        if missing := len(self) - len(self._cached.keys() | self._spooled.keys()):
            raise CoordinationError(f"{self._call.title}: {missing} of {len(self)} shards gave no result")

    def merged(self, header: Mapping[str, Any] | None, finished: Callable[[], None]) -> codec.Encoded:
        call = self._call
        if header is not None and self._notes:
            header = {**header, "notes": list(self._notes)[:_NOTES]}
        work = entries.Work(call.title, call.reduce, (self,), {}, header, call.function, self._started)
        return work._replace(watched=0, inherited=self._record).produce("cpu", finished)

    def close(self) -> None:
        self._spool.close()
        if self._stored_since_look:
            self._next_look = 0.0
            self._look_at_shared_inputs()

    def __len__(self) -> int:
        return len(self._call.shards)

    def __getitem__(self, index: Any) -> Any:
        call, index = self._call, range(len(self))[index]
        if index in self._decoded:
            return self._decoded.pop(index)
        if index in self._spooled:
            start, size = self._spooled[index]
            self._spool.seek(start)
            return call.decode(self._spool.read(size))
        assert call.cache is not None
        entry = call.cache.load(call.keys[index].digest, home=call.function)
        if entry and codec.checksum_of(entry.buffer) == self._cached[index]:
            return entry.value
        # Somebody has removed or replaced the entry meanwhile.
        return call.decode(call.shard_work(1).produce(call.shards[index], None).joined())

    def _inherit(self, header: Mapping[str, Any]) -> None:
        """The merged result depends on all that a shard read."""
        if "inputs" in header:
            self._record.include(Record.from_json(header["inputs"]))
            self._notes |= dict.fromkeys(header["notes"])

    def _look_at_shared_inputs(self) -> list[str]:
        """Those that have changed, as of the last look. What was stored since the look before is removed."""
        start = time.monotonic()
        if start >= self._next_look and not self._shared_changes:
            self._shared_changes = self._call.common_key.changed_inputs()
            for path in self._stored_since_look if self._shared_changes else ():
                path.unlink(missing_ok=True)
            self._stored_since_look.clear()
            self._next_look = start + 20 * (time.monotonic() - start)
        return self._shared_changes
