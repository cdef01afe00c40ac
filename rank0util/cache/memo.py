"""Content digests remembered on disk, so that unchanged files are not read again.

A row is three 16-byte hashes: of a path, of the file's size, times and inode, and of its content. Rows are
spread over 256 checksummed files by the first hash. A lost or damaged file only costs reading again.
"""

import contextlib
import os
import struct
from pathlib import Path

from xxhash import xxh3_128_digest

from rank0util.base.files import open_without_waiting, replacing
from rank0util.cache.directory import MEMO_FOLDER

_ROW = struct.Struct("16s32s")


class Memo:
    def __init__(self, directory: Path | None) -> None:
        self._folder = None if directory is None else directory / MEMO_FOLDER
        self._shards: dict[int, dict[bytes, bytes]] = {}
        self._added: dict[int, dict[bytes, bytes]] = {}

    def get(self, path: str, stamp: int) -> str | None:
        name = xxh3_128_digest(os.fsencode(path))
        if name[0] not in self._shards:
            self._shards[name[0]] = self._read(name[0])
        row = self._shards[name[0]].get(name)
        return row[16:].hex() if row and row[:16] == _hashed(stamp) else None

    def put(self, path: str, stamp: int, digest: str) -> None:
        name = xxh3_128_digest(os.fsencode(path))
        self._added.setdefault(name[0], {})[name] = _hashed(stamp) + bytes.fromhex(digest)

    def save(self) -> None:
        """Add the new rows to what is on disk now. A cache that cannot be written warns when it stores."""
        if self._folder is None:
            return
        for shard, added in self._added.items():
            rows = b"".join(name + row for name, row in (self._read(shard) | added).items())
            with contextlib.suppress(OSError), replacing(self._folder / _file_name(shard)) as file:
                file.write(rows + xxh3_128_digest(rows))

    def _read(self, shard: int) -> dict[bytes, bytes]:
        if self._folder is None:
            return {}
        try:
            with open_without_waiting(self._folder / _file_name(shard)) as file:
                data = file.read(os.fstat(file.fileno()).st_size)
        except OSError:
            return {}
        rows, checksum = data[:-16], data[-16:]
        whole = len(rows) % _ROW.size == 0 and xxh3_128_digest(rows) == checksum
        return dict(_ROW.iter_unpack(rows)) if whole else {}


def _hashed(stamp: int) -> bytes:
    return xxh3_128_digest(b"%d" % stamp)


def _file_name(shard: int) -> str:
    return f"{shard:02x}.r0memo"
