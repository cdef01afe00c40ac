"""Check each frame's geometry, and describe its lattice in the form that a cell list needs."""

import itertools
import math
import numbers
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rank0util.atoms.frames import PADDING, FrameError, Frames
from rank0util.base.errors import DatasetError

MAX_LENGTH = 1e12
"""The largest coordinate, cell component or cutoff. Beyond it float64 no longer resolves a bond."""
MAX_IMAGES = 4_000_000
MAX_IMAGES_PER_ATOM = 64
"""A frame is refused when the cutoff reaches more periodic images than both of these allow."""

_MATRIX = (np.float64, (3, 3))
LATTICE = np.dtype(
    [
        ("cell", *_MATRIX),  # as given, with zero rows for open axes
        ("transform", *_MATRIX),  # whole numbers: transform @ cell is a reduced, nearly orthogonal cell
        ("inverse", *_MATRIX),  # position @ inverse is fractional in the reduced cell
        ("upright", *_MATRIX),  # the reduced cell, turned to be lower triangular
        ("reach", np.float64, (3,)),  # a unit of length as a fraction of the reduced cell's heights
        ("periodic", np.float64, (3,)),  # 1 or 0
        ("rounding", np.float64),  # bounds the float64 error of a distance, relative to the coordinates
    ]
)
"""Open axes take unit vectors at right angles to the rest, so `inverse` and `upright` always exist."""

_Matrices = NDArray[np.float64]
_ROUNDING = 32 * float(np.finfo(np.float64).eps)


def checked_cutoff(cutoff: object) -> float:
    """`cutoff` as a float, or an error that says what is wrong with it."""
    if isinstance(cutoff, bool) or not isinstance(cutoff, numbers.Real) or not math.isfinite(cutoff):
        raise DatasetError(f"the cutoff must be a finite, positive number, not {cutoff!r}")
    if not 1 / MAX_LENGTH <= float(cutoff) <= MAX_LENGTH:
        raise DatasetError(
            f"the cutoff must be positive, from {1 / MAX_LENGTH:g} to {MAX_LENGTH:g}, not {float(cutoff):g}"
        )
    return float(cutoff)


def prepare(frames: Frames, cutoff: float) -> NDArray[np.void]:
    """One `LATTICE` record a frame, for any cutoff up to `cutoff`. Raises `FrameError` for a faulty frame."""
    largest = _largest_coordinate(frames)
    # The frames of a trajectory mostly share a cell, which is then described once.
    changed = np.arange(len(frames)) == 0
    changed[1 + np.flatnonzero(frames.cells[1:] != frames.cells[:-1]) // 9] = True
    changed[1 + np.flatnonzero(frames.pbc[1:] != frames.pbc[:-1]) // 3] = True
    firsts = np.flatnonzero(changed)
    distinct = np.zeros(len(firsts), LATTICE)
    distinct["inverse"] = distinct["upright"] = np.eye(3)
    distinct["reach"], distinct["rounding"] = 1.0, _ROUNDING
    periodic = np.flatnonzero(frames.pbc[firsts].any(axis=1))
    if len(periodic):
        for name, values in _described(frames, firsts[periodic]).items():
            distinct[name][periodic] = values
    which = np.cumsum(changed) - 1
    lattices: NDArray[np.void] = distinct.take(which)
    with np.errstate(over="ignore", invalid="ignore"):
        _check_images(frames, lattices, _images_searched(distinct, cutoff, largest)[which], cutoff)
    return lattices


def images_per_atom(lattices: NDArray[np.void], cutoff: float | NDArray[np.float64]) -> NDArray[np.float64]:
    """How many copies of an atom lie, on average, within the cutoff of its frame's cell."""
    copies = 1 + 2 * cutoff * lattices["reach"] * lattices["periodic"]
    product: NDArray[np.float64] = copies[:, 0] * copies[:, 1] * copies[:, 2]
    return product


def _largest_coordinate(frames: Frames) -> float:
    """Raises `FrameError` for one past the limit."""
    positions = frames.positions
    if (largest := np.maximum(-positions.min(initial=0), positions.max(initial=0))) <= MAX_LENGTH:
        return float(largest)
    wrong = np.flatnonzero(~(np.abs(positions) <= MAX_LENGTH).all(axis=1) & (frames.types != PADDING))
    if len(wrong):
        frame = int(np.searchsorted(frames.offsets, wrong[0], side="right")) - 1
        position = positions[wrong[0]]
        fault = f"a coordinate beyond {MAX_LENGTH:g}"
        if not np.isfinite(position).all():
            fault = "a non-finite coordinate (NaN or infinity)"
        raise FrameError(frame, f"atom {wrong[0] - frames.offsets[frame]} has {fault}: {position.tolist()}")
    return float(np.abs(positions[frames.types != PADDING]).max(initial=0))


def _described(frames: Frames, which: NDArray[np.int64]) -> dict[str, NDArray[Any]]:
    """The fields of `LATTICE` for these periodic frames."""
    periodic = frames.pbc[which]
    cells = np.where(periodic[:, :, None], frames.cells[which], 0.0)
    with np.errstate(all="ignore"):
        basis = _with_open_axes(cells, periodic)
        squareness = np.abs(_dot(basis[:, 0], _cross(basis[:, 1], basis[:, 2]))) / _norm(basis).prod(axis=1)
    sound = (squareness > 1e-12) & (np.abs(cells) <= MAX_LENGTH).all(axis=(1, 2))
    if not sound.all():
        frame = int(which[np.argmin(sound)])
        raise FrameError(
            frame,
            f"the cell {frames.cells[frame].tolist()} is degenerate: the vectors of its periodic axes "
            f"(pbc {frames.pbc[frame].tolist()}) must be finite, non-zero and independent",
        )

    transform = np.eye(3) * periodic[:, :, None]
    skewed = np.flatnonzero(squareness < 0.7)  # a reduced cell is never below 1 / sqrt(2)
    transform[skewed] = _reduction(cells[skewed], transform[skewed])
    basis = np.where(periodic[:, :, None], transform @ cells, basis)
    normals = _cross(basis[:, [1, 2, 0]], basis[:, [2, 0, 1]])
    dual = normals / _dot(basis[:, 0], normals[:, 0])[:, None, None]
    inverse = dual.transpose(0, 2, 1)
    x, z = _unit(basis[:, 0]), _unit(normals[:, 2])
    growth = np.abs(inverse) @ np.abs(transform) @ np.abs(cells)

    return {
        "cell": cells,
        "transform": transform,
        "inverse": inverse,
        "upright": np.tril(basis @ np.stack([x, _cross(z, x), z], axis=2)),
        "reach": _norm(dual),
        "periodic": periodic,
        "rounding": _ROUNDING * (1 + growth.sum(axis=(1, 2))),
    }


def _with_open_axes(cells: _Matrices, periodic: NDArray[np.bool_]) -> _Matrices:
    """The cells, with unit vectors at right angles to the others in place of their open axes."""
    basis = cells.copy()
    for axis in range(3):
        rows = np.flatnonzero(~periodic[:, axis])
        if len(rows):
            one, other = basis[rows, axis - 1], basis[rows, axis - 2]
            # A wire has only one vector so far: pair it with the Cartesian axis that is least like it.
            lone = ~(one.any(axis=1) & other.any(axis=1))
            one[lone] += other[lone]
            other[lone] = np.eye(3)[np.abs(one[lone]).argmin(axis=1)]
            basis[rows, axis] = _unit(_cross(one, other))
    return basis


def _reduction(cells: _Matrices, transform: _Matrices) -> _Matrices:
    """Shorten each vector by whole multiples of the others until none shrinks.

    Only speed depends on this: a skewed cell has small heights, and so needs many more images.
    """
    active = np.arange(len(cells))
    for _ in range(200):
        if not len(active):
            break
        steps = transform[active]
        basis = steps @ cells[active]
        for i, j in itertools.permutations(range(3), 2):
            length = _dot(basis[:, j], basis[:, j])
            times = np.rint(0.999 * _dot(basis[:, i], basis[:, j]) / np.where(length > 0, length, 1))[:, None]
            basis[:, i] -= times * basis[:, j]
            steps[:, i] -= times * steps[:, j]
        # Three vectors at nearly 120 degrees are reduced pair by pair, and yet their sum is short.
        signs = -np.sign(_dot(basis[:, :1], basis))
        signs[:, 0] = 1
        lengths, total = _dot(basis, basis), np.einsum("fi,fik->fk", signs, basis)
        longest = np.where(signs != 0, lengths, 0).argmax(axis=1)
        rows = np.arange(len(active))
        rows = rows[_dot(total, total) < 0.999 * lengths[rows, longest]]
        steps[rows, longest[rows]] = np.einsum("fi,fik->fk", signs[rows], steps[rows])
        changed = (steps != transform[active]).any(axis=(1, 2))
        transform[active] = steps
        active = active[changed]
    return transform


def _images_searched(lattices: NDArray[np.void], cutoff: float, largest: float) -> NDArray[np.float64]:
    """For each atom, with the room that the kernels leave for rounding at the `largest` coordinate."""
    scale = cutoff + largest + np.einsum("fij->f", np.abs(lattices["cell"]))
    return images_per_atom(lattices, (cutoff + 4 * lattices["rounding"] * scale)[:, None])


def _check_images(
    frames: Frames, lattices: NDArray[np.void], bounds: NDArray[np.float64], cutoff: float
) -> None:
    """A frame whose bound on the images of an atom is too high is judged by its own coordinates."""
    sizes = np.diff(frames.offsets)
    for frame in np.flatnonzero(_are_too_many(bounds, sizes)).tolist():
        atoms, own = slice(*frames.offsets[frame : frame + 2]), lattices[frame : frame + 1]
        largest = np.abs(frames.positions[atoms][frames.types[atoms] != PADDING]).max(initial=0)
        cell, size = frames.cells[frame].tolist(), sizes[frame]
        if _are_too_many(each := images_per_atom(own, cutoff)[0], size):
            raise FrameError(
                frame,
                f"a cutoff of {cutoff:g} reaches {each * size:.2g} periodic images, past the limit of "
                f"{MAX_IMAGES:,}. Check that the cutoff and the cell {cell} share a unit",
            )
        if _are_too_many(_images_searched(own, cutoff, largest)[0], size):
            raise FrameError(
                frame,
                f"at coordinates up to {largest:.2g}, rounding errors span many images of the cell {cell}. "
                "Wrap the atoms into the cell, and reduce it if it is skewed",
            )


def _are_too_many(images_an_atom: Any, atoms: Any) -> Any:
    return ~(images_an_atom <= MAX_IMAGES_PER_ATOM) & ~(images_an_atom * atoms <= MAX_IMAGES)


def _dot(a: _Matrices, b: _Matrices) -> _Matrices:
    product: _Matrices = np.einsum("...k,...k->...", a, b)
    return product


def _norm(vectors: _Matrices) -> _Matrices:
    return np.sqrt(_dot(vectors, vectors))


def _unit(vectors: _Matrices) -> _Matrices:
    return vectors / _norm(vectors)[..., None]


def _cross(a: _Matrices, b: _Matrices) -> _Matrices:
    """As `np.cross`, whose own checks take longer than this."""
    return np.stack([a[..., i] * b[..., j] - a[..., j] * b[..., i] for i, j in ((1, 2), (2, 0), (0, 1))], -1)
