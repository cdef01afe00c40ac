"""All that the scan keeps of some frames. Summaries of any parts of a dataset merge to that of the whole."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rank0util.atoms.labels.forces import ForceSums, squared_forces
from rank0util.atoms.labels.table import FrameTable
from rank0util.atoms.neighbors import Engine
from rank0util.atoms.neighbors.tally import Tally
from rank0util.atoms.places import Places
from rank0util.atoms.problems import Problems
from rank0util.atoms.readers import Chunk


@dataclass(frozen=True, eq=False)
class Summary:
    tallies: list[Tally]
    """One for each cutoff."""
    table: FrameTable
    forces: ForceSums
    problems: Problems
    notes: set[tuple[int, str]]
    """(source, sentence)."""
    label_keys: set[tuple[str, str]]
    """(label, key) for keys that look like a label that their frame lacks."""
    type_maps: set[tuple[str, ...]]

    @classmethod
    def of(cls, chunk: Chunk, cutoffs: Sequence[float], engine: Engine) -> "Summary":
        frames, places = chunk.frames, Places(chunk.frames, chunk.source, chunk.index)
        counts = [engine.count(frames, cutoff) for cutoff in cutoffs]
        squares, largest = squared_forces(frames)
        return cls(
            [Tally.of(each, places) for each in counts],
            FrameTable.of(places, largest),
            ForceSums.of(frames, squares, largest),
            Problems.of(places, counts[int(np.argmax(cutoffs))], squares),
            set(chunk.notes),
            {(label, key) for _, label, key in chunk.label_keys},
            {names for _, names in chunk.type_maps},
        )

    @classmethod
    def merged(cls, summaries: Iterable["Summary"]) -> "Summary | None":
        """The summary of all, or None if there are none. Few are held at a time."""
        # Like a binary counter: summaries of equal weight are joined, so that no row is copied often.
        stack: list[tuple[int, Summary]] = []
        for summary in summaries:
            weight = 1
            while stack and stack[-1][0] == weight:
                summary, weight = cls._joined([stack.pop()[1], summary]), 2 * weight
            stack.append((weight, summary))
        return cls._joined([summary for _, summary in stack]) if stack else None

    @classmethod
    def _joined(cls, parts: Sequence["Summary"]) -> "Summary":
        if len(parts) == 1:
            return parts[0]
        return cls(
            [Tally.merged(tallies) for tallies in zip(*(part.tallies for part in parts), strict=True)],
            FrameTable.merged([part.table for part in parts]),
            ForceSums.merged([part.forces for part in parts]),
            Problems.merged([part.problems for part in parts]),
            set().union(*(part.notes for part in parts)),
            set().union(*(part.label_keys for part in parts)),
            set().union(*(part.type_maps for part in parts)),
        )

    def renumbered(self, sources: Sequence[int]) -> "Summary":
        """With source i called `sources[i]`. They must rise, since order has decided ties."""
        number = np.array(sources, np.int64)

        def rows(old: NDArray[np.void]) -> NDArray[np.void]:
            new = old.copy()
            new["source"] = number[old["source"]]
            return new

        def tally(old: Tally) -> Tally:
            places = old.closest_at.copy()
            places[..., 0] = number[places[..., 0]]
            return replace(old, closest_at=places)

        return replace(
            self,
            tallies=[tally(old) for old in self.tallies],
            table=replace(self.table, rows=rows(self.table.rows)),
            problems=replace(self.problems, rows=rows(self.problems.rows)),
            notes={(sources[source], text) for source, text in self.notes},
        )

    def to_data(self) -> dict[str, Any]:
        """Containers and arrays only, so that a stored summary depends on the name of no class."""
        nested = {name: vars(getattr(self, name)) for name in ("table", "forces", "problems")}
        return {**vars(self), **nested, "tallies": [vars(tally) for tally in self.tallies]}

    @classmethod
    def from_data(cls, data: dict[str, Any]) -> "Summary":
        return cls(
            [Tally(**tally) for tally in data["tallies"]],
            FrameTable(**data["table"]),
            ForceSums(**data["forces"]),
            Problems(**data["problems"]),
            data["notes"],
            data["label_keys"],
            data["type_maps"],
        )
