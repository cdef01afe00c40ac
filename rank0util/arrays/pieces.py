"""The unit of work: some positions of one array. Every name and label has been resolved to a position."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rank0util.arrays.blocks import Index, Region, broadcast_part, narrowed, regions
from rank0util.arrays.fields import Field
from rank0util.arrays.moments import Moments
from rank0util.scan.memory import keep_freed_blocks

_HELD_BYTES = 64 << 20
"""Of earlier blocks. Beyond it, a long lag reads them again."""


@dataclass(frozen=True)
class Part:
    """Where some values are."""

    source: int
    name: str | None
    index: Index


@dataclass(frozen=True)
class Pairs:
    """Consecutive steps of a piece, less as many consecutive earlier ones, which may be in another file."""

    slot: int
    """The number of their lag."""
    later: range
    """Among the piece's positions along the axis of the differences."""
    before: Part
    before_axes: tuple[int, ...]
    """For each axis of the piece, the same dimension's axis in `before`."""

    def before_of(self, region: Region, axis: int, steps: slice) -> Part:
        """What lies before a region of the piece, for some of the pairs."""
        own = (*region[:axis], steps, *region[axis + 1 :])
        theirs = tuple(own[self.before_axes.index(each)] for each in range(len(own)))
        return replace(self.before, index=narrowed(self.before.index, theirs))


@dataclass(frozen=True)
class Piece:
    part: Part
    axes: tuple[int, ...]
    """Those of the channels."""
    weights: NDArray[np.float64] | None
    is_lag: tuple[bool, ...]
    """For each result, whether it is of differences. Each has the weight of its later value."""
    diff: int | None
    pairs: tuple[Pairs, ...]

    @property
    def parts(self) -> list[Part]:
        return [self.part, *(each.before for each in self.pairs)]


def measure(piece: Piece, field_of: Callable[[Part], Field], reader: Executor | None = None) -> list[Moments]:
    """The statistics of the piece's own channels at each lag, from one reading. `reader` reads ahead."""
    field, index = field_of(piece.part), piece.part.index
    results = [Moments(piece.axes) for _ in piece.is_lag]
    for moments in results:
        moments._state_for(tuple(len(index[each]) for each in piece.axes) or (1,))
    keep_freed_blocks()

    def read(part: Part) -> NDArray[Any]:
        return field_of(part).take(part.index)

    # All reading is left to one thread, since decoding changes the process's warning filters.
    recent = _Recent(piece, (lambda part: reader.submit(read, part).result()) if reader else read)
    for region, block in _blocks(field, index, _regions(field, index, piece.diff), reader):
        first = [region[each].start for each in piece.axes]
        weights = None if piece.weights is None else broadcast_part(piece.weights, region)
        if False in piece.is_lag:
            results[piece.is_lag.index(False)]._add(block, weights, piece.axes, first)
        for slot, later, earlier in recent.differences(region, block):
            own = None if weights is None else broadcast_part(weights, later)
            results[slot]._add(block[later], own, piece.axes, first, earlier)
    return results


def _blocks(
    field: Field, index: Index, wanted: Iterator[Region], reader: Executor | None
) -> Iterator[tuple[Region, NDArray[Any]]]:
    def read(region: Region) -> tuple[Region, NDArray[Any]]:
        return region, field.take(narrowed(index, region))

    if reader is None:
        return map(read, wanted)
    reads = itertools.chain((reader.submit(read, region) for region in wanted), [None])
    return (present.result() for present, _ in itertools.pairwise(reads) if present)


def _regions(field: Field, index: Index, diff: int | None) -> Iterator[Region]:
    if field.fortran:
        return (region[::-1] for region in regions(index[::-1], field.dtype.itemsize))
    if field.streamed and diff is not None:  # Whole steps, so that it is read in order.
        return regions(index, field.dtype.itemsize, (1,) * (diff + 1) + field.shape[diff + 1 :])
    return regions(index, field.dtype.itemsize, field.chunks, innermost=diff)


class _Recent:
    """The last few blocks along the axis of the differences, in which most earlier steps are found."""

    def __init__(self, piece: Piece, read: Callable[[Part], NDArray[Any]]) -> None:
        self._piece, self._read, self._axis = piece, read, piece.diff or 0
        self._across: Region | None = None
        self._blocks: list[tuple[Sequence[int], NDArray[Any]]] = []
        shifts = (
            piece.part.index[self._axis][each.later.start] - each.before.index[self._axis][0]
            for each in piece.pairs
            if each.before.source == piece.part.source
        )
        self._longest = max(shifts, default=0)

    def differences(self, region: Region, block: NDArray[Any]) -> Iterator[tuple[int, Region, NDArray[Any]]]:
        """A lag's number, a region of `block`, and the values that lie that lag before it."""
        if not self._piece.pairs:
            return
        self._remember(region, block)
        along = region[self._axis]
        for pairs in self._piece.pairs:
            start, stop = max(pairs.later.start, along.start), min(pairs.later.stop, along.stop)
            while start < stop:
                steps = slice(start - pairs.later.start, stop - pairs.later.start)
                earlier = self._start_of(pairs.before_of(region, self._axis, steps), pairs.before_axes)
                end = start + earlier.shape[self._axis]
                yield pairs.slot, self._steps(block, start - along.start, end - along.start), earlier
                start = end

    def _remember(self, region: Region, block: NDArray[Any]) -> None:
        steps, across = (
            self._piece.part.index[self._axis][region[self._axis]],
            region[: self._axis] + region[self._axis + 1 :],
        )
        needed = [each for each in self._blocks if each[0][-1] >= steps[0] - self._longest]
        self._blocks = needed[-max(1, _HELD_BYTES // block.nbytes) :] if across == self._across else []
        self._across = across
        if isinstance(steps, range):
            self._blocks.append((steps, block))

    def _start_of(self, part: Part, axes: tuple[int, ...]) -> NDArray[Any]:
        """Its first steps: as many as one block holds, or as lie before the next that is held."""
        if part.source == self._piece.part.source:
            wanted = part.index[self._axis]
            for steps, block in self._blocks:
                if wanted[0] in steps:
                    return block[self._steps(block, wanted[0] - steps[0], wanted[-1] + 1 - steps[0])]
                if wanted[0] < steps[0]:
                    wanted = wanted[: steps[0] - wanted[0]]
            part = replace(part, index=(*part.index[: self._axis], wanted, *part.index[self._axis + 1 :]))
        return self._read(part).transpose(axes)

    def _steps(self, block: NDArray[Any], start: int, stop: int) -> Region:
        return tuple(slice(start, stop) if axis == self._axis else slice(None) for axis in range(block.ndim))
