"""Turning what the work does with a path or a variable into events."""

import contextlib
import glob
import os
import stat
from collections.abc import Iterable, Iterator
from typing import Any

import xxhash

from rank0util.ranks import JOB_VARIABLES
from rank0util.state.files import MISSING, is_absence, signature_of
from rank0util.state.observed.events import emit, paused, this_thread

DIRECTORY = "directory"
ALL_NAMES = "(any that is set or unset)"
"""In place of a variable's name: which variables there are."""
_LAUNCHERS = ("SLURM_", "TORCHELASTIC_", "OMPI_", "PMI_", "PMIX_", "PALS_", "MASTER_", "RANK0UTIL_")
_HOW_IT_RUNS = ("_VISIBLE_DEVICES", "_NUM_THREADS")
_CHOOSES_DATA = ("SLURM_ARRAY_TASK_", "SLURM_TMPDIR", "SLURM_SUBMIT_DIR")


def text_of(path: Any) -> str | None:
    """None for what is no local path: a descriptor, an open file, a URL."""
    if type(path) is not str:
        if not isinstance(path, str | bytes | os.PathLike):
            return None
        try:
            path = str(os.fsdecode(path))
        except Exception:  # fsspec's open files are path-like only if they are local.
            return None
    if "://" in path:
        return path.removeprefix("file://") if path.startswith("file://") else None
    return str(path)


def note_status(path: str, status: os.stat_result, kind: str) -> None:
    if stat.S_ISREG(status.st_mode):
        emit(kind, path, signature_of(status))
    elif stat.S_ISDIR(status.st_mode):
        emit("path", path, DIRECTORY)
    elif stat.S_ISLNK(status.st_mode):
        emit("link", path, link_target(path))
    elif kind == "read":
        emit("stream", path)


def note_failure(path: str, error: OSError) -> None:
    if is_absence(error):
        emit("path", path, MISSING)
    elif isinstance(error, PermissionError):
        emit("unreadable", path)
    elif not isinstance(error, IsADirectoryError):
        emit("failed", path, error.strerror)


def note_file(path: str) -> bool:
    """Note that the path is about to be read. Whether it is a directory."""
    try:
        with paused():
            status = os.stat(path)
    except OSError as error:
        note_failure(path, error)
        return False
    except ValueError:
        return False
    note_status(path, status, "read")
    return stat.S_ISDIR(status.st_mode)


def note_listing(folder: str) -> list[str]:
    try:
        with paused():
            names = os.listdir(folder)
    except NotADirectoryError:
        note_file(folder)
        return []
    except OSError as error:
        note_failure(folder, error)
        return []
    emit("listed", folder, (names, this_thread.patterns))
    return names


def note_tree(path: str) -> None:
    """A file, or a directory and all that is below it."""
    pending, seen = [path], set()
    while pending:
        if note_file(path := pending.pop()):
            with paused():
                place = os.path.realpath(path)
            if place not in seen and os.path.dirname(place) != place:
                seen.add(place)
                pending += [os.path.join(path, name) for name in note_listing(path) if name != "__pycache__"]


def note_sources(sources: Any) -> None:
    """What a table reader takes: a file, a directory, a glob pattern, or a list of those."""
    for source in sources if isinstance(sources, list | tuple) else [sources]:
        if (text := text_of(source)) is not None:
            path = os.path.expanduser(text)
            note_tree(path)
            for match in glob.iglob(path, recursive=True) if glob.escape(path) != path else ():
                note_tree(match)


def matching(pattern: str, matches: Iterable[Any]) -> Iterator[Any]:
    """The `matches` of a glob. In the folders that it lists, only the names that it could match count."""
    patterns, iterator = tuple(pattern.replace(os.sep, "/").split("/")), iter(matches)
    while True:
        before, this_thread.patterns = this_thread.patterns, patterns
        try:
            match = next(iterator)
        except StopIteration:
            return
        finally:
            this_thread.patterns = before
        yield match


def note_variable(name: str) -> str | None:
    """Returns the digest of its value. An entry never holds the value, which may be a secret."""
    with paused():
        value = os.environ.get(name)
        if name == ALL_NAMES:
            value = "=".join(sorted(other for other in os.environ if not is_the_launchers(other)))
    digest = None if value is None else xxhash.xxh3_128_hexdigest(os.fsencode(value))
    emit("variable", name, digest)
    return digest


def is_the_launchers(name: str) -> bool:
    if name.startswith(_CHOOSES_DATA):
        return False
    return name in JOB_VARIABLES or name.startswith(_LAUNCHERS) or name.endswith(_HOW_IT_RUNS)


def link_target(path: str) -> str | None:
    with contextlib.suppress(OSError):
        return os.readlink(path)
    return None
