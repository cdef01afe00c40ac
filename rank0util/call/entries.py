"""The entries under one key, for a whole call or for a shard: finding one that holds, and storing one."""

import contextlib
import os
from collections.abc import Mapping, Sequence
from pathlib import Path, PurePath
from typing import Any, NamedTuple

from rank0util import codec
from rank0util.base.context import unobserved
from rank0util.cache import Cache, Entry
from rank0util.observe import Present, Record
from rank0util.observe.journal import addresses
from rank0util.state import CallKey
from rank0util.state.files import outwait_timestamps


class Lookup(NamedTuple):
    entry: Entry | None = None
    changed: str | None = None
    """Why the latest entry under this key no longer holds."""


def look_up(cache: Cache, key: CallKey, present: Present | None) -> Lookup:
    """Without `present`, the key holds all inputs, and its one entry has no record."""
    changed = None
    with unobserved():
        for name, header in cache.headers(key.digest) if present else [(key.digest, {})]:
            change = _first_change(present, header, key) if present else None
            if not change and (entry := cache.open(name)) and (not present or entry.header == header):
                break
            changed = changed or change
        else:
            return Lookup(changed=changed)
    if present and addresses():  # The work that this call is part of must see what it depends on.
        _first_change(Present(cache.directory), header, key)
    return Lookup(entry)


def _first_change(present: Present, header: Mapping[str, Any], key: CallKey) -> str | None:
    with contextlib.suppress(Exception):  # The header is not verified yet.
        return present.first_change(Record.from_json(header["record"]), key.scope)
    return "the record of its inputs, which cannot be read"


def beside_outputs(changed: Sequence[str], written_in: Sequence[str]) -> list[str]:
    """Those of the `changed` paths that do not lie where the work wrote."""
    roots = set(written_in) if changed else set()
    return [path for path in changed if roots.isdisjoint([path, *map(str, PurePath(path).parents)])]


def why_not_stored(encoded: codec.Encoded, changed: Sequence[str]) -> str | None:
    """`changed` are the files that the key was made from, and that have changed since."""
    for path in beside_outputs(changed, encoded.header.get("written_in", ())):
        return f"{path} changed during the work, or cannot be examined"
    problem: str | None = encoded.header.get("record", {}).get("problem")
    return problem


def store(
    cache: Cache,
    key: CallKey,
    encoded: codec.Encoded,
    present: Present | None,
    staged: Sequence[Path],
    *,
    sync: bool = True,
) -> Path | None:
    """A result with a record goes beside the key's others. It replaces those that hold for `present`."""
    with unobserved():
        names = (
            [name for name, header in cache.headers(key.digest) if not _first_change(present, header, key)]
            if present
            else []
        )
        name = (
            names[0] if names else cache.free_name(key.digest) if "record" in encoded.header else key.digest
        )
        for other in names[1:]:
            cache.store(other, encoded, sync=sync, staged=staged)
        return cache.store(name, encoded, sync=sync, staged=staged)


def outwait_outputs(encoded: codec.Encoded) -> None:
    """So that whatever the program does to an output after the call changes its stamp."""
    if encoded.header.get("record", {}).get("outputs"):
        with unobserved(), contextlib.suppress(OSError):
            outputs = Record.from_json(encoded.header["record"]).outputs
            outwait_timestamps([os.stat(path).st_ctime_ns for path in outputs])
