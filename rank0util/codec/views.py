"""Arrays and tensors that share memory, and must go on sharing it.

Stored pickles name `view_of`: it may not move or change parameters.
"""

import contextlib
import importlib
import operator
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from rank0util.base.origins import class_names, per_class

Views = Mapping[int, tuple[Any, ...]]
"""By the id of each view, the arguments from which `view_of` makes it."""


class Span(NamedTuple):
    """The addresses of an array's or tensor's elements. Its `strides` are in elements, as torch has them."""

    start: int
    end: int
    strides: tuple[int, ...]
    value: Any


def overlapping(values: Iterable[Any]) -> Iterator[list[Span]]:
    """The groups of arrays and tensors among `values` whose addresses overlap."""
    spans = sorted(filter(None, map(_span, values)), key=operator.itemgetter(0))
    first = end = 0
    for index, span in enumerate([*spans, Span(1 << 64, 0, (), None)]):
        if span.start >= end:
            if index - first > 1:
                yield spans[first:index]
            first = index
        end = max(end, span.end)


def views_among(old: Iterable[Any], new: Mapping[int, Any]) -> Iterator[tuple[Any, Any, list[Any]]]:
    """Each `new` one that lies in a contiguous base, that base, and the further arguments of `view_of`."""
    for group in overlapping([*old, *new.values()]):
        bases: dict[str, Span] = {}
        group.sort(key=lambda it: (it.start, -it.end, id(it.value) in new, not _is_contiguous(it.value)))
        for span in group:
            view = span.value
            base = bases.get(dtype := str(view.dtype).removeprefix("torch."))
            if base is None or span.end > base.end or (span.start - base.start) % view.itemsize:
                bases.update({dtype: span} if _is_contiguous(view) else {})
            elif id(view) in new:
                back = sum(
                    min(0, (size - 1) * step) for size, step in zip(view.shape, span.strides, strict=True)
                )
                offset = (span.start - base.start) // view.itemsize - back
                yield view, base.value, [_library(type(view)), offset, list(view.shape), list(span.strides)]


def is_plain(value: Any) -> bool:
    """Whether its elements are all that it holds."""
    kind = class_names(type(value))[0]
    return kind == "numpy ndarray" or (kind == "torch Tensor" and not value.requires_grad and not vars(value))


def view_of(base: Any, library: str, offset: int, shape: Sequence[int], strides: Sequence[int]) -> Any:
    """Raises ValueError if `base` has no such place."""
    last = offset + sum(max(0, (size - 1) * stride) for size, stride in zip(shape, strides, strict=True))
    if not _is_contiguous(base) or last >= base.nbytes // base.itemsize:
        raise ValueError("the view does not lie in its base")
    if library == "torch":
        base = base.detach() if hasattr(base, "detach") else importlib.import_module("torch").from_numpy(base)
        return base.as_strided(shape, strides, base.storage_offset() + offset)
    base, size = base.detach().cpu().numpy() if _library(type(base)) == "torch" else base, base.itemsize
    steps = [stride * size for stride in strides]
    return importlib.import_module("numpy").ndarray(shape, base.dtype, base, offset * size, steps)


@per_class
def _library(cls: type) -> str:
    names = class_names(cls)
    return "numpy" if "numpy ndarray" in names else "torch" if "torch Tensor" in names else ""


def _is_contiguous(value: Any) -> bool:
    return bool(value.flags.c_contiguous if _library(type(value)) == "numpy" else value.is_contiguous())


def _span(value: Any) -> Span | None:
    if not (library := _library(type(value))):
        return None
    if library == "numpy" and value.flags.c_contiguous and value.nbytes and not value.dtype.hasobject:
        start, size = value.ctypes.data, value.itemsize
        return Span(start, start + value.nbytes, tuple([stride // size for stride in value.strides]), value)
    with contextlib.suppress(RuntimeError, ValueError):  # It is sparse, or not yet initialised.
        if not value.nbytes or (
            value.dtype.hasobject if library == "numpy" else value.is_conj() or value.is_neg()
        ):
            return None
        size = value.itemsize
        if library == "torch":
            start, strides = value.data_ptr(), value.stride()
        elif any(stride % size for stride in value.strides):
            return None
        else:
            start, strides = value.ctypes.data, tuple(stride // size for stride in value.strides)
        reach = [(length - 1) * stride * size for length, stride in zip(value.shape, strides, strict=True)]
        below = sum(step for step in reach if step < 0)
        if start:
            return Span(start + below, start + sum(reach) - below + size, strides, value)
    return None
