"""Chemical symbols, so that atomic numbers can be read without ASE."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from rank0util.atoms.frames import PADDING

_TABLE = """
X H He Li Be B C N O F Ne Na Mg Al Si P S Cl Ar K Ca Sc Ti V Cr Mn Fe Co Ni Cu Zn Ga Ge As Se Br Kr
Rb Sr Y Zr Nb Mo Tc Ru Rh Pd Ag Cd In Sn Sb Te I Xe Cs Ba La Ce Pr Nd Pm Sm Eu Gd Tb Dy Ho Er Tm Yb
Lu Hf Ta W Re Os Ir Pt Au Hg Tl Pb Bi Po At Rn Fr Ra Ac Th Pa U Np Pu Am Cm Bk Cf Es Fm Md No Lr Rf
Db Sg Bh Hs Mt Ds Rg Cn Nh Fl Mc Lv Ts Og
"""
SYMBOLS = tuple(_TABLE.split())
"""By atomic number. X is a dummy atom."""
ATOMIC_NUMBERS = {symbol: number for number, symbol in enumerate(SYMBOLS)}


def types_of(numbers: NDArray[Any]) -> tuple[NDArray[np.int64], tuple[str, ...]]:
    """Types and their names for atomic numbers. Raises ValueError for one that no element has."""
    numbers = numbers.ravel()
    if numbers.dtype.kind not in "fiu":
        raise ValueError(f"atomic numbers should be numbers, not {numbers.dtype}")
    known = (numbers >= 0) & (numbers < len(SYMBOLS))
    if numbers.dtype.kind == "f":
        known &= numbers == np.floor(numbers)
    if not known.all():
        raise ValueError(f"{numbers[~known][0]} is not an atomic number")
    numbers = numbers.astype(np.int64, copy=False)
    present = np.bincount(numbers) > 0
    return (np.cumsum(present) - 1)[numbers], tuple(SYMBOLS[number] for number in np.flatnonzero(present))


def padded_types_of(numbers: NDArray[Any]) -> tuple[NDArray[np.int64], tuple[str, ...]]:
    """As `types_of`, where `PADDING` stays what it is."""
    real = numbers.ravel() != PADDING
    if real.all():
        return types_of(numbers)
    types = np.full(len(real), PADDING)
    types[real], names = types_of(numbers.ravel()[real])
    return types, names
