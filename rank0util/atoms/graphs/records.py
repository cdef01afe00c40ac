"""What the neighbor-list kernel takes and fills. This module does not load numba."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

POINT = np.dtype([("position", np.float64, (3,)), ("label", np.int32, (4,)), ("bin", np.uint64)])
"""An atom or one of its images. The label is the atom's number, and the whole cells that it is moved."""
BINS_PER_POINT = 2
LANES = 8
"""Points that are measured at once."""
FARTHEST_IMAGE = 2**30 - 1

DONE, NEEDS_POINTS, NEEDS_EDGES, TOO_FAR = range(4)

_SET_BITS = np.array(
    [sorted(range(LANES), key=lambda lane: not mask >> lane & 1) for mask in range(1 << LANES)], np.uint32
)


class Structures(NamedTuple):
    """The arrays of `Frames`, and a `LATTICE` for each frame."""

    positions: NDArray[np.float64]
    offsets: NDArray[np.int64]
    lattices: NDArray[Any]


class Scratch(NamedTuple):
    points: NDArray[Any]
    """[P] `POINT`: the frame's atoms, moved into the cell, and then the images within reach of them."""
    coordinates: NDArray[np.float64]
    """[3, P + LANES] their positions, sorted by bin."""
    labels: NDArray[np.int32]
    """[P, 4] in the same order."""
    places: NDArray[np.uint32]
    """[P] each point's place in that order."""
    starts: NDArray[np.uint32]
    """[BINS_PER_POINT * P + 2] where each bin starts."""
    groups: NDArray[np.int64]
    """[P] of `LANES` points each: the first one's place, and below it a bit for each that is near."""
    near: NDArray[np.uint32]
    """[P + LANES] places."""
    set_bits: NDArray[np.uint32] = _SET_BITS
    """For each mask of lanes, the lanes that are in it, and then the others."""

    @classmethod
    def of(cls, points: int) -> "Scratch":
        return cls(
            np.empty(points, POINT),
            np.zeros((3, points + LANES)),
            np.empty((points, 4), np.int32),
            np.empty(points, np.uint32),
            np.empty(BINS_PER_POINT * points + 2, np.uint32),
            np.empty(points, np.int64),
            np.empty(points + LANES, np.uint32),
        )


class Edges(NamedTuple):
    """The edges of the first `frames[0]` frames, by frame and then by centre."""

    frames: NDArray[np.int64]
    ends: NDArray[np.int64]
    """[F] where each frame's edges end."""
    farthest: NDArray[np.int64]
    """[F] the most cells that any point is moved along an axis. No shift exceeds twice that."""
    counts: NDArray[np.uint32]
    """[N] each atom's edges."""
    rows: NDArray[np.int32]
    """[E, 4] the neighbor, numbered within its frame, and the shift."""
    narrow_rows: NDArray[np.int8]
    """Filled if `rows` is empty. They mostly suffice, and stay in the CPU's cache."""

    @classmethod
    def of(cls, frames: int, atoms: int, edges: int, *, narrow: bool) -> "Edges":
        return cls(
            np.zeros(1, np.int64),
            np.empty(frames, np.int64),
            np.empty(frames, np.int64),
            np.empty(atoms, np.uint32),
            np.empty((0 if narrow else edges, 4), np.int32),
            np.empty((edges if narrow else 0, 4), np.int8),
        )
