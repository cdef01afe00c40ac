"""The neighbor-list kernel.

A frame's atoms are moved into its reduced cell, and the periodic images around them are written out, so
that what is left is a search without a boundary. Bins are a cutoff wide in y and z, and narrower in x: an
atom's candidates are then nine runs of points. Where a pair is so close to the cutoff that rounding could
matter, the formula in `neighbors/counts.py` decides. So a frame has the edges that `dataset_stats` counts.

A pair is listed once, by the atom that is placed first. An atom and its own image are a pair if the image is
placed later: the opposite image is then placed earlier.
"""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from rank0util.atoms.graphs.records import (
    BINS_PER_POINT,
    CROWDED,
    DONE,
    FARTHEST_IMAGE,
    LANES,
    NEEDS_EDGES,
    NEEDS_POINTS,
    NEEDS_WIDE_CODES,
    TOO_FAR,
    Edges,
    Scratch,
    Structures,
)
from rank0util.atoms.graphs.vectors import append_places, lanes_within
from rank0util.atoms.neighbors.counts import MAX_NEIGHBORS
from rank0util.scan.jit import step

Vector = tuple[float, float, float]
Matrix = tuple[Vector, Vector, Vector]
_BINS_A_CUTOFF_IN_X = 4
_FEW_ATOMS = 64
"""Up to here a frame has one bin: for each atom to measure every point is faster than to sort them."""
_WRAPPED_CELLS = 2


class _Grid(NamedTuple):
    corner: Vector
    density: Vector
    """Bins per unit of length."""
    shape: tuple[int, int, int]


@step
def list_edges(structures: Structures, cutoff: float, scratch: Scratch, out: Edges) -> int:
    """Go on from frame `out.frames[0]` until all are done, or one needs more room."""
    for frame in range(out.frames[0], len(structures.lattices)):
        first, last = structures.offsets[frame], structures.offsets[frame + 1]
        positions, lattice = structures.positions[first:last], structures.lattices[frame]
        margin = _margin(cutoff, positions, lattice)
        points, farthest = _place_points(positions, lattice, cutoff + margin, scratch)
        if farthest > FARTHEST_IMAGE:
            return TOO_FAR
        if points < 0:
            return NEEDS_POINTS
        homes = out.homes[first - structures.offsets[0] : last - structures.offsets[0]]
        bounds = out.bounds[frame]
        codes = _bound_shifts(scratch.points[:points], len(homes), bounds)
        if codes > 2**16 and farthest > _WRAPPED_CELLS:
            out.is_unwrapped[frame] = True
            _leave_out_homes(scratch.points[:points], homes)
            codes = _bound_shifts(scratch.points[:points], len(homes), bounds)
        if codes > 2.0**62:
            return TOO_FAR
        if codes > 2**16 and not len(out.codes):
            return NEEDS_WIDE_CODES
        along_b = (last - first) * (2 * bounds[2] + 1)
        weights = along_b * (2 * bounds[1] + 1), along_b, last - first
        unshifted = bounds[0] * weights[0] + bounds[1] * weights[1] + bounds[2] * weights[2]
        grid = _grid(scratch.points[:points], len(homes), cutoff + margin)
        _sort(grid, points, weights, scratch)
        end = out.ends[frame - 1] if frame else 0
        for centre in range(last - first):
            near, in_doubt = _find_near(grid, centre, len(homes), cutoff, margin, scratch)
            if in_doubt:
                near = _keep_neighbors(positions, lattice.cell, homes, cutoff, centre, near, scratch)
            if near > MAX_NEIGHBORS + 1 and near * len(homes) > MAX_NEIGHBORS**2:
                return CROWDED
            if end + near > max(len(out.codes), len(out.narrow_codes)):
                return NEEDS_EDGES
            offset = unshifted + centre - _code(scratch.points[centre], weights)
            if len(out.codes):
                count = _add_edges(centre, len(homes), near, offset, scratch, out.codes[end:])
            else:
                count = _add_edges(centre, len(homes), near, offset, scratch, out.narrow_codes[end:])
            out.counts[first - structures.offsets[0] + centre] = count
            end += count
        out.ends[frame], out.frames[0] = end, frame + 1
    return DONE


@step
def _margin(cutoff: float, positions: NDArray[np.float64], lattice: Any) -> float:
    """More than any distance between two points differs from the formula's."""
    scale = cutoff
    for atom in range(len(positions)):
        for axis in range(3):
            scale = max(scale, abs(positions[atom, axis]))
    for row in range(3):
        for axis in range(3):
            scale += abs(lattice.cell[row, axis])
    margin: float = 4 * lattice.rounding * scale
    return margin


@step
def _place_points(
    positions: NDArray[np.float64], lattice: Any, reach: float, scratch: Scratch
) -> tuple[int, int]:
    """Their number, or -1 if they do not fit, and the most cells that one is moved along an axis."""
    points, count, farthest = scratch.points, len(positions), 0.0
    inverse, transform, cell = _rows(lattice.inverse), _rows(lattice.transform), _rows(lattice.cell)
    low, high = _span(positions, inverse, points["position"][:count])
    for atom in range(len(positions)):
        position = positions[atom, 0], positions[atom, 1], positions[atom, 2]
        u, v, w = _times(position, inverse)
        home_a, first_a, last_a = _steps(u, low[0], high[0], reach * lattice.reach[0], lattice.periodic[0])
        home_b, first_b, last_b = _steps(v, low[1], high[1], reach * lattice.reach[1], lattice.periodic[1])
        home_c, first_c, last_c = _steps(w, low[2], high[2], reach * lattice.reach[2], lattice.periodic[2])
        if count + (last_a - first_a + 1.0) * (last_b - first_b + 1) * (last_c - first_c + 1) > len(points):
            return -1, 0
        rows = (home_a - first_a) * (last_b - first_b + 1) + home_b - first_b
        scratch.later[atom] = count + rows * (last_c - first_c + 1) + home_c - first_c
        for a in range(first_a, last_a + 1):
            for b in range(first_b, last_b + 1):
                for c in range(first_c, last_c + 1):
                    at_home = (a == home_a) & (b == home_b) & (c == home_c)
                    point = points[np.uint64(atom if at_home else count)]
                    count += not at_home
                    image = _times((float(a), float(b), float(c)), transform)
                    x, y, z = _times(image, cell)
                    point.position[0], point.label[1] = position[0] + x, int(image[0])
                    point.position[1], point.label[2] = position[1] + y, int(image[1])
                    point.position[2], point.label[3] = position[2] + z, int(image[2])
                    point.label[0] = atom
                    farthest = max(farthest, max(abs(image[0]), abs(image[1]), abs(image[2])))
    return count, int(min(farthest, 2.0**62))


@step
def _span(positions: NDArray[np.float64], inverse: Matrix, room: NDArray[np.float64]) -> tuple[Any, Any]:
    """The least and the greatest fraction along each axis, of the atoms once they are in the cell."""
    for atom in range(len(positions)):
        fractions = _times((positions[atom, 0], positions[atom, 1], positions[atom, 2]), inverse)
        for axis in range(3):
            room[atom, axis] = fractions[axis] - np.floor(fractions[axis])
    return _box(room)


@step
def _steps(fraction: float, low: float, high: float, reach: float, periodic: float) -> tuple[int, int, int]:
    """The step that brings a fraction into the cell, and the first and last that bring it near the span."""
    if not periodic:
        return 0, 0, 0
    home = -math.floor(fraction)
    inside = fraction + home
    return home, home + math.ceil(low - reach - inside), home + math.floor(high + reach - inside)


@step
def _rows(matrix: NDArray[np.float64]) -> Matrix:
    """An array's elements would be loaded again after every store."""
    return (
        (matrix[0, 0], matrix[0, 1], matrix[0, 2]),
        (matrix[1, 0], matrix[1, 1], matrix[1, 2]),
        (matrix[2, 0], matrix[2, 1], matrix[2, 2]),
    )


@step
def _times(vector: Vector, matrix: Matrix) -> Vector:
    (x, y, z), (a, b, c) = vector, matrix
    return x * a[0] + y * b[0] + z * c[0], x * a[1] + y * b[1] + z * c[1], x * a[2] + y * b[2] + z * c[2]


@step
def _bound_shifts(points: NDArray[Any], atoms: int, bounds: NDArray[np.int64]) -> float:
    """Fill in how far any point is moved from one of the first `atoms`. Returns the number of codes."""
    codes = float(atoms)
    (low, high), (lowest, highest) = _box(points["label"][:atoms]), _box(points["label"])
    for axis in range(3):
        bounds[axis] = max(int(highest[axis]) - int(low[axis]), int(high[axis]) - int(lowest[axis]))
        codes *= 2 * bounds[axis] + 1
    return codes


@step
def _leave_out_homes(points: NDArray[Any], homes: NDArray[np.int32]) -> None:
    for number in range(len(points)):
        label = points[number].label
        for axis in range(3):
            if number < len(homes):
                homes[number, axis] = label[axis + 1]
            label[axis + 1] -= homes[label[0], axis]


@step
def _code(point: Any, weights: tuple[int, int, int]) -> int:
    """It may wrap around, which the difference of two undoes."""
    label = point.label
    return int(label[0] + label[1] * weights[0] + label[2] * weights[1] + label[3] * weights[2])


@step
def _grid(points: NDArray[Any], atoms: int, reach: float) -> _Grid:
    """Bins over all the points. They grow where the points are too sparse to fill them."""
    if atoms <= _FEW_ATOMS:
        return _Grid((0.0, 0.0, 0.0), (0.0, 0.0, 0.0), (1, 1, 1))
    (x, y, z), far = _box(points["position"])
    width, depth, height = far[0] - x, far[1] - y, far[2] - z
    density = 1 / reach
    while True:
        fine = _BINS_A_CUTOFF_IN_X * density
        nx, ny, nz = np.floor(width * fine) + 1, np.floor(depth * density) + 1, np.floor(height * density) + 1
        if nx * ny * nz <= max(BINS_PER_POINT * len(points), 1):
            return _Grid((x, y, z), (fine, density, density), (int(nx), int(ny), int(nz)))
        density *= 0.8


@step
def _box(rows: NDArray[Any]) -> tuple[Any, Any]:
    """The least and the greatest of each of the last three columns, in one pass."""
    zero = rows.dtype.type(0)
    low = high = (rows[0, -3], rows[0, -2], rows[0, -1]) if len(rows) else (zero, zero, zero)
    for number in range(len(rows)):
        x, y, z = rows[number, -3], rows[number, -2], rows[number, -1]
        low = min(low[0], x), min(low[1], y), min(low[2], z)
        high = max(high[0], x), max(high[1], y), max(high[2], z)
    return low, high


@step
def _bin(grid: _Grid, axis: int, coordinate: float) -> int:
    return int(min(max((coordinate - grid.corner[axis]) * grid.density[axis], 0.0), grid.shape[axis] - 1.0))


@step
def _sort(grid: _Grid, points: int, weights: tuple[int, int, int], scratch: Scratch) -> None:
    nx, ny, nz = grid.shape
    starts = scratch.starts
    if nx * ny * nz == 1:
        starts[0], starts[1] = 0, points
        for number in range(points):
            _put(number, np.uint32(number), weights, scratch)
        return
    for number in range(nx * ny * nz + 2):
        starts[number] = 0
    for number in range(points):
        point = scratch.points[number]
        row = _bin(grid, 2, point.position[2]) * ny + _bin(grid, 1, point.position[1])
        point.bin = row * nx + _bin(grid, 0, point.position[0]) + 1
        starts[point.bin + np.uint64(1)] += 1  # An unsigned index spares numba's test for a negative one.
    for number in range(nx * ny * nz):
        starts[number + 2] += starts[number + 1]
    for number in range(points):
        point = scratch.points[number]
        _put(number, starts[point.bin], weights, scratch)
        starts[point.bin] += 1


@step
def _put(number: int, place: np.uint32, weights: tuple[int, int, int], scratch: Scratch) -> None:
    point = scratch.points[number]
    for axis in range(3):
        scratch.coordinates[axis, place] = point.position[axis]
    scratch.numbers[place], scratch.codes[place] = number, _code(point, weights)


@step
def _find_near(
    grid: _Grid, centre: int, atoms: int, cutoff: float, margin: float, scratch: Scratch
) -> tuple[int, bool]:
    """List in `scratch.near` the points that may be neighbors. Says if any may also not be."""
    position = scratch.points[centre].position
    middle = x, y, z = position[0], position[1], position[2]
    reach = cutoff + margin
    limits = reach * reach, max(cutoff - margin, 0.0) ** 2
    found, starts = (0, 0), scratch.starts
    if atoms <= _FEW_ATOMS:  # In one bin, the points are in the order in which they were placed.
        found = _measure(centre + 1, atoms, middle, limits, found, scratch)
        found = _measure(scratch.later[centre], starts[1], middle, limits, found, scratch)
    else:
        left, right = _bin(grid, 0, x - reach), _bin(grid, 0, x + reach) + 1
        for layer in range(_bin(grid, 2, z - reach), _bin(grid, 2, z + reach) + 1):
            for line in range(_bin(grid, 1, y - reach), _bin(grid, 1, y + reach) + 1):
                row = (layer * grid.shape[1] + line) * grid.shape[0]
                start, stop = starts[np.uint64(row + left)], starts[np.uint64(row + right)]
                found = _measure(start, stop, middle, limits, found, scratch)
    count, (groups, doubts) = 0, found
    # A loop of its own, since a store to a computed address holds up the loads behind it.
    for group in scratch.groups[:groups]:
        count = append_places(scratch.near, count, group >> LANES, group % (1 << LANES), scratch.set_bits)
    return count, doubts != 0


@step
def _measure(
    start: int,
    stop: int,
    middle: Vector,
    limits: tuple[float, float],
    found: tuple[int, int],
    scratch: Scratch,
) -> tuple[int, int]:
    """Add a run of places to what is `found`: the number of `scratch.groups`, and the lanes in doubt."""
    groups, doubts = found
    for place in range(np.int64(start), np.int64(stop), LANES):
        possible, certain = lanes_within(scratch.coordinates, place, middle, limits)
        possible &= (1 << min(stop - place, LANES)) - 1
        doubts |= possible & ~certain
        scratch.groups[np.uint64(groups)] = place << LANES | possible
        groups += 1
    return groups, doubts


@step
def _keep_neighbors(
    positions: NDArray[np.float64],
    cell: NDArray[np.float64],
    homes: NDArray[np.int32],
    cutoff: float,
    centre: int,
    near: int,
    scratch: Scratch,
) -> int:
    """Drop the near points that the formula puts outside the cutoff, and return how many are left."""
    home, count = scratch.points[centre].label, 0
    for found in range(near):
        label = scratch.points[scratch.numbers[scratch.near[found]]].label
        a = label[1] - home[1] + homes[label[0], 0] - homes[centre, 0]
        b = label[2] - home[2] + homes[label[0], 1] - homes[centre, 1]
        c = label[3] - home[3] + homes[label[0], 2] - homes[centre, 2]
        sx, sy, sz = _times((float(a), float(b), float(c)), _rows(cell))
        dx = positions[label[0], 0] - positions[centre, 0] + sx
        dy = positions[label[0], 1] - positions[centre, 1] + sy
        dz = positions[label[0], 2] - positions[centre, 2] + sz
        scratch.near[count] = scratch.near[found]
        count += dx * dx + dy * dy + dz * dz < cutoff * cutoff
    return count


@step
def _add_edges(centre: int, atoms: int, near: int, offset: int, scratch: Scratch, codes: NDArray[Any]) -> int:
    """Write a code for each near point that was placed after the centre. Returns how many there are."""
    count, later = 0, scratch.later[centre]
    for found in range(near):
        place = scratch.near[found]
        number = scratch.numbers[place]
        codes[np.uint64(count)] = scratch.codes[place] + offset
        count += (number >= later) | ((centre < number) & (number < atoms))
    return count
