"""What the readers say about their sources, beside the frames: assumptions, label keys and type maps."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from rank0util.atoms.problems import LISTED
from rank0util.atoms.readers import ATOMIC_NUMBERS, Chunk
from rank0util.base.errors import DatasetError


@dataclass(frozen=True, eq=False)
class Remarks:
    notes: set[tuple[int, str]]
    """(source, sentence)."""
    used_keys: set[tuple[int, str, str]]
    """(source, label, key)."""
    rival_keys: set[tuple[str, str]]
    """(label, key) for keys that look like a label, and were not read."""
    type_maps: set[tuple[str, ...]]

    @classmethod
    def of(cls, chunk: Chunk) -> "Remarks":
        rivals = {(label, key) for _, label, key in (*chunk.label_keys, *chunk.rival_keys)}
        return cls(set(chunk.notes), set(chunk.used_keys), rivals, {names for _, names in chunk.type_maps})

    @classmethod
    def merged(cls, parts: Sequence["Remarks"]) -> "Remarks":
        return cls(*(set().union(*(vars(part)[name] for part in parts)) for name in vars(parts[0])))

    def renumbered(self, sources: Sequence[int]) -> "Remarks":
        notes = {(sources[source], text) for source, text in self.notes}
        used = {(sources[source], label, key) for source, label, key in self.used_keys}
        return Remarks(notes, used, self.rival_keys, self.type_maps)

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
