"""One row for each frame.

An outlier can be told only after the reference energies are fitted, and the fit needs every frame. So these
rows are kept of every frame: in the shards' entries, and in a spool while the report is made.
"""

import enum
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rank0util.atoms.frames import PADDING, Frames
from rank0util.atoms.neighbors import Counts
from rank0util.atoms.places import Places, joined, with_sources


class Flag(enum.IntEnum):
    LACKS_ENERGY = 1
    LACKS_FORCES = 2
    ISOLATED = 4
    OVERLAP = 8
    NON_FINITE_ENERGY = 16
    NON_FINITE_FORCE = 32
    NON_FINITE_STRESS = 64
    NON_FINITE_VIRIAL = 128


ROW = np.dtype(
    [
        ("source", "<u4"),
        ("frame", "<u4"),
        ("atoms", "<u4"),
        ("kinds", "<u2"),  # how many types it holds
        ("flags", "u1"),
        ("energy", "<f8"),  # NaN where there is none to use
        ("force", "<f8"),  # the largest on any atom; NaN likewise
    ]
)
COUNT = np.dtype([("type", "<u2"), ("count", "<u4")])


@dataclass(frozen=True, eq=False)
class FrameTable:
    names: tuple[str, ...]
    """Sorted."""
    rows: NDArray[np.void]
    compositions: NDArray[np.void]
    """For each row in turn, one item for each of its `kinds`, by rising type."""
    edges: NDArray[np.int64]
    """[F, cutoffs] directed pairs of neighbors."""
    closest: NDArray[np.float64]
    """[F] the smallest squared distance within the largest cutoff, or infinity."""

    @classmethod
    def of(
        cls,
        places: Places,
        counts: Sequence[Counts],
        largest_forces: NDArray[np.float64],
        problems: NDArray[np.uint8],
    ) -> "FrameTable":
        frames = places.frames
        names, kinds = sorted(frames.type_names), len(frames.type_names)
        real = frames.types != PADDING
        owner = np.repeat(np.arange(len(frames)), np.diff(frames.offsets))[real]
        rank = np.argsort(np.argsort(np.array(frames.type_names, object)))
        cells, atoms = _tally(owner * kinds + rank[frames.types[real]], len(frames) * kinds)
        compositions = np.empty(len(cells), COUNT)
        owner, compositions["type"] = np.divmod(cells, max(kinds, 1))
        compositions["count"] = atoms

        rows = np.empty(len(frames), ROW)
        rows["source"], rows["frame"], rows["force"] = places.source, places.index, largest_forces
        rows["atoms"], rows["kinds"] = (np.bincount(owner, each, len(frames)) for each in (atoms, None))
        rows["flags"] = (
            problems + Flag.LACKS_ENERGY * ~frames.has_energy + Flag.LACKS_FORCES * ~frames.has_forces
        )
        if frames.isolated is not None:
            rows["flags"][frames.isolated] |= Flag.ISOLATED.value
        rows["energy"] = np.nan
        if frames.energies is not None:
            usable = frames.has_energy & usable_label(frames.energies) & (rows["atoms"] > 0)
            rows["energy"][usable] = frames.energies[usable]
        edges = np.column_stack([each.frame_edges for each in counts])
        return cls(
            tuple(names), rows, compositions, edges, np.min([each.frame_d2 for each in counts], axis=0)
        )

    @classmethod
    def merged(cls, tables: Sequence["FrameTable"]) -> "FrameTable":
        names = tuple(sorted({name for table in tables for name in table.names}))
        rows, compositions, edges, closest = (
            joined([vars(table)[name] for table in tables])
            for name in ("rows", "compositions", "edges", "closest")
        )
        if any(table.names != names for table in tables):
            compositions["type"] = np.concatenate([table.types_among(names) for table in tables])
        return cls(names, rows, compositions, edges, closest)

    def __len__(self) -> int:
        return len(self.rows)

    def split(self, at: int) -> tuple["FrameTable", "FrameTable"]:
        items = int(self.rows["kinds"][:at].sum())
        first, rest = (
            FrameTable(
                self.names, self.rows[rows], self.compositions[kinds], self.edges[rows], self.closest[rows]
            )
            for rows, kinds in ((slice(at), slice(items)), (slice(at, None), slice(items, None)))
        )
        return first, rest

    def renumbered(self, sources: Sequence[int]) -> "FrameTable":
        return replace(self, rows=with_sources(self.rows, sources))

    def types_among(self, names: Sequence[str]) -> NDArray[np.intp]:
        """The types of `compositions` as indices into `names`, and -1 for one that it lacks."""
        index = {name: number for number, name in enumerate(names)}
        return np.array([index.get(name, -1) for name in self.names], np.intp).take(self.compositions["type"])

    def has(self, flags: int) -> NDArray[np.bool_]:
        return np.asarray(self.rows["flags"] & int(flags) > 0)


def usable_label(values: NDArray[np.float64]) -> NDArray[np.bool_]:
    """False for NaN, infinity, and a value so near it that sums of squares would overflow."""
    return np.abs(values) < 1e100


def per_frame(operation: np.ufunc, values: NDArray[np.generic], frames: Frames) -> NDArray[np.generic]:
    """`operation` reduced over each frame's atoms, and zero for a frame that has none."""
    filled = frames.offsets[1:] > frames.offsets[:-1]
    result = np.zeros(len(frames), values.dtype)
    result[filled] = operation.reduceat(values, frames.offsets[:-1][filled])
    return result


def _tally(values: NDArray[np.int64], limit: int) -> tuple[NDArray[Any], NDArray[Any]]:
    """The distinct values, all below `limit`, and their counts. Counting is faster than sorting."""
    if limit > 8 * len(values):
        return np.unique(values, return_counts=True)
    counts = np.bincount(values)
    distinct = np.flatnonzero(counts)
    return distinct, counts[distinct]
