"""The scan in one process."""

import time
from collections.abc import Iterable
from typing import Any

from rank0util.atoms.conclusions import conclude
from rank0util.atoms.readers import Chunk, count_frames, read_chunks, read_objects
from rank0util.atoms.scan.choice import FrameChoice, chosen_chunks, parse_choice
from rank0util.atoms.scan.job import Job
from rank0util.atoms.scan.parts import Parts
from rank0util.atoms.scan.progress import progress_bar

_TEXT = ("xyz", "deepmd-raw", "other")
_TEXT_WORTH_COUNTING = 256 << 20
"""Bytes. The frames of a text file can be counted only by reading it, which a progress bar is not worth."""


def scan_files(parts: Parts) -> None:
    """Scan whatever `parts` still lacks."""
    dataset = parts.dataset
    with progress_bar(lambda: _pending_frames(parts), wanted=bool(parts.pending)) as advance:

        def after(chunk: Chunk) -> None:
            advance(chunk)
            parts.save_if_due()

        try:
            while parts.pending:
                group, started = parts.pending.pop(0), time.monotonic()
                sources = [dataset.sources[index] for index in group]
                chunks = read_chunks(sources, dataset.job.options, [dataset.selections[i] for i in group])
                summary = dataset.job.summarize(chunks, [source.name for source in sources], after)
                parts.add(group, summary, time.monotonic() - started)
        except KeyboardInterrupt:
            parts.save()
            raise


def scan_objects(objects: Iterable[Any], frames: FrameChoice | None, job: Job) -> dict[str, Any]:
    """The report on `ase.Atoms` and `Frames` in memory."""
    chunks = read_objects(objects, job.options)
    if frames is not None:
        chunks = chosen_chunks(chunks, parse_choice(frames))
    with progress_bar(lambda: None) as advance:
        return conclude(job.summarize(chunks, None, advance), job.cutoffs, job.options)


def _pending_frames(parts: Parts) -> int | None:
    dataset = parts.dataset
    pending = [index for group in parts.pending for index in group]
    if sum(dataset.sizes[i] for i in pending if dataset.sources[i].format in _TEXT) > _TEXT_WORTH_COUNTING:
        return None
    chosen = [(dataset.sources[index], dataset.selections[index]) for index in pending]
    return sum(count_frames(source) if frames is None else len(frames) for source, frames in chosen)
