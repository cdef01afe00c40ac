"""Sums of squared forces, kept exactly so that they merge to the same bits in any order."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rank0util.atoms.frames import PADDING, Frames
from rank0util.atoms.labels.table import per_frame, usable_label

_FIXED, _ISOLATED, _ROLES = 1, 2, 4
_UNIT = 1074 + 53
"""Every float64 is a whole multiple of 2 ** -_UNIT, even split into a 53-bit integer and an exponent."""


def squared_forces(frames: Frames) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """Each atom's squared force (0 for padding), and each frame's largest force (NaN if it has none)."""
    if frames.forces is None:
        return np.zeros(len(frames.types)), np.full(len(frames), np.nan)
    with np.errstate(over="ignore", invalid="ignore"):
        x, y, z = frames.forces.T
        squares = x * x + y * y + z * z
        squares[frames.types == PADDING] = 0
        largest = np.sqrt(per_frame(np.maximum, squares, frames))
    return squares, np.where(frames.has_forces & usable_label(largest), largest, np.nan)


@dataclass(frozen=True, eq=False)
class ForceSums:
    """Sums for each (type name, role), where a role says whether the atom is fixed or marked isolated."""

    atoms: dict[tuple[str, int], int]
    squares: dict[tuple[str, int], int]
    """In multiples of 2 ** -_UNIT."""
    exponents: dict[int, int]
    """How many atoms' squared forces have each binary exponent: a histogram with fixed bins."""

    @classmethod
    def of(cls, frames: Frames, squares: NDArray[np.float64], largest: NDArray[np.float64]) -> "ForceSums":
        sizes = np.diff(frames.offsets)
        groups = frames.types * _ROLES
        if frames.fixed is not None:
            groups += frames.fixed * np.int32(_FIXED)
        if frames.isolated is not None:
            groups += np.repeat(frames.isolated, sizes) * np.int32(_ISOLATED)
        counted = np.repeat(~np.isnan(largest), sizes) & (frames.types != PADDING)
        if not counted.all():
            groups, squares = groups[counted], squares[counted]
        sums = cls(Counter(), Counter(), Counter())
        for group, exponent, atoms, total in _exact_sums(groups, squares):
            key = (frames.type_names[group // _ROLES], group % _ROLES)
            sums.atoms[key] += atoms
            sums.squares[key] += total << (exponent + _UNIT - 53)
            sums.exponents[exponent] += atoms
        if zeros := len(squares) - int(np.count_nonzero(squares)):
            sums.exponents[0] -= zeros
        return cls.merged([sums])

    @classmethod
    def merged(cls, parts: Sequence["ForceSums"]) -> "ForceSums":
        return cls(
            added([part.atoms for part in parts]),
            added([part.squares for part in parts]),
            added([part.exponents for part in parts]),
        )

    def fields(self) -> dict[str, Any] | None:
        """The force statistics as plain data, or None where no atom has a force."""
        if not self.atoms:
            return None
        seen = [exponent for exponent, atoms in self.exponents.items() if atoms]
        exponents = range(min(seen, default=0), max(seen, default=-1) + 1)
        return {
            "rms": self._rms(lambda name, role: True),
            "rms_per_type": {
                kind: self._rms(lambda name, role, kind=kind: name == kind)  # type: ignore[misc]
                for kind in sorted({name for name, _ in self.atoms})
            },
            "rms_free": self._rms(lambda name, role: not role & _FIXED),
            "rms_nonisolated": self._rms(lambda name, role: not role & _ISOLATED),
            "_histogram": {
                "edges": [2.0 ** (exponent / 2) for exponent in range(exponents.start - 1, exponents.stop)],
                "counts": [self.exponents.get(exponent, 0) for exponent in exponents],
            },
        }

    def _rms(self, wanted: Callable[[str, int], bool]) -> float | None:
        keys = [key for key in self.atoms if wanted(*key)]
        if not keys:
            return None
        return root_mean(sum(self.squares[key] for key in keys), 3 * sum(self.atoms[key] for key in keys))


def exact_sum(values: NDArray[np.float64]) -> int:
    """In multiples of 2 ** -_UNIT."""
    sums = _exact_sums(np.zeros(len(values), np.int32), values)
    return sum(total << (exponent + _UNIT - 53) for _, exponent, _, total in sums)


def root_mean(exact: int, count: int) -> float:
    return math.sqrt(exact / (count << _UNIT))


def _exact_sums(groups: NDArray[np.int32], values: NDArray[np.float64]) -> list[tuple[int, int, int, int]]:
    """For each group and binary exponent: both, the number of values, and the sum of their 53-bit mantissas.

    The mantissas are added in two halves, whose float64 sums stay exact for up to 2 ** 26 values.
    """
    if not len(values):
        return []
    mantissas, exponents = np.frexp(values)
    lowest = int(exponents.min())
    span = int(exponents.max()) - lowest + 1
    bins = groups.astype(np.intp) * span + (exponents - lowest)
    mantissas *= 2.0**27
    upper = np.floor(mantissas)
    counts, uppers, lowers = np.bincount(bins), np.bincount(bins, upper), np.bincount(bins, mantissas - upper)
    used = np.flatnonzero(counts)
    columns = (used, counts[used], uppers[used], lowers[used] * 2.0**26)
    return [
        (at // span, at % span + lowest, count, (int(high) << 26) + int(low))
        for at, count, high, low in zip(*(column.tolist() for column in columns), strict=True)
    ]


def added(mappings: Sequence[dict[Any, int]]) -> dict[Any, int]:
    total: Counter[Any] = Counter()
    for mapping in mappings:
        total.update(mapping)
    return dict(total)
