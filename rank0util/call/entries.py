"""One result under one key, for a whole call or for a shard: finding it, producing it and storing it."""

import contextlib
import functools
import os
import time
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from rank0util import codec
from rank0util import state as keys
from rank0util.base.log import logger
from rank0util.cache import Cache, Entry
from rank0util.call.carried import Carried
from rank0util.call.effects import ArgumentWatch, RandomWatch, survey_result
from rank0util.call.guards import guarded
from rank0util.processes import pinned, settings_note
from rank0util.state import CallKey, Record, Scope

WATCHED_IN_A_CALL, WATCHED_IN_A_SHARD = 5000, 50
"""How many objects among the arguments are watched for changes."""


class Work(NamedTuple):
    """One call of the user's function. It may be pickled, to run in a child process."""

    title: str
    function: Callable[..., Any]
    args: Sequence[Any]
    kwargs: Mapping[str, Any]
    header: Mapping[str, Any] | None
    """Of the entry that the result becomes. None without a cache. With a `scope`, the work is observed."""
    home: Callable[..., Any] | None = None
    """The user's function, if `function` only merges its results."""
    started: float | None = None
    """When those began, by `time.monotonic`."""
    separate_results: float = 1
    """As `Coordinator.separate_results`."""
    journals: Mapping[str, str] = {}
    """Of the enclosing calls, which depend on what this one reads."""
    ignored: Collection[str] = ()
    """The arguments that `key` leaves out."""
    watched: int = WATCHED_IN_A_CALL
    inherited: Record | None = None
    """What the shards read, if this merges them."""
    carried: Carried | None = None
    """What the earlier shards of this process read and kept, if this is a shard."""

    @contextlib.contextmanager
    def scope(self, device: str) -> Iterator[None]:
        """Pin and guard a block. Within one such block, another costs little."""
        with pinned(device, self.title), guarded(self.title, self.separate_results):
            yield

    def produce(self, device: str, finished: Callable[[], object] = lambda: None) -> codec.Encoded:
        """Run on `device` and encode the result. `finished` is called between the two."""
        start = self.started or time.monotonic()
        keys.reporting_to(self.journals)
        with self.scope(device):
            value, header = self._run(dict(self.header or {}), finished)
            try:
                header = {**header, "seconds": time.monotonic() - start} if header else {}
                return codec.encode(value, header, home=self.home or self.function)
            finally:
                del value

    def _run(self, header: dict[str, Any], finished: Callable[[], object]) -> tuple[Any, dict[str, Any]]:
        """The value, and the header with the record of what was read and notes on what else was done."""
        arguments = ArgumentWatch(keys.named(self.function, self.args, self.kwargs), self.watched)
        with contextlib.ExitStack() as afterwards:
            afterwards.callback(arguments.restore_generators)
            if "scope" not in header:
                _warn_once(self.title, settings_note())
                value = self.function(*self.args, **self.kwargs)
                finished()
                return value, header
            scope, generators = Scope(*header.pop("scope")), RandomWatch()
            if self.carried is not None:
                self.carried.before([self.function, *self.args, *self.kwargs.values()])
            with keys.observing(keys.package_of(self.home or self.function)) as observer:
                value = self.function(*self.args, **self.kwargs)
                finished()
                keys.note_untouched(observer, scope.in_globals)
        paths, lazy = survey_result(value, set(observer.names("written", "made")))
        record = Record.of(observer, scope, paths)
        if self.inherited is not None:
            record.include(self.inherited)
        if self.carried is not None:
            self.carried.after(record)
        notes = [
            *header.get("notes", ()),
            arguments.note(self.ignored),
            generators.note(scope.seeds, observer.loader_seeds),
            lazy,
            settings_note(),
            self.carried and self.carried.note,
            _program_note(observer),
        ]
        return value, header | {"inputs": record.to_json(), "notes": list(dict.fromkeys(filter(None, notes)))}


class Lookup(NamedTuple):
    entry: Entry | None = None
    record: Record | None = None
    """None for an entry of the first release, or of work that is not observed."""
    changed: str | None = None
    """Why the entry under this key no longer holds."""


def look_up(cache: Cache, key: CallKey, function: Callable[..., Any]) -> Lookup:
    """The entry, if it is there and still holds."""
    entry = cache.load(key.digest, home=function)
    if entry is None:
        return Lookup()
    if "inputs" not in entry.header:
        gone = [path for path in survey_result(entry.value)[0] if not os.path.lexists(path)]
        return Lookup(changed=f"result's path {gone[0]}") if gone else Lookup(entry)
    record = Record.from_json(entry.header["inputs"])
    changed = record.changed(cache.directory, key.scope)
    return Lookup(changed=changed) if changed else Lookup(entry, record)


def store(
    cache: Cache, key: CallKey, encoded: codec.Encoded, changed: Sequence[str], *, sync: bool = True
) -> Path | None:
    """Store what `Work.produce` made, unless inputs have `changed` meanwhile. Returns the entry's path."""
    if changed:
        problem = (
            f"{changed[0]} changed during the work, or cannot be examined. "
            "If that is an output, list its argument in key="
        )
    elif not (problem := encoded.header.get("inputs", {}).get("problem")):
        return cache.store(key.digest, encoded, sync=sync)
    logger.warning("%s: the result is not cached, because %s.", key.name, problem)
    return None


@functools.lru_cache(maxsize=16)
def _warn_once(title: str, note: str | None) -> None:
    if note:
        logger.warning("%s: %s", title, note)


def _program_note(observer: keys.Observer) -> str | None:
    if not (programs := observer.names("program")) or observer.names("declared"):
        return None
    return (
        f"the work ran {', '.join(programs[:3])}, and what another program reads cannot be seen. "
        "Name its inputs with rank0util.depends_on(...), or call that with none."
    )
