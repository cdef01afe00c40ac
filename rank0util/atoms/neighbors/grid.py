"""Kernel steps that sort atoms into bins, and find the bins near a block of centres."""

import math
from typing import Any

import numpy as np

from rank0util.atoms.neighbors.lanes import highest_lane, load, lowest_lane
from rank0util.atoms.neighbors.records import BINS_PER_ATOM
from rank0util.scan.jit import step

_SLICES = 9.0
"""Bins are this much thinner along x. A row of bins is one run in memory, so thin ones cost little."""
_SHORTEST_DIVIDED = 3.0
"""Cutoffs. Along a shorter axis, nearly every bin would be near every block."""
_FEWEST_BINNED = 128
_UNIT = 2.0**32

Shape = tuple[int, int, int]


@step
def divide(box: Any, atoms: int, kinds: Any, per_cube: float) -> Shape:
    """The bins along each axis, in rows so wide that a cube holds about `per_cube` atoms."""
    if atoms < _FEWEST_BINNED:
        return 1, 1, 1
    x, y, z = box.period[0] / box.reach[0], box.period[1] / box.reach[1], box.period[2] / box.reach[2]
    width = (x * y * z * per_cube / atoms) ** (1 / 3)
    while True:
        nx, ny, nz = _bins(x, width / _SLICES), _rows(y, width), _rows(z, width)
        if nx * ny * nz * kinds <= BINS_PER_ATOM * atoms:
            return int(nx), int(ny), int(nz)
        width *= 1.25


@step
def _bins(length: float, width: float) -> float:
    return 1.0 if length < _SHORTEST_DIVIDED else max(np.floor(length / width + 0.5), 1.0)


@step
def _rows(length: float, width: float) -> float:
    """A whole number of them just spans the cutoff. Were they a little thinner, it would take one more."""
    if length < _SHORTEST_DIVIDED or width > 1:
        return _bins(length, width)
    return float(np.floor(length * np.floor(1 / width + 0.5)))


@step
def sort(atoms: Any, box: Any, shape: Shape, kinds: Any, scratch: Any, out: Any) -> None:
    """Write the atoms to `out` as points, by kind and bin. `scratch.starts` gets the first of each.

    With no kinds, the centres come first, and every other row and layer runs backwards, so that successive
    ones are always close. The passes are separate loops because a store to a computed address holds up the
    loads behind it.
    """
    (nx, ny, nz), keys, starts = shape, scratch.keys, scratch.starts
    bins = nx * ny * nz
    low = box.low[0], box.low[1], box.low[2]
    scale = _UNIT / box.period[0], _UNIT / box.period[1], _UNIT / box.period[2]
    for index in range(len(atoms)):
        atom = atoms[index]
        key: Any = np.int64(atom.kind)
        if bins > 1 or not kinds:
            u, v, w = _fixed_point(atom, low, scale)
            x, y, z = u * nx >> 32, v * ny >> 32, w * nz >> 32
            if kinds:
                key = ((key * nz + z) * ny + y) * nx + x
            else:
                y = ny - 1 - y if z & 1 else y
                x = nx - 1 - x if (z * ny + y) & 1 else x
                key = (z * ny + y) * nx + x if atom.is_centre else bins
        keys[index] = key
    for key in range(max(kinds, 1) * bins + 1):
        starts[key] = 0
    for index in range(len(atoms)):
        starts[keys[index]] += 1
    total = 0
    for key in range(max(kinds, 1) * bins + 1):
        total += starts[key]
        starts[key] = total
    for index in range(len(atoms)):
        starts[keys[index]] -= 1
        keys[index] = starts[keys[index]]
    for index in range(len(atoms)):
        place = keys[index]
        out.u[place], out.v[place], out.w[place] = _fixed_point(atoms[index], low, scale)
        out.atom[place] = atoms[index].index


@step
def _fixed_point(atom: Any, low: Any, scale: Any) -> tuple[int, int, int]:
    return (
        int((atom.fraction[0] - low[0]) * scale[0]) & 0xFFFFFFFF,
        int((atom.fraction[1] - low[1]) * scale[1]) & 0xFFFFFFFF,
        int((atom.fraction[2] - low[2]) * scale[2]) & 0xFFFFFFFF,
    )


@step
def find_ranges(block: Any, box: Any, shape: Shape, ranges: Any) -> int:
    """List the bins within a cutoff of the block's bounding box, each once. Returns how many ranges.

    The box's vectors are lower triangular, so a layer bounds z, and then a row bounds y, and then x.
    """
    nx, ny, nz = shape
    if nx * ny * nz == 1:
        ranges[0].first, ranges[0].stop = 0, 1
        return 1
    (u0, u1), (v0, v1), (w0, w1) = _bounds(block.u), _bounds(block.v), _bounds(block.w)
    vectors, radius2, count = box.vectors, 1 + 2 * box.error, np.uint64(0)
    ax, bx, by, cx, cy, cz = (
        vectors[0, 0],
        vectors[1, 0],
        vectors[1, 1],
        vectors[2, 0],
        vectors[2, 1],
        vectors[2, 2],
    )
    per_x, per_y, w_reach = 1 / ax, 1 / by, math.sqrt(radius2) / abs(cz)
    z_first, layers = _span(w0 - w_reach, w1 + w_reach, nz)
    for z in range(z_first, z_first + layers):
        dw = _steps_to(z, layers, nz, w0, w1, (-w_reach, w_reach))
        room = _max(radius2 - _least(_scaled(dw, cz)) ** 2, 0.0)
        y_shear, x_shear = _scaled(dw, cy), _scaled(dw, cx)
        v_reach = _scaled((-math.sqrt(room) - y_shear[1], math.sqrt(room) - y_shear[0]), per_y)
        y_first, rows = _span(v0 + v_reach[0], v1 + v_reach[1], ny)
        for y in range(y_first, y_first + rows):
            dv = _steps_to(y, rows, ny, v0, v1, v_reach)
            x_reach = math.sqrt(_max(room - _least(_sum(_scaled(dv, by), y_shear)) ** 2, 0.0))
            shear = _sum(_scaled(dv, bx), x_shear)
            du = _scaled((-x_reach - shear[1], x_reach - shear[0]), per_x)
            x, columns = _span(u0 + du[0], u1 + du[1], nx)
            row, x = (_wrapped(z, nz) * ny + _wrapped(y, ny)) * nx, _wrapped(x, nx)
            ranges[count].first, ranges[count].stop = row + x, row + min(x + columns, nx)
            count += np.uint64(1)
            if x + columns > nx:
                ranges[count].first, ranges[count].stop = row, row + x + columns - nx
                count += np.uint64(1)
    return int(count)


Interval = tuple[float, float]


@step
def _bounds(lanes: Any) -> Interval:
    low, high = lowest_lane(load(lanes)), highest_lane(load(lanes))
    return low / _UNIT, high / _UNIT


@step
def _span(low: float, high: float, bins: int) -> tuple[int, int]:
    """The first bin between two fractions, which may lie outside the box, and how many: at most all."""
    first, last = np.floor(low * bins), np.floor(high * bins)
    return (int(first), int(last - first) + 1) if last - first + 1 < bins else (0, bins)


@step
def _steps_to(place: int, spanned: int, bins: int, low: float, high: float, limits: Interval) -> Interval:
    """The steps within `limits` from `low` to `high` into a bin. If all bins are spanned, `limits`."""
    if spanned == bins:
        return limits
    width = 1 / bins
    return _max(place * width - high, limits[0]), _min((place + 1) * width - low, limits[1])


@step
def _wrapped(place: int, bins: int) -> int:
    return place if 0 <= place < bins else place % bins


@step
def _scaled(interval: Interval, factor: float) -> Interval:
    one, other = interval[0] * factor, interval[1] * factor
    return _min(one, other), _max(one, other)


@step
def _sum(one: Interval, other: Interval) -> Interval:
    return one[0] + other[0], one[1] + other[1]


@step
def _least(interval: Interval) -> float:
    """The smallest magnitude within it."""
    return _max(_max(interval[0], -interval[1]), 0.0)


@step
def middle_of(block: Any, box: Any) -> tuple[bool, Shape]:
    """Whether a neighbor's image is always the one nearest to the block's middle, and that point."""
    bounds, is_compact = (_bounds(block.u), _bounds(block.v), _bounds(block.w)), True
    for axis in range(3):
        half, reach = (bounds[axis][1] - bounds[axis][0]) / 2, box.reach[axis] / box.period[axis]
        is_compact &= half <= reach and half + reach < 0.499
    return is_compact, (_halfway(bounds[0]), _halfway(bounds[1]), _halfway(bounds[2]))


@step
def _halfway(interval: Interval) -> int:
    return int((interval[0] + interval[1]) * (_UNIT / 2))


# The built-in ones take several instructions, to deal with NaN.


@step
def _min(one: float, other: float) -> float:
    return one if one < other else other


@step
def _max(one: float, other: float) -> float:
    return one if one > other else other
