"""Kernel steps that turn a periodic frame into a finite cloud of images, in units of the cutoff."""

import math
from typing import Any

import numpy as np

from rank0util.atoms.neighbors.steps import step

Vector = tuple[float, float, float]


@step
def times(v: Vector, matrix: Any) -> Vector:
    """The row vector `v` times a 3 by 3 matrix."""
    return (
        v[0] * matrix[0, 0] + v[1] * matrix[1, 0] + v[2] * matrix[2, 0],
        v[0] * matrix[0, 1] + v[1] * matrix[1, 1] + v[2] * matrix[2, 1],
        v[0] * matrix[0, 2] + v[1] * matrix[1, 2] + v[2] * matrix[2, 2],
    )


@step
def wrap(positions: Any, atom: np.uint64, lattice: Any) -> tuple[Vector, Vector]:
    """An atom's fractional coordinates inside the reduced cell, and the whole cells that were taken off."""
    a, b, c = times((positions[atom, 0], positions[atom, 1], positions[atom, 2]), lattice.inverse)
    periodic = lattice.periodic
    home = (np.floor(a) * periodic[0], np.floor(b) * periodic[1], np.floor(c) * periodic[2])
    return (a - home[0], b - home[1], c - home[2]), home


@step
def find_window(
    positions: Any, types: Any, first: int, last: int, lattice: Any, cutoff: float, part: Any, window: Any
) -> None:
    """Choose the centres, slab `part[0]` of `part[1]`, and the box that holds all their neighbors."""
    a0 = b0 = c0 = math.inf
    a1 = b1 = c1 = -math.inf
    largest = 0.0
    for atom in range(first, last):
        if types[atom] >= 0:
            (a, b, c), _ = wrap(positions, np.uint64(atom), lattice)
            a0, b0, c0, a1, b1, c1 = min(a0, a), min(b0, b), min(c0, c), max(a1, a), max(b1, b), max(c1, c)
            largest = max(
                largest, abs(positions[atom, 0]) + abs(positions[atom, 1]) + abs(positions[atom, 2])
            )
    low, high, upright = window.low, window.high, lattice.upright
    low[0], low[1], low[2], high[0], high[1], high[2] = a0, b0, c0, a1, b1, c1
    size = abs(upright[0, 0]) + abs(upright[1, 1]) + abs(upright[2, 2])
    window.margin = lattice.rounding * (1 + (largest + size) / cutoff)

    longest = 0
    for axis in range(3):
        if (high[axis] - low[axis]) * lattice.reach[longest] > (high[longest] - low[longest]) * lattice.reach[
            axis
        ]:
            longest = axis
    start, thickness = low[longest], (high[longest] - low[longest]) / part[1]
    low[longest], high[longest] = start + part[0] * thickness, start + (part[0] + 1) * thickness
    window.axis, window.own_low = longest, low[longest]
    window.own_high = high[longest] if part[0] + 1 < part[1] else math.inf
    for axis in range(3):
        reach = cutoff * lattice.reach[axis] * (1 + window.margin)
        low[axis] -= reach
        high[axis] += reach


@step
def _shifts(fraction: float, low: float, high: float, periodic: float) -> tuple[int, int]:
    """The range of whole cells by which a coordinate can move and lie between `low` and `high`."""
    if periodic:
        return math.ceil(low - fraction), math.floor(high - fraction) + 1
    return 0, int(low <= fraction <= high)


@step
def add_images(
    positions: Any, types: Any, first: int, last: int, lattice: Any, cutoff: float, window: Any, images: Any
) -> tuple[int, int]:
    """Write every image in the window, the centres first. Returns how many images and centres there are.

    Images past the end of `images` are counted and not written.
    """
    count = centres = 0
    low, high, periodic, upright = window.low, window.high, lattice.periodic, lattice.upright
    ax, bx, by = upright[0, 0] / cutoff, upright[1, 0] / cutoff, upright[1, 1] / cutoff
    cx, cy, cz = upright[2, 0] / cutoff, upright[2, 1] / cutoff, upright[2, 2] / cutoff
    for atom in range(first, last):
        if types[atom] < 0:
            continue
        fraction, _ = wrap(positions, np.uint64(atom), lattice)
        a0, a1 = _shifts(fraction[0], low[0], high[0], periodic[0])
        b0, b1 = _shifts(fraction[1], low[1], high[1], periodic[1])
        c0, c1 = _shifts(fraction[2], low[2], high[2], periodic[2])
        start = count
        count += (a1 - a0) * (b1 - b0) * (c1 - c0)
        if count > len(images) or count == start:
            continue
        slot = np.uint64(start)
        for c in range(c0, c1):
            w = fraction[2] + c
            for b in range(b0, b1):
                v = fraction[1] + b
                x, y, z = v * bx + w * cx, v * by + w * cy, w * cz
                for a in range(a0, a1):
                    image = images[slot]
                    image.position[0], image.position[1], image.position[2] = x + (fraction[0] + a) * ax, y, z
                    image.atom, image.shift[0], image.shift[1], image.shift[2] = atom, a, b, c
                    slot += np.uint64(1)
        if window.own_low <= fraction[window.axis] < window.own_high:
            unshifted = start + (-c0 * (b1 - b0) - b0) * (a1 - a0) - a0
            if unshifted != centres:
                _swap(images[unshifted], images[centres])
            centres += 1
    return count, centres


@step
def _swap(one: Any, other: Any) -> None:
    one.atom, other.atom = other.atom, one.atom
    for axis in range(3):
        one.position[axis], other.position[axis] = other.position[axis], one.position[axis]
        one.shift[axis], other.shift[axis] = other.shift[axis], one.shift[axis]


@step
def exact_d2(positions: Any, lattice: Any, centre: int, image: Any) -> float:
    """The squared distance that decides, as `counts` defines it."""
    atom, shift = image.atom, image.shift
    _, own = wrap(positions, np.uint64(centre), lattice)
    _, home = wrap(positions, np.uint64(atom), lattice)
    reduced = (shift[0] + own[0] - home[0], shift[1] + own[1] - home[1], shift[2] + own[2] - home[2])
    sx, sy, sz = times(times(reduced, lattice.transform), lattice.cell)
    x = (positions[atom, 0] - positions[centre, 0]) + sx
    y = (positions[atom, 1] - positions[centre, 1]) + sy
    z = (positions[atom, 2] - positions[centre, 2]) + sz
    d2: float = x * x + y * y + z * z
    return d2
