"""Tokens: short byte strings that stand for values, the same in every process."""

import functools
import re
import struct
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import xxhash

_DEVICE = re.compile(r"(cpu|cuda|mps|xpu|hpu|npu|mtia|xla)(:\d+)?")
_BLOCK_BYTES = 1 << 22
_COPIED_BYTES = 1 << 15
"""A smaller array is copied faster than it is viewed."""
NUMBER_KINDS = "biufc"
PER_RANK = re.compile(
    r"(.*_)?(rank|gpu|device|pid)(_id|_index)?|(local_)?process_index|is_(main|master).*", re.I
)
"""The names of the variables and fields that say which rank holds them."""
SCALARS: dict[type, Callable[[Any], bytes]] = {
    type(None): lambda _: b"n",
    bool: lambda value: b"T" if value else b"F",
    int: b"i%x;".__mod__,
    float: functools.partial(struct.Struct("<cd").pack, b"f"),
    complex: b"c%a;".__mod__,
    bytes: lambda value: b"b" + xxhash.xxh3_128_digest(value),
    range: lambda value: b"r%x,%x,%x;" % (value.start, value.stop, value.step),
}


def combine(kind: str, tokens: Iterable[bytes]) -> bytes:
    """One token for many. Every token shows where it ends, so joining them is unambiguous."""
    return b"#" + xxhash.xxh3_128_digest(_kind_token(kind) + b"".join(tokens))


def text_token(text: str) -> bytes:
    raw = text.encode("utf-8", "surrogatepass")
    return b"s%d:%b" % (len(raw), raw)


_kind_token = functools.lru_cache(maxsize=4096)(text_token)
hex_digest = xxhash.xxh3_128_hexdigest


def parts_digest(name: str, parts: Mapping[str, str]) -> str:
    return hex_digest(
        combine(name, (_kind_token(label) + text_token(parts[label]) for label in sorted(parts)))
    )


def is_device(name: str, value: Any) -> bool:
    """Whether the variable `name` holds a device: a torch.device, or "cuda:0" under a name like `device`."""
    if type(value) is str:
        return name.lower().endswith("device") and _DEVICE.fullmatch(value) is not None
    return type(value) is getattr(sys.modules.get("torch"), "device", None)


def elements_token(array: Any) -> bytes:
    """Of an array that holds no objects, whatever its strides."""
    start = _array_token(array.dtype, array.shape)
    if array.nbytes < _COPIED_BYTES and array.dtype.char not in "gG":
        return b"#" + xxhash.xxh3_128_digest(start + array.tobytes())
    state = xxhash.xxh3_128(start)
    for block in _blocks(array):
        state.update(block)
    return b"#" + state.digest()


def fingerprint(array: Any) -> bytes:
    """Changes when `elements_token` does, and is faster, but holds only within one process."""
    if array.nbytes >= _COPIED_BYTES:
        return elements_token(array)
    return xxhash.xxh3_128_digest(array.tobytes(), hash((array.dtype, array.shape)))


@functools.lru_cache(maxsize=4096)
def _array_token(dtype: Any, shape: tuple[int, ...]) -> bytes:
    return text_token(f"numpy.array {dtype} {shape}")


def _blocks(array: Any) -> Iterator[Any]:
    """An array's bytes in C order, without a copy of the whole."""
    np = sys.modules["numpy"]
    padded = array.dtype.char in "gG" and np.finfo(np.longdouble).nmant == 63  # x86 uses 10 of 16 bytes.
    flat = array.reshape(-1) if array.flags.c_contiguous else array.flat
    step = max(1, _BLOCK_BYTES // max(1, array.itemsize))
    for start in range(0, array.size if array.nbytes else 0, step):
        block = flat[start : start + step]
        if padded:
            native = block.astype(block.dtype.newbyteorder("="))
            yield native.view(np.uint8).reshape(-1, np.dtype(np.longdouble).itemsize)[:, :10].tobytes()
        else:
            yield block.view(np.uint8)
