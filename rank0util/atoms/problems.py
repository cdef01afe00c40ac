"""Faults in single frames that do not stop the scan: overlapping atoms and labels that are not finite."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rank0util.atoms.labels.table import usable_label
from rank0util.atoms.neighbors.counts import Counts
from rank0util.atoms.places import Places

LISTED = 1000
"""A report counts all its findings, and lists this many of each kind."""

_OVERLAP, _ENERGY, _FORCE = range(3)
_KINDS = {
    _OVERLAP: ("overlap", "atoms {0} and {1} overlap: they are {value:.4g} apart"),
    _ENERGY: ("non_finite_energy", "the energy is not finite; it is left out"),
    _FORCE: ("non_finite_force", "the force on atom {0} is not finite; the frame's forces are left out"),
}
_ROW = np.dtype([*((name, "<i8") for name in ("source", "frame", "kind", "atom", "other")), ("value", "<f8")])


@dataclass(frozen=True, eq=False)
class Problems:
    count: int
    rows: NDArray[np.void]
    """The first `LISTED` of each kind, in the dataset's order."""

    @classmethod
    def of(cls, places: Places, counts: Counts, squared_forces: NDArray[np.float64]) -> "Problems":
        rows = [_overlaps(places, counts), _energies(places), _forces(places, squared_forces)]
        return cls.merged([cls(len(part), part) for part in rows])

    @classmethod
    def merged(cls, parts: Sequence["Problems"]) -> "Problems":
        rows = np.concatenate([part.rows for part in parts])
        rows = rows[np.lexsort([rows[name] for name in ("other", "atom", "kind", "frame", "source")])]
        kept = np.concatenate([np.flatnonzero(rows["kind"] == kind)[:LISTED] for kind in _KINDS])
        return cls(sum(part.count for part in parts), rows[np.sort(kept)])

    def findings(self) -> list[dict[str, Any]]:
        return [
            {
                "kind": _KINDS[kind][0],
                "file": source,
                "frame": frame,
                "atoms": [index for index in (atom, other) if index >= 0],
                "value": value if kind == _OVERLAP else None,
                "message": _KINDS[kind][1].format(atom, other, value=value),
            }
            for source, frame, kind, atom, other, value in self.rows.tolist()
        ]


def _overlaps(places: Places, counts: Counts) -> NDArray[np.void]:
    # Two atoms that are each other's nearest are one problem.
    pairs, first = np.unique(np.sort(counts.overlaps, axis=1), axis=0, return_index=True)
    source, frame, atom, other = places.of_pairs(pairs).T
    return _rows(_OVERLAP, source, frame, atom=atom, other=other, value=np.sqrt(counts.overlap_d2[first]))


def _energies(places: Places) -> NDArray[np.void]:
    frames = places.frames
    wrong = (
        frames.has_energy if frames.energies is None else frames.has_energy & ~usable_label(frames.energies)
    )
    return _rows(_ENERGY, places.source[wrong], places.index[wrong])


def _forces(places: Places, squares: NDArray[np.float64]) -> NDArray[np.void]:
    atoms = np.flatnonzero(~usable_label(np.sqrt(squares)))
    frame, first = np.unique(
        np.searchsorted(places.frames.offsets, atoms, side="right") - 1, return_index=True
    )
    labelled = places.frames.has_forces[frame]
    frame, atoms = frame[labelled], atoms[first][labelled]
    return _rows(_FORCE, places.source[frame], places.index[frame], atom=atoms - places.frames.offsets[frame])


def _rows(kind: int, source: NDArray[np.int64], frame: NDArray[np.int64], **columns: Any) -> NDArray[np.void]:
    rows = np.full(len(source), -1, _ROW)
    for name, column in {"kind": kind, "source": source, "frame": frame, **columns}.items():
        rows[name] = column
    return rows
