"""The unit of work: some positions of one array. Every name and label has been resolved to a position."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rank0util.arrays.blocks import BLOCK_BYTES, Index, Region, broadcast_part, narrowed, regions
from rank0util.arrays.fields import Field
from rank0util.arrays.moments import Moments


@dataclass(frozen=True)
class Part:
    """Where some values are."""

    source: int
    name: str | None
    index: Index


@dataclass(frozen=True)
class Piece:
    part: Part
    axes: tuple[int, ...]
    """Those of the channels."""
    weights: NDArray[np.float64] | None = None
    diff: int | None = None
    """The axis along which differences are taken. Each has the weight of its later value."""
    before: Part | None = None
    """The step before the first, which may be in another file."""
    before_axes: tuple[int, ...] = ()
    """For each axis of `part`, the same dimension's axis in `before`."""

    @property
    def parts(self) -> list[Part]:
        return [self.part, *filter(None, [self.before])]


def measure(piece: Piece, field_of: Callable[[Part], Field]) -> Moments:
    """The statistics of the piece's own channels."""
    field, index, axis = field_of(piece.part), piece.part.index, piece.diff
    moments = Moments(piece.axes)
    moments._state_for(tuple(len(index[each]) for each in piece.axes) or (1,))
    if field.fortran:
        found = (region[::-1] for region in regions(index[::-1], field.dtype.itemsize))
    else:
        found = regions(index, field.dtype.itemsize, field.chunks, innermost=axis)  # type: ignore[assignment]
    # Once glibc has freed this much, it keeps the blocks' memory. Faulting it in again would double the time.
    np.empty(3 * BLOCK_BYTES, np.uint8)
    previous = None
    for region in found:
        block = field.take(narrowed(index, region))
        weights = None if piece.weights is None else broadcast_part(piece.weights, region)
        if axis is not None:
            if not region[axis].start:
                previous = _step_before(piece, region, field_of)
            steps = block if previous is None else np.concatenate([previous, block], axis)
            if previous is None and weights is not None and weights.shape[axis] > 1:
                weights = np.delete(weights, 0, axis)
            with np.errstate(invalid="ignore"):
                previous, block = (
                    block.take([-1], axis),
                    np.diff(steps.astype(np.float64, copy=False), axis=axis),
                )
        moments._add(block, weights, piece.axes, [region[each].start for each in piece.axes])
    return moments


def _step_before(piece: Piece, region: Region, field_of: Callable[[Part], Field]) -> NDArray[Any] | None:
    if piece.before is None:
        return None
    own = [slice(None) if axis == piece.diff else part for axis, part in enumerate(region)]
    theirs = tuple(own[piece.before_axes.index(axis)] for axis in range(len(own)))
    return field_of(piece.before).take(narrowed(piece.before.index, theirs)).transpose(piece.before_axes)
