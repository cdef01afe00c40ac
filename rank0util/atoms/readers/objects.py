"""Structures in memory: `Frames`, `ase.Atoms`, and the items of torch and PyG datasets.

Neither ASE nor torch is imported.
"""

from collections.abc import Iterable, Iterator, Mapping
from functools import lru_cache
from itertools import groupby
from typing import Any

import numpy as np

from rank0util.atoms.frames import Frames, take_frames
from rank0util.atoms.readers.chunks import CHUNK_ATOMS, Block
from rank0util.atoms.readers.fields import atomic_numbers, find_fields, has_positions, role_of
from rank0util.atoms.readers.keys import is_tensor_key, looks_like, weight_keys
from rank0util.atoms.readers.options import ReadOptions
from rank0util.atoms.readers.structures import Structure, StructureReader, from_atoms
from rank0util.atoms.readers.units import is_unit_key
from rank0util.base.errors import DatasetError

_LAST_RESORT = {"energy": ("total_energy", "energies", "y"), "forces": ("neg_dy", "atomic_forces")}


def items_of(data: Any) -> Iterator[Any]:
    """The structures of a dataset, or `data` itself if it is one structure."""
    if _kind(data) != "item":
        return iter([data])
    if callable(getattr(data, "keys", None)) and has_positions(tuple(map(str, data.keys()))):
        return iter([data])
    if isinstance(data, Iterable):
        return iter(data)
    if hasattr(data, "__getitem__"):  # A torch dataset need not raise IndexError at its end.
        return (data[place] for place in range(len(data))) if hasattr(data, "__len__") else iter(data)
    return iter([data])


def object_blocks(objects: Iterable[Any], options: ReadOptions) -> Iterator[Block]:
    readers = {
        "atoms": StructureReader("data", options),
        "item": StructureReader("data", options, last_resort=_LAST_RESORT),
    }
    frame = 0

    def structures(items: Iterable[tuple[int, Any]]) -> Iterator[tuple[int, Structure]]:
        nonlocal frame
        for place, item in items:
            try:
                structure = from_atoms(item) if _kind(item) == "atoms" else _from_item(item, options)
            except (ValueError, TypeError) as error:
                raise DatasetError(
                    f"item {place} of the data is a {type(item).__name__} that is no structure: {error}"
                ) from None
            yield frame, structure
            frame += 1

    for kind, items in groupby(enumerate(objects), lambda pair: _kind(pair[1])):
        if kind == "frames":
            for _, frames in items:
                yield from _frames_blocks(frames, frame)
                frame += len(frames)
        else:
            yield from readers[kind].blocks(structures(items))


def _kind(item: object) -> str:
    if isinstance(item, Frames):
        return "frames"
    return "atoms" if hasattr(item, "get_positions") and hasattr(item, "arrays") else "item"


def _from_item(item: Any, options: ReadOptions) -> Structure:
    if not isinstance(item, Mapping) and hasattr(item, "to_dict"):
        item = item.to_dict()
    is_mapping = isinstance(item, Mapping)
    keys = tuple(
        key for key in (item if is_mapping else dir(item)) if isinstance(key, str) and key[:2] != "__"
    )
    values = {}
    for key in keys:
        if _matters(key) or key in (options.energy_key, options.forces_key):
            value = item[key] if is_mapping else getattr(item, key)
            if value is not None and not callable(value):
                values[key] = _without_torch(value)
    fields = find_fields(tuple(key for key in keys if key in values or not _matters(key)))
    if np.any(values.get("batch", 0)) or np.size(values.get("ptr", 0)) > 2:
        raise ValueError("it is a batch of several. Pass the dataset, and not its loader")
    if np.size(values.get("y", 0)) != 1 and "y" not in (options.energy_key, options.forces_key):
        del values["y"]
    cell = values[fields.cell] if fields.cell else np.zeros((3, 3))
    pbc = np.ravel(values[fields.pbc]) if fields.pbc else np.any(cell)
    numbers = atomic_numbers(fields.numbers, np.asarray(values[fields.numbers]))
    fixed = (
        [{"name": "FixAtoms", "kwargs": {"a": np.flatnonzero(values["fixed"])}}] if "fixed" in values else []
    )
    return Structure(numbers, values[fields.positions], cell, pbc, [values], fixed)


@lru_cache(maxsize=1024)
def _matters(key: str) -> bool:
    is_label = (
        looks_like("energy", key) or looks_like("forces", key) or is_tensor_key(key) or is_unit_key(key)
    )
    others = ("y", "batch", "ptr", "fixed", "config_type")
    return is_label or role_of(key) is not None or key in others or bool(weight_keys([key]))


def _without_torch(value: Any) -> Any:
    if not hasattr(value, "detach"):
        return value
    tensor = value.detach().cpu()
    return (tensor.double() if tensor.is_floating_point() else tensor).numpy()


def _frames_blocks(frames: Frames, first: int) -> Iterator[Block]:
    weights = frames.offsets + np.arange(len(frames) + 1)
    start = 0
    while start < len(frames):
        stop = max(start + 1, int(np.searchsorted(weights, weights[start] + CHUNK_ATOMS, "right")) - 1)
        part = take_frames(frames, np.arange(start, stop))
        yield Block(
            range(first + start, first + stop),
            np.diff(part.offsets).tolist(),
            part.positions,
            part.types,
            part.type_names,
            part.cells,
            part.pbc,
            part.energies,
            part.forces,
            part.has_energy,
            part.has_forces,
            part.fixed,
            part.isolated,
            part.stress,
            part.virial,
            part.has_stress,
            part.has_virial,
            declares_types=True,
        )
        start = stop
