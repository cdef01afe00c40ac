"""One array in a file or in memory, whatever its format."""

import contextlib
import lzma
import zipfile
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from rank0util.arrays.blocks import Index, Region
from rank0util.base.errors import DatasetError

_LISTED = 10
_DAMAGE = (
    OSError,
    ValueError,
    EOFError,
    LookupError,
    TypeError,
    RuntimeError,
    OverflowError,
    zipfile.BadZipFile,
    zlib.error,
    lzma.LZMAError,
)


class Coordinate(NamedTuple):
    """Decoded."""

    dims: tuple[str, ...]
    values: NDArray[Any]
    attrs: Mapping[str, Any] = {}


@dataclass(frozen=True)
class Field:
    """Nothing is read until it is asked for."""

    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    read: Callable[[Region], NDArray[Any]]
    """The values, unpacked, with NaN in the gaps."""
    chunks: tuple[int, ...] | None = None
    fortran: bool = False
    streamed: bool = False
    """It can be read only from its start, as a compressed one can."""
    flaw: str | None = None
    """Why it cannot be read."""
    external: bool = False
    """Its values are in other files, which no key covers."""
    dims: tuple[str, ...] | None = None
    coordinates: tuple[str, ...] = ()
    coordinate: Callable[[str], Coordinate] | None = None
    """One of `coordinates`."""
    is_data: bool = True
    """False for coordinates, bounds and grid mappings."""
    units: str | None = None
    continued: bool = True
    """False where each file is a run of its own, so that no difference crosses to the next."""

    def units_of(self, dim: str) -> str | None:
        """Of its coordinate, unless that was decoded to times."""
        if self.coordinate is None or dim not in self.coordinates:
            return None
        return str(self.coordinate(dim).attrs.get("units", "")) or None

    def labels(self, dim: str) -> NDArray[Any] | None:
        """The coordinate of a dimension, if it has one."""
        if (
            self.coordinate is None
            or dim not in self.coordinates
            or self.coordinate(dim).dims not in ((dim,), ())
        ):
            return None
        return np.atleast_1d(self.coordinate(dim).values)

    def take(self, index: Index) -> NDArray[Any]:
        """The values at these positions, which may be in any order."""
        ends = [(each[0], each[-1]) if isinstance(each, range) else (min(each), max(each)) for each in index]
        block = self.read(tuple(slice(low, high + 1) for low, high in ends))
        for axis, (positions, (low, _)) in enumerate(zip(index, ends, strict=True)):
            if not isinstance(positions, range):
                block = block.take(np.subtract(positions, low), axis)
        return block


@contextlib.contextmanager
def naming(place: str) -> Iterator[None]:
    """Turn whatever a bad file raises into a `DatasetError` that names it."""
    try:
        yield
    except DatasetError as error:
        raise DatasetError(f"{place}: {error}") from None
    except _DAMAGE as error:
        raise DatasetError(f"{place}: cannot be read: {getattr(error, 'strerror', None) or error}") from None


def listed(items: Sequence[Any]) -> str:
    shown = ", ".join("one unnamed array" if item is None else repr(item) for item in items[:_LISTED])
    return f"{shown} and {len(items) - _LISTED} more" if len(items) > _LISTED else shown or "nothing"
