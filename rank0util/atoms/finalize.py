"""From the summary of a whole dataset to its report, as the plain data that `report` restores."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rank0util.atoms.labels.energies import Energies
from rank0util.atoms.labels.outliers import force_outliers
from rank0util.atoms.labels.table import LACKS_ENERGY, LACKS_FORCES
from rank0util.atoms.problems import LISTED
from rank0util.atoms.readers import ReadOptions
from rank0util.atoms.readers.elements import ATOMIC_NUMBERS
from rank0util.atoms.summary import Summary
from rank0util.errors import DatasetError

_LABELS = {"energy": ("energy", LACKS_ENERGY), "forces": ("force", LACKS_FORCES)}
"""For each label: its column in the frame table, and the flag of a frame that lacks it."""
_OUTLIERS = {
    "energy": "the energy is {:+.4g} per atom away from the usual for its composition",
    "force": "the largest force, {:.4g}, is far above the usual",
}
_PARTLY_NAMED = (
    "some types have names and others only numbers, so one element may be counted as two types. "
    "--type-map names those of DeePMD systems without a type_map.raw"
)


def finalize(summary: Summary | None, cutoffs: Sequence[float], options: ReadOptions) -> dict[str, Any]:
    if summary is None or not summary.tallies[0].atoms.any():
        raise DatasetError("there are no frames to count" if summary is None else "no frame has an atom")
    tally, rows = summary.tallies[0], summary.table.rows
    atoms = {name: count for name, count in zip(tally.names, tally.atoms.tolist(), strict=True) if count}
    type_map = _type_order(summary.type_maps, list(atoms))
    energies = Energies(summary.table, tally.names)
    sections = {"energy": energies.fields(), "forces": summary.forces.fields()}
    notes, unlabelled = list(_source_notes(summary.notes)), []
    if len({name.isdigit() for name in atoms}) > 1:
        notes.append({"text": _PARTLY_NAMED})
    for label, (column, flag) in _LABELS.items():
        lacking, section = rows["flags"] & flag > 0, sections[label]
        if lacking.all():
            notes.append({"text": _no_label(label, getattr(options, f"{label}_key"), summary.label_keys)})
        else:
            unlabelled += _runs(label, rows[lacking])
        if section is not None:
            section.update(frames=int(np.sum(~np.isnan(rows[column]))), missing=int(lacking.sum()))
    outliers = {"energy": energies.outliers(), "force": force_outliers(rows["force"])}
    return {
        "frames": len(rows),
        "atoms": sum(atoms.values()),
        "types": [name for name in type_map if name in atoms],
        "atoms_per_type": atoms,
        "neighbors": [each.fields(cutoff) for each, cutoff in zip(summary.tallies, cutoffs, strict=True)],
        **sections,
        "problems": summary.problems.findings(),
        "problem_count": summary.problems.count,
        "outliers": [item for kind, (at, size) in outliers.items() for item in _worst(kind, rows[at], size)],
        "outlier_count": sum(len(at) for at, _ in outliers.values()),
        "unlabelled": unlabelled,
        "notes": notes,
        "_type_map": type_map,
    }


def _type_order(type_maps: set[tuple[str, ...]], present: list[str]) -> list[str]:
    """As the files' own type maps have them, the longest first; then elements by number, then other names."""
    declared = [name for names in sorted(type_maps, key=lambda names: (-len(names), names)) for name in names]
    others = sorted(
        present, key=lambda name: (ATOMIC_NUMBERS.get(name, 999), len(name) * name.isdigit(), name)
    )
    return list(dict.fromkeys([*declared, *others]))


def _source_notes(notes: set[tuple[int, str]]) -> Iterator[dict[str, Any]]:
    sources = defaultdict(list)
    for source, text in sorted(notes):
        sources[text].append(source)
    for text, which in list(sources.items())[:LISTED]:
        yield {"text": text, "file": which[0], "others": len(which) - 1}


def _no_label(label: str, given: str | None, label_keys: set[tuple[str, str]]) -> str:
    keys = ", ".join(sorted(key for kind, key in label_keys if kind == label))
    hint = f"; keys that look like it: {keys} (choose one with --{label}-key)" if keys else ""
    if given is not None:
        raise DatasetError(f"no frame has the {label} key {given!r}{hint}")
    return f"no frame has {'an energy' if label == 'energy' else 'forces'}{hint}"


def _runs(label: str, rows: NDArray[np.void]) -> list[dict[str, Any]]:
    """The rows' frames as runs of consecutive numbers within a source."""
    places = np.sort(rows["source"].astype(np.int64) << 33 | rows["frame"])
    firsts = places[np.diff(places, prepend=-2) != 1][:LISTED].tolist()
    lasts = places[np.diff(places, append=-2) != 1][:LISTED].tolist()
    return [
        {"label": label, "file": first >> 33, "first": first % 2**33, "last": last % 2**33}
        for first, last in zip(firsts, lasts, strict=True)
    ]


def _worst(kind: str, rows: NDArray[np.void], sizes: NDArray[np.float64]) -> Iterator[dict[str, Any]]:
    for index in np.lexsort((rows["frame"], rows["source"], -np.abs(sizes)))[:LISTED]:
        yield {
            "kind": kind,
            "file": int(rows["source"][index]),
            "frame": int(rows["frame"][index]),
            "atoms": [],
            "value": float(sizes[index]),
            "message": _OUTLIERS[kind].format(sizes[index]),
        }
