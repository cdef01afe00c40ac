"""Sums of squared stress and virial components, kept exactly like those of the forces."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rank0util.atoms.frames import Frames
from rank0util.atoms.labels.forces import added, exact_sum, root_mean
from rank0util.atoms.labels.table import usable_label

TENSORS = ("stress", "virial")


def squared_tensors(frames: Frames, label: str) -> NDArray[np.float64]:
    """The sum of the nine squared components, for each frame that has the label."""
    if (tensors := getattr(frames, label)) is None:
        return np.zeros(0)
    with np.errstate(over="ignore"):
        squares: NDArray[np.float64] = np.square(tensors[getattr(frames, f"has_{label}")]).sum(axis=(1, 2))
    return squares


@dataclass(frozen=True, eq=False)
class StressSums:
    """By label: the frames that have it, those in which it is finite, and their `exact_sum`."""

    labelled: dict[str, int]
    usable: dict[str, int]
    squares: dict[str, int]

    @classmethod
    def of(cls, frames: Frames) -> "StressSums":
        sums = cls({}, {}, {})
        for label in TENSORS:
            squares = squared_tensors(frames, label)
            usable = squares[usable_label(np.sqrt(squares))]
            sums.labelled[label], sums.usable[label], sums.squares[label] = (
                len(squares),
                len(usable),
                exact_sum(usable),
            )
        return sums

    @classmethod
    def merged(cls, parts: Sequence["StressSums"]) -> "StressSums":
        return cls(*(added([vars(part)[name] for part in parts]) for name in vars(parts[0])))

    def fields(self, label: str, frames: int) -> dict[str, Any] | None:
        if not (usable := self.usable[label]):
            return None
        return {
            "frames": usable,
            "missing": frames - self.labelled[label],
            "rms": root_mean(self.squares[label], 9 * usable),
        }
