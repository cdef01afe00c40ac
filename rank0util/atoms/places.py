"""From an index into a `Frames` to the place in the dataset that a user can look up."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rank0util.atoms.frames import Frames


@dataclass(frozen=True)
class Places:
    """Frames, with the source that each came from and its number there."""

    frames: Frames
    source: NDArray[np.int64]
    index: NDArray[np.int64]

    @classmethod
    def alone(cls, frames: Frames) -> "Places":
        return cls(frames, np.zeros(len(frames), np.int64), np.arange(len(frames)))

    def of_pairs(self, pairs: NDArray[np.int64]) -> NDArray[np.int64]:
        """[M, 4] source, frame and two atoms within the frame, for [M, 2] atoms that share a frame."""
        frame = np.searchsorted(self.frames.offsets, pairs[:, 0], side="right") - 1
        return np.column_stack(
            [self.source[frame], self.index[frame], pairs - self.frames.offsets[frame, None]]
        )


def joined(arrays: Sequence[NDArray[Any]]) -> NDArray[Any]:
    """`np.concatenate` for arrays of one dtype. That would copy structured ones slowly, field by field."""
    return np.concatenate([array.view(f"V{array.itemsize}") for array in arrays]).view(arrays[0].dtype)


def with_sources(rows: NDArray[np.void], sources: Sequence[int]) -> NDArray[np.void]:
    """A copy of structured `rows` in which source i is called `sources[i]`."""
    renumbered = joined([rows])
    renumbered["source"] = np.array(sources, np.int64)[rows["source"]]
    return renumbered
