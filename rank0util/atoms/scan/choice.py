"""A choice of frames, numbered through the whole dataset: a slice, indices, or a file of indices."""

import os
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from rank0util.atoms.frames import take_frames
from rank0util.atoms.readers import Chunk, Indices, as_array, open_npy, within
from rank0util.base.errors import DatasetError
from rank0util.base.text import decode_text

FrameChoice: TypeAlias = slice | str | os.PathLike[str] | Iterable[int]
Choice: TypeAlias = slice | NDArray[np.int64]

_SLICE = re.compile(r"(-?\d+)?:(-?\d+)?(?::(-?\d+)?)?")


def parse_choice(frames: FrameChoice) -> Choice:
    """A slice, or sorted indices."""
    if isinstance(frames, str) and (match := _SLICE.fullmatch(frames.strip())):
        frames = slice(*(text and int(text) for text in match.groups()))
    if isinstance(frames, slice):
        try:
            frames.indices(0)
        except (TypeError, ValueError) as error:
            raise DatasetError(f"the frame selection {frames} is not valid: {error}") from None
        return frames
    if isinstance(frames, str | os.PathLike):
        return _checked(_read_indices(Path(frames)), os.fspath(frames))
    listed = frames if hasattr(frames, "__array__") or not isinstance(frames, Iterable) else list(frames)
    return _checked(np.asarray(listed), "the frame selection")


def in_each_source(choice: Choice, counts: Sequence[int]) -> list[Indices | None]:
    """The chosen frames of each source by its own numbers, or None where all are chosen."""
    chosen = _resolved(choice, sum(counts))
    selections: list[Indices | None] = []
    start = 0
    for count in counts:
        mine = within(chosen, start, start + count)
        if len(mine) == count:
            selections.append(None)
        elif isinstance(mine, range):
            selections.append(range(mine.start - start, mine.stop - start, mine.step))
        else:
            selections.append(mine - start)
        start += count
    return selections


def chosen_chunks(chunks: Iterable[Chunk], choice: Choice) -> Iterator[Chunk]:
    """The chosen frames of a stream whose length is not known."""
    if isinstance(choice, slice) and min(choice.start or 0, choice.stop or 0, choice.step or 0) < 0:
        raise DatasetError("a slice of frames in memory cannot count from the end; give positive numbers")
    chosen, seen = _resolved(choice, 2**62), 0
    for chunk in chunks:
        rows = as_array(within(chosen, seen, seen + len(chunk.frames))) - seen
        seen += len(chunk.frames)
        if len(rows):
            frames = take_frames(chunk.frames, rows)
            yield replace(chunk, frames=frames, source=chunk.source[rows], index=chunk.index[rows])
    _resolved(choice, seen)


def _resolved(choice: Choice, total: int) -> Indices:
    if isinstance(choice, slice):
        frames = range(total)[choice]
        if not frames:
            raise DatasetError(f"the frame selection holds none of the {total:,} frames")
        return frames if frames.step > 0 else frames[::-1]
    if choice[-1] >= total:
        raise DatasetError(f"frame {choice[-1]} is selected, but the frames are numbered 0 to {total - 1}")
    return choice


def _checked(indices: NDArray[Any], name: str) -> NDArray[np.int64]:
    if not indices.size:
        raise DatasetError(f"{name} holds no frame index")
    if indices.ndim != 1 or indices.dtype.kind not in "iu":
        raise DatasetError(
            f"{name} must be a flat list of whole numbers, not {indices.dtype} {indices.shape}"
        )
    ordered = np.sort(indices.astype(np.int64))
    if ordered[0] < 0:
        raise DatasetError(f"{name} holds {ordered[0]}, but frames are numbered from 0")
    if len(twice := ordered[1:][ordered[1:] == ordered[:-1]]):
        raise DatasetError(f"{name} holds frame {twice[0]} more than once")
    return ordered


def _read_indices(path: Path) -> NDArray[Any]:
    if not path.is_file():
        raise DatasetError(f"{path} is neither a file of frame indices nor a slice such as 0:1000")
    try:
        if path.suffix.lower() == ".npy":
            return open_npy(os.fspath(path))[:]
        text = decode_text(path.read_bytes())
    except OSError as error:
        raise DatasetError(f"{path} cannot be read as frame indices: {error}") from None
    indices = []
    for number, line in enumerate(text.splitlines(), start=1):
        for word in re.findall(r"[^\s,;\[\]]+", line.partition("#")[0]):
            try:
                value = float(word)  # numpy.savetxt writes 3 as 3.000000000000000000e+00
            except ValueError:
                value = float("nan")
            if not (value.is_integer() and abs(value) < 2**53):
                raise DatasetError(f"{path}, line {number}: {word[:40]!r} is not a frame index")
            indices.append(int(value))
    return np.array(indices, np.int64)
