"""The files that hold an open HDF5 object's data."""

import os
import re
import sys
from collections.abc import Iterator
from typing import Any


def files_behind(item: Any) -> list[str]:
    """Its own file, and the paths or glob patterns where its virtual or external parts are looked for."""
    h5py = sys.modules["h5py"]
    own = os.fsdecode(h5py.h5f.get_name(item.id))
    if not os.path.isfile(own):  # It is in memory, or is read through a Python file.
        return []
    paths = [own]
    if isinstance(item, h5py.Dataset):
        paths += [os.fsdecode(name) for name, _, _ in item.external or ()]
        if item.is_virtual:
            _add_sources(item, own, paths, set())
    return paths


def missing_sources(dataset: Any) -> list[str]:
    """The files of a virtual dataset that HDF5 will not find. It reads their parts as the fill value."""
    own = dataset.file.filename
    return [
        name
        for name, _, places in _sources(dataset, own)
        if "%b" not in name and not any(map(os.path.exists, places))
    ]


def _sources(dataset: Any, own: str) -> Iterator[tuple[str, str, list[str]]]:
    """Each source's file as it is stored, its dataset, and the paths at which that file is looked for."""
    folder, layout = os.path.dirname(own), dataset.id.get_create_plist()
    prefixes = os.environ.get("HDF5_VDS_PREFIX", "").replace("${ORIGIN}", folder or ".").split(os.pathsep)
    for index in range(layout.get_virtual_count()):
        name, inner = layout.get_virtual_filename(index), layout.get_virtual_dsetname(index)
        yield name, inner, [own] if name == "." else _candidates(name, [*filter(None, prefixes), folder, ""])


def _add_sources(dataset: Any, own: str, paths: list[str], seen: set[tuple[str, str]]) -> None:
    h5py = sys.modules["h5py"]
    for _, inner, places in _sources(dataset, own):
        for path in places:
            if (path, inner) in seen:
                continue
            seen.add((path, inner))
            paths.append(path)
            if os.path.isfile(path) and h5py.is_hdf5(path):
                with h5py.File(path) as file:
                    source = file.get(inner)
                    if getattr(source, "is_virtual", False):
                        _add_sources(source, source.file.filename, paths, seen)
                    if source is not None:
                        paths.append(source.file.filename)


def _candidates(name: str, folders: list[str]) -> list[str]:
    """HDF5 tries an absolute name, and then its last part in each folder. `%b` stands for a number."""
    name = re.sub("%[b%]", lambda match: "*" if match[0] == "%b" else "%", name)
    relative = os.path.basename(name) if os.path.isabs(name) else name
    places = [name] * os.path.isabs(name) + [os.path.join(folder, relative) for folder in folders]
    found = next((index for index, place in enumerate(places) if os.path.exists(place)), len(places))
    return places[: found + 1]
