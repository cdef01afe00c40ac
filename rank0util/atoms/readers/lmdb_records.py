"""The records of DeePMD's LMDB (msgpack) and of ASE's (compressed JSON).

Each class is built from `get`, which looks up a key, and then names and decodes the record of a frame.
Faults in a record are raised as whatever Python raises, for the caller to locate.
"""

import re
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rank0util.atoms.readers import deepmd, json_values
from rank0util.atoms.readers.bounds import MAX_RECORD_BYTES, MAX_TYPES
from rank0util.atoms.readers.chunks import Block
from rank0util.atoms.readers.keys import KeyChooser
from rank0util.atoms.readers.labels import real_numbers, tensor
from rank0util.atoms.readers.options import ReadOptions
from rank0util.atoms.readers.structures import Structure, StructureReader, from_row
from rank0util.base.extras import require

_Get = Callable[[bytes], Any]
_MAX_JSON_EXPANSION = 200


class DeepmdRecords:
    MARK = b"__metadata__"

    def __init__(self, name: str, options: ReadOptions, get: _Get) -> None:
        self._name = name
        self._options = options
        self._chooser = KeyChooser(options, energy=("energies",))
        self._msgpack = require("msgpack", extra="formats", purpose=f"Reading {name}")
        metadata = self._metadata(get(self.MARK))
        if not isinstance(metadata.get("nframes"), int):
            raise ValueError("its metadata has no nframes")
        self.count: int = metadata["nframes"]
        self._format = _text(metadata.get("frame_idx_fmt") or "012d")
        if not re.fullmatch(r"0?\d{0,2}d", self._format):
            raise ValueError(f"frame_idx_fmt should be like '012d', not {self._format[:40]!r}")
        self._type_names = _names(metadata.get("type_map"))

    def _metadata(self, data: bytes) -> dict[str, Any]:
        """Without the lists that have an item for every frame."""
        unpacker = self._msgpack.Unpacker(max_buffer_size=max(len(data), 1024))
        unpacker.feed(data)
        metadata = {}
        for _ in range(unpacker.read_map_header()):
            key = _text(unpacker.unpack())
            if key in ("nframes", "frame_idx_fmt", "type_map"):
                metadata[key] = unpacker.unpack()
            else:
                unpacker.skip()
        return metadata

    def key(self, frame: int) -> bytes:
        return format(frame, self._format).encode()

    def blocks(self, decoded: Iterable[tuple[int, Block]]) -> Iterator[Block]:
        return (block for _, block in decoded)

    def decode(self, frame: int, data: bytes) -> Block:
        where = f"{self._name}, frame {frame}"
        record = {
            _text(key): value for key, value in self._msgpack.unpackb(data).items() if value is not None
        }
        types = deepmd.check_types(_array(record, "atom_types").ravel(), where)
        atoms = len(types.numbers)
        choice = self._chooser.choose(record, record, where)
        shapes = {"coords": (atoms, 3), "cells": (3, 3), choice.energy: (), choice.forces: (atoms, 3)}
        found = {
            key: real_numbers(key, _array(record, key), shape)
            for key, shape in shapes.items()
            if key and (key in record or key == "coords")
        }
        # Before dpdata 1.1 each record had its own names.
        names = self._type_names or _names(record.get("atom_names"))
        periodic = "cells" in found and found["cells"].any() and record.get("nopbc") is not True
        return Block(
            range(frame, frame + 1),
            [atoms],
            found["coords"],
            types.numbers,
            deepmd.name_types(types.count, names, self._options, where),
            cells=found["cells"] if periodic else None,
            energies=found.get(choice.energy or ""),
            forces=found.get(choice.forces or ""),
            declares_types=True,
            virial=tensor(_array(record, choice.virial)) if choice.virial else None,
            keys=[choice],
            units=deepmd.label_units(choice),
        )


def _text(value: object) -> str:
    return value.decode() if isinstance(value, bytes) else str(value)


def _names(value: object) -> tuple[str, ...] | None:
    if value is not None and (not isinstance(value, list) or len(value) > MAX_TYPES):
        raise ValueError(f"the type map should be a list of at most {MAX_TYPES:,} names")
    return tuple(map(_text, value)) if value else None


def _array(record: Mapping[str, Any], key: str) -> NDArray[Any]:
    """A value stored as `{type, shape, data}`, or as plain numbers."""
    if key not in record:
        raise ValueError(f"the record has no {key}")
    value = record[key]
    if isinstance(value, dict):
        fields = {_text(name): field for name, field in value.items()}
        value = np.frombuffer(fields["data"], np.dtype(_text(fields["type"]))).reshape(
            fields.get("shape", -1)
        )
    array = np.asarray(value)
    if array.dtype.kind not in "fiu":
        raise ValueError(f"{key} should be real numbers, not {array.dtype}")
    return array


class AseRecords:
    """Read without ASE's own backend, which lists every id in memory and maps the whole file."""

    MARK = b"nextid"

    def __init__(self, name: str, options: ReadOptions, get: _Get) -> None:
        self.blocks = StructureReader(name, options).blocks
        # In half the time of Python's own zlib.
        self._zlib = require("isal.isal_zlib", extra="formats", purpose=f"Reading {name}")
        next_id = int(self._decode(get(self.MARK)))
        listed = get(b"deleted_ids")
        deleted = sorted({int(i) for i in self._decode(listed) if 0 < i < next_id}) if listed else []
        self.count = next_id - 1 - len(deleted)
        self._frames_before = [number - 1 - place for place, number in enumerate(deleted)]
        """For each deleted id, how many frames come before it."""

    def _decode(self, data: bytes) -> Any:
        decompressor = self._zlib.decompressobj()
        limit = min(MAX_RECORD_BYTES, max(2**24, _MAX_JSON_EXPANSION * len(data)))
        text = decompressor.decompress(data, limit)
        if not decompressor.eof:
            raise ValueError(f"the record is truncated, or expands past the limit of {limit:,} bytes")
        return json_values.loads(text)

    def key(self, frame: int) -> bytes:
        return b"%d" % (frame + 1 + bisect_right(self._frames_before, frame))

    def decode(self, frame: int, data: bytes) -> Structure:
        return from_row(self._decode(data))
