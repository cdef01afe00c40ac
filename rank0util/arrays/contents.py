"""What identifies the stored data behind a piece of work."""

import json
import os
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from rank0util.arrays.files import ZARR_METADATA, is_zarr_store
from rank0util.arrays.pieces import Part
from rank0util.state import FileSet, digest_of


class Contents:
    """A file counts as a whole. In a zarr store, only the chunks that a piece reads count for it."""

    def __init__(self, paths: Sequence[str], cache: Path) -> None:
        self._paths = paths
        self._members = [_members(path) if is_zarr_store(path) else [""] for path in paths]
        everything = [
            os.path.join(path, member) if member else path
            for path, members in zip(paths, self._members, strict=True)
            for member in members
        ]
        self._files = FileSet(everything, cache, limited=[range(len(everything))])
        numbers = iter(range(len(everything)))
        self._numbers = [{member: next(numbers) for member in members} for members in self._members]
        self._arrays: dict[tuple[int, str | None], _ZarrArray | None] = {}

    def identity(self) -> list[str]:
        return [self._digest(numbers) for numbers in self._numbers]

    def identity_of(self, part: Part) -> object:
        array = self._zarr_array(part)
        return part.name, part.index, array and array.metadata, self._digest(self._files_of(part))

    def changed(self, parts: Iterable[Part] | None = None) -> list[str]:
        """The files of these parts, or all, that were written to since their digests were taken."""
        if parts is None:
            return self._files.changed()
        return self._files.changed({number for part in parts for number in self._files_of(part).values()})

    def _digest(self, numbers: dict[str, int]) -> str:
        return digest_of(
            "\0".join(f"{member!a}{self._files.digests[number]}" for member, number in numbers.items())
        )

    def _files_of(self, part: Part) -> dict[str, int]:
        numbers, array = self._numbers[part.source], self._zarr_array(part)
        return numbers if array is None else {member: numbers[member] for member in array.chunks_of(part)}

    def _zarr_array(self, part: Part) -> "_ZarrArray | None":
        key = part.source, part.name
        if key not in self._arrays:
            members = self._members[part.source]
            is_store = members != [""] and part.name is not None
            self._arrays[key] = (
                _ZarrArray(self._paths[part.source], str(part.name), members) if is_store else None
            )
        return self._arrays[key]


class _ZarrArray:
    def __init__(self, store: str, name: str, members: Sequence[str]) -> None:
        own = [member.removeprefix(f"{name}/") for member in members if member.startswith(f"{name}/")]
        documents = {
            each: json.loads(Path(store, name, each).read_bytes()) for each in own if each in ZARR_METADATA
        }
        array = documents.get("zarr.json") or documents[".zarray"]
        # Appending changes it, and leaves the earlier chunks as they are.
        self._rank = len(array.pop("shape"))
        array.setdefault("dimension_separator", ".")  # zarr 2 adds it on the first append.
        self.metadata = json.dumps(documents, sort_keys=True)
        self._sizes = array.get("chunks") or array.get("chunk_grid", {}).get("configuration", {}).get(
            "chunk_shape"
        )
        self._by_first: dict[int | None, list[tuple[str, list[int]]]] = {}
        for each in own:
            if each not in ZARR_METADATA:
                corner = list(map(int, re.findall(r"\d+", each)))
                regular = self._sizes and len(corner) == self._rank
                self._by_first.setdefault(corner[0] if regular else None, []).append(
                    (f"{name}/{each}", corner)
                )

    def chunks_of(self, part: Part) -> list[str]:
        found = [member for member, _ in self._by_first.get(None, [])]
        if not self._sizes:
            return found
        # A scalar coordinate may have added axes in front.
        index = part.index[len(part.index) - self._rank :]
        spans = [
            range(min(each) // size, max(each) // size + 1)
            for each, size in zip(index, self._sizes, strict=True)
        ]
        candidates = (chunk for first in spans[0] for chunk in self._by_first.get(first, []))
        return found + [
            member for member, corner in candidates if all(map(range.__contains__, spans, corner))
        ]


def _members(store: str) -> list[str]:
    """The relative paths of its files."""
    walk = os.walk(store, followlinks=True)
    return sorted(
        os.path.relpath(os.path.join(folder, name), store) for folder, _, names in walk for name in names
    )
