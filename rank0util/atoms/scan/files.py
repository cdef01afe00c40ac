"""A dataset on disk, and what identifies it by content. Nothing is looked at until it is asked for."""

import itertools
from collections.abc import Iterable, Sequence
from functools import cached_property
from pathlib import Path

import xxhash

from rank0util.atoms.readers import Source, count_frames, find_sources
from rank0util.atoms.readers.selection import Selection, as_array
from rank0util.atoms.scan.choice import Choice, FrameChoice, in_each_source, parse_choice
from rank0util.atoms.scan.job import VERSION, Job
from rank0util.keys import FileSet, digest_of


class Dataset:
    def __init__(
        self, paths: Sequence[str], frames: FrameChoice | None, job: Job, cache: Path | None
    ) -> None:
        self.paths, self.job, self.cache = paths, job, cache
        self._frames = frames

    @cached_property
    def sources(self) -> list[Source]:
        return find_sources(self.paths)

    @cached_property
    def selections(self) -> Sequence[Selection]:
        if self._choice is None:
            return [None] * len(self.sources)
        return in_each_source(self._choice, [count_frames(source) for source in self.sources])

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
        return {"files": _digest(ascii(places), *self._contents).encode(), "frames": frames.encode()}

    def part_digests(self) -> list[str]:
        """For each source, all that decides its summary. Equal sources are told apart by a serial number."""
        settings = ascii((VERSION, self.job.cutoffs))
        serials: dict[str, int] = {}
        digests = []
        for content, selection in zip(self._contents, self.selections, strict=True):
            frames = "" if selection is None else xxhash.xxh3_128_hexdigest(as_array(selection).tobytes())
            serials[content] = serials.get(content, 0) + 1
            digests.append(_digest(settings, content, frames, str(serials[content])))
        return digests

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
    def _contents(self) -> list[str]:
        """For each source, a digest of its bytes and of how they are read."""
        options, digests = self.job.options, self._files.digests
        keys, type_map = ascii((options.energy_key, options.forces_key)), ascii(options.type_map)
        return [
            _digest(source.layout, keys, type_map * source.needs_type_names, *digests[span.start : span.stop])
            for source, span in zip(self.sources, self._spans, strict=True)
        ]


def _digest(*texts: str) -> str:
    return xxhash.xxh3_128_hexdigest("\0".join(texts).encode(errors="surrogatepass"))
