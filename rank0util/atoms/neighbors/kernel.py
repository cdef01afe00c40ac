"""The CPU kernel: count neighbors without listing them, or their periodic images.

A frame's atoms become 32-bit fractions of a periodic box, so that subtraction wraps by itself, and are sorted
by type and bin. Centres are taken sixteen at a time. Each atom near such a block is measured against all
sixteen in float32, with as many images as the cutoff can reach. That gives each pair's excess: its squared
distance in cutoffs, less a little more than one, which is negative for every neighbor.

The excess settles nearly every pair. The rest, too close to the cutoff to tell or close enough to set a
record, are measured again in float64, so the results are exactly those of the formula in `counts`.
"""

import math
from typing import Any

import numpy as np

from rank0util.atoms.neighbors.box import fit_box, keep_slab, wrap_atoms
from rank0util.atoms.neighbors.exact import measure_pair, note_pair
from rank0util.atoms.neighbors.grid import Shape, divide, find_ranges, list_candidates, sort
from rank0util.atoms.neighbors.lanes import (
    add_counts,
    count_negatives,
    least_negative,
    load,
    most_negative,
    most_negative_lane,
    multiply,
    multiply_add,
    negative_above,
    spread,
    store,
    where_equal,
    wrapped_difference,
)
from rank0util.atoms.neighbors.records import LANES, Frame, Output, Scratch
from rank0util.atoms.neighbors.steps import step

_ATOMS_PER_CUBE = 5.0


def count_frames(
    positions: Any,
    types: Any,
    offsets: Any,
    lattices: Any,
    cutoff: float,
    part: tuple[int, int],
    scratch: Scratch,
    out: Output,
) -> int:
    """Add slab `part[0]` of `part[1]` of each frame to `out`.

    Returns 0, or gives up with the number of histogram rows that it had no room for.
    """
    box, block = scratch.box[0], scratch.block[0]
    for number in range(len(lattices)):
        first, last = offsets[number], offsets[number + 1]
        frame = Frame(number, first, positions[first:last], types[first:last], lattices[number], cutoff)
        count, kinds, rounding = wrap_atoms(frame, out.per_type, scratch)
        centres = count
        if count and part[1] > 1:
            count, centres = keep_slab(scratch.atoms[:count], frame.lattice, part[0], part[1], box)
        if centres == 0:
            continue
        atoms = scratch.atoms[:count]
        fit_box(atoms, frame, rounding, box, scratch.starts)
        shape, order = divide(box, count, kinds, _ATOMS_PER_CUBE), scratch.points
        bins = shape[0] * shape[1] * shape[2]
        if bins > 1 or centres < count:
            order = scratch.centres
            sort(atoms, box, divide(box, count, np.int64(1), float(LANES)), np.int64(0), scratch, order)
        sort(atoms, box, shape, kinds, scratch, scratch.points)

        # An atom's own images are the same for all, and the lanes leave them out.
        own_images, least = measure_pair(frame, box, atoms[0].index, atoms[0].index), 0.0
        for start in range(0, centres, LANES):
            size = min(LANES, centres - start)
            _load_block(order[start : start + size], frame.types, block)
            ranges = scratch.ranges[: find_ranges(block, box, shape, scratch.ranges)]
            for kind in range(kinds):
                listed = list_candidates(ranges, scratch.starts[kind * bins :], scratch.candidates)
                rechecks, nearest = _estimate(block, box, scratch.candidates[:listed], scratch)
                least = min(least, nearest)
                _correct_counts(frame, size, rechecks, scratch, out)
                _note_nearest(frame, size, listed, scratch.present[kind], least, scratch, out)
                rows = _add_counts(frame, size, scratch.present[kind], own_images, block, out)
                if rows:
                    return rows
            _add_totals(block, size, number, out)
    return 0


@step
def _load_block(centres: Any, types: Any, block: Any) -> None:
    """Spare lanes repeat the last centre."""
    for lane in range(LANES):
        centre = centres[np.uint64(min(lane, len(centres) - 1))]
        block.u[lane], block.v[lane], block.w[lane] = centre.u, centre.v, centre.w
        block.index[lane], block.type[lane], block.total[lane] = centre.index, types[centre.index], 0


@step
def _estimate(block: Any, box: Any, candidates: Any, scratch: Scratch) -> tuple[int, float]:
    """The inner loop, which fills in the block's `count` and `nearest`.

    Returns how many candidates it listed to recheck, and the smallest excess.
    """
    points, nearest_images, recheck = scratch.points, scratch.nearest, scratch.recheck
    u, v, w, own = load(block.u), load(block.v), load(block.w), load(block.index)
    vectors, (na, nb, nc) = box.vectors, (box.images[0], box.images[1], box.images[2])
    a, b, c = _row(vectors, 0, 0.5), _row(vectors, 1, 0.5), _row(vectors, 2, 0.5)
    fine_a, fine_b, fine_c = (
        _row(vectors, 0, 2.0**-32),
        _row(vectors, 1, 2.0**-32),
        _row(vectors, 2, 2.0**-32),
    )
    # With an even number of images, the two in the middle lie half a box from the wrapped difference.
    u, v, w = add_counts(u, na + 1 << 31), add_counts(v, nb + 1 << 31), add_counts(w, nc + 1 << 31)
    limit, uncertain = np.float32(-1 - box.error), np.float32(-2 * box.error)
    counts, nearest, rechecks = spread(0), spread(1.0), np.uint64(0)
    for index in range(len(candidates)):
        point = points[candidates[index]]
        du, dv, dw = (
            wrapped_difference(point.u, u),
            wrapped_difference(point.v, v),
            wrapped_difference(point.w, w),
        )
        x = multiply_add(du, fine_a[0], multiply_add(dv, fine_b[0], multiply(dw, fine_c[0])))
        y, z = multiply_add(dv, fine_b[1], multiply(dw, fine_c[1])), multiply(dw, fine_c[2])
        base = where_equal(point.index, own, math.inf, limit)
        if na * nb * nc == 1:
            low = high = multiply_add(x, x, multiply_add(y, y, multiply_add(z, z, base)))
            count = count_negatives(0, low)
        else:
            count, low, high = _over_images(x, y, z, base, (a, b, c), (na, nb, nc))
        counts, nearest = add_counts(counts, count), most_negative(nearest, low)
        store(nearest_images[index].excess, low)
        lanes = negative_above(high, uncertain)
        if lanes:
            recheck[rechecks].point, recheck[rechecks].lanes = candidates[index], lanes
            store(recheck[rechecks].count, count)
            rechecks += np.uint64(1)
    store(block.count, counts)
    store(block.nearest, nearest)
    return int(rechecks), float(most_negative_lane(nearest))


@step
def _over_images(x: Any, y: Any, z: Any, base: Any, vectors: Any, images: Shape) -> tuple[Any, Any, Any]:
    """For the images around (x, y, z): how many excesses are negative, and their lowest and highest.

    `vectors` are half of the box's.
    """
    (a, b, c), (na, nb, nc) = vectors, images
    count, low, high = spread(0), spread(1.0), spread(1.0)
    for k in range(nc):
        sc = np.float32(2 * k + 1 - nc)
        zk = multiply_add(sc, c[2], z)
        layer, yk, xk = multiply_add(zk, zk, base), multiply_add(sc, c[1], y), multiply_add(sc, c[0], x)
        for j in range(nb):
            sb = np.float32(2 * j + 1 - nb)
            yj, xj = multiply_add(sb, b[1], yk), multiply_add(sb, b[0], xk)
            row = multiply_add(yj, yj, layer)
            for i in range(na):
                xi = multiply_add(np.float32(2 * i + 1 - na), a[0], xj)
                excess = multiply_add(xi, xi, row)
                count = count_negatives(count, excess)
                low, high = most_negative(low, excess), least_negative(high, excess)
    return count, low, high


@step
def _row(matrix: Any, row: int, scale: float) -> tuple[np.float32, np.float32, np.float32]:
    return (
        np.float32(matrix[row, 0] * scale),
        np.float32(matrix[row, 1] * scale),
        np.float32(matrix[row, 2] * scale),
    )


@step
def _correct_counts(frame: Frame, size: int, rechecks: int, scratch: Scratch, out: Output) -> None:
    block = scratch.block[0]
    for index in range(rechecks):
        pair = scratch.recheck[index]
        for lane in range(size):
            if pair.lanes >> lane & 1:
                centre, other = block.index[lane], scratch.points[pair.point].index
                found, d2 = measure_pair(frame, scratch.box[0], centre, other)
                note_pair(frame, centre, other, d2, out)
                block.count[lane] += found - pair.count[lane]


@step
def _note_nearest(
    frame: Frame, size: int, listed: int, other_type: int, least: float, scratch: Scratch, out: Output
) -> None:
    """Measure a centre's nearest neighbors if they may set a record. `least` is the frame's lowest excess."""
    block, box = scratch.block[0], scratch.box[0]
    slack = 2 * box.error
    for lane in range(size):
        excess = block.nearest[lane]
        if excess <= max(out.closest[block.type[lane], other_type].threshold, min(least + slack, 0.0)):
            for index in range(listed):
                if scratch.nearest[index].excess[lane] <= min(excess + slack, 0.0):
                    centre, other = block.index[lane], scratch.points[scratch.candidates[index]].index
                    note_pair(frame, centre, other, measure_pair(frame, box, centre, other)[1], out)


@step
def _add_counts(
    frame: Frame, size: int, other_type: int, own_images: tuple[int, float], block: Any, out: Output
) -> int:
    """Add the block's neighbors of one type to its histogram. Returns 0, or the rows that it would need."""
    for lane in range(size):
        if own_images[0] and block.type[lane] == other_type:
            note_pair(frame, block.index[lane], block.index[lane], own_images[1], out)
            block.count[lane] += own_images[0]
        block.total[lane] += block.count[lane]
        if block.total[lane] >= len(out.totals):
            return int(block.total[lane]) + 1
        out.by_type[block.count[lane], other_type] += 1
    return 0


@step
def _add_totals(block: Any, size: int, frame: int, out: Output) -> None:
    edges = 0
    for lane in range(size):
        total, sums = block.total[lane], out.per_type[block.type[lane]]
        out.totals[total] += 1
        sums.atoms += 1
        sums.pairs += total
        edges += total
    out.per_frame[frame].edges += edges
