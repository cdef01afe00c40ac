"""The bytes of an encoded value: prefix, header, body, aligned buffers, checksum.

Every later release must read what format 1 wrote. A cache entry, `KEY.r0` or `KEY-N.r0`, holds:

- `RANK0UTL`, then four little-endian 64-bit integers: the format, and the sizes of the header, the body and
  the whole file.
- The header, in JSON. `pickled_by` is null or a Python version. `about` has the call, its key, its `record`
  and its `effects`. Long text arguments and variables' values, which may be secrets, are left out.
- The body, in JSON. `value` is a tree of the kinds in `kinds.py`, or null for one cloudpickle. `buffers`
  gives each buffer's offset and size.
- The buffers: the bytes of arrays and tensors, each aligned to 64.
- The 16 bytes of the XXH3-128 of all before them.
"""

import contextlib
import gc
import json
import mmap
import struct
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import IO, Any

import xxhash

from rank0util.base.errors import Rank0Error
from rank0util.codec import pickles, tree
from rank0util.codec.classes import DecodeError, Home, Names
from rank0util.codec.views import Views

FORMAT = 1
PYTHON = f"{sys.implementation.name}-{sys.version_info.major}.{sys.version_info.minor}"

_MAGIC = b"RANK0UTL"
_PREFIX = struct.Struct("<8s4Q")  # magic, format, and the sizes of the header, the body and the whole
_CHECKSUM_BYTES = 16
_ALIGNMENT = 64

Buffer = bytes | bytearray | memoryview | mmap.mmap


class NewerFormatError(DecodeError):
    """The bytes are in a format that this release does not know."""


class Encoded:
    """A value's bytes, in pieces. Large buffers are not copied, so the value must not change meanwhile."""

    def __init__(self, pieces: Sequence[memoryview], header: Mapping[str, Any], *, pickled: bool) -> None:
        self._pieces = pieces
        self.header = header
        self.pickled = pickled
        self.nbytes = sum(piece.nbytes for piece in pieces) + _CHECKSUM_BYTES

    @classmethod
    def of(cls, buffer: Buffer) -> "Encoded":
        """The bytes that another process encoded. Raises `DecodeError` unless they are whole."""
        view = memoryview(buffer).cast("B")
        check(view)
        summary = summary_of(view)
        encoded = cls([view[:-_CHECKSUM_BYTES]], summary.header, pickled=summary.pickled_by is not None)
        encoded.checksum = checksum_of(view)
        return encoded

    def joined(self) -> bytearray:
        return bytearray().join(self.pieces())

    @cached_property
    def checksum(self) -> str:
        state = xxhash.xxh3_128()
        for piece in self._pieces:
            state.update(piece)
        return state.hexdigest()

    def pieces(self) -> Iterator[memoryview]:
        """Flat, non-empty views of bytes, to be joined in order."""
        yield from self._pieces
        yield memoryview(bytes.fromhex(self.checksum))

    def write_to(self, file: IO[bytes]) -> None:
        for piece in self.pieces():
            while piece:  # An unbuffered file takes at most 2 GiB at once.
                piece = piece[file.write(piece) :]


@dataclass(frozen=True)
class Decoded:
    value: Any
    header: dict[str, Any]
    checksum: str


@dataclass(frozen=True)
class Summary:
    """What the first bytes say, unverified."""

    header: dict[str, Any]
    pickled_by: str | None
    """The `PYTHON` that pickled the value, or None for plain data."""


class Body:
    """A value as data if all of it is data, and else as one pickle, which keeps shared parts shared.

    `objects` are those that it holds. For `home` and `refer`, see `Names`.
    """

    def __init__(
        self,
        value: Any,
        home: Home = None,
        refer: Callable[[Any], int | None] | None = None,
        views: Views | None = None,
    ) -> None:
        names, self._node, self._pickled = Names(home, refer=refer), None, True
        with contextlib.suppress(tree.NotData, RecursionError):
            self._node, self._buffers, self.objects = tree.flatten(value, names, views or {})
            self._pickled = False
        if self._pickled:
            self._buffers, self.objects = pickles.dump(value, names, views or {})

    def detach(self) -> None:
        """Copy the buffers, so that the value's arrays may change."""
        self._buffers = [memoryview(bytes(buffer)) for buffer in self._buffers]

    def encoded(self, header: Mapping[str, Any]) -> Encoded:
        spans, end = [], 0
        for buffer in self._buffers:
            spans.append((_aligned(end), buffer.nbytes))
            end = _aligned(end) + buffer.nbytes
        head = _to_json({"pickled_by": PYTHON if self._pickled else None, "about": dict(header)})
        body = _to_json({"buffers": spans, "value": self._node})
        start = _aligned(_PREFIX.size + len(head) + len(body))
        prefix = _PREFIX.pack(_MAGIC, FORMAT, len(head), len(body), start + end + _CHECKSUM_BYTES)

        pieces, end = [memoryview((prefix + head + body).ljust(start, b"\0"))], 0
        for (offset, size), buffer in zip(spans, self._buffers, strict=True):
            pieces += [memoryview(bytes(offset - end)), buffer]
            end = offset + size
        return Encoded([piece for piece in pieces if piece.nbytes], header, pickled=self._pickled)


def encode(value: Any, header: Mapping[str, Any] | None = None, *, home: Home = None) -> Encoded:
    """`header` is any JSON object. `home` is the function that made the value: see `Names`."""
    return Body(value, home).encoded(header or {})


def decode(
    buffer: Buffer,
    *,
    allow_pickle: bool,
    verify: bool = True,
    home: Home = None,
    referents: Sequence[Any] = (),
    stand_ins: bool = False,
) -> Decoded:
    """Rebuild a value, or raise `DecodeError`. Its arrays and tensors are views of a writable `buffer`.

    Without `allow_pickle` nothing is unpickled, and no module that the bytes name is imported. With
    `stand_ins`, a class that is not here is made up.
    """
    view = memoryview(buffer).cast("B")
    if view.readonly:
        view = memoryview(bytearray(view))
    head_bytes, body_bytes = _section_sizes(view, view.nbytes)
    if verify:
        check(view)
    body_start = _PREFIX.size + head_bytes
    summary = _parse_header(view[_PREFIX.size : body_start])
    if summary.pickled_by and not allow_pickle:
        raise DecodeError("it holds a pickle, which is not trusted here")
    if summary.pickled_by not in (None, PYTHON):
        raise DecodeError(f"it was pickled by {summary.pickled_by}, and this is {PYTHON}")

    names = Names(home, may_import=allow_pickle, referents=referents, stand_ins=stand_ins)
    data = view[_aligned(body_start + body_bytes) : -_CHECKSUM_BYTES]
    try:
        with without_collections():
            body = _from_json(view[body_start : body_start + body_bytes])
            buffers = [data[offset : offset + size] for offset, size in body["buffers"]]
            if summary.pickled_by:
                value = pickles.load(buffers, names)
            else:
                value = tree.rebuild(body.pop("value"), buffers, names)
    except Rank0Error:
        raise
    except Exception as error:
        raise DecodeError(f"its value cannot be rebuilt ({type(error).__name__}: {error})") from error
    return Decoded(value, summary.header, checksum_of(view))


def checksum_of(buffer: Buffer) -> str:
    """The checksum that the bytes carry, unverified."""
    return buffer[-_CHECKSUM_BYTES:].hex()


def check(buffer: Buffer) -> None:
    """Raise `DecodeError` unless the bytes are whole and unchanged. Nothing is rebuilt."""
    view = memoryview(buffer).cast("B")
    _section_sizes(view, view.nbytes)
    if xxhash.xxh3_128_digest(view[:-_CHECKSUM_BYTES]) != view[-_CHECKSUM_BYTES:]:
        raise DecodeError("its checksum does not match")


def summary_of(buffer: Buffer) -> Summary:
    view = memoryview(buffer).cast("B")
    return _parse_header(view[_PREFIX.size : _PREFIX.size + _section_sizes(view, view.nbytes)[0]])


def read_summary(file: IO[bytes], size: int) -> Summary:
    """Read only the header of a file of `size` bytes."""
    head_bytes, _ = _section_sizes(memoryview(file.read(_PREFIX.size)), size)
    return _parse_header(memoryview(file.read(head_bytes)))


@contextlib.contextmanager
def without_collections() -> Iterator[None]:
    """Making many objects starts the garbage collector again and again, and none of them is garbage."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


def _section_sizes(view: memoryview, size: int) -> tuple[int, int]:
    if view.nbytes < _PREFIX.size:
        raise DecodeError(f"it is truncated to {size} bytes")
    magic, version, head_bytes, body_bytes, total = _PREFIX.unpack_from(view)
    if magic != _MAGIC:
        raise DecodeError("it does not start as an entry does")
    if FORMAT < version < 256:  # Anything larger is damage.
        raise NewerFormatError(f"it is in format {version}, and this release reads up to format {FORMAT}")
    if total != size:
        raise DecodeError(f"it has {size} bytes instead of {total}")
    if version != FORMAT or _PREFIX.size + head_bytes + body_bytes + _CHECKSUM_BYTES > size:
        raise DecodeError("its first bytes are damaged")
    return head_bytes, body_bytes


def _parse_header(view: memoryview) -> Summary:
    try:
        head = _from_json(view)
        return Summary(dict(head["about"]), head["pickled_by"])
    except (ValueError, TypeError, KeyError, RecursionError):
        raise DecodeError("its header is damaged") from None


def _aligned(offset: int) -> int:
    return -(-offset // _ALIGNMENT) * _ALIGNMENT


def _to_json(document: object) -> bytes:
    # JSON's escapes would fuse two lone surrogates into one character.
    return json.dumps(document, ensure_ascii=False, separators=(",", ":")).encode("utf-8", "surrogatepass")


def _from_json(view: memoryview) -> Any:
    return json.loads(str(view, "utf-8", "surrogatepass"))
