"""From stored numbers to values, with NaN in the gaps: CF's attributes, and the formats' fill values."""

import contextlib
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rank0util.base.errors import DatasetError
from rank0util.base.extras import require

FILLS = ("_FillValue", "missing_value")
PACKING = (*FILLS, "scale_factor", "add_offset", "_Unsigned")
ZERO_IN_DOUBT = "_ZeroInDoubt"
"""An attribute of our own, for a zarr array whose zeros may be data or gaps."""
_RANGE = ("valid_range", "valid_min", "valid_max")


class Decoder:
    def __init__(
        self, attributes: Mapping[str, Any], stored: np.dtype[Any], default_fill: Any = None
    ) -> None:
        self.packing = _packing_in(attributes, stored)
        self._default_fill, self._zero_in_doubt = default_fill, ZERO_IN_DOUBT in attributes
        limits = {name: np.ravel(attributes[name]) for name in _RANGE if name in attributes}
        self._limits = {name: each for name, each in limits.items() if each.dtype.kind in "iuf" and each.size}

    def __call__(self, stored: NDArray[Any]) -> NDArray[Any]:
        if self._zero_in_doubt and not stored.all():
            raise DatasetError(
                "it holds zeros, and 0 is its fill value. That is zarr 2's default, but xarray takes "
                "it to mark "
                "gaps. Say which they are with --zeros data or --zeros missing (zeros= in Python)"
            )
        values, fill = unpacked(stored, self.packing), self._default_fill
        gaps = self._invalid(stored, values) if self._limits else np.False_
        if fill is not None and not (fill > 0 and stored.max() < fill):  # Quicker than comparing each value.
            gaps = gaps | (stored == fill)
        return np.where(gaps, np.nan, values) if gaps.any() else values

    def _invalid(self, stored: NDArray[Any], values: NDArray[Any]) -> Any:
        """CF gives the limits as stored numbers. Floats on packed integers, as NCEP has them, are values."""
        invalid: Any = np.False_
        for name, limits in self._limits.items():
            numbers = stored
            if stored.dtype.kind == "f":
                with np.errstate(over="ignore"):
                    limits = limits.astype(stored.dtype)
            elif limits.dtype.kind == "f" and {"scale_factor", "add_offset"} & self.packing.keys():
                numbers = values
            elif str(self.packing.get("_Unsigned")).lower() == "true":
                numbers, limits = (each.astype(f"u{stored.itemsize}") for each in (stored, limits))
            if name != "valid_max":
                invalid = invalid | (numbers < limits[0])
            if name != "valid_min":
                invalid = invalid | (numbers > limits[-1])
        return invalid


def as_decoded_by_xarray(attributes: Mapping[str, Any], encoding: Mapping[str, Any]) -> dict[str, Any]:
    """The attributes of a variable in memory. xarray unpacks its values, but not their limits."""
    if not encoding:  # It was computed, so the limits may be those of other numbers.
        return {name: value for name, value in attributes.items() if name not in _RANGE}
    stored = np.dtype(encoding.get("dtype", float))
    packing = _packing_in({name: encoding[name] for name in PACKING[2:] if name in encoding}, stored)
    converted = dict(attributes)
    for name in _RANGE:
        limits = np.ravel(attributes.get(name, ""))
        if packing and limits.dtype.kind in "iu" and stored.kind in "iu":
            # Half a step wider, so that no rounding puts a limit itself outside.
            half = (
                abs(packing.get("scale_factor", 1))
                / 2
                * np.array({"valid_min": -1, "valid_max": 1}.get(name, (-1, 1)))
            )
            converted[name] = np.sort(unpacked(limits.astype(stored), packing)) + half
    return converted


def unpacked(stored: NDArray[Any], packing: Mapping[str, Any]) -> NDArray[Any]:
    if not packing:
        return stored
    xarray = require("xarray", extra="formats", purpose=f"An array with {next(iter(packing))}")
    with quietly():
        raw = xarray.Dataset({"block": ("value", stored.ravel(), dict(packing))})
        return np.asarray(xarray.decode_cf(raw)["block"].values).reshape(stored.shape)


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """xarray warns of what it has dealt with, such as two fill values or dates beyond numpy's range."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        yield


def _packing_in(attributes: Mapping[str, Any], stored: np.dtype[Any]) -> dict[str, Any]:
    """The attributes that xarray applies, less those that change nothing."""
    packing = {name: attributes[name] for name in PACKING if name in attributes}
    for name in ("scale_factor", "add_offset"):
        if name in packing:  # With float32 ones xarray would unpack to float32.
            packing[name] = np.float64(np.ravel(packing[name])[0])
    for name in FILLS:
        if name in packing and stored.kind == np.asarray(packing[name]).dtype.kind == "f":
            with np.errstate(over="ignore"):  # 1e20 as a double equals no float32.
                packing[name] = np.asarray(packing[name]).astype(stored)[()]
    return {name: value for name, value in packing.items() if not _is_nan(value)}


def _is_nan(value: Any) -> bool:
    values = np.asarray(value)
    return values.dtype.kind == "f" and bool(np.isnan(values).all())
