"""From the summaries of a dataset's parts to its report, as the plain data that `report` restores.

The rows of single frames pass through in blocks. The blocks depend on the order of frames alone, so no
chunking, and no number of threads or ranks, changes a bit of the result.
"""

import contextlib
import copy
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rank0util.atoms.labels import TENSORS, Energies, EnergyBlock, Flag, FrameTable, force_limit
from rank0util.atoms.problems import LISTED
from rank0util.atoms.readers import ReadOptions
from rank0util.atoms.spool import Spool
from rank0util.atoms.summary import Summary
from rank0util.base.errors import DatasetError

BLOCK_FRAMES = 100_000
_FRAMES_WORTH_FREEING = 4000
_LABELS = {"energy": Flag.LACKS_ENERGY, "forces": Flag.LACKS_FORCES}
_OUTLIERS = {
    "energy": "the energy is {:+.4g} per atom away from the usual for its composition",
    "force": "the largest force, {:.4g}, is far above the usual",
}


@dataclass(frozen=True)
class JudgedFrames:
    """A block of frames, with what can be said of them only once the whole dataset is known."""

    table: FrameTable
    residuals: NDArray[np.float64]
    outliers: dict[str, tuple[NDArray[np.bool_], NDArray[np.float64]]]
    """For each kind: which frames are such, and every frame's value."""


def finalize(
    summaries: Iterable[Summary],
    cutoffs: Sequence[float],
    options: ReadOptions,
    source_names: Sequence[str],
    threads: int,
    each_block: Callable[[JudgedFrames], object] | None = None,
) -> dict[str, Any]:
    """`summaries` are in the dataset's order, and are read once."""
    with (
        contextlib.closing(Spool[FrameTable](threads)) as tables,
        contextlib.closing(Spool[EnergyBlock](threads)) as energy_blocks,
    ):
        summary = Summary.merged(_without_tables(summaries, tables))
        if summary is None or not summary.tallies[0].atoms.any():
            raise DatasetError("there are no frames to count" if summary is None else "no frame has an atom")
        summary.remarks.require_one_key_a_source(source_names)
        summary.remarks.require_one_unit(source_names, options)
        totals = _FrameTotals(tables)
        for block in tables.map(lambda table: EnergyBlock.of(table, totals.types_with_energy)):
            if len(block.energy):
                energy_blocks.append(block)
        energies = Energies(energy_blocks, totals.types_with_energy) if energy_blocks else None
        report = _totals(summary, cutoffs, totals) | _labels(summary, options, totals, energies)
        worst, most_force = _WorstOutliers(), force_limit(tables, totals.frames)
        for judged in tables.map(lambda table: _judged(table, energies, most_force)):
            worst.add(judged)
            if each_block is not None:
                each_block(judged)
        return report | {"outliers": list(worst.findings()), "outlier_count": worst.count}


def _without_tables(summaries: Iterable[Summary], spool: Spool[FrameTable]) -> Iterator[Summary]:
    """The tables go to `spool`, in blocks."""
    held: list[FrameTable] = []
    frames = 0
    for summary in summaries:
        held += summary.tables
        frames += (added := sum(map(len, summary.tables)))
        while frames > BLOCK_FRAMES:
            block, rest = (held[0] if len(held) == 1 else FrameTable.merged(held)).split(BLOCK_FRAMES)
            spool.append(block)
            held, frames = [rest], len(rest)
        others = replace(summary, tables=[])
        # A stored summary's arrays are views of one buffer, so any of them would keep the tables in memory.
        yield copy.deepcopy(others) if added > _FRAMES_WORTH_FREEING else others
    if held:
        spool.append(FrameTable.merged(held))


class _FrameTotals:
    """Counts over all rows."""

    def __init__(self, tables: Iterable[FrameTable]) -> None:
        self.frames = self.most_atoms = self.with_forces = 0
        self.lacking = dict.fromkeys(_LABELS, 0)
        self.runs: dict[str, list[dict[str, Any]]] = {label: [] for label in _LABELS}
        with_energy: set[str] = set()
        for table in tables:
            rows = table.rows
            self.frames += len(rows)
            self.most_atoms = max(self.most_atoms, int(rows["atoms"].max()))
            self.with_forces += int(np.sum(~np.isnan(rows["force"])))
            types = table.compositions["type"][np.repeat(~np.isnan(rows["energy"]), rows["kinds"])]
            with_energy.update(table.names[index] for index in np.flatnonzero(np.bincount(types)))
            for label, flag in _LABELS.items():
                self.lacking[label] += int(table.has(flag).sum())
                self._extend_runs(label, rows[table.has(flag)])
        self.types_with_energy = sorted(with_energy)

    def _extend_runs(self, label: str, rows: NDArray[np.void]) -> None:
        """Runs of consecutive frames within a source."""
        runs, places = self.runs[label], rows["source"].astype(np.int64) << 33 | rows["frame"]
        firsts = places[np.diff(places, prepend=-2) != 1][: LISTED + 1].tolist()
        lasts = places[np.diff(places, append=-2) != 1][: LISTED + 1].tolist()
        for first, last in zip(firsts, lasts, strict=True):
            source, first = divmod(first, 2**33)
            if runs and (runs[-1]["file"], runs[-1]["last"]) == (source, first - 1):
                runs[-1]["last"] = last % 2**33
            elif len(runs) < LISTED:
                runs.append({"label": label, "file": source, "first": first, "last": last % 2**33})


def _totals(summary: Summary, cutoffs: Sequence[float], totals: _FrameTotals) -> dict[str, Any]:
    tally = summary.tallies[0]
    atoms = {name: count for name, count in zip(tally.names, tally.atoms.tolist(), strict=True) if count}
    type_map = summary.remarks.type_order(list(atoms))
    return {
        "frames": totals.frames,
        "atoms": sum(atoms.values()),
        "max_frame_atoms": totals.most_atoms,
        "types": [name for name in type_map if name in atoms],
        "atoms_per_type": atoms,
        "neighbors": [each.fields(cutoff) for each, cutoff in zip(summary.tallies, cutoffs, strict=True)],
        "problems": summary.problems.findings(),
        "problem_count": summary.problems.count,
        "_type_map": type_map,
        "_unseen": summary.remarks.unseen_by_trainers(),
    }


def _labels(
    summary: Summary, options: ReadOptions, totals: _FrameTotals, energies: Energies | None
) -> dict[str, Any]:
    forces = summary.forces.fields()
    sections = {
        "energy": None if energies is None else energies.fields(),
        "forces": forces and {**forces, "frames": totals.with_forces},
    }
    notes, unlabelled = list(summary.remarks.source_notes()), []
    for label, section in sections.items():
        keys = summary.remarks.keys(label)
        if totals.lacking[label] == totals.frames:
            notes.append({"text": _no_label(label, getattr(options, f"{label}_key"), keys["rival_keys"])})
        else:
            unlabelled += totals.runs[label]
        if section is not None:
            section.update(keys, missing=totals.lacking[label])
    tensors = {label: summary.stresses.fields(label, totals.frames) for label in TENSORS}
    return {**sections, **tensors, "unlabelled": unlabelled, "notes": notes}


def _no_label(label: str, given: str | None, likely: list[str]) -> str:
    hint = f"; keys that look like it: {', '.join(likely)} (choose one with --{label}-key)" if likely else ""
    if given is not None:
        raise DatasetError(f"no frame has the {label} key {given!r}{hint}")
    return f"no frame has {'an energy' if label == 'energy' else 'forces'}{hint}"


def _judged(table: FrameTable, energies: Energies | None, most_force: float) -> JudgedFrames:
    outliers = {} if energies is None else {"energy": energies.outliers(table)}
    outliers["force"] = table.rows["force"] > most_force, table.rows["force"]
    residuals = table.rows["energy"] if energies is None else energies.residuals(table)
    return JudgedFrames(table, residuals, outliers)


class _WorstOutliers:
    def __init__(self) -> None:
        self.count = 0
        self._worst: dict[str, list[tuple[float, int, int]]] = {kind: [] for kind in _OUTLIERS}

    def add(self, judged: JudgedFrames) -> None:
        for kind, (far, values) in judged.outliers.items():
            rows = judged.table.rows[far]
            self.count += len(rows)
            found = zip(values[far].tolist(), rows["source"].tolist(), rows["frame"].tolist(), strict=True)
            self._worst[kind] = sorted([*self._worst[kind], *found], key=lambda item: -abs(item[0]))[:LISTED]

    def findings(self) -> Iterator[dict[str, Any]]:
        for kind, worst in self._worst.items():
            for value, source, frame in worst:
                message = _OUTLIERS[kind].format(value)
                yield {
                    "kind": kind,
                    "file": source,
                    "frame": frame,
                    "atoms": [],
                    "value": value,
                    "message": message,
                }
