"""Many atomic structures in flat arrays: what every reader yields and every statistic takes."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from rank0util.base.errors import DatasetError

PADDING = -1
"""The type of an atom that only fills a fixed-size array: neither a centre nor a neighbor."""


class FrameError(DatasetError):
    """A fault in one frame of a `Frames`. A caller that knows the frame's file can say so instead."""

    def __init__(self, frame: int, fault: str) -> None:
        super().__init__(frame, fault)
        self.frame, self.fault = frame, fault

    def __str__(self) -> str:
        return f"frame {self.frame}: {self.fault}"


@dataclass(frozen=True, eq=False, init=False)
class Frames:
    """F frames that hold N atoms in all. Frame f owns atoms `offsets[f]` up to `offsets[f + 1]`.

    Arguments are converted to the types below, without a copy where they have them already. Shapes and type
    indices are checked here; coordinates and cells are checked when neighbors are counted.
    """

    positions: NDArray[np.float64]
    """[N, 3] Cartesian coordinates, wrapped into the cell or not."""
    types: NDArray[np.int32]
    """[N] indices into `type_names`, or -1 for padding."""
    offsets: NDArray[np.int64]
    """[F + 1], rising from 0 to N."""
    cells: NDArray[np.float64]
    """[F, 3, 3], a cell vector a row. Vectors of axes that are not periodic are ignored."""
    pbc: NDArray[np.bool_]
    """[F, 3], true for each periodic axis."""
    type_names: tuple[str, ...]
    energies: NDArray[np.float64] | None
    """[F] total energies."""
    forces: NDArray[np.float64] | None
    """[N, 3]."""
    has_energy: NDArray[np.bool_]
    """[F], false where a frame lacks the label. A label that is there and is NaN is a different fault."""
    has_forces: NDArray[np.bool_]
    """[F], likewise."""
    fixed: NDArray[np.bool_] | None
    """[N], true for atoms that a constraint holds in place."""
    isolated: NDArray[np.bool_] | None
    """[F], true for one-atom frames marked `config_type=IsolatedAtom`."""
    stress: NDArray[np.float64] | None
    """[F, 3, 3], with the source's own unit and sign."""
    virial: NDArray[np.float64] | None
    """[F, 3, 3], likewise."""
    has_stress: NDArray[np.bool_]
    has_virial: NDArray[np.bool_]

    def __init__(
        self,
        positions: ArrayLike,
        types: ArrayLike,
        offsets: ArrayLike,
        cells: ArrayLike | None,
        pbc: ArrayLike | None,
        type_names: Sequence[str],
        *,
        energies: ArrayLike | None = None,
        forces: ArrayLike | None = None,
        has_energy: ArrayLike | None = None,
        has_forces: ArrayLike | None = None,
        fixed: ArrayLike | None = None,
        isolated: ArrayLike | None = None,
        stress: ArrayLike | None = None,
        virial: ArrayLike | None = None,
        has_stress: ArrayLike | None = None,
        has_virial: ArrayLike | None = None,
    ) -> None:
        names = _checked_names(type_names)
        bounds = _checked_offsets(offsets)
        frames, atoms = len(bounds) - 1, int(bounds[-1])
        if cells is None and pbc is not None and np.any(pbc):
            raise DatasetError("Frames: pbc marks a periodic axis, but cells is None")
        if pbc is None:
            pbc = np.full((frames, 3), cells is not None)
        fields: dict[str, Any] = {
            "positions": _array("positions", positions, np.float64, atoms, 3),
            "types": _checked_types(types, atoms, len(names)),
            "offsets": bounds,
            "cells": np.zeros((frames, 3, 3))
            if cells is None
            else _array("cells", cells, np.float64, frames, 3, 3),
            "pbc": _array("pbc", pbc, np.bool_, frames, 3),
            "type_names": names,
            "energies": None if energies is None else _array("energies", energies, np.float64, frames),
            "forces": None if forces is None else _array("forces", forces, np.float64, atoms, 3),
            "has_energy": _presence("has_energy", has_energy, energies is not None, frames),
            "has_forces": _presence("has_forces", has_forces, forces is not None, frames),
            "fixed": None if fixed is None else _array("fixed", fixed, np.bool_, atoms),
            "isolated": None if isolated is None else _array("isolated", isolated, np.bool_, frames),
            "stress": None if stress is None else _array("stress", stress, np.float64, frames, 3, 3),
            "virial": None if virial is None else _array("virial", virial, np.float64, frames, 3, 3),
            "has_stress": _presence("has_stress", has_stress, stress is not None, frames),
            "has_virial": _presence("has_virial", has_virial, virial is not None, frames),
        }
        self.__dict__.update(fields)

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def __repr__(self) -> str:
        return f"Frames({len(self)} frames, {len(self.types)} atoms, types {list(self.type_names)})"


def atoms_of(frames: Frames, chosen: NDArray[np.int64]) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """The indices of the atoms of the `chosen` frames, and how many each of them has."""
    sizes = np.diff(frames.offsets)[chosen]
    return np.repeat(frames.offsets[chosen + 1] - np.cumsum(sizes), sizes) + np.arange(sizes.sum()), sizes


def take_frames(frames: Frames, chosen: NDArray[np.int64]) -> Frames:
    """A copy of the frames with the indices `chosen`, in that order."""
    atoms, sizes = atoms_of(frames, chosen)
    return Frames(
        frames.positions[atoms],
        frames.types[atoms],
        np.concatenate([[0], np.cumsum(sizes)]),
        frames.cells[chosen],
        frames.pbc[chosen],
        frames.type_names,
        energies=None if frames.energies is None else frames.energies[chosen],
        forces=None if frames.forces is None else frames.forces[atoms],
        has_energy=frames.has_energy[chosen],
        has_forces=frames.has_forces[chosen],
        fixed=None if frames.fixed is None else frames.fixed[atoms],
        isolated=None if frames.isolated is None else frames.isolated[chosen],
        stress=None if frames.stress is None else frames.stress[chosen],
        virial=None if frames.virial is None else frames.virial[chosen],
        has_stress=frames.has_stress[chosen],
        has_virial=frames.has_virial[chosen],
    )


def _array(name: str, value: ArrayLike, dtype: type, *shape: int) -> NDArray[Any]:
    try:
        given = np.asarray(value)
        if given.dtype.kind in "USc":  # numpy would make True of "F", and drop an imaginary part
            raise TypeError(f"it holds {given.dtype}")
        array: NDArray[Any] = np.require(given, dtype, ["C", "A", "E"])
    except (TypeError, ValueError, RuntimeError) as error:
        raise DatasetError(f"Frames: {name} is not an array of numbers: {error}") from None
    if array.size == 0 and 0 in shape:
        return array.reshape(shape)
    if array.shape != shape:
        raise DatasetError(f"Frames: {name} has shape {array.shape}, but offsets call for {shape}")
    return array


def _integers(name: str, value: ArrayLike) -> NDArray[Any]:
    array = np.asarray(value)
    if array.size and array.dtype.kind not in "iu":
        raise DatasetError(f"Frames: {name} must be integers, not {array.dtype}")
    return array


def _checked_offsets(offsets: ArrayLike) -> NDArray[np.int64]:
    bounds = np.ascontiguousarray(_integers("offsets", offsets), dtype=np.int64)
    if bounds.ndim != 1 or len(bounds) == 0 or bounds[0] != 0 or np.any(bounds[1:] < bounds[:-1]):
        raise DatasetError("Frames: offsets must start at 0 and rise to the number of atoms")
    return bounds


def _checked_types(types: ArrayLike, atoms: int, known: int) -> NDArray[np.int32]:
    indices = _integers("types", types)
    if indices.size and (indices.min() < PADDING or indices.max() >= known):
        wrong = indices.min() if indices.min() < PADDING else indices.max()
        raise DatasetError(f"Frames: type {wrong} is neither padding (-1) nor one of the {known} type names")
    return _array("types", indices, np.int32, atoms)


def _checked_names(type_names: Sequence[str]) -> tuple[str, ...]:
    names = tuple(type_names)
    if isinstance(type_names, str) or not all(isinstance(name, str) for name in names):
        raise DatasetError(f"Frames: type_names must be a sequence of strings, not {type_names!r}")
    if len(set(names)) != len(names):
        raise DatasetError(f"Frames: type_names holds a name twice: {list(names)}")
    return tuple(str(name) for name in names)


def _presence(name: str, mask: ArrayLike | None, given: bool, frames: int) -> NDArray[np.bool_]:
    if mask is None or not given:
        return np.full(frames, given)
    return _array(name, mask, np.bool_, frames)
