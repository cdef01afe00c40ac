"""The first rank's queue, which hands the next shards to whoever is free and takes their results."""

import collections
import threading
import time
from collections.abc import Sequence

from rank0util import codec
from rank0util.base.progress import Progress
from rank0util.call.shard_results import ShardResults
from rank0util.call.shard_runner import Batch, Finished

_BATCH_SECONDS = 0.02
_LEAST_BATCHES = 500
"""Tiny shards go out several at a time, but only while this many such batches remain."""


class ShardQueue:
    def __init__(self, title: str, results: ShardResults, pending: Sequence[int]) -> None:
        self._results = results
        self._waiting = collections.deque(pending)
        self._running: dict[int, float] = {}
        self._seconds_a_shard = _BATCH_SECONDS
        self._progress = Progress(title, len(pending), "shards")
        self._lock = threading.Lock()

    def exchange(self, finished: Finished, wanted: int, failed: Sequence[int]) -> tuple[list[Batch], int]:
        """Take results, and return up to `wanted` batches with the number of shards that are running.

        Once any shard has `failed`, no more are handed out. Any thread may call this.
        """
        with self._lock:
            if finished:
                self._seconds_a_shard = (time.monotonic() - self._running[finished[0][0]]) / len(finished)
            for index, buffer in finished:
                self._results.add(index, codec.Encoded.of(buffer))
                del self._running[index]
            self._progress.advance(len(finished))
            for index in failed:
                self._waiting.clear()
                del self._running[index]
            return [self._batch() for _ in range(wanted) if self._waiting], len(self._running)

    def close(self) -> None:
        with self._lock:
            self._waiting.clear()
            self._progress.close()

    def _batch(self) -> Batch:
        size = min(
            len(self._waiting) // _LEAST_BATCHES, int(_BATCH_SECONDS / max(self._seconds_a_shard, 1e-6))
        )
        indices = [self._waiting.popleft() for _ in range(max(1, size))]
        self._running.update(dict.fromkeys(indices, time.monotonic()))
        return list(map(self._results.task, indices))
