"""From a journal to a record: sorting the events into inputs, outputs, noise and doubts."""

import collections
import contextlib
import functools
import itertools
import json
import os
import stat
import sys
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path

from rank0util.base.origins import library_version
from rank0util.cache import Memo
from rank0util.observe import job, unseen
from rank0util.observe.history import History, Touched
from rank0util.observe.journal import Event, Journal, hooks, parse
from rank0util.observe.record import DIRECTORY, ON_DISK, Present, Record, Row, names_digest, tree_digest
from rank0util.observe.system import LOCK_FILES, is_system
from rank0util.state import Scope
from rank0util.state.files import (
    INODE_WEIGHT,
    MISSING,
    Signature,
    digest_file,
    outwait_timestamps,
    signature_of,
    stamp_of,
)
from rank0util.state.images import Images

_DIGESTED_FILES = 1000
_DIGESTED_BYTES = 256 << 20
_DOUBTFUL_ENDINGS = (".py", ".r0", ".r0tmp", ".lease", ".r0items", ".r0build", "pyvenv.cfg", *LOCK_FILES)
_PIPES = ("/dev/stdin", "/dev/fd/", "/proc/self/fd/")
_STATES = {"D": DIRECTORY, "A": MISSING, "a": MISSING}


class Recorder:
    """`record` is complete once `finish` is called.

    `written_in` are the arguments' paths that hold outputs.
    """

    def __init__(self, journal: Journal, scope: Scope, old_modules: Collection[str]) -> None:
        self._journal, self._scope, self._old_modules = journal, scope, old_modules
        self._raw = journal.read()
        self.events = _rare_events(self._raw)
        self.record = Record(by_content=list(scope.by_content))
        self.doubts = [*scope.doubts, *filter(None, [journal.blind])]
        self.is_vouched = scope.is_vouched or any(
            e.kind == "d" and e.text == journal.address for e in self.events
        )
        self._history, self._images = History(journal.cwd, self.events), Images()
        self._directory = None if scope.directory is None else Path(scope.directory)
        self._above_own = _ancestors(self._history.touched)
        self.written_in = [path for path, place, _ in scope.named if self._holds_own(place)]
        self._covered = {
            place for path, place, _ in scope.named if path not in (*self.written_in, "", os.sep)
        }
        self._covered.update(map(os.path.realpath, scope.by_content))
        if "times" in scope.mentions:  # Those are not part of a path's digest.
            self._covered.clear()
        self._is_left_out = functools.cache(self._folder_is_left_out)
        self._used: set[str] = set()
        """The folders in which the work has read something."""
        ran_scripts = unseen.ran_scripts(self.events, self._is_input)
        self._asks = {*scope.mentions, *["existence", "names"] * ran_scripts} - (
            {"existence", "errors", "names", "creation", "sizes"} if self.is_vouched else set()
        )

    def finish(self, result_paths: Iterable[str], texts: Iterable[str]) -> Record:
        """`result_paths` must exist for a hit. `texts` are those of the arguments and of the result."""
        record, rows = self.record, self.record.rows
        self._add_inputs()
        rows.update(self._event_rows())
        named = set(map(os.path.basename, texts if self._history.touched else ()))
        for touched in self._history.touched.values():
            # A file that it began by appending is a log, unless it was given its name or made room for it.
            if touched.first[1:3] == ("P", 1) and (touched.before or os.path.basename(touched.path) in named):
                touched.only_appended = False
            self._add_own(touched)
        rows.update(self._listing_rows())
        self._add_contents()
        self._add_unseen_reads()
        self._add_places()
        rows.update(self._key_rows())
        rows.update(
            Row("path", path, DIRECTORY if os.path.isdir(path) else "file")
            for path in result_paths
            if os.path.exists(path)
        )
        present = Present(self._directory)
        for row in rows:
            if row.kind in ON_DISK and not record.problem and not present.holds(row, self._scope):
                self._changed(row.describe())
        if self._history.moved:
            self._changed(self._history.moved[0])
        self.doubts += unseen.doubts(self.events, lambda: _rare_events(self._journal.read()))
        if self.doubts and not self.is_vouched and not record.problem:
            record.problem = (
                f"{self.doubts[0]}. To vouch for what was not seen, name its inputs with "
                "rank0util.depends_on(...) in the function, or pass version="
            )
        return record

    def _changed(self, what: str) -> None:
        self.record.problem = self.record.problem or f"{what} changed during the work, after it was looked at"

    def _add_inputs(self) -> None:
        """The files that were read. They may be millions, and most are settled by their folder alone."""
        stamps = {event[17:]: event[1:17] for event in reversed(self._raw) if event[:1] in ("R", "S", "U")}
        special = self._history.names | set(map(os.path.basename, [*self._covered, *self._scope.by_content]))
        last, left_out, doubtful = None, False, set()
        for path, (folder, slash, name) in zip(
            stamps, map(str.rpartition, stamps, itertools.repeat("/")), strict=True
        ):
            if folder != last or not folder:
                last, left_out = folder, self._is_left_out(folder or slash) or bool(self._history.links)
                self._used.update(
                    [] if name in self._history.names else [self._history.folder(folder or slash)]
                )
            if left_out or name in special or name.endswith(_DOUBTFUL_ENDINGS):
                doubtful.add(path)
        own = {path for path in doubtful if self._history.place(path) in self._history.touched}
        for position, event in enumerate(self._raw if own else ()):
            if event[:1] in ("R", "S", "U") and event[17:] in own:
                self._history.claims(parse(self._raw, position))
        for path, device in {event.text: event.number for event in self.events if event.kind == "I"}.items():
            if path in stamps and (path not in doubtful or self._is_input(path)):
                stamps[path] = f"{(int(stamps[path], 16) + self._images[device] * INODE_WEIGHT) % 2**64:016x}"
        self._first_stamps = {path: stamps[path] for path in own}
        for path in doubtful:
            stamp, place = stamps.pop(path), self._history.place(path)
            if place in self._history.links or not os.path.lexists(self._history.absolute(path)):
                path = os.path.realpath(self._history.links.get(place, place))  # By way of a temporary link.
            if self._is_input(path) and self._history.place(path) not in self._history.touched:
                stamps[path] = stamp
        self.record.stamps = stamps

    def _event_rows(self) -> Iterator[Row]:
        assigned = set()
        for event in self.events:
            kind, path = event.kind, event.text
            if kind == "s":
                assigned.add(path)
            elif kind == "v":
                row = Row(*json.loads(path))
                if row.kind == "tree" and self._holds_own(
                    self._history.place(row.name.partition("*")[0] or ".")
                ):
                    row = row._replace(state=tree_digest(row.name, bool(row.detail), self._directory)[0])
                if row.kind != "variable" or row.name not in assigned:
                    yield row
            elif kind == "Z" and (
                path.startswith(_PIPES) or (self._is_input(path) and not self._history.claims(event))
            ):
                self.doubts.append(f"it read {path}, which is no regular file")
            elif kind not in "DAaKFET" or self._history.claims(event) or not self._is_input(path):
                continue
            elif kind in _STATES and self._history.place(path) not in self._passed_through:
                yield Row("path", path, _STATES[kind])
            elif kind in "KF":
                yield Row("link", path, event.second) if kind == "K" else Row("unreadable", path, None)
            elif kind == "E":
                self.record.problem = f"reading {path} failed ({os.strerror(event.number)})"
            elif kind == "T":
                yield self._tree_row(path, is_pattern=bool(event.number))
        for name in unseen.variables_of_programs(self.events, self.record.stamps.__contains__) - assigned:
            yield Row("variable", name, job.variable(name))

    @functools.cached_property
    def _passed_through(self) -> set[str]:
        """The folders above the work's own files and the arguments' paths, such as this job's TMPDIR."""
        return self._above_own | _ancestors(self._covered)

    def _add_own(self, touched: Touched) -> None:
        """A hit must find an output as the work left it.

        And a second run must go the way that this one did.
        """
        path, first, record = touched.path, touched.first, self.record
        absolute = self._history.absolute(path)
        if touched.only_appended:
            if touched.was_read:
                record.stamps[path] = self._first_stamps.get(path, "0")
            return
        reads = touched.reads_before()
        reads += [event for event in touched.before if event.kind == "S" and {"sizes", "times"} & self._asks]
        # A library looks before it writes, and ends the same either way. The user's code may go another way.
        misses = {"A": {"existence"}, "a": {"existence", "errors"}}
        was_absent = any(misses.get(event.kind, set()) & self._asks for event in touched.before)
        was_absent |= "creation" in self._asks and (first.kind == "M" or first[1:3] == ("W", 1))
        in_own_folder = os.path.dirname(self._history.place(path)) in self._history.touched
        if not os.path.lexists(absolute):
            if reads or (first.kind == "X" and not in_own_folder):
                self._changed(path)
            elif not in_own_folder and first.kind in "WX" and first.number == 0:
                record.rows.add(Row("path", path, MISSING))
            return
        if was_absent:
            self.doubts.append(f"it looked for {path} before it made it, so a second run may go another way")
        status = os.lstat(absolute)
        if stat.S_ISLNK(status.st_mode) and first.kind in "HXV":
            record.rows.add(Row("link", path, os.readlink(absolute)))
        elif stat.S_ISDIR(status.st_mode):
            record.rows.add(Row("path", path, DIRECTORY))
        elif (signature := self._signature(path)) is not None:
            record.outputs.add(path)
            record.stamps[path] = f"{stamp_of(signature):016x}"
            if reads and not self._has_content_of(path, reads[0].number, signature):
                self._changed(path)

    def _has_content_of(self, path: str, stamp: int, signature: Signature) -> bool:
        """Whether a file that was rewritten holds what it did at `stamp`.

        The next run will know, if not this.
        """
        memo, absolute = Memo(self._directory), os.path.abspath(self._history.absolute(path))
        earlier = memo.get(absolute, stamp)
        if signature[0] > _DIGESTED_BYTES or (now := digest_file(absolute, signature, self._images)) is None:
            return False
        memo.put(absolute, stamp_of(signature), now)
        memo.save()
        return now == earlier

    def _listing_rows(self) -> Iterator[Row]:
        patterns = {event.number: event.text for event in self.events if event.kind == "G"}
        listings: dict[int, list[Event]] = collections.defaultdict(list)
        own: dict[str, list[tuple[str, int]]] = collections.defaultdict(list)
        for event in self.events:
            if event.kind == "L" and not self._is_left_out(event.text):
                listings[event.number].append(event)
        for place, touched in self._history.touched.items() if listings else ():
            own[os.path.dirname(place)].append((os.path.basename(place), touched.first.position))
        for number, (first, *rest) in listings.items():
            folder = self._history.folder(first.text)
            if folder in self._history.touched and not os.path.isdir(folder):
                continue
            self._used.add(folder)
            # The user's own listing would show a second run what this one made afterwards.
            mine = sorted(
                name for name, made in own[folder] if made < first.position or "names" not in self._asks
            )
            detail = json.dumps([patterns.get(number, ""), mine])
            names = "".join(event.second for event in (first, *rest)).split("/")
            path = first.text if os.path.isdir(self._history.absolute(first.text)) else folder
            yield Row("listed", path, names_digest(folder, names, detail), detail)

    def _add_contents(self) -> None:
        record, budget = self.record, _DIGESTED_BYTES
        outwait_timestamps([self._journal.newest_ctime])
        updated = {event.text: event.number for event in reversed(self.events) if event.kind == "Y"}
        first = dict.fromkeys(
            [*(updated.keys() & record.stamps.keys()), *itertools.islice(record.outputs, _DIGESTED_FILES)]
        )
        first |= dict.fromkeys(
            record.stamps if self._images.has_nameless else itertools.islice(record.stamps, _DIGESTED_FILES)
        )
        for path in first:
            signature, stamp = self._signature(path), int(record.stamps[path], 16)
            if signature is None or (
                stamp_of(signature) != stamp and not self._is_same_hdf5(path, updated.get(path))
            ):
                self._changed(path)
            elif "times" not in self._asks and (signature[0] <= budget or self._images.has_nameless):
                budget -= signature[0]
                if digest := _remembered_digest(self._history.absolute(path), signature):
                    record.contents[path] = f"{signature[0]} {digest}"
                    record.stamps[path] = f"{stamp_of(signature):016x}"

    def _is_same_hdf5(self, path: str, digest: int | None) -> bool:
        if not digest:
            return False
        with open(self._history.absolute(path), "rb") as file:
            return bool(hooks().r0_hdf5_digest(file.fileno()) == digest)

    def _add_unseen_reads(self) -> None:
        """A library may have read these before the call: a path in a global, or an argument's other files."""
        used = _ancestors(self._used) | self._used
        named = [path for path in self.written_in if os.path.realpath(path) in used]
        self.record.rows.update(
            Row("tree", path, tree_digest(path, False, self._directory)[0]) for path in named
        )
        if self._scope.in_globals:
            names = set(map(os.path.basename, self._scope.in_globals))
            used |= {
                self._history.place(path) for path in self.record.stamps if os.path.basename(path) in names
            }
            used |= {self._history.place(row.name) for row in self.record.rows if row.kind == "path"}
            used |= _ancestors(used)
        for path in self._scope.in_globals:
            places = {self._history.place(path), os.path.realpath(self._history.absolute(path))}
            if places.isdisjoint(used) and not any(map(self._holds_own, places)) and self._is_input(path):
                self.record.rows.add(self._tree_row(path))

    def _tree_row(self, path: str, *, is_pattern: bool = False) -> Row:
        digest, newest = tree_digest(path, is_pattern, self._directory)
        if newest > self._journal.started and not self._holds_own(
            self._history.place(path.partition("*")[0] or ".")
        ):
            self._changed(path)
        return Row("tree", path, digest, "pattern" * is_pattern)

    def _add_places(self) -> None:
        """An absolute name may have been made from a relative one or from a link, which must lead there
        still."""
        record, cwd = self.record, self._journal.cwd
        opened = [
            event for event in self.events if event.kind in "OQ" and event.text.rstrip("/") != event.second
        ]
        if not opened and not any(event.kind == "c" for event in self.events):
            return
        names = [*record.stamps, *(row.name for row in record.rows if row.kind in ("listed", "tree"))]
        folders = {path.rpartition("/")[0] for path in names if path.startswith("/")}
        reached = _ancestors(folders) | folders | set(names)
        for event in opened:
            if event.second in reached and self._history.place(event.text) not in self._history.touched:
                record.rows.add(Row("place", event.text, event.second))
        given = [*(path for path, *_ in self._scope.named), *self._scope.in_globals, *self._scope.by_content]
        near = {
            os.path.dirname(path) if os.path.isfile(path) else path for path in given if os.path.isabs(path)
        }
        if any(event.kind == "c" for event in self.events) and any(
            os.path.commonpath([cwd or "/", folder]) != "/"
            and near.isdisjoint({folder, *_ancestors([folder])})
            for folder in filter(None, folders)
        ):
            record.rows.add(Row("job", job.FOLDER, cwd))

    def _key_rows(self) -> Iterator[Row]:
        scope = self._scope
        yield from (Row("library", name, library_version(name)) for name in scope.libraries)
        yield from (Row("memo", name, digest) for name, digest in scope.facts["memo"].items())
        for path, place, label in scope.named:
            if path not in self.written_in:
                yield Row("named", place, scope.facts["named"][place], label)
        made = [
            self._history.absolute(each.path)
            for each in self._history.touched.values()
            if not each.only_appended
        ]
        made = list(filter(os.path.lexists, made)) if scope.ignored else []
        for label, texts in scope.ignored.items():
            words = {
                word for text in texts for word in (text, os.path.abspath(os.path.expanduser(text))) if text
            }
            if any(word in path for word in words for path in made):
                yield Row("ignored", label, scope.facts["ignored"][label])

    def _holds_own(self, place: str) -> bool:
        return place in self._history.touched or place in self._above_own

    def _is_input(self, path: str) -> bool:
        place = self._history.place(path)
        if self._is_left_out(os.path.dirname(path)) or place in self._covered or is_system(place):
            return False
        if os.path.islink(place) and os.path.realpath(place) in self._covered:
            return False
        # Tracebacks, warnings and compilers read the modules. The key has the code that matters.
        return not (path.endswith(".py") and place in self._module_files)

    @functools.cached_property
    def _module_files(self) -> set[str]:
        names = list(sys.modules) if self._scope.is_vouched else self._old_modules
        files = (getattr(sys.modules.get(name), "__dict__", {}).get("__file__") for name in names)
        return {self._history.place(file) for file in files if type(file) is str and not is_system(file)}

    def _folder_is_left_out(self, folder: str) -> bool:
        if self._history.absolute(folder).startswith(("/proc", "/dev/fd")):  # These resolve to anything.
            return True
        place = self._history.folder(folder)
        return is_system(place) or not self._covered.isdisjoint({place, *_ancestors([place])})

    def _signature(self, path: str) -> Signature | None:
        with contextlib.suppress(OSError):
            return signature_of(os.stat(self._history.absolute(path)), self._images)
        return None


def _rare_events(raw: list[str]) -> list[Event]:
    """All but the looks at regular files."""
    events = []
    for position in [position for position, event in enumerate(raw) if event[:1] not in "RS+"]:
        with contextlib.suppress(ValueError):  # Its process was killed while it wrote this.
            events.append(parse(raw, position))
    return events


def _ancestors(places: Iterable[str]) -> set[str]:
    found: set[str] = set()
    for place in places:
        while (parent := os.path.dirname(place)) != place and parent not in found:
            found.add(place := parent)
    return found


@functools.lru_cache(maxsize=_DIGESTED_FILES)
def _remembered_digest(path: str, signature: Signature) -> str | None:
    """Many shards may read one file."""
    return digest_file(path, signature, Images())
