"""Kernel steps that decide about a pair of atoms in float64, by the formula in `counts`."""

import math
from typing import Any

from rank0util.atoms.neighbors.box import times
from rank0util.atoms.neighbors.counts import OVERLAP
from rank0util.atoms.neighbors.records import Frame, Output
from rank0util.scan.jit import step


@step
def measure_pair(frame: Frame, box: Any, centre: int, other: int) -> tuple[int, float]:
    """How many images of `other` are neighbors of `centre`, and their smallest squared distance."""
    _, _, positions, _, lattice, cutoff = frame
    dx, dy, dz = (
        positions[other, 0] - positions[centre, 0],
        positions[other, 1] - positions[centre, 1],
        positions[other, 2] - positions[centre, 2],
    )
    u, v, w = times((dx, dy, dz), lattice.inverse)
    along_a = _shifts(u, box.reach[0], lattice.periodic[0])
    along_b = _shifts(v, box.reach[1], lattice.periodic[1])
    along_c = _shifts(w, box.reach[2], lattice.periodic[2])
    count, smallest = 0, math.inf
    for c in range(*along_c):
        for b in range(*along_b):
            for a in range(*along_a):
                sx, sy, sz = times(times((float(a), float(b), float(c)), lattice.transform), lattice.cell)
                x, y, z = dx + sx, dy + sy, dz + sz
                d2 = x * x + y * y + z * z
                is_neighbor = (d2 < cutoff * cutoff) & ((centre != other) | ((a | b | c) != 0))
                count += is_neighbor
                smallest = min(smallest, d2 if is_neighbor else math.inf)
    return count, smallest


@step
def _shifts(offset: float, reach: float, periodic: float) -> tuple[int, int]:
    """The range of whole cells that bring a fractional offset within `reach` of zero."""
    return (math.ceil(-reach - offset), math.floor(reach - offset) + 1) if periodic else (0, 1)


@step
def note_pair(frame: Frame, centre: int, other: int, d2: float, out: Output) -> None:
    """Keep a distance between neighbors if it is the smallest of its frame or its types, or an overlap."""
    if d2 == math.inf:
        return
    out.per_frame[frame.number].d2 = min(out.per_frame[frame.number].d2, d2)
    pair = out.closest[frame.types[centre], frame.types[other]]
    centre, other = frame.first + centre, frame.first + other
    if (d2, centre, other) < (pair.d2, pair.centre, pair.neighbor):
        pair.d2, pair.centre, pair.neighbor = d2, centre, other
        pair.threshold = min(max(d2, OVERLAP * OVERLAP) / frame.cutoff**2 - 1, 0.0)
    if d2 < OVERLAP * OVERLAP:
        overlap = out.overlaps[centre]
        if overlap.partner == 0:
            out.overlapping[0] += 1
            out.overlapping[out.overlapping[0]] = centre
        if overlap.partner == 0 or (d2, other + 1) < (overlap.d2, overlap.partner):
            overlap.d2, overlap.partner = d2, other + 1
