"""From the user's paths to sources, by listing folders. Only a file whose name says too little is opened.

A file that holds structures is read, or is an error unless the user excludes it. Nothing is listed twice.
"""

import glob
import os
import shlex
import stat
from collections.abc import Sequence
from dataclasses import replace
from fnmatch import fnmatch
from functools import lru_cache
from operator import attrgetter
from typing import NamedTuple

from rank0util.atoms.readers import names
from rank0util.atoms.readers.contents import is_packed_copy, kind_of, unread_data
from rank0util.atoms.readers.deepmd import may_be_read
from rank0util.atoms.readers.formats import dataset_format
from rank0util.atoms.readers.options import ReadOptions
from rank0util.atoms.readers.sources import Source
from rank0util.base.errors import DatasetError
from rank0util.base.log import logger
from rank0util.base.text import printable

_Listing = dict[str, os.DirEntry[str]]
_BY_NAME = attrgetter("name")
_SYSTEM_PARTS = frozenset({"type.raw", "type_map.raw", "nopbc"})


def find_sources(paths: Sequence[str | os.PathLike[str]], options: ReadOptions | None = None) -> list[Source]:
    """The sources under `paths`, in the order given and by name within a folder."""
    if len(paths) == 0:
        raise DatasetError("no dataset path was given")
    options = options or ReadOptions()
    finder = _Finder(options.exclude)
    for argument, path in enumerate(paths):
        try:
            finder.add_path(argument, os.fsdecode(path))
        except OSError as error:
            raise DatasetError(f"{error.filename or path} cannot be read: {error.strerror}") from None
    finder.warn()
    return (
        [replace(each, unfinished=True) for each in finder.sources] if options.unfinished else finder.sources
    )


class _Place(NamedTuple):
    argument: int
    relative: str
    path: str
    real: str
    """With links resolved: what tells that two paths are one."""

    def child(self, entry: os.DirEntry[str]) -> "_Place":
        real = os.path.realpath(entry.path) if entry.is_symlink() else f"{self.real}/{entry.name}"
        relative = f"{self.relative}/{entry.name}" if self.relative else entry.name
        return _Place(self.argument, relative, entry.path, real)


class _Finder:
    def __init__(self, exclude: Sequence[str]) -> None:
        self._exclude = exclude
        self.sources: list[Source] = []
        self._seen: set[str] = set()
        self._groups: dict[str, list[str]] = {}
        self._structures: dict[str, list[_Place]] = {}
        """Tables and a simulation's own files, by kind."""
        self._left_out: dict[str, list[str]] = {}
        self._repeats = 0

    def add_path(self, argument: int, given: str) -> None:
        path, group = _split_group(given)
        place = _Place(argument, "", path, os.path.realpath(path))
        before = len(self.sources), self._repeats
        mode = os.stat(path).st_mode
        if stat.S_ISDIR(mode):
            self._add_tree(place)
            self._settle_structures(given, found_other=(len(self.sources), self._repeats) != before)
        elif not stat.S_ISREG(mode):
            raise _not_regular(path)
        elif group is not None:
            self._add_hdf5(place, group, given)
        else:
            self._add_file(place)
        if (len(self.sources), self._repeats) == before:
            self.warn()
            raise DatasetError(
                f"{given} holds no dataset: no DeePMD system (a folder with type.raw), "
                "and no xyz, HDF5, LMDB, npz, Parquet, JSON or ASE file"
            )

    def warn(self) -> None:
        for reason, paths in self._left_out.items():
            more = f" and {len(paths) - 3:,} more" if len(paths) > 3 else ""
            logger.warning("left out %s%s: %s", printable(", ".join(paths[:3])), more, reason)

    def _leave_out(self, path: str, reason: str) -> None:
        self._left_out.setdefault(reason, []).append(path)

    def _repeat(self, path: str) -> None:
        self._repeats += 1
        self._leave_out(path, "already among the paths, and read once")

    def _is_new(self, place: _Place) -> bool:
        if place.real in self._seen:
            self._repeat(place.path)
            return False
        self._seen.add(place.real)
        return True

    def _add_tree(self, root: _Place) -> None:
        pending = [(root, True)]
        while pending:
            place, is_folder = pending.pop()
            if not is_folder:
                self._add_file(place)
            elif self._is_new(place):
                pending += reversed(self._add_folder(place))

    def _add_folder(self, place: _Place) -> list[tuple[_Place, bool]]:
        """Add the folder if it is a system. Return the files and folders in it that are still to be seen."""
        entries = _list(place.path)
        if self._exclude:
            entries = {
                name: entry for name, entry in entries.items() if not self._is_excluded(place.child(entry))
            }
        sets = [entry for name, entry in entries.items() if name.startswith("set.") and entry.is_dir()]
        if "type.raw" not in entries:
            sets = [entry for entry in sets if os.path.lexists(f"{entry.path}/coord.npy")]
        is_system = bool(sets) or "coord.raw" in entries
        if is_system:
            self.sources.append(_system(place, entries, sets))
        elif "coord.npy" in entries and not place.relative:
            raise DatasetError(f"{place.path} is one set of a DeePMD system; give the folder above it")
        elif "type.raw" in entries and not any(entry.is_dir() for entry in entries.values()):
            raise _undecided(place.path, "has a type.raw, but neither set.* nor coord.raw. Copy it whole")
        children = []
        for name, entry in entries.items():
            if name in _SYSTEM_PARTS or name.endswith(".raw") or entry in sets:
                continue
            if entry.is_dir():
                children.append((place.child(entry), True))
            elif self._is_wanted(place, entry, entries, is_system):
                children.append((place.child(entry), False))
        return children

    def _is_excluded(self, place: _Place) -> bool:
        spellings = os.path.basename(place.path), place.relative, place.path
        return any(fnmatch(each, pattern.rstrip("/")) for pattern in self._exclude for each in spellings)

    def _is_wanted(self, folder: _Place, entry: os.DirEntry[str], entries: _Listing, in_system: bool) -> bool:
        name, plain = entry.name, names.without_compression(entry.name)
        if names.is_sidecar(name) or names.is_cp2k_vectors(name) or names.is_cp2k_cell(name, entries):
            return False
        if names.original_of(name) in entries:
            self._leave_out(entry.path, "a backup of the file beside it")
            return False
        kind = None if names.opaque_kind(name) or names.original_of(name) else kind_of(entry)
        is_dataset = not names.table_suffix(name) and dataset_format(name)
        if not (kind or is_dataset):
            if fault := unread_data(entry):
                raise _undecided(entry.path, fault)
            if entry.is_symlink() and not os.path.exists(entry.path) and names.may_be_a_data_folder(name):
                raise _undecided(entry.path, "is a link to nothing, and may be a folder of data. Mend it")
            return False
        if plain != name and plain in entries:
            if not is_packed_copy(_regular(entry), _regular(entries[plain])):
                raise _undecided(entry.path, f"is no copy of the {plain} beside it. Name both")
            return False
        if not is_dataset:
            _regular(entry)
            self._structures.setdefault(str(kind), []).append(folder.child(entry))
        elif in_system:
            raise _undecided(entry.path, "lies inside a DeePMD system, and may repeat its frames. Name it")
        return bool(is_dataset and _regular(entry))

    def _settle_structures(self, given: str, found_other: bool) -> None:
        """One run leaves a structure in several files, and a dataset is made from those. So read one kind."""
        kinds, self._structures = self._structures, {}
        if kinds and found_other:
            first = next(iter(kinds.values()))[0]
            raise _undecided(
                first.path, "lies beside a dataset, and may repeat its frames. Name the files to read"
            )
        if len(kinds) > 1:
            raise DatasetError(
                f"{given} holds {', '.join(sorted(kinds))} files, which may repeat the same structures. "
                "Name the files to read, or leave the others out with --exclude"
            )
        for places in kinds.values():
            for place in places:
                self._add_file(place)

    def _add_file(self, place: _Place) -> None:
        name = os.path.basename(place.path)
        if name in ("type.raw", "type_map.raw") or name.endswith((".npy", "coord.raw")):
            raise DatasetError(f"{place.path} is not a dataset by itself; give the folder that has type.raw")
        if names.is_cp2k_vectors(name):
            raise DatasetError(f"{place.path} is named as CP2K's forces or velocities; give the -pos- file")
        form = dataset_format(name) or "other"
        if form == "hdf5":
            self._add_hdf5(place, "/", place.path)
        elif self._is_new(place):
            self.sources.append(_single_file(place, form))

    def _add_hdf5(self, place: _Place, group: str, name: str) -> None:
        prefix = group.rstrip("/") + "/"
        others = self._groups.setdefault(place.real, [])
        if any(prefix.startswith(other) for other in others):
            self._repeat(name)
        elif inner := [other for other in others if other.startswith(prefix)]:
            raise DatasetError(f"{name} includes the group {inner[0]}, which is given too. Give one of them")
        else:
            others.append(prefix)
            self.sources.append(
                Source(place.argument, place.relative, name, (place.path,), f"hdf5:{group}", True)
            )


def _undecided(path: str, fault: str) -> DatasetError:
    pattern = shlex.quote(glob.escape(os.path.basename(path)))
    return DatasetError(f"{path} {fault}, or leave it out with --exclude {pattern} (exclude= in Python)")


def _split_group(given: str) -> tuple[str, str | None]:
    """`file.hdf5#/group` as its two parts, unless something has that very name."""
    if "\0" in given:
        raise DatasetError(f"{given!r} is not a path")
    if os.path.exists(given):
        return given, None
    for place, character in enumerate(given):
        if character == "#" and os.path.isfile(given[:place]):
            return given[:place], "/" + "/".join(filter(None, given[place + 1 :].split("/")))
    if os.path.islink(given):
        raise DatasetError(f"{given} is a link to {os.readlink(given)}, which does not exist")
    try:
        os.stat(given)
    except (FileNotFoundError, NotADirectoryError):
        raise DatasetError(f"{given or repr(given)} does not exist") from None
    return given, None


def _list(path: str) -> _Listing:
    with os.scandir(path) as entries:
        return {entry.name: entry for entry in sorted(entries, key=_BY_NAME) if entry.name[0] != "."}


def _single_file(place: _Place, form: str) -> Source:
    files, detail = [place.path], ""
    if form == "ase-db":
        _check_settled(place)
    if form in ("other", "xyz"):
        folder, name = os.path.split(place.path)
        files += filter(os.path.isfile, (os.path.join(folder, other) for other in names.companions(name)))
        if form == "other" or len(files) > 1:  # Here the names decide what is read.
            detail = "\n".join(map(os.path.basename, files))
    unnamed = form in ("lmdb", "other")
    return Source(place.argument, place.relative, place.path, tuple(files), f"{form}:{detail}", unnamed)


def _system(place: _Place, entries: _Listing, sets: list[os.DirEntry[str]]) -> Source:
    """The layout lists the files' names, a line each and in the order of `files`, and then `nopbc`."""
    if "type.raw" not in entries:
        raise DatasetError(f"{place.path} looks like a DeePMD system, but has no type.raw")
    roles = ["type.raw", "type_map.raw"] if "type_map.raw" in entries else ["type.raw"]
    files = [_regular(entries[name]) for name in roles]
    for folder in sets:
        listing = _list(folder.path)
        if "coord.npy" not in listing:
            raise DatasetError(f"{folder.path} has no coord.npy")
        for name, entry in listing.items():
            if _is_array(name, ".npy"):
                roles.append(f"{folder.name}/{name}")
                files.append(_regular(entry))
    if not sets:  # Raw files beside sets are what the sets were made from.
        raw = [name for name in entries if _is_array(name, ".raw")]
        roles += raw
        files += [_regular(entries[name]) for name in raw]
    if "nopbc" in entries:
        roles.append("nopbc")
    layout = ("deepmd-npy:" if sets else "deepmd-raw:") + "\n".join(roles)
    if layout.count("\n") >= len(roles):
        raise DatasetError(f"{place.path} has a set or an array with a line break in its name")
    unnamed = "type_map.raw" not in entries
    return Source(place.argument, place.relative, place.path, tuple(files), layout, unnamed)


@lru_cache(maxsize=256)
def _is_array(name: str, suffix: str) -> bool:
    return name.endswith(suffix) and may_be_read(name.removesuffix(suffix))


def _regular(entry: os.DirEntry[str]) -> str:
    if not entry.is_file():
        raise _not_regular(entry.path)
    return entry.path


def _not_regular(path: str) -> DatasetError:
    if not os.path.exists(path):
        return DatasetError(f"{path} is a link to a file that does not exist")
    return DatasetError(f"{path} is not a regular file. Pipes and devices are not read; save it as a file")


def _check_settled(place: _Place) -> None:
    """SQLite keeps part of a database in a second file while it writes, and merging them is a write."""
    for suffix in ("-wal", "-journal"):
        if os.path.isfile(place.real + suffix) and os.path.getsize(place.real + suffix):
            raise DatasetError(
                f"{place.path} has unfinished changes in {os.path.basename(place.real)}{suffix}. Wait for "
                "the program that writes it, or open the database once with ASE"
            )
