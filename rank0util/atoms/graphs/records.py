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

DONE, NEEDS_POINTS, NEEDS_EDGES, NEEDS_WIDE_CODES, TOO_FAR, CROWDED = range(6)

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
    later: NDArray[np.uint32]
    """[P] for each atom, the first of the images that were placed after it."""
    coordinates: NDArray[np.float64]
    """[3, P + LANES] the points' positions, sorted by bin."""
    numbers: NDArray[np.uint32]
    """[P] their numbers in `points`, in the same order."""
    codes: NDArray[np.int64]
    """[P] in that order too. An edge's code is its neighbor's, less a number that depends on the centre."""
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
            np.empty(points, np.uint32),
            np.zeros((3, points + LANES)),
            np.empty(points, np.uint32),
            np.empty(points, np.int64),
            np.empty(BINS_PER_POINT * points + 2, np.uint32),
            np.empty(points, np.int64),
            np.empty(points + LANES, np.uint32),
        )


class Edges(NamedTuple):
    """The edges of the first `frames[0]` frames, by frame and then by centre. A pair has one edge here."""

    frames: NDArray[np.int64]
    ends: NDArray[np.int64]
    """[F] where each frame's edges end."""
    bounds: NDArray[np.int64]
    """[F, 3] what no shift along each axis exceeds."""
    counts: NDArray[np.uint32]
    """[N] each atom's edges."""
    is_unwrapped: NDArray[np.bool_]
    homes: NDArray[np.int32]
    """[N, 3] zeros unless the frame is unwrapped. Then a shift leaves out `homes[j] - homes[i]`."""
    codes: NDArray[np.uint64]
    """[E] the flat index of (*(shift + bounds), neighbor) in the shape (*(2 * bounds + 1), atoms)."""
    narrow_codes: NDArray[np.uint16]
    """Filled if `codes` is empty. They mostly suffice, and stay in the CPU's cache."""

    @classmethod
    def of(cls, frames: int, atoms: int, edges: int) -> "Edges":
        return cls(
            np.zeros(1, np.int64),
            np.empty(frames, np.int64),
            np.empty((frames, 3), np.int64),
            np.empty(atoms, np.uint32),
            np.zeros(frames, np.bool_),
            np.zeros((atoms, 3), np.int32),
            np.empty(0, np.uint64),
            np.empty(edges, np.uint16),
        )
