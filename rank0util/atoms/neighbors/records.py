"""The memory that the CPU kernel works in. The kernel allocates nothing; its caller hands it these."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

LANES = 16
"""Centres that the kernel handles at once, one in each lane of a vector register."""
BINS_PER_ATOM = 4
"""The most bins that a frame has, counting each type's apart."""

_VECTOR = (np.float64, (3,))
_INTEGER_LANES = (np.uint32, (LANES,))

BOX = np.dtype(
    [
        ("low", *_VECTOR),  # of the atoms' fractional coordinates
        ("high", *_VECTOR),
        ("period", *_VECTOR),  # the box, as a fraction of the reduced cell
        ("reach", *_VECTOR),  # the cutoff with room for rounding, likewise
        ("images", np.int64, (3,)),  # how many images of one atom the cutoff can reach along each axis
        ("vectors", np.float64, (3, 3)),  # lower triangular, in cutoffs
        ("error", np.float64),  # bounds the error of an estimated squared distance, in squared cutoffs
    ]
)
ATOM = np.dtype(
    [
        ("fraction", *_VECTOR),
        ("index", np.uint32),  # within its frame
        ("kind", np.uint16),  # the place of its type in `Scratch.present`
        ("is_centre", np.uint16),
    ]
)
BIN_RANGE = np.dtype([("first", np.uint32), ("stop", np.uint32)])
BLOCK = np.dtype(
    [
        *((name, *_INTEGER_LANES) for name in ("u", "v", "w", "index", "type")),
        ("place", *_INTEGER_LANES),  # among the points
        ("slot", *_INTEGER_LANES),  # among the candidates
        *((name, np.float32, (LANES,)) for name in "xyz"),  # in cutoffs from the middle, times -2
        ("base", np.float32, (LANES,)),  # the excess of a centre and the middle
        ("count", *_INTEGER_LANES),  # each centre's neighbors of the type in hand
        ("total", *_INTEGER_LANES),  # and of all types so far
        ("nearest", np.float32, (LANES,)),  # the excess of its nearest neighbor of the type in hand
    ]
)
NEAREST = np.dtype([("excess", np.float32, (LANES,))])
RECHECK = np.dtype([("count", *_INTEGER_LANES), ("index", np.uint32), ("lanes", np.uint32)])
TYPE_TOTALS = np.dtype(
    [("atoms", np.int64), ("pairs", np.int64), ("last_frame", np.int64), ("kind", np.int64)]
)
PAIR = np.dtype(
    [
        ("d2", np.float64),
        ("centre", np.int64),
        ("neighbor", np.int64),
        ("threshold", np.float64),  # the excess up to which a pair may be closer, or overlap
    ]
)
FRAME_TOTALS = np.dtype([("edges", np.int64), ("d2", np.float64)])
OVERLAP_RECORD = np.dtype([("d2", np.float64), ("partner", np.int64)])  # partner is an index plus one


class Frame(NamedTuple):
    number: int
    first: int  # its first atom's index among those of all frames
    positions: NDArray[np.float64]
    types: NDArray[np.int32]
    lattice: Any  # a `LATTICE` record
    cutoff: float


class Points(NamedTuple):
    """Atoms, with room for `LANES` more. Their coordinates are in units of 2**-32 of the box's vectors."""

    u: NDArray[np.uint32]
    v: NDArray[np.uint32]
    w: NDArray[np.uint32]
    atom: NDArray[np.uint32]  # its index within its frame


class Scratch(NamedTuple):
    """Working memory for one frame at a time, of up to N atoms. Most of it is never touched."""

    box: NDArray[np.void]  # [1]
    present: NDArray[np.uint32]  # [T], the types that occur in the frame
    atoms: NDArray[np.void]  # [N]
    keys: NDArray[np.uint32]  # [N], for sorting, and then each atom's place among the points
    starts: NDArray[np.uint32]  # [BINS_PER_ATOM * N + 2], the first point of each type and bin
    points: Points  # [N], the atoms by type and bin
    centres: Points  # [N], in an order that keeps near ones together
    block: NDArray[np.void]  # [1]
    ranges: NDArray[np.void]  # [BINS_PER_ATOM * N + 2], the bins near the block
    candidates: Points  # [N], the points of one type in those bins
    nearest: NDArray[np.void]  # [N], each candidate's nearest image to each centre
    recheck: NDArray[np.void]  # [N], the candidates that are too close to the cutoff to tell


class Output(NamedTuple):
    """What the kernel adds its frames to."""

    per_type: NDArray[np.void]  # [T]
    per_frame: NDArray[np.void]  # [F]
    totals: NDArray[np.int64]  # [K]
    by_type: NDArray[np.int64]  # [K, T]
    closest: NDArray[np.void]  # [T, T]
    overlaps: NDArray[np.void]  # [N], shared between threads: each writes to its own centres only
    overlapping: NDArray[np.int64]  # [1 + centres], how many of them overlap, and then which
