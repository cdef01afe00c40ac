"""The names under which programs store a structure's arrays: one table for npz, HDF5, Parquet and objects."""

import re
from collections.abc import Iterable
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from rank0util.atoms.frames import PADDING
from rank0util.atoms.readers.elements import ATOMIC_NUMBERS

NAMES = {
    "positions": (
        *("positions", "pos", "coordinates", "coords", "coord", "r", "conformations", "geometry"),
        *("atxyz", "cartesian_site_positions"),
    ),
    "numbers": (
        *("atomic_numbers", "z", "numbers", "nuclear_charges", "atnum"),
        *("species_at_sites", "symbols", "species"),
    ),
    "cell": ("cell", "cells", "unit_cell", "box", "lattice", "lattice_vectors"),
    "pbc": ("pbc", "dimension_types"),
}
"""In lower case and without leading underscores. Of two names for the types or for pbc, the first is read."""

_LIKE_A_CELL = re.compile(r"cell_lengths|cellpar|(cell|box|lattice)_?(vec|mat|par)", re.IGNORECASE)


class Fields(NamedTuple):
    """The key that holds each."""

    positions: str
    numbers: str
    cell: str | None
    pbc: str | None


def role_of(key: str) -> str | None:
    name = key.lower().lstrip("_")
    return next((role for role, names in NAMES.items() if name in names), None)


@lru_cache(maxsize=256)
def has_positions(keys: tuple[str, ...]) -> bool:
    return "positions" in map(role_of, keys)


@lru_cache(maxsize=256)
def find_fields(keys: tuple[str, ...]) -> Fields:
    """Raises ValueError."""
    found: dict[str, Any] = {}
    for role, names in NAMES.items():
        matches = [key for key in keys if role_of(key) == role]
        if len(matches) > 1 and role in ("positions", "cell"):
            raise ValueError(f"both {matches[0]!r} and {matches[1]!r} could be the {role}; keep one")
        if not matches and role in ("positions", "numbers"):
            raise ValueError(f"there is no {', '.join(names[:3])} or the like, only {listing(keys)}")
        found[role] = min(matches, key=lambda key: names.index(key.lower().lstrip("_")), default=None)
    if found["cell"] is None and (key := next(filter(_LIKE_A_CELL.match, keys), None)):
        raise ValueError(f"{key} seems to describe a cell; store its three vectors as `cell`")
    return Fields(**found)


def listing(names: Iterable[str]) -> str:
    listed = list(names)
    return (", ".join(listed[:30]) or "nothing") + (" and more" if len(listed) > 30 else "")


def atomic_numbers(key: str, values: NDArray[Any]) -> NDArray[Any]:
    """From numbers or chemical symbols, with `PADDING` for 0 and for an empty symbol. Raises ValueError."""
    if values.dtype.kind in "OSU":
        symbols = [each.decode() if isinstance(each, bytes) else each for each in values.ravel().tolist()]
        try:
            numbers = [ATOMIC_NUMBERS[symbol] if symbol != "" else PADDING for symbol in symbols]
        except KeyError as error:
            raise ValueError(f"{key} holds {error}, which is no chemical symbol") from None
        return np.array(numbers, np.int64).reshape(values.shape)
    if values.all():
        return values
    if key.lower() == "species":
        raise ValueError(f"{key} has 0, so it numbers the types. Store atomic numbers or symbols")
    return np.where(values == 0, np.int64(PADDING), values)
