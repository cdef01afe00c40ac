"""Frames that a writer reserved in an array and never filled in. They read as zeros."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rank0util.atoms.readers.npy import Sliceable
from rank0util.atoms.readers.selection import Indices
from rank0util.base.errors import DatasetError

_FAR_FROM_ZERO = 0.5
"""The smallest other energy of an array over its largest. Relative energies, which may be 0, lie below it."""
_FEWEST_BESIDE_ONE = 8
"""Other energies that it takes to tell a single 0 from the lowest of a few relative energies."""


def check_written(
    where: str, index: Indices, atoms: int, rows: Mapping[str, NDArray[Any]], arrays: Mapping[str, Sliceable]
) -> None:
    """`rows` are the frames `index` of `arrays`. Their roles are those of `fields`, and the labels."""
    for role, is_unwritten in _TESTS.items():
        if atoms > 1 and role in rows and not rows[role].all():
            zero = ~rows[role].reshape(len(index), -1).any(axis=1)
            if zero.any() and is_unwritten(zero, atoms, rows, arrays[role]):
                raise DatasetError(
                    f"{where}, frame {index[int(zero.argmax())]}: zeros stand for the {role}, as if the file "
                    "was written only in part. Write it again, or choose the whole frames with --frames"
                )


def _energy(zero: NDArray[np.bool_], atoms: int, rows: Mapping[str, NDArray[Any]], array: Sliceable) -> bool:
    others = (energies := array[:])[np.isfinite(energies) & (energies != 0)]
    if (
        len(others) < (_FEWEST_BESIDE_ONE if np.sum(energies == 0) == 1 else 1)
        or others.min() < 0 < others.max()
    ):
        return False
    return bool(abs(others).min() > _FAR_FROM_ZERO * abs(others).max())


def _forces(zero: NDArray[np.bool_], atoms: int, rows: Mapping[str, NDArray[Any]], array: Sliceable) -> bool:
    """Symmetry can cancel every force, but not in a run of frames that share a cell and end the array."""
    twice = zero[1:] & zero[:-1]
    if "cell" in rows:
        twice &= ~np.diff(rows["cell"].reshape(len(zero), -1), axis=0).any(axis=1)
    return atoms > 2 and bool(twice.any() and array[:1].any() and not array[array.shape[0] - 1 :].any())


_TESTS: dict[str, Callable[..., bool]] = {"positions": lambda *_: True, "energy": _energy, "forces": _forces}
