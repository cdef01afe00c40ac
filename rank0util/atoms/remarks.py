"""What the readers say about their sources, beside the frames: assumptions, label keys and type maps."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import permutations
from typing import Any, TypeVar

from rank0util.atoms.problems import LISTED
from rank0util.atoms.readers import ATOMIC_NUMBERS, Chunk, ReadOptions
from rank0util.atoms.readers.units import STORED, LabelUnit
from rank0util.base.errors import DatasetError

_Fact = TypeVar("_Fact")
_USUAL_UNITS = ("", "Å", "eV", "eV/Å")


@dataclass(frozen=True, eq=False)
class Remarks:
    notes: set[tuple[int, str]]
    """(source, sentence)."""
    used_keys: set[tuple[int, str, str]]
    """(source, label, key)."""
    rival_keys: set[tuple[str, str]]
    """(label, key) for keys that look like a label, and were not read."""
    type_maps: set[tuple[str, ...]]
    units: dict[LabelUnit, int]
    """The first source of each."""
    unseen: dict[str, int]

    @classmethod
    def of(cls, chunk: Chunk) -> "Remarks":
        rivals = {(label, key) for _, label, key in (*chunk.label_keys, *chunk.rival_keys)}
        return cls(
            set(chunk.notes),
            set(chunk.used_keys),
            rivals,
            {names for _, names in chunk.type_maps},
            _firsts(chunk.units),
            _firsts(chunk.unseen),
        )

    @classmethod
    def merged(cls, parts: Sequence["Remarks"]) -> "Remarks":
        sets = ("notes", "used_keys", "rival_keys", "type_maps")
        return cls(
            **{name: set().union(*(vars(part)[name] for part in parts)) for name in sets},
            units=_firsts((source, unit) for part in parts for unit, source in part.units.items()),
            unseen=_firsts((source, what) for part in parts for what, source in part.unseen.items()),
        )

    def renumbered(self, sources: Sequence[int]) -> "Remarks":
        notes = {(sources[source], text) for source, text in self.notes}
        used = {(sources[source], label, key) for source, label, key in self.used_keys}
        units = {unit: sources[source] for unit, source in self.units.items()}
        unseen = {what: sources[source] for what, source in self.unseen.items()}
        return Remarks(notes, used, self.rival_keys, self.type_maps, units, unseen)

    def type_order(self, present: Sequence[str]) -> list[str]:
        """As in the files' own type maps, the longest first; then elements by number, then the rest."""
        declared = [
            name for names in sorted(self.type_maps, key=lambda names: (-len(names), names)) for name in names
        ]
        others = sorted(
            present, key=lambda name: (ATOMIC_NUMBERS.get(name, 999), len(name) * name.isdigit(), name)
        )
        return list(dict.fromkeys([*declared, *others]))

    def source_notes(self) -> Iterator[dict[str, Any]]:
        sources = defaultdict(list)
        for source, text in sorted(self.notes):
            sources[text].append(source)
        for text, which in list(sources.items())[:LISTED]:
            yield {"text": text, "file": which[0], "others": len(which) - 1}

    def keys(self, label: str) -> dict[str, Any]:
        """The report's `key` and `rival_keys`."""
        used = {key for _, kind, key in self.used_keys if kind == label}
        rivals = {key for kind, key in self.rival_keys if kind == label}
        return {"key": ", ".join(sorted(used)) or None, "rival_keys": sorted(rivals - used)}

    def require_one_key_a_source(self, names: Sequence[str]) -> None:
        """A reader refuses a file that changes its key midway, but cannot see that from one part of it."""
        first: dict[tuple[int, str], str] = {}
        for source, label, key in sorted(self.used_keys):
            if (other := first.setdefault((source, label), key)).lower() != key.lower():
                raise DatasetError(
                    f"{names[source]}: both {other!r} and {key!r} could be the {label}. "
                    f"Choose one with --{label}-key"
                )

    def require_one_unit(self, names: Sequence[str], options: ReadOptions) -> None:
        """Numbers that declare no unit are pooled only with those that are stored in Å and eV."""
        units = sorted(self.units.items())
        for ((quantity, one, _), first), ((same, other, stored), second) in permutations(units, 2):
            if quantity != same or stored in _USUAL_UNITS:
                continue
            where = f"{names[second]} has its {quantity} in {stored}, but {names[first]}"
            if one not in ("", other):
                raise DatasetError(f"{where} in {one}. Convert one of them, or take their statistics apart")
            if not one and quantity != "length" and options.units != STORED:
                advice = f"{quantity}=UNIT" if other in _USUAL_UNITS else f"{STORED} if it is the same"
                raise DatasetError(f"{where} has frames that declare no unit. Say --units {advice}")

    def unseen_by_trainers(self) -> list[dict[str, Any]]:
        """Notes on why a trainer would read other numbers from these files."""
        found = {
            f"its {quantity} was converted from {stored}, and a trainer reads it as stored. "
            "Say --units stored, or convert the file": source
            for (quantity, unit, stored), source in self.units.items()
            if unit != stored
        } | {
            f"a trainer, which reads with ASE, would miss {what}. "
            "Write the data as standard extended xyz": source
            for what, source in self.unseen.items()
        }
        return [{"text": text, "file": source} for text, source in sorted(found.items())]


def _firsts(facts: Iterable[tuple[int, _Fact]]) -> dict[_Fact, int]:
    return {fact: source for source, fact in sorted(facts, reverse=True)}
