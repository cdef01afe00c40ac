"""What a scan is asked to do, and how one process does a piece of it."""

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from rank0util.atoms.frames import FrameError
from rank0util.atoms.neighbors import Engine
from rank0util.atoms.readers import Chunk, ReadOptions
from rank0util.atoms.summary import Summary
from rank0util.base.errors import DatasetError
from rank0util.base.progress import Progress
from rank0util.scan.memory import keep_freed_blocks

VERSION = 3
"""Part of every key. Raise it when a fix changes any result, so that no wrong number is served again."""


@dataclass(frozen=True)
class Job:
    cutoffs: tuple[float, ...]
    options: ReadOptions

    def summaries(
        self, chunks: Iterable[Chunk], names: Sequence[str] | None, engine: Engine, *, progress: bool
    ) -> Iterator[Summary]:
        """One for each of `chunks`, whose sources have these `names`."""
        keep_freed_blocks()
        for chunk in _with_progress(chunks) if progress else chunks:
            try:
                yield Summary.of(chunk, self.cutoffs, engine)
            except FrameError as error:
                file = "" if names is None else f"{names[chunk.source[error.frame]]}, "
                raise DatasetError(f"{file}frame {chunk.index[error.frame]}: {error.fault}") from None


def _with_progress(chunks: Iterable[Chunk]) -> Iterator[Chunk]:
    with contextlib.closing(Progress("dataset_stats", None, "frames")) as progress:
        for chunk in chunks:
            yield chunk
            progress.advance(len(chunk.frames))
