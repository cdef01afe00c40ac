"""The CPU kernel: count neighbors without listing them.

For each frame it writes out the periodic images, sorts them into bins, and takes the centres sixteen at a
time. Every image near a block of centres is measured against all sixteen in float32. That settles nearly
every pair. The rest, too close to the cutoff to tell or close enough to set a record, are measured again in
float64, so the results are exactly those of the formula in `counts`.
"""

import math
from typing import Any

import numpy as np
from numba.cpython.unsafe.numbers import trailing_zeros

from rank0util.atoms.neighbors.counts import OVERLAP
from rank0util.atoms.neighbors.grid import bin_along, close_gaps, divide, measure, sort
from rank0util.atoms.neighbors.images import add_images, exact_d2, find_window
from rank0util.atoms.neighbors.lanes import (
    any_negative,
    count_negatives,
    excess,
    load,
    near_zero_or_below,
    negatives,
)
from rank0util.atoms.neighbors.records import LANES, Output, Scratch
from rank0util.atoms.neighbors.steps import step

_POINTS_PER_CUBE = 6.0
_FLOAT32_ERROR = 2.0**-21  # of a distance, relative to the box: eight times the rounding of one coordinate


def count_frames(
    positions: Any,
    types: Any,
    offsets: Any,
    lattices: Any,
    cutoff: float,
    part: tuple[int, int],
    scratch: Scratch,
    out: Output,
) -> tuple[int, int]:
    """Add slab `part[0]` of `part[1]` of each frame to `out`.

    Returns (0, 0), or gives up with the number of images or of histogram rows that it had no room for.
    """
    window, images, grid, order = scratch.window[0], scratch.images, scratch.grids[0], scratch.grids[1]
    for frame in range(len(lattices)):
        lattice, first, last = lattices[frame], offsets[frame], offsets[frame + 1]
        kinds = _list_types(types, first, last, frame, out.per_type, scratch.present)
        if kinds == 0:
            continue
        find_window(positions, types, first, last, lattice, cutoff, part, window)
        count, centres = add_images(positions, types, first, last, lattice, cutoff, window, images)
        if count > len(images):
            return count, 0
        if centres == 0:
            continue

        volume, before = measure(images, count, grid), math.inf
        while count > 64 and 4 * count < volume < before / 2:
            close_gaps(images, count, grid, 1 + 4 * window.margin, scratch.starts)
            volume, before = measure(images, count, grid), volume
        for axis in range(3):
            window.margin += _FLOAT32_ERROR * (1 + grid.high[axis] - grid.low[axis])
        divide(order, measure(images, centres, order), centres, float(LANES))
        sort(images, centres, types, order, np.bool_(True), grid.low, scratch.starts, scratch.centres)
        divide(grid, volume, count, _POINTS_PER_CUBE)
        sort(images, count, types, grid, np.bool_(False), grid.low, scratch.starts, scratch.points)

        window.edges, window.d2, window.watch = 0, math.inf, 1.0
        for start in range(0, centres, LANES):
            size = min(LANES, centres - start)
            box = _load_block(start, size, kinds, scratch, out.closest)
            runs = _find_runs(box, grid, 1 + 2 * window.margin, scratch.starts, scratch.runs)
            doubts = _count_runs(
                scratch.runs[:runs],
                scratch.block[0],
                scratch.points,
                scratch.lanes,
                window.margin,
                scratch.doubts,
            )
            _settle_doubts(start, doubts, positions, lattice, cutoff, scratch, out)
            rows = _tally_block(start, size, kinds, scratch, out)
            if rows:
                return 0, rows
        out.per_frame[frame].edges, out.per_frame[frame].d2 = window.edges, window.d2
    return 0, 0


@step
def _list_types(types: Any, first: int, last: int, frame: int, per_type: Any, present: Any) -> int:
    """List the frame's types, so that its cost does not depend on how many the dataset has."""
    kinds = 0
    for atom in range(first, last):
        kind = types[atom]
        if kind >= 0 and per_type[kind].last_frame != frame:
            per_type[kind].last_frame, present[kinds] = frame, kind
            kinds += 1
    return kinds


@step
def _load_block(start: int, size: int, kinds: int, scratch: Scratch, closest: Any) -> tuple[float, ...]:
    """Put `size` centres into the lanes and return their bounding box. Spare lanes lie at infinity."""
    block, margin = scratch.block[0], scratch.window[0].margin
    x0 = y0 = z0 = math.inf
    x1 = y1 = z1 = -math.inf
    for lane in range(LANES):
        block.x[lane] = math.inf
    for lane in range(size):
        centre = scratch.centres[start + lane]
        block.x[lane], block.y[lane], block.z[lane] = centre.x, centre.y, centre.z
        x, y, z = float(centre.x), float(centre.y), float(centre.z)
        x0, y0, z0, x1, y1, z1 = min(x0, x), min(y0, y), min(z0, z), max(x1, x), max(y1, y), max(z1, z)
        for index in range(kinds):
            kind = scratch.present[index]
            scratch.lanes[kind].watch[lane] = _excess_at(
                max(closest[centre.type, kind].watch, scratch.window[0].watch), margin
            )
            scratch.lanes[kind].count[lane] = 0
    return x0, y0, z0, x1, y1, z1


@step
def _find_runs(box: Any, grid: Any, radius: float, starts: Any, runs: Any) -> int:
    """List the runs of points, one a row of bins, that come within `radius` of a box. Returns how many."""
    x_axis, y_axis, z_axis = np.int64(0), np.int64(1), np.int64(2)
    y_width, z_width = 1 / grid.density[1], 1 / grid.density[2]
    count = np.uint64(0)
    for z in range(bin_along(grid, z_axis, box[2] - radius), bin_along(grid, z_axis, box[5] + radius) + 1):
        z_gap = max(max(z * z_width - box[5], box[2] - (z + 1) * z_width), 0.0)
        room = radius * radius - z_gap * z_gap
        y_reach = math.sqrt(abs(room))
        for y in range(
            bin_along(grid, y_axis, box[1] - y_reach), bin_along(grid, y_axis, box[4] + y_reach) + 1
        ):
            y_gap = max(max(y * y_width - box[4], box[1] - (y + 1) * y_width), 0.0)
            x_reach = math.sqrt(abs(room - y_gap * y_gap))
            row, run = (z * grid.shape[1] + y) * grid.shape[0], runs[count]
            run.first = starts[np.uint64(row + bin_along(grid, x_axis, box[0] - x_reach))]
            run.last = starts[np.uint64(row + bin_along(grid, x_axis, box[3] + x_reach) + 1)]
            count += np.uint64(run.first < run.last)
    return int(count)


@step
def _excess_at(distance: float, margin: float) -> np.float32:
    """The largest `excess` that a pair at `distance` can be measured to have."""
    return np.float32(min((distance + margin) ** 2 - 1 + _FLOAT32_ERROR, 1e38))


@step
def _count_runs(runs: Any, block: Any, points: Any, lanes: Any, margin: float, doubts: Any) -> int:
    """The inner loop: count the points that seem near, and list those in doubt. Returns how many are."""
    centres, band = (load(block.x), load(block.y), load(block.z)), _excess_at(1.0, margin)
    count = np.uint64(0)
    for run in range(len(runs)):
        for index in range(np.uint64(runs[run].first), np.uint64(runs[run].last)):
            point = points[index]
            beyond, of_type = excess(centres, (point.x, point.y, point.z)), lanes[point.type]
            count_negatives(of_type.count, beyond)
            if any_negative(near_zero_or_below(beyond, band, load(of_type.watch))):
                doubts[count] = index
                count += np.uint64(1)
    return int(count)


@step
def _settle_doubts(
    start: int, doubts: int, positions: Any, lattice: Any, cutoff: float, scratch: Scratch, out: Output
) -> None:
    """Correct the counts for the pairs in doubt. Each centre meets itself here, and is taken off."""
    block, band = scratch.block[0], _excess_at(1.0, scratch.window[0].margin)
    centres = (load(block.x), load(block.y), load(block.z))
    for index in range(doubts):
        point = scratch.points[scratch.doubts[index]]
        beyond, lanes = excess(centres, (point.x, point.y, point.z)), scratch.lanes[point.type]
        counted, doubtful = negatives(beyond), negatives(near_zero_or_below(beyond, band, load(lanes.watch)))
        while doubtful:
            lane = np.uint64(trailing_zeros(doubtful))
            doubtful &= doubtful - 1
            centre = scratch.centres[np.uint64(start) + lane]
            lanes.count[lane] -= counted >> np.int64(lane) & 1
            if centre.image != point.image:
                lanes.count[lane] += _settle(centre, point, lane, positions, lattice, cutoff, scratch, out)


@step
def _settle(
    centre: Any,
    point: Any,
    lane: np.uint64,
    positions: Any,
    lattice: Any,
    cutoff: float,
    scratch: Scratch,
    out: Output,
) -> bool:
    """Whether a pair are neighbors, in float64. Notes a closest pair and an overlap."""
    atom, image = scratch.images[centre.image].atom, scratch.images[point.image]
    d2 = exact_d2(positions, lattice, atom, image)
    if not d2 < cutoff * cutoff:
        return False
    pair = out.closest[centre.type, point.type]
    if d2 < pair.d2 or (
        d2 == pair.d2 and (atom < pair.centre or (atom == pair.centre and image.atom < pair.neighbor))
    ):
        pair.d2, pair.centre, pair.neighbor = d2, atom, image.atom
        pair.watch = min(max(math.sqrt(d2), OVERLAP) / cutoff, 1.0)
    window = scratch.window[0]
    if d2 < window.d2:
        window.d2, window.watch = d2, math.sqrt(d2) / cutoff
    scratch.lanes[point.type].watch[lane] = _excess_at(max(pair.watch, window.watch), window.margin)
    if d2 < OVERLAP * OVERLAP:
        overlap = out.overlaps[atom]
        if overlap.partner == 0:
            out.overlapping[0] += 1
            out.overlapping[out.overlapping[0]] = atom
        if overlap.partner == 0 or d2 < overlap.d2 or (d2 == overlap.d2 and image.atom < overlap.partner):
            overlap.d2, overlap.partner = d2, image.atom + 1
    return True


@step
def _tally_block(start: int, size: int, kinds: int, scratch: Scratch, out: Output) -> int:
    """Add the block's counts to the histograms. Returns 0, or the rows that they would need."""
    for lane in range(size):
        total = 0
        for index in range(kinds):
            total += scratch.lanes[scratch.present[index]].count[lane]
        if total >= len(out.totals):
            return total + 1
        out.totals[total] += 1
        for index in range(kinds):
            kind = scratch.present[index]
            out.by_type[np.uint32(scratch.lanes[kind].count[lane]), kind] += 1
        sums = out.per_type[scratch.centres[start + lane].type]
        sums.atoms += 1
        sums.pairs += total
        scratch.window[0].edges += total
    return 0
