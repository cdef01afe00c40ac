"""Strategies for values of every kind, and a strict comparison that knows nothing of the codec."""

import collections
import dataclasses
import enum
import struct
import types
import typing
from pathlib import PurePosixPath

import numpy as np
import torch
from hypothesis import strategies as st
from hypothesis.extra import numpy as npst


@dataclasses.dataclass
class Pair:
    first: object
    second: object = None


@dataclasses.dataclass(frozen=True, slots=True)
class Slotted:
    item: object


class Point(typing.NamedTuple):
    x: object
    y: object


class Colour(enum.Enum):
    RED = 1
    BLUE = "blue"


TORCH_DTYPES = sorted(
    {
        dtype
        for dtype in vars(torch).values()
        if isinstance(dtype, torch.dtype) and not str(dtype).startswith("torch.q")
    },
    key=str,
)

texts = st.text(st.characters(exclude_categories=()), max_size=5)
hashables = st.one_of(
    st.none(),
    st.booleans(),
    st.integers(),
    st.integers(-(2**200), 2**200),
    st.floats(allow_nan=False),
    texts,
    st.binary(max_size=5),
    st.sampled_from(Colour),
    st.builds(PurePosixPath, st.sampled_from(["a", "a/b", "b.npy"])),
)
dtypes = st.one_of(
    npst.scalar_dtypes(),
    npst.byte_string_dtypes(),
    npst.unicode_string_dtypes(),
    npst.array_dtypes(allow_subarrays=True, max_size=3),
)
shapes = npst.array_shapes(min_dims=0, max_dims=3, min_side=0, max_side=3)
VIEWS = [
    lambda a: a,
    lambda a: a.T,
    lambda a: a[::-1] if a.ndim else a,
    lambda a: a[..., ::2] if a.ndim else a,
]
arrays = st.builds(lambda array, view: view(array), npst.arrays(dtypes, shapes), st.sampled_from(VIEWS))
tensors = npst.arrays(st.sampled_from(["f4", "f8", "i8", "?", "c8"]), shapes).map(torch.from_numpy)
leaves = st.one_of(
    hashables,
    st.floats(),
    st.complex_numbers(),
    st.builds(bytearray, st.binary(max_size=5)),
    st.builds(range, st.integers(0, 5)),
    arrays,
    npst.scalar_dtypes().flatmap(npst.from_dtype),
    tensors,
)


def _containers(items):
    lists, mappings = st.lists(items, max_size=3), st.dictionaries(hashables, items, max_size=3)
    return st.one_of(
        lists,
        lists.map(tuple),
        lists.map(collections.deque),
        mappings,
        mappings.map(collections.OrderedDict),
        st.sets(hashables, max_size=3),
        st.frozensets(hashables, max_size=3),
        st.builds(Pair, items, items),
        st.builds(Slotted, items),
        st.builds(Point, items, items),
        st.builds(types.SimpleNamespace, a=items),
    )


values = st.recursive(leaves, _containers, max_leaves=6)


def plain(value):
    """Nested lists that are equal exactly when the values have the same types and the same bits."""
    if isinstance(value, torch.Tensor):
        dense = value.detach() if value.layout == torch.strided else value.detach().to_dense()
        flat = (
            dense.resolve_conj().resolve_neg().reshape(-1)
            if dense.element_size() > 1
            else dense.view(torch.uint8).reshape(-1)
        )
        bits = (
            flat.clone(memory_format=torch.contiguous_format).view(torch.uint8).tolist()
            if flat.numel()
            else []
        )
        content = [value.dtype, value.layout, value.shape, value.requires_grad, value.device, bits]
    elif isinstance(value, np.ndarray) and value.dtype.names:
        content = [value.dtype, [plain(value[name]) for name in value.dtype.names]]
    elif isinstance(value, np.ndarray | np.generic) and value.dtype.char in "gG":  # Some bytes are padding.
        content = [value.dtype, value.shape, repr(value.tolist())]
    elif isinstance(value, np.ndarray | np.generic):
        content = [value.dtype, value.shape, value.tobytes()]
    elif isinstance(value, float | complex):
        content = struct.pack("dd", value.real, value.imag)
    elif isinstance(value, dict):
        content = [plain(pair) for pair in value.items()]
    elif isinstance(value, set | frozenset):
        content = sorted(map(plain, value), key=repr)
    elif isinstance(value, list | tuple | collections.deque):
        content = [plain(item) for item in value]
    elif dataclasses.is_dataclass(value):
        content = [plain(getattr(value, field.name)) for field in dataclasses.fields(value)]
    elif isinstance(value, types.SimpleNamespace):
        content = plain(vars(value))
    else:
        content = value
    return [type(value), content]
