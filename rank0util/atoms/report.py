"""The results that users hold. `docs/statistics.md` defines every field.

A report is computed, cached and shared as plain data that knows a file only by its index and holds only the
types that occur. `_restore` adds what belongs to one call: its paths and its order of types.
"""

import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from rank0util.base.errors import DatasetError

FORMAT = 1
"""The version of the JSON form. Fields are only ever added."""

FileOf = Callable[[int], str | None]


class _Result:
    def to_dict(self) -> dict[str, Any]:
        """The fields as strict JSON data: a number that is not finite becomes None."""
        data: dict[str, Any] = _plain(self)
        return data


@dataclass(frozen=True)
class ClosestPair:
    distance: float
    file: str | None
    frame: int
    atoms: list[int]
    types: list[str]


@dataclass(frozen=True)
class NeighborStats(_Result):
    """Neighbor statistics at one cutoff. Item k of a histogram counts the atoms that have k neighbors."""

    cutoff: float
    min_distance: float | None
    closest: ClosestPair | None
    min_distance_per_pair: dict[str, dict[str, float | None]]
    max_per_type: dict[str, int]
    max_total: int
    mean: float | None
    mean_per_type: dict[str, float | None]
    mean_nonisolated: float | None
    histogram: list[int] = field(repr=False)
    histogram_per_type: dict[str, list[int]] = field(repr=False)
    max_frame_edges: int = 0

    def truncated(self, sel: int, neighbor_type: str | None = None) -> float:
        """The share of atoms that have more than `sel` neighbors: in all, or of one type."""
        if sel < 0:
            raise DatasetError(f"sel cannot be negative: {sel}")
        if neighbor_type is not None and neighbor_type not in self.histogram_per_type:
            raise DatasetError(f"there is no type {neighbor_type!r} in {list(self.histogram_per_type)}")
        histogram = self.histogram if neighbor_type is None else self.histogram_per_type[neighbor_type]
        return sum(histogram[sel + 1 :]) / max(sum(histogram), 1)

    @classmethod
    def _restore(cls, data: Mapping[str, Any], types: Sequence[str], file_of: FileOf) -> "NeighborStats":
        closest, distances = data["closest"], data["min_distance_per_pair"]
        per_call = {
            "closest": closest and ClosestPair(**_named(closest, file_of)),
            "min_distance_per_pair": {name: _for_all(types, distances.get(name, {}), None) for name in types},
            "max_per_type": _for_all(types, data["max_per_type"], 0),
            "mean_per_type": _for_all(types, data["mean_per_type"], None),
            "histogram_per_type": _for_all(types, data["histogram_per_type"], [sum(data["histogram"])]),
        }
        return cls(**{**data, **per_call})


@dataclass(frozen=True)
class IsolatedAtoms:
    frames: int
    reference: dict[str, float]
    residual_mean: float | None


@dataclass(frozen=True)
class EnergyStats:
    frames: int
    missing: int
    per_atom_mean: float
    per_atom_std: float
    ddof: int
    reference: dict[str, float]
    rank: int
    undetermined: list[str]
    residual_mean: float
    residual_rms: float
    isolated: IsolatedAtoms | None
    key: str | None
    rival_keys: list[str]
    _histogram: dict[str, list[float]] = field(repr=False)

    @classmethod
    def _restore(cls, data: Mapping[str, Any], types: Sequence[str]) -> "EnergyStats":
        unknown = {*data["undetermined"], *(name for name in types if name not in data["reference"])}
        per_call = {
            "reference": _for_all(types, data["reference"], 0.0),
            "undetermined": [name for name in types if name in unknown],
            "isolated": data["isolated"] and IsolatedAtoms(**data["isolated"]),
        }
        return cls(**{**data, **per_call})


@dataclass(frozen=True)
class ForceStats:
    frames: int
    missing: int
    rms: float
    rms_per_type: dict[str, float | None]
    rms_free: float | None
    rms_nonisolated: float | None
    key: str | None
    rival_keys: list[str]
    _histogram: dict[str, list[float]] = field(repr=False)

    @classmethod
    def _restore(cls, data: Mapping[str, Any], types: Sequence[str]) -> "ForceStats":
        return cls(**{**data, "rms_per_type": _for_all(types, data["rms_per_type"], None)})


@dataclass(frozen=True)
class TensorStats:
    """Of stress or virial labels."""

    frames: int
    missing: int
    rms: float


@dataclass(frozen=True)
class Finding:
    """A problem or an outlier, and where it is."""

    kind: str
    file: str | None
    frame: int
    atoms: list[int]
    value: float | None
    message: str


@dataclass(frozen=True)
class UnlabelledFrames:
    """Frames `first` to `last` of a file, both included, that lack a label which other frames have."""

    label: str
    file: str | None
    first: int
    last: int


@dataclass(frozen=True)
class DatasetStats(_Result):
    """Everything that one pass over a dataset finds."""

    format: int
    cached: bool
    frames: int
    atoms: int
    types: list[str]
    atoms_per_type: dict[str, int]
    neighbors: list[NeighborStats]
    energy: EnergyStats | None
    forces: ForceStats | None
    problems: list[Finding]
    problem_count: int
    outliers: list[Finding]
    outlier_count: int
    unlabelled: list[UnlabelledFrames]
    notes: list[str]
    _type_map: list[str] = field(repr=False)
    """`types`, and in their places any that a DeePMD type map lists and no atom has."""
    max_frame_atoms: int = 0
    stress: TensorStats | None = None
    virial: TensorStats | None = None
    _unseen: tuple[str, ...] = field(default=(), repr=False)
    """Why a trainer would read other numbers from the files."""

    @classmethod
    def _restore(
        cls, data: Mapping[str, Any], file_of: FileOf, type_map: Sequence[str] | None, *, cached: bool
    ) -> "DatasetStats":
        types = list(data["types"] if type_map is None else type_map)
        if left_out := [name for name in data["types"] if name not in types]:
            raise DatasetError(f"the data has atoms of type {left_out}, which the type map {types} lacks")
        if type_map is None and len({name.isdigit() for name in types}) > 1:
            raise DatasetError(
                f"of the types {types}, some have names and others only numbers, so one element may be "
                "counted twice. Name the numbered ones, in their order, with --type-map"
            )
        per_call = {
            "_unseen": tuple(_note(file_of, **note) for note in data.get("_unseen", ())),
            "format": FORMAT,
            "cached": cached,
            "types": types,
            "atoms_per_type": _for_all(types, data["atoms_per_type"], 0),
            "neighbors": [NeighborStats._restore(item, types, file_of) for item in data["neighbors"]],
            "energy": data["energy"] and EnergyStats._restore(data["energy"], types),
            "forces": data["forces"] and ForceStats._restore(data["forces"], types),
            **{label: data[label] and TensorStats(**data[label]) for label in ("stress", "virial")},
            "problems": [Finding(**_named(item, file_of)) for item in data["problems"]],
            "outliers": [Finding(**_named(item, file_of)) for item in data["outliers"]],
            "unlabelled": [UnlabelledFrames(**_named(item, file_of)) for item in data["unlabelled"]],
            "notes": [_note(file_of, **note) for note in data["notes"]],
            "_type_map": list(data["_type_map"] if type_map is None else type_map),
        }
        return cls(**{**data, **per_call})


def _for_all(types: Sequence[str], values: Mapping[str, Any], absent: Any) -> dict[str, Any]:
    return {name: values.get(name, absent) for name in types}


def _named(item: Mapping[str, Any], file_of: FileOf) -> dict[str, Any]:
    return {**item, "file": file_of(item["file"])}


def _note(file_of: FileOf, text: str, file: int | None = None, others: int = 0) -> str:
    name = None if file is None else file_of(file)
    if name is None:
        return text
    return f"{name} and {others:,} more: {text}" if others else f"{name}: {text}"


def _plain(value: Any) -> Any:
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if isinstance(value, list):
        return value.copy() if value and isinstance(value[0], int) else [_plain(item) for item in value]
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    if dataclasses.is_dataclass(value):
        return {name: _plain(item) for name, item in vars(value).items() if not name.startswith("_")}
    return value
