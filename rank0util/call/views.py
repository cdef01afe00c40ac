"""Arrays and tensors that share memory with another, and must go on sharing it after a hit.

Stored pickles name `_view`: it may not move or change parameters.
"""

import contextlib
import itertools
import sys
from collections.abc import Iterable
from typing import Any, NamedTuple

from rank0util.base.origins import class_names


class _Span(NamedTuple):
    value: Any
    memory: object
    start: int
    end: int
    is_contiguous: bool


def views_among(new: Iterable[Any], old: Iterable[Any]) -> dict[int, Any]:
    """By id, how to pickle each `new` object that is a view of a contiguous one, `old` or new."""
    spans = list(filter(None, map(_span, new)))
    bases: dict[object, list[_Span]] = {span.memory: [] for span in spans}
    for span in itertools.chain(filter(None, map(_span, old if spans else ())), spans):
        if span.is_contiguous and span.memory in bases:
            bases[span.memory].append(span)
    largest = {
        memory: max(each, key=lambda one: one.end - one.start) for memory, each in bases.items() if each
    }
    found = {}
    for span in spans:
        base, view = largest.get(span.memory, span), span.value
        if base.value is not view and base.start <= span.start and span.end <= base.end:
            strides = view.stride() if hasattr(view, "stride") else view.strides
            found[id(view)] = _view, (base.value, span.start - base.start, tuple(view.shape), strides)
    return found


def _span(value: Any) -> _Span | None:
    kind = class_names(type(value))[0]
    if (
        kind == "numpy ndarray"
        and value.size
        and not value.dtype.hasobject
        and min(value.strides, default=0) >= 0
    ):
        owner = value
        while type(owner.base) is type(value):
            owner = owner.base
        start = value.__array_interface__["data"][0]
        last = sum((size - 1) * stride for size, stride in zip(value.shape, value.strides, strict=True))
        return _Span(
            value, (id(owner), value.dtype), start, start + last + value.itemsize, value.flags.c_contiguous
        )
    if kind == "torch Tensor" and value.numel() and not value.requires_grad and not vars(value):
        with contextlib.suppress(RuntimeError):  # It is sparse.
            start, memory = value.storage_offset(), (value.untyped_storage().data_ptr(), value.dtype)
            last = sum((size - 1) * stride for size, stride in zip(value.shape, value.stride(), strict=True))
            return _Span(value, memory, start, start + last + 1, value.is_contiguous())
    return None


def _view(base: Any, offset: int, shape: tuple[int, ...], strides: tuple[int, ...]) -> Any:
    """A rank's own base may lie otherwise in memory. Then the view is of a copy."""
    if hasattr(base, "as_strided"):
        base = base.contiguous()
        return base.as_strided(shape, strides, base.storage_offset() + offset)
    np = sys.modules["numpy"]
    return np.ndarray(
        shape, base.dtype, np.ascontiguousarray(base).reshape(-1).view(np.uint8), offset, strides
    )
