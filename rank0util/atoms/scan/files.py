"""A dataset on disk, and what identifies it by content. Nothing is looked at until it is asked for."""

import itertools
from collections.abc import Iterable, Sequence
from functools import cached_property
from pathlib import Path

import xxhash

from rank0util.atoms.readers import ReadOptions, Selection, Source, as_array, count_frames, find_sources
from rank0util.atoms.scan.choice import Choice, FrameChoice, in_each_source, parse_choice
from rank0util.base.errors import DatasetError
from rank0util.state import FileSet, digest_of


class Dataset:
    def __init__(
        self, paths: Sequence[str], frames: FrameChoice | None, options: ReadOptions, cache: Path | None
    ) -> None:
        self.paths, self.options, self.cache = paths, options, cache
        self._frames = frames

    @cached_property
    def sources(self) -> list[Source]:
        if not self.paths:
            raise DatasetError("rank 0 must be given the data; only the other ranks may pass None")
        return find_sources(self.paths, self.options)

    @cached_property
    def selections(self) -> Sequence[Selection]:
        if self._choice is None:
            return [None] * len(self.sources)
        return in_each_source(self._choice, self._counts)

    @property
    def first_frames(self) -> list[int] | None:
        """The dataset's number for each source's first frame. Known only where there is a selection."""
        return None if self._choice is None else [0, *itertools.accumulate(self._counts)]

    @cached_property
    def _counts(self) -> list[int]:
        return [count_frames(source) for source in self.sources]

    @cached_property
    def sizes(self) -> list[int]:
        """Each source's bytes."""
        if self.cache is None:
            return [sum(Path(file).stat().st_size for file in source.files) for source in self.sources]
        sizes = self._files.sizes
        return [sum(sizes[span.start : span.stop]) for span in self._spans]

    def identity(self) -> dict[str, bytes]:
        """All that decides the report. The paths that were given do not, so a copy of the data is a hit."""
        places = [(source.argument, source.relative) for source in self.sources]
        choice = self._choice
        frames = repr(choice.indices(2**62)) if isinstance(choice, slice) else digest_of(choice)
        return {"files": text_digest(ascii(places), *self.contents).encode(), "frames": frames.encode()}

    def changed(self, sources: Iterable[int] | None = None) -> list[str]:
        """The files of these sources, or of all, that were written to since their digests were taken."""
        if sources is None:
            return self._files.changed()
        return self._files.changed(itertools.chain.from_iterable(self._spans[index] for index in sources))

    @cached_property
    def _choice(self) -> Choice | None:
        return None if self._frames is None else parse_choice(self._frames)

    @cached_property
    def _files(self) -> FileSet:
        return FileSet([file for source in self.sources for file in source.files], self.cache)

    @cached_property
    def _spans(self) -> list[range]:
        """Where each source's files are in `_files`."""
        ends = itertools.accumulate((len(source.files) for source in self.sources), initial=0)
        return [range(*pair) for pair in itertools.pairwise(ends)]

    @cached_property
    def contents(self) -> list[str]:
        """For each source, a digest of its bytes and of how they are read."""
        options, digests = self.options, self._files.digests
        keys = ascii(
            (options.energy_key, options.forces_key, options.cell, options.units, options.unfinished)
        )
        type_map = ascii(options.type_map)
        return [
            text_digest(
                source.layout, keys, type_map * source.needs_type_names, *digests[span.start : span.stop]
            )
            for source, span in zip(self.sources, self._spans, strict=True)
        ]


def text_digest(*texts: str) -> str:
    return xxhash.xxh3_128_hexdigest("\0".join(texts).encode(errors="surrogatepass"))


def selection_digest(frames: Selection) -> str:
    return "" if frames is None else xxhash.xxh3_128_hexdigest(as_array(frames).tobytes())
