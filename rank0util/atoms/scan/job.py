"""What a scan is asked to do, and how one process does a piece of it."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

from rank0util.atoms.frames import FrameError
from rank0util.atoms.neighbors import Engine
from rank0util.atoms.readers import Chunk, ReadOptions
from rank0util.atoms.summary import Summary
from rank0util.errors import DatasetError

VERSION = 1
"""Part of every key. Raise it when a fix changes any result, so that no wrong number is served again."""


@dataclass(frozen=True)
class Job:
    cutoffs: tuple[float, ...]
    options: ReadOptions
    engine: Engine

    def summarize(
        self, chunks: Iterable[Chunk], names: Sequence[str] | None, after: Callable[[Chunk], object]
    ) -> Summary | None:
        """The summary of `chunks`, whose sources have these `names`. `after` is called after each."""
        return Summary.merged(self._summaries(chunks, names, after))

    def _summaries(
        self, chunks: Iterable[Chunk], names: Sequence[str] | None, after: Callable[[Chunk], object]
    ) -> Iterator[Summary]:
        for chunk in chunks:
            try:
                summary = Summary.of(chunk, self.cutoffs, self.engine)
            except FrameError as error:
                file = "" if names is None else f"{names[chunk.source[error.frame]]}, "
                raise DatasetError(f"{file}frame {chunk.index[error.frame]}: {error.fault}") from None
            after(chunk)
            yield summary
