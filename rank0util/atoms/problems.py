"""Faults in single frames that do not stop the scan: overlapping atoms and labels that are not finite."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rank0util.atoms.frames import Frames
from rank0util.atoms.labels import TENSORS, Flag, squared_tensors, usable_label
from rank0util.atoms.neighbors import Counts
from rank0util.atoms.places import Places, with_sources

LISTED = 1000
"""A report counts all its findings, and lists this many of each kind."""

_MESSAGES = {
    Flag.OVERLAP: "atoms {0} and {1} overlap: they are {value:.4g} apart",
    Flag.NON_FINITE_ENERGY: "the energy is not finite; it is left out",
    Flag.NON_FINITE_FORCE: "the force on atom {0} is not finite; the frame's forces are left out",
    Flag.NON_FINITE_STRESS: "the stress is not finite; it is left out",
    Flag.NON_FINITE_VIRIAL: "the virial is not finite; it is left out",
}
_ROW = np.dtype([*((name, "<i8") for name in ("source", "frame", "kind", "atom", "other")), ("value", "<f8")])


@dataclass(frozen=True, eq=False)
class Problems:
    count: int
    rows: NDArray[np.void]
    """The first `LISTED` of each kind, in the dataset's order."""

    @classmethod
    def of(
        cls, places: Places, counts: Counts, squared_forces: NDArray[np.float64]
    ) -> tuple["Problems", NDArray[np.uint8]]:
        """With each frame's flags."""
        frames = places.frames
        rows = np.concatenate(
            [_overlaps(frames, counts), _forces(frames, squared_forces), *_whole_frames(frames)]
        )
        flags = np.zeros(len(frames), np.uint8)
        np.bitwise_or.at(flags, rows["frame"], rows["kind"].astype(np.uint8))
        rows["source"], rows["frame"] = places.source[rows["frame"]], places.index[rows["frame"]]
        return cls.merged([cls(len(rows), rows)]), flags

    @classmethod
    def merged(cls, parts: Sequence["Problems"]) -> "Problems":
        rows = np.concatenate([part.rows for part in parts])
        rows = rows[np.lexsort([rows[name] for name in ("other", "atom", "kind", "frame", "source")])]
        kept = np.concatenate([np.flatnonzero(rows["kind"] == kind)[:LISTED] for kind in _MESSAGES])
        return cls(sum(part.count for part in parts), rows[np.sort(kept)])

    def renumbered(self, sources: Sequence[int]) -> "Problems":
        return Problems(self.count, with_sources(self.rows, sources))

    def findings(self) -> list[dict[str, Any]]:
        return [
            {
                "kind": Flag(kind).name.lower(),
                "file": source,
                "frame": frame,
                "atoms": [index for index in (atom, other) if index >= 0],
                "value": value if kind == Flag.OVERLAP else None,
                "message": _MESSAGES[kind].format(atom, other, value=value),
            }
            for source, frame, kind, atom, other, value in self.rows.tolist()
        ]


def _overlaps(frames: Frames, counts: Counts) -> NDArray[np.void]:
    # Two atoms that are each other's nearest are one problem.
    pairs, first = np.unique(np.sort(counts.overlaps, axis=1), axis=0, return_index=True)
    _, frame, atom, other = Places.alone(frames).of_pairs(pairs).T
    return _rows(Flag.OVERLAP, frame, atom=atom, other=other, value=np.sqrt(counts.overlap_d2[first]))


def _forces(frames: Frames, squares: NDArray[np.float64]) -> NDArray[np.void]:
    atoms = np.flatnonzero(~usable_label(np.sqrt(squares)))
    frame, first = np.unique(np.searchsorted(frames.offsets, atoms, side="right") - 1, return_index=True)
    labelled = frames.has_forces[frame]
    frame, atoms = frame[labelled], atoms[first][labelled]
    return _rows(Flag.NON_FINITE_FORCE, frame, atom=atoms - frames.offsets[frame])


def _whole_frames(frames: Frames) -> Iterator[NDArray[np.void]]:
    if frames.energies is not None:
        yield _rows(
            Flag.NON_FINITE_ENERGY, np.flatnonzero(frames.has_energy & ~usable_label(frames.energies))
        )
    for label in TENSORS:
        wrong = ~usable_label(np.sqrt(squared_tensors(frames, label)))
        yield _rows(
            Flag[f"NON_FINITE_{label.upper()}"], np.flatnonzero(getattr(frames, f"has_{label}"))[wrong]
        )


def _rows(kind: Flag, frame: NDArray[np.int64], **columns: Any) -> NDArray[np.void]:
    """`frame` counts within the chunk."""
    rows = np.full(len(frame), -1, _ROW)
    for name, column in {"kind": kind, "frame": frame, **columns}.items():
        rows[name] = column
    return rows
