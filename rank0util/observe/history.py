"""The work's own files: what it wrote, made, moved and removed, and what it had seen of each before that."""

import contextlib
import functools
import os
from dataclasses import dataclass, field

from rank0util.observe.journal import Event
from rank0util.observe.system import is_system

CHANGES = "WPMXVH"
_HDF5 = b"\x89HDF"


@dataclass
class Touched:
    path: str
    """As the work spelled it."""
    first: Event
    """Its first change."""
    before: list[Event] = field(default_factory=list)
    """The looks at it until then."""
    only_appended: bool = True
    was_read: bool = False

    def reads_before(self) -> list[Event]:
        reads = [event for event in self.before if event.kind in "RU"]
        # To create a file, HDF5 first opens it for updating, only to see whether it has it open already.
        if reads and reads[-1].kind == "U" and self.first.kind == "W":
            with contextlib.suppress(OSError), open(self.path, "rb") as file:
                return reads[:-1] if file.read(len(_HDF5)) == _HDF5 else reads
        return reads


class History:
    """Paths are known by their place: one name for all spellings, with a link at the end left as it is."""

    def __init__(self, cwd: str, events: list[Event]) -> None:
        self._cwd = cwd
        self.touched: dict[str, Touched] = {}
        self.moved: list[str] = []
        """What was there before the work, and was renamed by it."""
        self.links: dict[str, str] = {}
        """The targets of the work's own links, which may be gone by now."""
        self.folder = functools.cache(self._resolve)
        changes = [event for event in events if event.kind in CHANGES]
        for event in changes:
            if event.kind == "H":
                place = self.place(event.text)
                self.links[place] = os.path.join(os.path.dirname(place), event.second)
                self.folder.cache_clear()
        for event in changes:
            self._change(event)
        self.names = {os.path.basename(place) for place in self.touched}

    def absolute(self, path: str) -> str:
        return os.path.join(self._cwd, path)

    def place(self, path: str) -> str:
        folder, name = os.path.split(path.rstrip("/") or "/")
        return self.folder(path) if name in ("", ".", "..") else os.path.join(self.folder(folder), name)

    def claims(self, event: Event) -> bool:
        """Whether this is a look at one of the work's own paths. If so, it is noted there."""
        name = os.path.basename(event.text.rstrip("/"))
        if name not in self.names or (touched := self.touched.get(self.place(event.text))) is None:
            return False
        touched.was_read |= event.kind in "RU"
        if event.position < touched.first.position:
            touched.before.append(event)
        return True

    def _resolve(self, folder: str) -> str:
        path = self.absolute(folder)
        for link, target in self.links.items():
            if f"{path}/".startswith(f"{link}/"):
                path = target + path.removeprefix(link)
        return os.path.realpath(path)

    def _change(self, event: Event) -> None:
        if is_system(place := self.place(event.text)) or self.absolute(event.text).startswith(
            ("/dev/fd", "/proc")
        ):
            return
        touched = self.touched.setdefault(place, Touched(event.text, event))
        touched.only_appended &= event.kind == "P"
        if event.kind != "V":
            return
        source = self.place(event.second)
        if source not in self.touched or self.touched[source].only_appended:
            self.moved += [event.second] * (not is_system(source))
        elif self.touched[source].first.kind in "MV":  # It may be a folder, whose contents move with it.
            for inner in [inner for inner in self.touched if inner.startswith(f"{source}/")]:
                rest = inner.removeprefix(source)
                self.touched.setdefault(place + rest, Touched(event.text + rest, event)).only_appended = False
