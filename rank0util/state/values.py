"""Digests of plain data, by structure: the same in every process, and different for different values.

Types count (1, 1.0 and True differ), and so do the sign of zero and the order of a dict, since a function
can see them. The order of a set, an array's strides and a tensor's device do not.

A value's class is `type(value)`. `isinstance` would ask the value, and a proxy may lie or raise.
"""

import dataclasses
import enum
import functools
import os
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import xxhash

from rank0util.codec import tensors

_DEVICE = re.compile(r"(cpu|cuda|mps|xpu|hpu|npu|mtia|xla)(:\d+)?")
_COMPILER_NOTES = ("_dynamo_", "_is_torch_compile", "_compiled_call_impl")
_BLOCK_BYTES = 1 << 22


def combine(kind: str, tokens: Iterable[bytes]) -> bytes:
    """One token for many. Every token shows where it ends, so joining them is unambiguous."""
    return b"#" + xxhash.xxh3_128_digest(_kind_token(kind) + b"".join(tokens))


def text_token(text: str) -> bytes:
    raw = text.encode("utf-8", "surrogatepass")
    return b"s%d:%b" % (len(raw), raw)


_kind_token = functools.lru_cache(maxsize=4096)(text_token)


def hex_digest(token: bytes) -> str:
    return xxhash.xxh3_128_hexdigest(token)


def digest_of(value: Any) -> str:
    """The digest of plain data. No file is looked at."""
    return hex_digest(Hasher().token(value))


def parts_digest(name: str, parts: Mapping[str, str]) -> str:
    """`digest_of([name, sorted(parts.items())])`, quickly: every shard has one."""
    pairs = [combine("tuple", (_kind_token(label), text_token(parts[label]))) for label in sorted(parts)]
    return hex_digest(combine("list", (text_token(name), combine("list", pairs))))


def is_device(name: str, value: Any) -> bool:
    """Whether the variable `name` holds a device: a torch.device, or "cuda:0" under a name like `device`."""
    if type(value) is str:
        return name.lower().endswith("device") and _DEVICE.fullmatch(value) is not None
    return type(value) is getattr(sys.modules.get("torch"), "device", None)


_SCALARS: dict[type, Callable[[Any], bytes]] = {
    type(None): lambda _: b"n",
    bool: lambda value: b"T" if value else b"F",
    int: lambda value: b"i%x;" % value,
    float: lambda value: b"f%b;" % value.hex().encode(),
    complex: lambda value: b"c%b,%b;" % (value.real.hex().encode(), value.imag.hex().encode()),
    bytes: lambda value: b"b" + xxhash.xxh3_128_digest(value),
    bytearray: lambda value: b"B" + xxhash.xxh3_128_digest(value),
    range: lambda value: b"r%x,%x,%x;" % (value.start, value.stop, value.step),
}


class Hasher:
    """Turns a value into a token. Subclasses say what strings, paths and other objects stand for."""

    def __init__(self) -> None:
        self._finished: dict[int, tuple[bytes, Any]] = {}  # Holding the value keeps its id from being reused.
        self._depths: dict[int, int] = {}

    def token(self, value: Any) -> bytes:
        cls = type(value)
        if cls is str:
            return self.string(value)
        if cls in _SCALARS:
            return _SCALARS[cls](value)
        if id(value) in self._finished:
            return self._finished[id(value)][0]
        if id(value) in self._depths:
            return b"^%d;" % (len(self._depths) - self._depths[id(value)])
        self._depths[id(value)] = len(self._depths)
        try:
            token = self.compound(value)
        finally:
            del self._depths[id(value)]
        self._finished[id(value)] = token, value
        return token

    def compound(self, value: Any) -> bytes:
        return self._container(value) or self._torch(value) or self._numpy(value) or self.other(value)

    def named(self, name: str, value: Any) -> bytes:
        """The token of a variable's value."""
        return b"device" if is_device(name, value) else self.token(value)

    def attributes(self, attributes: Mapping[str, Any]) -> bytes:
        return combine(
            "attributes",
            (
                text_token(name) + self.named(name, attributes[name])
                for name in attributes
                if not name.startswith(_COMPILER_NOTES)
            ),
        )

    def string(self, value: str) -> bytes:
        return text_token(value)

    def key(self, name: str) -> bytes:
        """The token of a dict's key."""
        return text_token(name)

    def gradient(self, tensor: Any) -> list[bytes]:
        return [self.token(tensor.grad)] if tensor.is_leaf and tensor.grad is not None else []

    def items(self, tokens: Iterable[bytes]) -> bytes:
        return combine("dict", tokens)

    def other(self, value: Any) -> bytes:
        cls = type(value)
        if issubclass(cls, os.PathLike):
            return combine("path", [self.token(os.fspath(value))])
        if issubclass(cls, enum.Enum):
            return combine(cls.__qualname__, [self.token(value.name), self.token(value.value)])
        if issubclass(cls, tuple | list):
            return combine(cls.__qualname__, map(self.token, value))
        if issubclass(cls, dict):
            return combine(cls.__qualname__, [self.token(dict(value))])
        if dataclasses.is_dataclass(cls) and not hasattr(cls, "__rank0_key__"):
            fields = {field.name: getattr(value, field.name, None) for field in dataclasses.fields(cls)}
            return combine(cls.__qualname__, [self.attributes(fields)])
        return self.unknown(value)

    def unknown(self, value: Any) -> bytes:
        raise TypeError(f"{type(value).__qualname__} is not plain data")

    def _container(self, value: Any) -> bytes | None:
        cls = type(value)
        if cls is list or cls is tuple:
            return combine(cls.__name__, map(self.token, value))
        if cls is set or cls is frozenset:
            return combine(cls.__name__, sorted(map(self.token, value)))
        if cls is dict:
            return self.items(
                self.key(name) + self.named(name, item)
                if type(name) is str
                else self.token(name) + self.token(item)
                for name, item in list(value.items())
            )
        return None

    def _numpy(self, value: Any) -> bytes | None:
        np = sys.modules.get("numpy")
        if np is None:
            return None
        cls = type(value)
        if cls is np.str_:
            return combine("numpy.str", [self.string(str.__str__(value))])
        if cls is np.bytes_:
            return combine("numpy.bytes", [self.token(value.tobytes()[: len(value)])])
        if issubclass(cls, np.generic) and cls is value.dtype.type:
            return combine("numpy.scalar", [self._array(np.asarray(value))])
        if issubclass(cls, np.dtype):
            return combine("numpy.dtype", [text_token(str(value))])
        return self._array(np.asarray(value)) if cls in (np.ndarray, np.memmap) else None

    def _array(self, array: Any) -> bytes:
        if array.dtype.names:  # The bytes between fields are arbitrary.
            content = [text_token(name) + self._array(array[name]) for name in array.dtype.names]
        elif array.dtype.hasobject or array.dtype.kind == "U":
            content = list(map(self.token, array.ravel().tolist()))
        else:
            state = xxhash.xxh3_128()
            for block in _blocks(array):
                state.update(block)
            content = [state.digest()]
        return combine(f"numpy.array {array.dtype} {array.shape}", content)

    def _torch(self, value: Any) -> bytes | None:
        torch = sys.modules.get("torch")
        if torch is None:
            return None
        cls = type(value)
        if cls is torch.Tensor and (token := _ordinary_tensor(value)):
            return token
        if cls is torch.device:
            return b"device"
        if cls in (torch.dtype, torch.layout, torch.memory_format, torch.qscheme):
            return combine(str(value), [])
        if not issubclass(cls, torch.Tensor) or (fields := tensors.take_apart(value)) is None:
            return None
        # A hasher of its own lets go of the host copy of a device's tensor at once.
        tokens = [Hasher().token(fields), self.attributes(vars(value))]
        return combine("torch.tensor", [*tokens, *self.gradient(value)])


def _ordinary_tensor(tensor: Any) -> bytes | None:
    """The token that the general way gives, for a dense tensor on the CPU. A dataset may hold a million."""
    try:
        array = tensor.numpy()
    except (RuntimeError, TypeError):
        return None
    if not array.flags.c_contiguous or vars(tensor) or tensor.grad is not None:
        return None
    start, kind = _tensor_prefixes(tensor.dtype, array.shape, array.nbytes)
    digest = xxhash.xxh3_128_digest
    parts = digest(b"s4:list#" + digest(kind + digest(array)))
    return b"#" + digest(b"s12:torch.tensor#" + digest(start + parts) + _NO_ATTRIBUTES)


@functools.lru_cache(maxsize=4096)
def _tensor_prefixes(dtype: Any, shape: tuple[int, ...], size: int) -> tuple[bytes, bytes]:
    fields: list[Any] = ["tuple", "strided", tensors.short_name(dtype), list(shape), []]
    return b"".join(map(Hasher().token, fields)) + b"#", text_token(f"numpy.array uint8 {(size,)}")


_NO_ATTRIBUTES = combine("attributes", [])


def _blocks(array: Any) -> Iterator[Any]:
    """An array's bytes in C order, without a copy of the whole."""
    import numpy as np

    if array.nbytes == 0:
        return
    padded = array.dtype.char in "gG" and np.finfo(np.longdouble).nmant == 63  # x86 uses 10 of 16 bytes.
    flat = array.reshape(-1) if array.flags.c_contiguous else array.flat
    step = max(1, _BLOCK_BYTES // array.itemsize)
    for start in range(0, array.size, step):
        block = flat[start : start + step]
        if padded:
            native = block.astype(block.dtype.newbyteorder("="))
            yield native.view(np.uint8).reshape(-1, np.dtype(np.longdouble).itemsize)[:, :10].tobytes()
        else:
            yield block.view(np.uint8)
