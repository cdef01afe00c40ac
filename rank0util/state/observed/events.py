"""Where the events of the work go: to its observer, or from another process to that observer's journal.

An event is a kind, a name and a state. For most kinds the name is a path, as the work spelled it.

| Kind | The work | State |
| --- | --- | --- |
| read, found | opened the file, or only asked about it | its signature |
| updated, imported | opened it to read and write, or ran it as a module | |
| path, link, unreadable | looked for something that is no regular file, or was refused | see `probes` |
| listed | listed the folder | the names, and the patterns that it wanted |
| written, appended, made | replaced the file, added to it, or made the folder | |
| variable, set | read or set an environment variable | a digest |
| program, declared, problem | started a program, called `depends_on`, or met a fault | |
| stream, failed | opened a pipe or a device, or got an error that says nothing about the file | |
| cwd, loader | asked for the working directory, or had a DataLoader draw a seed | |
"""

import contextlib
import os
import pickle
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from types import FrameType
from typing import Any

from rank0util.base.context import after_fork
from rank0util.state.memo import Signature
from rank0util.state.origins import is_installed

_NOT_PATHS = ("variable", "set", "program", "declared", "problem", "cwd", "loader")
# What these look at, on the work's behalf, is no input of the work.
_MACHINERY = (
    *("importlib._bootstrap", "importlib.metadata", "importlib_metadata", "pkgutil", "pkg_resources"),
    *("linecache", "inspect", "tempfile", "platform", "uuid", "ctypes.util", "filelock", "numba"),
    *("torch._inductor", "joblib.externals.loky.backend.context", "rank0util"),
)
_OUR_READERS = tuple(
    f"rank0util.{name}"
    for name in ("atoms", "arrays", "batching", "call.entries", "state.files", "state.observed.record")
)


class Listener:
    def __init__(self, home: str, on_end: Callable[[], None]) -> None:
        self.on_end = on_end
        self.home = home
        """The package of the decorated function, which counts as the user's even if it is installed."""
        self.folder = ""
        """Where `os.chdir` has led since the start."""

    def end(self) -> None:
        with contextlib.suppress(ValueError):  # Another thread was first.
            listeners.remove(self)
            self.on_end()

    def add(self, kind: str, name: str, state: Any) -> None:
        raise NotImplementedError

    def add_read(self, path: str, signature: Signature, /) -> None:
        """The commonest event, which work may have millions of."""
        self.add("read", os.path.join(self.folder, path), signature)

    def change_folder(self, path: str) -> None:
        self.folder = os.path.join(self.folder, path)
        vars(self).pop("add_read", None)

    def journal(self) -> str | None:
        """The file to which other processes append."""
        raise NotImplementedError


class Observer(Listener):
    """The first state of everything that one piece of work has looked at."""

    def __init__(self, home: str, on_end: Callable[[], None]) -> None:
        super().__init__(home, on_end)
        self.started = time.time_ns()
        self.cwd = working_directory()
        self.read: dict[str, Signature] = {}
        vars(self)["add_read"] = self.read.setdefault  # The same, for as long as the folder is.
        self.events: dict[tuple[str, str], Any] = {}
        self.listings: list[tuple[str, list[str], tuple[str, ...]]] = []
        self.loader_seeds = 0
        self._journal: str | None = None

    def add(self, kind: str, name: str, state: Any) -> None:
        if kind == "read":
            self.read.setdefault(name, state)
        elif kind == "listed":
            self.listings.append((name, state[0], state[1]))
        elif kind == "loader":
            self.loader_seeds += 1
        elif kind == "written":
            self.events.setdefault((kind, name), name in self.read)
        elif kind != "variable" or ("set", name) not in self.events:
            self.events.setdefault((kind, name), state)

    def names(self, *kinds: str) -> list[str]:
        return [name for kind, name in list(self.events) if kind in kinds]

    def journal(self) -> str | None:
        if self._journal is None:
            try:
                with paused():
                    descriptor, self._journal = tempfile.mkstemp(prefix="rank0util-reads-")
                os.close(descriptor)
            except OSError as error:
                self.add("problem", f"its workers cannot report what they read ({error})", None)
        return self._journal

    def collect(self) -> None:
        """Take in what other processes have reported. They stop once the journal is gone."""
        if self._journal is None:
            return
        with paused():
            try:
                with open(self._journal, "rb") as file:
                    while file.peek(1):
                        self.add(*pickle.load(file))
                os.unlink(self._journal)
            except (OSError, EOFError, pickle.UnpicklingError) as error:
                self.add("problem", f"its workers' report of what they read is lost ({error})", None)


class Journal(Listener):
    """Stands for an observer in another process. Nothing is buffered, since pools kill their workers."""

    def __init__(self, path: str, home: str, on_end: Callable[[], None]) -> None:
        super().__init__(home, on_end)
        self.path = path
        self._sent: set[tuple[str, str]] = set()

    def add(self, kind: str, name: str, state: Any) -> None:
        if (kind, name) in self._sent and kind != "listed":
            return
        self._sent.add((kind, name))
        with paused():
            try:
                with open(self.path, "ab", buffering=0, opener=_open_existing) as file:
                    file.write(pickle.dumps((kind, name, state)))
            except OSError:  # Either the work is over, or its observer must learn that reads are missing.
                with contextlib.suppress(OSError):
                    os.unlink(self.path)
                self.end()

    def journal(self) -> str:
        return self.path


class _ThreadState(threading.local):
    paused = False
    patterns: tuple[str, ...] = ()
    """The parts of the glob pattern that is being matched."""


listeners: list[Listener] = []
this_thread = _ThreadState()


def emit(kind: str, name: str, state: Any = None) -> None:
    if this_thread.paused:
        return
    for listener in listeners[:]:
        moved = listener.folder and kind not in _NOT_PATHS
        listener.add(kind, os.path.join(listener.folder, name) if moved else name, state)


@contextlib.contextmanager
def paused() -> Iterator[None]:
    """Report nothing from this thread."""
    before, this_thread.paused = this_thread.paused, True
    try:
        yield
    finally:
        this_thread.paused = before


def journals() -> dict[str, str]:
    """What `reporting_to` needs in another process on this node. Empty unless work is being observed."""
    return {path: listener.home for listener in listeners[:] if (path := listener.journal())}


def working_directory() -> str:
    with paused(), contextlib.suppress(OSError):
        return os.getcwd()
    return ""


def caller() -> str | None:
    """The nearest module on the stack that is no library's. None if what happens is no part of the work."""
    if this_thread.paused or not listeners:
        return None
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        name = str(frame.f_globals.get("__name__"))
        if name.startswith(_OUR_READERS):
            return name
        if not name.startswith("rank0util.state.observed"):
            if name.startswith(_MACHINERY) and (
                name.startswith("rank0util.") or _is_library(frame.f_globals)
            ):
                return None
            if is_users(frame):
                return name
        frame = frame.f_back
    return ""


def is_users(frame: FrameType) -> bool:
    package = str(frame.f_globals.get("__name__")).partition(".")[0]
    if package == "rank0util":
        return False
    return not _is_library(frame.f_globals) or any(listener.home == package for listener in listeners)


def _is_library(namespace: Mapping[str, Any]) -> bool:
    file = namespace.get("__file__")
    return is_installed(file) if type(file) is str else namespace.get("__name__") in sys.stdlib_module_names


def _open_existing(path: str, flags: int) -> int:
    return os.open(path, flags & ~os.O_CREAT)


def _become_a_reporter() -> None:
    inherited = listeners[:]
    listeners.clear()
    for listener in inherited:
        if path := listener.journal():
            listeners.append(Journal(path, listener.home, listener.on_end))
            listeners[-1].folder = listener.folder


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=journals)
after_fork(_become_a_reporter)
