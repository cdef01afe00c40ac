"""Kernel steps that put a frame into a periodic box without needless empty space.

The box has the directions of the reduced cell. Where it is shorter than the cell, or an axis is open, a gap
wider than the cutoff keeps its images apart. No distance between neighbors changes.
"""

import math
from typing import Any

import numpy as np

from rank0util.atoms.neighbors.records import Frame
from rank0util.scan.jit import step

_GAP = 2.1
"""Cutoffs between the outermost atoms and their images. Over two, the nearest image is the atom itself."""
_FLOAT32_ERROR = 2.0**-21
"""Eight roundings. No term of a coordinate, or of a squared distance, goes through more."""
_FIXED_POINT_ERROR = 2.0**-30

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
def wrap_atoms(frame: Frame, per_type: Any, scratch: Any) -> tuple[int, int, float]:
    """List a frame's atoms, wrapped into the cell, and its types.

    Returns how many there are of each, and a bound on the float64 error of a distance, in cutoffs.
    """
    number, _, positions, types, lattice, cutoff = frame
    count = kinds = 0
    largest, periodic = 0.0, lattice.periodic
    for index in range(len(types)):
        if types[index] < 0:
            continue
        of_type = per_type[np.uint32(types[index])]
        if of_type.last_frame != number:
            of_type.last_frame, of_type.kind, scratch.present[kinds] = number, kinds, types[index]
            kinds += 1
        x, y, z = positions[index, 0], positions[index, 1], positions[index, 2]
        largest = max(largest, abs(x) + abs(y) + abs(z))
        fraction, atom = times((x, y, z), lattice.inverse), scratch.atoms[np.uint64(count)]
        for axis in range(3):
            atom.fraction[axis] = fraction[axis] - np.floor(fraction[axis]) * periodic[axis]
        atom.index, atom.kind, atom.is_centre = index, of_type.kind, 1
        count += 1
    size = abs(lattice.upright[0, 0]) + abs(lattice.upright[1, 1]) + abs(lattice.upright[2, 2])
    rounding = lattice.rounding * (1 + (largest + size) / cutoff)
    for axis in range(3):
        scratch.box[0].reach[axis] = cutoff * lattice.reach[axis] * (1 + 2 * rounding)
        scratch.box[0].period[axis] = 1.0 if periodic[axis] else math.inf
    return count, kinds, rounding


@step
def keep_slab(atoms: Any, lattice: Any, slab: int, slabs: int, box: Any) -> tuple[int, int]:
    """Keep one slab's atoms as centres, and those near it. Returns how many atoms and centres are left."""
    _measure(atoms, box)
    axis = 0
    for other in range(3):
        if (box.high[other] - box.low[other]) / box.reach[other] > (
            box.high[axis] - box.low[axis]
        ) / box.reach[axis]:
            axis = other
    low, reach = box.low[axis], 1.01 * box.reach[axis]
    thickness = max(box.high[axis] - low, reach) / slabs
    count = centres = 0
    for index in range(len(atoms)):
        atom = atoms[index]
        atom.is_centre = min(int((atom.fraction[axis] - low) / thickness), slabs - 1) == slab
        height = atom.fraction[axis] - (low + slab * thickness - reach)
        atom.fraction[axis] = height - np.floor(height) * lattice.periodic[axis]
        if 0 <= atom.fraction[axis] <= thickness + 2 * reach:
            centres += atom.is_centre
            atoms[count] = atom
            count += 1
    return count, centres


@step
def fit_box(atoms: Any, frame: Frame, rounding: float, box: Any, work: Any) -> None:
    """Set all of `box`. `rounding` is from `wrap_atoms`, and `work` has room for a number an atom."""
    volume, before = _shrink(atoms, box), math.inf
    while len(atoms) > 64 and 4 * len(atoms) < volume < before / 2:
        _close_gaps(atoms, box, work)
        volume, before = _shrink(atoms, box), volume
    margin = rounding
    for axis in range(3):
        length = 0.0
        for other in range(3):
            box.vectors[axis, other] = frame.lattice.upright[axis, other] * (box.period[axis] / frame.cutoff)
            length += abs(box.vectors[axis, other])
        reach = box.reach[axis] / box.period[axis] + _FIXED_POINT_ERROR
        box.images[axis] = int(2 * reach) + 1
        # A block's centres may be measured from its middle, which is up to one reach from them.
        margin += length * (_FIXED_POINT_ERROR + _FLOAT32_ERROR * (3 * reach + (box.images[axis] > 1)))
    box.error = (1 + margin) ** 2 * (1 + _FLOAT32_ERROR) - 1


@step
def _measure(atoms: Any, box: Any) -> None:
    u0 = v0 = w0 = math.inf
    u1 = v1 = w1 = -math.inf
    for index in range(len(atoms)):
        u, v, w = atoms[index].fraction[0], atoms[index].fraction[1], atoms[index].fraction[2]
        u0, v0, w0, u1, v1, w1 = min(u0, u), min(v0, v), min(w0, w), max(u1, u), max(v1, v), max(w1, w)
    box.low[0], box.low[1], box.low[2], box.high[0], box.high[1], box.high[2] = u0, v0, w0, u1, v1, w1


@step
def _shrink(atoms: Any, box: Any) -> float:
    """Shorten the box to the atoms and a gap. Returns about how many cubed cutoffs it holds."""
    _measure(atoms, box)
    volume = 1.0
    for axis in range(3):
        box.period[axis] = min(box.period[axis], box.high[axis] - box.low[axis] + _GAP * box.reach[axis])
        volume *= box.period[axis] / box.reach[axis]
    return volume


@step
def _close_gaps(atoms: Any, box: Any, removed: Any) -> None:
    """Cut empty slabs out, but leave each gap wider than the cutoff.

    Otherwise one stray atom far away would put all the others into a single bin.
    """
    for axis in range(3):
        low = box.low[axis]
        width = max(1.01 * box.reach[axis], (box.high[axis] - low) / len(atoms))
        slabs = int((box.high[axis] - low) / width) + 1
        for slab in range(slabs):
            removed[slab] = 0
        for index in range(len(atoms)):
            removed[int((atoms[index].fraction[axis] - low) / width)] = 1
        total, after_atoms = 0, True
        for slab in range(slabs):
            occupied = removed[slab] > 0
            total += not (occupied or after_atoms)
            removed[slab], after_atoms = total, occupied
        for index in range(len(atoms)):
            fraction = atoms[index].fraction
            fraction[axis] -= width * removed[int((fraction[axis] - low) / width)]
        box.period[axis] -= width * total
