"""All that the scan keeps of some frames. Summaries of consecutive parts merge to that of the whole."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from rank0util.atoms.labels import ForceSums, FrameTable, StressSums, squared_forces
from rank0util.atoms.neighbors import Engine, Tally
from rank0util.atoms.places import Places
from rank0util.atoms.problems import Problems
from rank0util.atoms.readers import Chunk
from rank0util.atoms.remarks import Remarks

_JOINED_AT_ONCE = 32
_STATISTICS: dict[str, Any] = {
    "forces": ForceSums,
    "stresses": StressSums,
    "problems": Problems,
    "remarks": Remarks,
}
"""Each is a dataclass of containers and arrays, with `merged`, and `renumbered` if it names sources."""


@dataclass(frozen=True, eq=False)
class Summary:
    tallies: list[Tally]
    """One for each cutoff."""
    tables: list[FrameTable]
    forces: ForceSums
    stresses: StressSums
    problems: Problems
    remarks: Remarks

    @classmethod
    def of(cls, chunk: Chunk, cutoffs: Sequence[float], engine: Engine) -> "Summary":
        frames, places = chunk.frames, Places(chunk.frames, chunk.source, chunk.index)
        counts = engine.count_each(frames, cutoffs)
        squares, largest = squared_forces(frames)
        problems, flags = Problems.of(places, counts[int(np.argmax(cutoffs))], squares)
        return cls(
            [Tally.of(each, places) for each in counts],
            [FrameTable.of(places, counts, largest, flags)],
            ForceSums.of(frames, squares, largest),
            StressSums.of(frames),
            problems,
            Remarks.of(chunk),
        )

    @classmethod
    def merged(cls, summaries: Iterable["Summary"]) -> "Summary | None":
        """The summary of all, or None if there are none. Few are held at a time."""
        held: list[Summary] = []
        for summary in summaries:
            held.append(summary)
            if len(held) == _JOINED_AT_ONCE:
                held = [cls._joined(held)]
        return cls._joined(held) if held else None

    @classmethod
    def _joined(cls, parts: Sequence["Summary"]) -> "Summary":
        if len(parts) == 1:
            return parts[0]
        return cls(
            [Tally.merged(tallies) for tallies in zip(*(part.tallies for part in parts), strict=True)],
            [table for part in parts for table in part.tables],
            **{name: kind.merged([vars(part)[name] for part in parts]) for name, kind in _STATISTICS.items()},
        )

    def renumbered(self, sources: Sequence[int]) -> "Summary":
        """With source i called `sources[i]`. They must rise, since order has decided ties."""
        return self._mapped(lambda part: part.renumbered(sources) if hasattr(part, "renumbered") else part)

    def at_cutoffs(self, chosen: Sequence[int], largest: float) -> "Summary":
        """For the cutoffs with these indices alone."""
        tables = [
            replace(
                t,
                edges=t.edges[:, chosen],
                closest=np.where(t.closest < largest * largest, t.closest, np.inf),
            )
            for t in self.tables
        ]
        return replace(self, tallies=[self.tallies[index] for index in chosen], tables=tables)

    def to_data(self) -> dict[str, Any]:
        """Containers and arrays only, so that a stored summary depends on the name of no class."""
        return vars(replace(self, tables=[FrameTable.merged(self.tables)])._mapped(vars))

    @classmethod
    def from_data(cls, data: dict[str, Any]) -> "Summary":
        return cls(
            [Tally(**tally) for tally in data["tallies"]],
            [FrameTable(**table) for table in data["tables"]],
            **{name: kind(**data[name]) for name, kind in _STATISTICS.items()},
        )

    def _mapped(self, change: Any) -> "Summary":
        parts: dict[str, Any] = {
            name: list(map(change, part)) if isinstance(part, list) else change(part)
            for name, part in vars(self).items()
        }
        return Summary(**parts)
