"""What a neighbor engine returns for one `Frames`.

Every engine gives the same bits, because one formula decides. The squared distance from atom i to the image
of atom j that lies S cells away is, in float64 and without fused multiply-add,

    d = (x[j] - x[i]) + ((S[0] * cell[0] + S[1] * cell[1]) + S[2] * cell[2])
    d2 = (d[0] * d[0] + d[1] * d[1]) + d[2] * d[2]

with positions and cell as given, and the two are neighbors when `d2 < cutoff * cutoff`. An engine may
wrap, reduce and round as it likes in order to find candidates, but not to decide.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rank0util.atoms.frames import FrameError

OVERLAP = 0.5
"""Neighbors closer than this overlap. In ångström it is well below the shortest bond, 0.74 in H2."""


MAX_NEIGHBORS = 20_000
"""Of an atom in a frame of more atoms than this. Such a frame would take minutes or hours to count."""


def crowded(frame: int) -> FrameError:
    return FrameError(
        frame,
        f"an atom has more neighbors than the limit of {MAX_NEIGHBORS:,}. Check that the atoms do not "
        "coincide, and that the cutoff and the positions share a unit",
    )


@dataclass(frozen=True, eq=False)
class Counts:
    """Counts over T types. Atoms are named by their index in `Frames.positions`."""

    atoms: NDArray[np.int64]
    """[T] centres of each type."""
    pairs: NDArray[np.int64]
    """[T] neighbors, summed over the centres of each type."""
    totals: NDArray[np.int64]
    """[K] centres that have k neighbors in all. K may be larger than is needed."""
    by_type: NDArray[np.int64]
    """[K, T] centres that have k neighbors of type t. Row 0 is not read: it follows from the rest."""
    closest: NDArray[np.float64]
    """[T, T] smallest d2 from a centre of one type to a neighbor of another, or infinity."""
    closest_atoms: NDArray[np.int64]
    """[T, T, 2] that centre and that neighbor, the lowest such pair in a tie, or -1."""
    overlaps: NDArray[np.int64]
    """[M, 2] each centre with a neighbor at d2 < OVERLAP ** 2, and its nearest one (the lowest in a tie)."""
    overlap_d2: NDArray[np.float64]
    """[M] their squared distances."""
    frame_edges: NDArray[np.int64]
    """[F] neighbors, summed over the centres of each frame."""
    frame_d2: NDArray[np.float64]
    """[F] the smallest d2 between neighbors in each frame, or infinity."""


def earlier(one: Sequence[NDArray[Any]], other: Sequence[NDArray[Any]]) -> NDArray[np.bool_]:
    """Where `one` sorts before `other`, each a sequence of keys: the rule for ties between closest pairs."""
    result = np.zeros(one[0].shape, np.bool_)
    for mine, theirs in zip(reversed(one), reversed(other), strict=True):
        result = (mine < theirs) | ((mine == theirs) & result)
    return result
