"""The user's choices that decide what is read from a source."""

from collections.abc import Sequence
from dataclasses import dataclass

from rank0util.base.errors import DatasetError


@dataclass(frozen=True)
class ReadOptions:
    type_map: Sequence[str] | None = None
    """Names for the types of sources that only number them. It never reorders or filters."""
    energy_key: str | None = None
    forces_key: str | None = None

    def __post_init__(self) -> None:
        if self.type_map is not None:
            names = tuple(self.type_map)
            if isinstance(self.type_map, str) or not all(isinstance(name, str) for name in names):
                raise DatasetError(f"type_map must be a list of names like ['O', 'H'], not {self.type_map!r}")
            object.__setattr__(self, "type_map", tuple(map(str, names)))
