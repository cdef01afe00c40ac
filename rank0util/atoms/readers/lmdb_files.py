"""LMDB files, which hold either DeePMD's records or ASE's. Nothing is locked, and no pickle is loaded.

A child process does the look-ups. The `lmdb` package refuses a file that is already open in the process, as a
trainer's dataset is, and a damaged file can kill the process that maps it.
"""

import os
import subprocess
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import pairwise
from typing import IO, Any, cast

from rank0util.atoms.readers import lmdb_child
from rank0util.atoms.readers.bounds import MAX_RECORD_BYTES
from rank0util.atoms.readers.chunks import Block
from rank0util.atoms.readers.keys import NO_LABELS
from rank0util.atoms.readers.lmdb_records import AseRecords, DeepmdRecords
from rank0util.atoms.readers.names import describe_start
from rank0util.atoms.readers.options import ReadOptions
from rank0util.atoms.readers.selection import Indices, Selection, within
from rank0util.atoms.readers.sources import Part, Source, even_parts, library_errors, unreadable
from rank0util.base.errors import DatasetError
from rank0util.base.extras import require

_KEYS_AT_ONCE = 128
"""A request fits the smallest pipe, so that sending it never waits for the child."""


def count(source: Source) -> int:
    with _open(source) as store:
        return _records(store, NO_LABELS).count


def split(source: Source, part_bytes: int, threads: int) -> list[Part]:
    return even_parts(source, count(source), part_bytes)


def read(source: Source, options: ReadOptions, select: Selection) -> Iterator[Block]:
    with _open(source) as store:
        records = _records(store, options)
        yield from records.blocks(_decoded(store, records, within(select, 0, records.count)))


def _decoded(
    store: "_Store", records: AseRecords | DeepmdRecords, wanted: Indices
) -> Iterator[tuple[int, Any]]:
    def asked_for(start: int) -> Iterator[tuple[int, bytes | None]]:
        frames = [int(frame) for frame in wanted[start : start + _KEYS_AT_ONCE]]
        return zip(frames, store.get_many(list(map(records.key, frames))), strict=True)

    # The next batch is asked for first, so that the disk works while this one is decoded.
    for batch, _ in pairwise(map(asked_for, range(0, len(wanted) + _KEYS_AT_ONCE, _KEYS_AT_ONCE))):
        for frame, data in batch:
            try:
                if data is None:
                    raise ValueError(f"its record {records.key(frame).decode()!r} is missing")
                record = records.decode(frame, data)
            except DatasetError:
                raise
            except Exception as error:
                raise unreadable(f"{store.name}, frame {frame}", error) from error
            yield frame, record


class _Store:
    """The parent's end of the conversation that `lmdb_child` describes."""

    def __init__(self, name: str, child: "subprocess.Popen[bytes]") -> None:
        self.name = name
        self._child = child
        self._keys, self._answers = cast(IO[bytes], child.stdin), cast(IO[bytes], child.stdout)
        self.entries = int(self._answer() or 0)
        self.first = self._answer() or b""

    def get(self, key: bytes) -> bytes | None:
        return next(self.get_many([key]))

    def get_many(self, keys: Sequence[bytes]) -> Iterator[bytes | None]:
        self._keys.write(" ".join(key.hex() for key in keys).encode() + b"\n")
        self._keys.flush()
        return (self._answer() for _ in keys)

    def _answer(self) -> bytes | None:
        size = int.from_bytes(self._read(8), "little", signed=True)
        if size > MAX_RECORD_BYTES:
            raise DatasetError(f"{self.name} has a record past the limit of {MAX_RECORD_BYTES:,} bytes")
        return None if size < 0 else self._read(size)

    def _read(self, size: int) -> bytes:
        data = self._answers.read(size)
        if len(data) < size:
            said = cast(IO[bytes], self._child.stderr).read().decode(errors="replace").strip().splitlines()
            code = self._child.wait()
            cause = (
                said[-1] if said and code > 0 else f"the LMDB library died (signal {-code}). Is it damaged?"
            )
            raise DatasetError(f"{self.name} cannot be read: {cause}")
        return data


@contextmanager
def _open(source: Source) -> Iterator[_Store]:
    require("lmdb", extra="formats", purpose=f"Reading {source.name}")
    child = subprocess.Popen(
        [sys.executable, "-S", lmdb_child.__file__, source.files[0]],
        bufsize=lmdb_child.PIPE_BYTES,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        env=_child_environment(),
    )
    try:
        _widen(child.stdout)
        with library_errors(source.name):
            yield _Store(source.name, child)
    finally:
        with suppress(BrokenPipeError), child:  # Closing its input fails if a request could not be sent.
            child.kill()


def _widen(pipe: Any) -> None:
    with suppress(ImportError, AttributeError, OSError):  # Only Linux can, and within a quota.
        import fcntl

        fcntl.fcntl(pipe, fcntl.F_SETPIPE_SZ, lmdb_child.PIPE_BYTES)


def _child_environment() -> dict[str, str]:
    """Our module path, and none of the settings that make Python print: the child's pipes are spoken for."""
    kept = {key: value for key, value in os.environ.items() if key == "PYTHONHOME" or key[:6] != "PYTHON"}
    return kept | {"PYTHONPATH": os.pathsep.join(filter(None, map(str, sys.path)))}


def _records(store: _Store, options: ReadOptions) -> AseRecords | DeepmdRecords:
    if not store.entries:
        raise DatasetError(f"{store.name} holds no frames")
    kind = next((kind for kind in (DeepmdRecords, AseRecords) if store.get(kind.MARK)), None)
    if kind is None:
        raise DatasetError(
            f"{store.name} is an LMDB of neither DeePMD nor ASE. As for its first record"
            f"{describe_start(store.first)}"
        )
    records = kind(store.name, options, store.get)
    if not 0 <= records.count < store.entries:
        raise DatasetError(f"{store.name} claims {records.count:,} frames, but has {store.entries:,} records")
    if store.get(records.key(records.count)) is not None:
        raise DatasetError(f"{store.name} has more frames than the {records.count:,} that it claims")
    return records
