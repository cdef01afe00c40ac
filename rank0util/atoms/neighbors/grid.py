"""Kernel steps that sort images into bins. Lengths are in cutoffs."""

import math
from typing import Any

import numpy as np

from rank0util.atoms.neighbors.steps import step

_SLICES = 3.0
"""Bins are this much thinner along x. A row of bins is one run in memory, so thin ones cost nothing."""


@step
def measure(images: Any, count: int, grid: Any) -> float:
    """Set the grid's box around the first `count` images, and return its volume."""
    x0 = y0 = z0 = math.inf
    x1 = y1 = z1 = -math.inf
    for index in range(count):
        position = images[index].position
        x0, y0, z0 = min(x0, position[0]), min(y0, position[1]), min(z0, position[2])
        x1, y1, z1 = max(x1, position[0]), max(y1, position[1]), max(z1, position[2])
    grid.low[0], grid.low[1], grid.low[2] = x0, y0, z0
    grid.high[0], grid.high[1], grid.high[2] = x1, y1, z1
    return max(x1 - x0, 0.5) * max(y1 - y0, 0.5) * max(z1 - z0, 0.5)


@step
def close_gaps(images: Any, count: int, grid: Any, radius: float, removed: Any) -> None:
    """Cut empty slabs out of the box, but leave each gap wider than `radius`. No neighbor distance changes.

    Otherwise one stray atom far away would put all the others into a single bin.
    """
    for axis in range(3):
        low = grid.low[axis]
        width = max(1.01 * radius, (grid.high[axis] - low) / count)
        slabs = int((grid.high[axis] - low) / width) + 1
        for slab in range(slabs):
            removed[slab] = 0
        for index in range(count):
            removed[int((images[index].position[axis] - low) / width)] = 1
        total, after_atoms = 0, True
        for slab in range(slabs):
            occupied = removed[slab] > 0
            total += not (occupied or after_atoms)
            removed[slab], after_atoms = total, occupied
        for index in range(count):
            position = images[index].position
            position[axis] -= width * removed[int((position[axis] - low) / width)]


@step
def divide(grid: Any, volume: float, count: int, per_cube: float) -> None:
    """Divide the box into rows so wide that a cube holds about `per_cube` of its `count` images."""
    width = (volume * per_cube / count) ** (1 / 3) if count > 4 * per_cube else math.inf
    while True:
        bins = 1.0
        for axis in range(3):
            extent = max(grid.high[axis] - grid.low[axis], 1e-3)
            along = max(np.floor(extent / width * (_SLICES if axis == 0 else 1.0) + 0.5), 1.0)
            bins *= along
            grid.shape[axis], grid.density[axis] = int(min(along, 2.0 * count)), along / extent
        if bins <= 2 * count:
            return
        width *= 1.25


@step
def bin_along(grid: Any, axis: np.int64, offset: float) -> int:
    """The bin that lies `offset` from the box's low side, or the nearest one."""
    return int(min(max(offset * grid.density[axis], 0.0), grid.shape[axis] - 1.0))


@step
def sort(
    images: Any, count: int, types: Any, grid: Any, snake: np.bool_, origin: Any, starts: Any, out: Any
) -> None:
    """Copy the images to `out` in bin order, as float32 from `origin`. `starts` gets each bin's first.

    In a snake, every other row and layer runs backwards, so that successive points are always close.
    The passes are separate loops because a store to a computed address holds up the loads behind it.
    """
    nx, ny, nz = grid.shape[0], grid.shape[1], grid.shape[2]
    x0, y0, z0 = grid.low[0], grid.low[1], grid.low[2]
    per_x, per_y, per_z = grid.density[0], grid.density[1], grid.density[2]
    bins = nx * ny * nz
    for index in range(bins + 1):
        starts[index] = 0
    for index in range(count):
        image = images[index]
        x = min(int((image.position[0] - x0) * per_x), nx - 1)
        y = min(int((image.position[1] - y0) * per_y), ny - 1)
        z = min(int((image.position[2] - z0) * per_z), nz - 1)
        if snake:
            y = ny - 1 - y if z & 1 else y
            x = nx - 1 - x if (z * ny + y) & 1 else x
        image.bin = (z * ny + y) * nx + x
    for index in range(count):
        starts[np.uint32(images[index].bin)] += 1
    total = 0
    for index in range(bins + 1):
        total += starts[index]
        starts[index] = total
    for index in range(count):
        image = images[index]
        starts[np.uint32(image.bin)] -= 1
        image.bin = starts[np.uint32(image.bin)]
    x0, y0, z0 = origin[0], origin[1], origin[2]
    for index in range(count):
        image = images[index]
        point = out[np.uint32(image.bin)]
        point.x, point.y, point.z = image.position[0] - x0, image.position[1] - y0, image.position[2] - z0
        point.type, point.image = types[np.uint64(image.atom)], index
