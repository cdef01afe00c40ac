"""One small row for each frame.

An outlier can be told only after the reference energies are fitted, and the fit needs every frame. So these
rows, 29 bytes each, and each distinct composition are all that the scan keeps of the frames it has passed.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import xxhash
from numpy.typing import NDArray

from rank0util.atoms.frames import PADDING, Frames, atoms_of
from rank0util.atoms.places import Places

LACKS_ENERGY, LACKS_FORCES, ISOLATED = 1, 2, 4

ROW = np.dtype(
    [
        ("source", "<u4"),
        ("frame", "<u4"),
        ("composition", "<u8"),  # the sum of its atoms' `type_codes`, modulo 2 ** 64
        ("energy", "<f8"),  # NaN where there is none to use
        ("force", "<f4"),  # the largest on any atom; NaN likewise
        ("flags", "u1"),
    ]
)
PART = np.dtype([("composition", "<u8"), ("type", "<u8"), ("count", "<u4")])
"""That a composition has `count` atoms of the type with this code."""


def type_codes(names: Sequence[str]) -> NDArray[np.uint64]:
    """A 64-bit code for each type name, the same in every chunk, process and run."""
    return np.array(
        [xxhash.xxh3_64_intdigest(name.encode(errors="surrogatepass")) for name in names], np.uint64
    )


@dataclass(frozen=True, eq=False)
class FrameTable:
    rows: NDArray[np.void]
    parts: NDArray[np.void]
    """The compositions of the frames that have an energy. One may be listed more than once."""

    @classmethod
    def of(cls, places: Places, largest_forces: NDArray[np.float64]) -> "FrameTable":
        frames = places.frames
        codes = np.append(
            type_codes(frames.type_names), np.uint64(0)
        )  # padding is the last, and adds nothing
        rows = np.empty(len(frames), ROW)
        rows["source"], rows["frame"] = places.source, places.index
        rows["composition"] = per_frame(np.add, codes[frames.types], frames)
        with np.errstate(over="ignore"):
            rows["force"] = largest_forces
        rows["flags"] = LACKS_ENERGY * ~frames.has_energy + LACKS_FORCES * ~frames.has_forces
        if frames.isolated is not None:
            rows["flags"][frames.isolated] |= ISOLATED
        rows["energy"] = np.nan
        if frames.energies is not None:
            usable = frames.has_energy & usable_label(frames.energies) & (rows["composition"] != 0)
            rows["energy"][usable] = frames.energies[usable]
        return cls(rows, _parts(frames, rows, codes))

    @classmethod
    def merged(cls, tables: Sequence["FrameTable"]) -> "FrameTable":
        return cls(np.concatenate([t.rows for t in tables]), np.concatenate([t.parts for t in tables]))


def usable_label(values: NDArray[np.float64]) -> NDArray[np.bool_]:
    """False for NaN, infinity, and a value so near it that sums of squares would overflow."""
    return np.abs(values) < 1e100


def per_frame(operation: np.ufunc, values: NDArray[np.generic], frames: Frames) -> NDArray[np.generic]:
    """`operation` reduced over each frame's atoms, and zero for a frame that has none."""
    filled = frames.offsets[1:] > frames.offsets[:-1]
    result = np.zeros(len(frames), values.dtype)
    result[filled] = operation.reduceat(values, frames.offsets[:-1][filled])
    return result


def _parts(frames: Frames, rows: NDArray[np.void], codes: NDArray[np.uint64]) -> NDArray[np.void]:
    labelled = np.flatnonzero(~np.isnan(rows["energy"]))
    compositions, first = np.unique(rows["composition"][labelled], return_index=True)
    atoms, sizes = atoms_of(frames, labelled[first])
    types = frames.types[atoms]
    cells = (np.repeat(np.arange(len(first)), sizes) * len(codes) + types)[types != PADDING]
    cells, counts = np.unique(cells, return_counts=True)
    parts = np.empty(len(cells), PART)
    parts["composition"], parts["type"] = compositions[cells // len(codes)], codes[cells % len(codes)]
    parts["count"] = counts
    return parts
