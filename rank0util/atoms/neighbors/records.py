"""The memory that the CPU kernel works in. The kernel allocates nothing; its caller hands it these."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

LANES = 16
"""Centres that the kernel handles at once, one in each lane of a vector register."""

_VECTOR = (np.float64, (3,))
_FLOAT_LANES = (np.float32, (LANES,))

WINDOW = np.dtype(
    [
        ("low", *_VECTOR),  # the fractional box outside which no centre has a neighbor
        ("high", *_VECTOR),
        ("axis", np.int64),  # the centres are the atoms from `own_low` up to `own_high` along this axis
        ("own_low", np.float64),
        ("own_high", np.float64),
        ("edges", np.int64),
        ("d2", np.float64),
        ("watch", np.float64),
        ("margin", np.float64),  # bounds the error of an approximate distance, in cutoffs
    ]
)
IMAGE = np.dtype(
    [
        ("position", *_VECTOR),  # in the upright cell, in cutoffs
        ("atom", np.int64),
        ("shift", np.int32, (3,)),  # reduced cells away from the wrapped atom
        ("bin", np.int32),
    ]
)
GRID = np.dtype([("low", *_VECTOR), ("high", *_VECTOR), ("density", *_VECTOR), ("shape", np.int64, (3,))])
POINT = np.dtype(
    [("x", np.float32), ("y", np.float32), ("z", np.float32), ("type", np.uint32), ("image", np.uint32)]
)
RUN = np.dtype([("first", np.uint32), ("last", np.uint32)])
BLOCK = np.dtype([("x", *_FLOAT_LANES), ("y", *_FLOAT_LANES), ("z", *_FLOAT_LANES)])
TYPE_LANES = np.dtype(
    [
        ("count", np.int32, (LANES,)),  # each centre's neighbors of this type
        ("watch", *_FLOAT_LANES),  # the squared distance below which one of them may set a record
    ]
)
TYPE_TOTALS = np.dtype([("atoms", np.int64), ("pairs", np.int64), ("last_frame", np.int64)])
PAIR = np.dtype([("d2", np.float64), ("centre", np.int64), ("neighbor", np.int64), ("watch", np.float64)])
FRAME_TOTALS = np.dtype([("edges", np.int64), ("d2", np.float64)])
OVERLAP_RECORD = np.dtype([("d2", np.float64), ("partner", np.int64)])  # partner is an index plus one


class Scratch(NamedTuple):
    """Working memory for one frame at a time."""

    window: NDArray[np.void]  # [1]
    images: NDArray[np.void]  # [capacity], the centres first
    grids: NDArray[np.void]  # [2], of the points and of the centres
    points: NDArray[np.void]  # [capacity], all images in bin order
    centres: NDArray[np.void]  # [capacity], the centres in an order that keeps near ones together
    starts: NDArray[np.uint32]  # [2 * capacity + 2], each bin's first point
    block: NDArray[np.void]  # [1]
    runs: NDArray[np.void]  # [capacity + 1], the points near the block
    doubts: NDArray[np.uint32]  # [capacity], those of them to measure again
    lanes: NDArray[np.void]  # [T]
    present: NDArray[np.uint32]  # [T], the types that occur in the frame


class Output(NamedTuple):
    """What the kernel adds its frames to."""

    per_type: NDArray[np.void]  # [T]
    per_frame: NDArray[np.void]  # [F]
    totals: NDArray[np.int64]  # [K]
    by_type: NDArray[np.int64]  # [K, T]
    closest: NDArray[np.void]  # [T, T]
    overlaps: NDArray[np.void]  # [N], shared between threads: each writes to its own centres only
    overlapping: NDArray[np.int64]  # [1 + centres], how many of them overlap, and then which
