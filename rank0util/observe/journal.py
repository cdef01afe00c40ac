"""The journal of one piece of work, and the C library that fills it from every thread and process.

An event is a kind, a number and a text, most often a path as the work spelled it. Some have a second text.

| Kind | The work | Number; second text |
| --- | --- | --- |
| R, S, U | opened the file to read, asked about it, or opened it to update | its stamp |
| I | did so with a file whose times are whole seconds, as in an image | its device |
| Y | opened it to update for the first time | its digest, if it is HDF5 |
| D, K | found a folder, or a link | the link's target |
| O, Q | opened or entered a folder, or resolved a name | its place |
| A, a | found nothing there, or nothing to read | |
| F, E, Z | was refused, met another error, or opened a pipe or a device | errno |
| L, G | listed the folder, or did so for this glob pattern | the listing's id; names |
| T | had libc walk the tree, or match the pattern | 1 for a pattern |
| W, P, M, X | wrote the file anew, appended to it, made the folder, or removed it | 1 if it is new |
| V, H | renamed something to this, or made this symbolic link | the old name, or the target |
| B, b, h, w | tried to start a program, failed to, heard from it, or gave it this word | the start's id |
| n, l, c | connected, listened, or asked for its working directory | the port |
| v, s, d, r | read what a row describes, set a variable, called `depends_on`, or drew in a worker | |
| ! | did something that cannot be observed | |
"""

import contextlib
import ctypes
import functools
import os
import struct
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from rank0util.base import context
from rank0util.base.files import memory_file

LIBRARY = Path(__file__).with_name("libobserver.so")
_HEADER = struct.Struct("<QQqII4096s")  # As in native/journal.c.
_CLOSED_AT = 24
_CAPACITY = 64 << 30
"""The file is sparse: it takes the memory of its events."""
_open: list["Journal"] = []


class Event(NamedTuple):
    position: int
    kind: str
    number: int
    text: str
    second: str = ""


@functools.cache
def hooks() -> Any:
    """The C library, or None on a system for which it is not built."""
    if not LIBRARY.exists():
        return None
    path = str(LIBRARY)
    if " " in path or ":" in path:  # LD_PRELOAD cannot hold these.
        path = f"/proc/{os.getpid()}/fd/{os.open(path, os.O_RDONLY)}"
    try:
        library = ctypes.CDLL(path)
    except OSError:
        return None
    library.r0_hdf5_digest.restype = ctypes.c_uint64
    context.muters.append(library.r0_mute)
    return library


class Journal:
    """Without the hooks, it holds only what `note` is told in this process."""

    def __init__(self) -> None:
        self.started, self.cwd, self.address = time.time_ns(), _working_directory(), ""
        self.newest_ctime = 0
        self.blind: str | None = "this system has no observer of files (it needs Linux with glibc)"
        """Why some events may be missing."""
        self._pid, self._file, self._noted = os.getpid(), -1, list[str]()

    def __enter__(self) -> "Journal":
        _open.append(self)
        if (library := hooks()) is not None:
            try:
                self._create()
                if not library.r0_attach(self.address.encode(), 1):
                    raise OSError("/proc is not mounted, or too many calls run at once")
                library.r0_switch(1)
                library.r0_mute(0)  # An interrupt at the edge of `unobserved` leaves this thread muted.
                self.blind = None
            except OSError as error:
                self.blind = f"the observer of files could not start ({error})"
            except BaseException:
                self.__exit__()
                raise
        return self

    def __exit__(self, *_: object) -> None:
        _open.remove(self)
        file, self._file = self._file, -1
        if file >= 0 and os.getpid() == self._pid:  # A forked child may come through here on its way out.
            os.pwrite(file, b"\1", _CLOSED_AT)
            os.close(file)
            hooks().r0_detach()
            hooks().r0_switch(bool(_open or _held))

    def read(self) -> list[str]:
        """The events so far, each as its kind, 16 hex digits and its text. A second text follows a "+"."""
        if self._file < 0 or self.blind:
            return self._noted
        end, capacity, self.newest_ctime, _, overflowed, _ = _HEADER.unpack(
            os.pread(self._file, _HEADER.size, 0)
        )
        if overflowed:
            self.blind = "the journal of what it did overflowed"
        with open(self._file, "rb", closefd=False) as file:
            file.seek(_HEADER.size)
            return os.fsdecode(file.read(min(end, capacity) - _HEADER.size)).split("\0")

    def _create(self) -> None:
        import resource

        limit = resource.getrlimit(resource.RLIMIT_FSIZE)[0]
        capacity = max(min(_CAPACITY, limit), 1 << 16) if limit >= 0 else _CAPACITY
        self._file = memory_file("rank0util-journal")
        os.ftruncate(self._file, capacity)
        cwd = os.fsencode(os.path.join(self.cwd, ""))[:4095]
        os.pwrite(self._file, _HEADER.pack(_HEADER.size, capacity, 0, 0, 0, cwd), 0)
        self.address = f"/proc/{os.getpid()}/fd/{self._file}@{os.fstat(self._file).st_ino}"


_held: list[None] = []


@contextlib.contextmanager
def hooks_held() -> Iterator[None]:
    """Keep the hooks in place between journals, since switching them on takes milliseconds."""
    _held.append(None)
    try:
        yield
    finally:
        _held.pop()
        if context.muters and not _held:
            hooks().r0_switch(bool(_open))


def keep_hooks() -> None:
    """As `hooks_held`, for the life of a worker."""
    _held[:] = [None]


def note(kind: str, text: str = "") -> None:
    """Add an event to every open journal."""
    if context.muters:
        hooks().r0_note(ord(kind), os.fsencode(text), None)
    for journal in _open:
        if journal.blind:
            journal._noted.append(f"{kind}{0:016}{text}")


def addresses() -> list[str]:
    """Of the journals that this process reports to, the innermost last."""
    buffer = ctypes.create_string_buffer(8192)
    if context.muters:
        hooks().r0_list_journals(buffer)
    found = buffer.value.decode().split(":")[1:]
    own = [journal.address for journal in _open if journal.address in found or journal.blind]
    return [address for address in found if address not in own] + own


def attach(wanted: list[str]) -> None:
    """Report to the journals of another process on this machine, for as long as they are open."""
    if wanted and hooks() is not None:
        for address in wanted:
            hooks().r0_attach(address.encode(), 0)
        hooks().r0_switch(bool(_open))


def parse(events: list[str], position: int) -> Event:
    event, following = events[position], events[position + 1] if position + 1 < len(events) else ""
    return Event(
        position, event[0], int(event[1:17], 16), event[17:], following[1:] * following.startswith("+")
    )


def _working_directory() -> str:
    with context.unobserved(), contextlib.suppress(OSError):
        return os.getcwd()
    return ""
