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
from rank0util.atoms.neighbors.grid import Shape, divide, find_ranges, middle_of, sort
from rank0util.atoms.neighbors.lanes import (
    add,
    add_integers,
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
    sum_of_lanes,
    where_below,
    where_equal,
    wrapped_difference,
)
from rank0util.atoms.neighbors.records import LANES, Frame, Output, Points, Scratch
from rank0util.scan.jit import step

_ATOMS_PER_CUBE = 16.0
_UNIT = 2.0**-32

_EXPANSION_ERROR = 2.0**-21
"""Eight roundings in float32. A neighbor of a centre within r of the middle has terms below 5 r² + 6."""
_INFINITY = np.float32(math.inf).view(np.uint32)


@step
def count_frames(
    positions: Any,
    types: Any,
    offsets: Any,
    lattices: Any,
    cutoff: float,
    part: tuple[int, int],
    frame_minima: int,
    scratch: Scratch,
    out: Output,
) -> int:
    """Add slab `part[0]` of `part[1]` of each frame to `out`; without `frame_minima`, its `d2` is void.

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
        bins, images = shape[0] * shape[1] * shape[2], (box.images[0], box.images[1], box.images[2])
        if bins > 1 or centres < count:
            order = scratch.centres
            sort(atoms, box, divide(box, count, np.int64(1), float(LANES)), np.int64(0), scratch, order)
        sort(atoms, box, shape, kinds, scratch, scratch.points)

        if bins > 1:
            for place in range(count):
                scratch.keys[scratch.points.atom[place]] = place
        # An atom's own images are the same for all, and the lanes leave them out.
        own_images = measure_pair(frame, box, atoms[0].index, atoms[0].index)
        least = 0.0 if frame_minima else -math.inf
        for start in range(0, centres, LANES):
            size = min(LANES, centres - start)
            _load_block(order, start, size, frame.types, block)
            ranges = scratch.ranges[: find_ranges(block, box, shape, scratch.ranges)]
            is_compact, middle = middle_of(block, box) if bins > 1 else (False, shape)
            for lane in range(size if is_compact else 0):
                block.place[lane] = scratch.keys[block.index[lane]]
            for kind in range(kinds):
                starts, other_type = scratch.starts[kind * bins :], scratch.present[kind]
                if not (
                    is_compact
                    and _count_compact(ranges, starts, middle, size, scratch)
                    and _sets_no_record(block, size, other_type, least, box, out)
                ):
                    listed = _list_candidates(ranges, starts, True, scratch)
                    if images == (1, 1, 1):  # Compiled apart, this loop needs fewer registers.
                        rechecks, nearest = _estimate(listed, (1, 1, 1), scratch)
                    else:
                        rechecks, nearest = _estimate(listed, images, scratch)
                    least = min(least, nearest)
                    _correct_counts(frame, size, rechecks, scratch, out)
                    if not _sets_no_record(block, size, other_type, least, box, out):
                        _note_nearest(frame, size, listed, other_type, least, scratch, out)
                rows = _add_counts(frame, size, other_type, own_images, block, out)
                if rows:
                    return rows
            _add_totals(block, size, number, out)
    return 0


@step
def _load_block(centres: Points, start: int, size: int, types: Any, block: Any) -> None:
    """Spare lanes repeat the last centre."""
    store(block.u, load(centres.u, start))
    store(block.v, load(centres.v, start))
    store(block.w, load(centres.w, start))
    store(block.index, load(centres.atom, start))
    store(block.total, 0)
    for lane in range(size, LANES):
        for row in (block.u, block.v, block.w, block.index):
            row[lane] = row[size - 1]
    for lane in range(LANES):
        block.type[lane] = types[block.index[lane]]


@step
def _list_candidates(ranges: Any, starts: Any, with_indices: bool, scratch: Scratch) -> int:
    """Copy the points in the ranges of bins, so that one long loop can take them. Returns how many."""
    points, candidates = scratch.points, scratch.candidates
    count: Any = 0
    for index in range(len(ranges)):
        first, stop = np.int64(starts[ranges[index].first]), np.int64(starts[ranges[index].stop])
        place, shift = first, count - first
        while True:
            u, v, w = load(points.u, place), load(points.v, place), load(points.w, place)
            if with_indices:
                store(candidates.atom, load(points.atom, place), place + shift)
            store(candidates.u, u, place + shift)
            store(candidates.v, v, place + shift)
            store(candidates.w, w, place + shift)
            place += LANES
            if place >= stop:
                break
        count += stop - first
    return int(count)


@step
def _find_centres(ranges: Any, starts: Any, listed: int, block: Any) -> None:
    """Set `block.slot` to each centre's place among the candidates; past them, if it is of another type."""
    places, slots = load(block.place), spread(listed)
    count: Any = 0
    for index in range(len(ranges)):
        first, stop = np.int64(starts[ranges[index].first]), np.int64(starts[ranges[index].stop])
        within = add_integers(places, -first)
        slots = where_below(within, stop - first, add_integers(within, count), slots)
        count += stop - first
    store(block.slot, slots)


@step
def _make_cartesian(listed: int, middle: Shape, units: Any, candidates: Points) -> None:
    """Turn candidates into floats from the middle, with their squared lengths in place of their indices."""
    us, vs, ws, squares = candidates
    for at in range(0, listed, LANES):
        x, y, z = _offsets((load(us, at), load(vs, at), load(ws, at)), middle, units)
        store(us, x, at)
        store(vs, y, at)
        store(ws, z, at)
        store(squares, _squared(x, y, z, 0.0), at)
    store(squares, math.inf, listed)  # The lanes past the last are no neighbors.


@step
def _count_compact(ranges: Any, starts: Any, middle: Shape, size: int, scratch: Scratch) -> bool:
    """A shorter inner loop, which keeps nothing for single pairs. False if any is too close to the cutoff.

    It takes a squared distance as p² + c² - 2 p·c, in half the instructions and with a little more rounding.
    Its lanes are candidates, so that all it holds fits in AVX2's sixteen registers.
    """
    block, box, (xs, ys, zs, squares) = scratch.block[0], scratch.box[0], scratch.candidates
    listed, units = _list_candidates(ranges, starts, False, scratch), _rows(box, _UNIT)
    _find_centres(ranges, starts, listed, block)
    _make_cartesian(listed, middle, units, scratch.candidates)
    x, y, z = _offsets((load(block.u), load(block.v), load(block.w)), middle, units)
    radius2 = -most_negative_lane(multiply(_squared(x, y, z, 0.0), -1.0))
    error, farthest = box.error + _EXPANSION_ERROR * (5 * radius2 + 6), spread(1.0)
    store(block.x, multiply(x, -2.0))
    store(block.y, multiply(y, -2.0))
    store(block.z, multiply(z, -2.0))
    store(block.base, _squared(x, y, z, np.float32(-1 - error)))
    for lane in range(size):
        a, b, c, base = block.x[lane], block.y[lane], block.z[lane], block.base[lane]
        counts, nearest, slot = spread(0), spread(1.0), block.slot[lane]
        own, squares[slot] = squares[slot], _INFINITY  # It is not its own neighbor.
        for at in range(0, listed, LANES):
            excess = multiply_add(load(zs, at), c, add(load(squares, at), base))
            excess = multiply_add(load(xs, at), a, multiply_add(load(ys, at), b, excess))
            counts, nearest = count_negatives(counts, excess), most_negative(nearest, excess)
            farthest = least_negative(farthest, excess)
        squares[slot] = own
        block.count[lane], block.nearest[lane] = sum_of_lanes(counts), most_negative_lane(nearest)
    return not negative_above(farthest, np.float32(-2 * error))


@step
def _squared(x: Any, y: Any, z: Any, base: Any) -> Any:
    return multiply_add(x, x, multiply_add(y, y, multiply_add(z, z, base)))


@step
def _estimate(listed: int, images: Shape, scratch: Scratch) -> tuple[int, float]:
    """The inner loop, which fills in the block's `count` and `nearest`.

    Returns how many candidates it listed to recheck, and the smallest excess.
    """
    block, box, (us, vs, ws, atoms) = scratch.block[0], scratch.box[0], scratch.candidates
    nearest_images, recheck = scratch.nearest, scratch.recheck
    units, halves, (na, nb, nc) = _rows(box, _UNIT), _rows(box, 0.5), images
    # With an even number of images, the two in the middle lie half a box from the wrapped difference.
    own, u, v, w = load(block.index), load(block.u), load(block.v), load(block.w)
    centres = add_integers(u, na + 1 << 31), add_integers(v, nb + 1 << 31), add_integers(w, nc + 1 << 31)
    limit, uncertain = np.float32(-1 - box.error), np.float32(-2 * box.error)
    counts, nearest, rechecks = spread(0), spread(1.0), np.uint64(0)
    for index in range(np.uint64(listed)):
        x, y, z = _offsets((us[index], vs[index], ws[index]), centres, units)
        base = where_equal(atoms[index], own, math.inf, limit)
        if na * nb * nc == 1:
            low = high = _squared(x, y, z, base)
            count = count_negatives(0, low)
        else:
            count, low, high = _over_images(x, y, z, base, halves, images)
        counts, nearest = add_integers(counts, count), most_negative(nearest, low)
        store(nearest_images[index].excess, low)
        lanes = negative_above(high, uncertain)
        if lanes:
            recheck[rechecks].index, recheck[rechecks].lanes = atoms[index], lanes
            store(recheck[rechecks].count, count)
            rechecks += np.uint64(1)
    store(block.count, counts)
    store(block.nearest, nearest)
    return int(rechecks), float(most_negative_lane(nearest))


@step
def _offsets(points: Any, origins: Any, units: Any) -> tuple[Any, Any, Any]:
    """The Cartesian steps, in cutoffs, from fixed-point origins to the points' nearest images."""
    (a, b, c), u = units, wrapped_difference(points[0], origins[0])
    v, w = wrapped_difference(points[1], origins[1]), wrapped_difference(points[2], origins[2])
    x = multiply_add(u, a[0], multiply_add(v, b[0], multiply(w, c[0])))
    return x, multiply_add(v, b[1], multiply(w, c[1])), multiply(w, c[2])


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
def _rows(box: Any, scale: float) -> Any:
    """The box's vectors times `scale`, as float32."""
    return _row(box.vectors, 0, scale), _row(box.vectors, 1, scale), _row(box.vectors, 2, scale)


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
                centre, other = block.index[lane], pair.index
                found, d2 = measure_pair(frame, scratch.box[0], centre, other)
                note_pair(frame, centre, other, d2, out)
                block.count[lane] += found - pair.count[lane]


@step
def _may_set_a_record(block: Any, lane: int, other_type: int, least: float, box: Any, out: Output) -> Any:
    """Of a centre's nearest neighbor. `least` is the frame's lowest excess."""
    threshold = out.closest[block.type[lane], other_type].threshold
    return block.nearest[lane] <= max(threshold, min(least + 2 * box.error, 0.0))


@step
def _sets_no_record(block: Any, size: int, other_type: int, least: float, box: Any, out: Output) -> bool:
    settled = True
    for lane in range(size):
        settled &= not _may_set_a_record(block, lane, other_type, least, box, out)
    return settled


@step
def _note_nearest(
    frame: Frame, size: int, listed: int, other_type: int, least: float, scratch: Scratch, out: Output
) -> None:
    """Measure a centre's nearest neighbors if they may set a record."""
    block, box = scratch.block[0], scratch.box[0]
    slack = 2 * box.error
    for lane in range(size):
        excess = block.nearest[lane]
        if _may_set_a_record(block, lane, other_type, least, box, out):
            for index in range(listed):
                if scratch.nearest[index].excess[lane] <= min(excess + slack, 0.0):
                    centre, other = block.index[lane], scratch.candidates.atom[index]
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
