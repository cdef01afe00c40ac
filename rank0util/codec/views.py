"""Arrays and tensors that share memory, and must go on sharing it.

Stored pickles name `view_of`: it may not move or change parameters.
"""

import ctypes
import importlib
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from rank0util.base.origins import class_names, per_class

Views = Mapping[int, tuple[Any, ...]]
"""By the id of each view, the arguments from which `view_of` makes it."""
_address, _DATA = ctypes.c_void_p.from_address, object.__basicsize__
"""In numpy's ABI an array's first field is its address. `array.ctypes.data` takes five times as long."""


class Span(NamedTuple):
    """The addresses of an array's or tensor's elements. Its `strides` are in elements, as torch has them."""

    start: int
    end: int
    strides: tuple[int, ...]
    value: Any
    place: int
    """Among those that were compared."""


def overlapping(values: Sequence[Any]) -> Iterator[list[Span]]:
    """The groups of arrays and tensors among `values` whose addresses overlap."""
    bounds = sorted(filter(None, map(_bounds, values, itertools.count())))
    first = reached = 0
    for position, (start, end, _) in enumerate([*bounds, (1 << 64, 0, 0)]):
        if start >= reached:
            if position - first > 1:
                group = bounds[first:position]
                yield [Span(low, high, _strides(values[at]), values[at], at) for low, high, at in group]
            first = position
        if end > reached:
            reached = end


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


def _strides(value: Any) -> tuple[int, ...]:
    if _library(type(value)) == "torch":
        return tuple(value.stride())
    return tuple(stride // value.itemsize for stride in value.strides)


def _bounds(value: Any, place: int) -> tuple[int, int, int] | None:
    """The address of its first byte, the one after its last, and `place`."""
    try:
        if (library := _library(type(value))) == "numpy" and not value.dtype.hasobject:
            start, is_contiguous = _address(id(value) + _DATA).value or 0, value.flags.c_contiguous
        elif library == "torch" and not (value.is_conj() or value.is_neg() or value.is_nested):
            start, is_contiguous = value.data_ptr(), value.is_contiguous()
        else:
            return None
        if not (start and (size := value.nbytes)):
            return None
    except (RuntimeError, ValueError):  # It is sparse, or not yet initialised.
        return None
    if is_contiguous:
        return start, start + size, place
    if library == "numpy" and any(stride % value.itemsize for stride in value.strides):
        return None
    reach = [(n - 1) * step * value.itemsize for n, step in zip(value.shape, _strides(value), strict=True)]
    below = sum(step for step in reach if step < 0)
    return start + below, start + sum(reach) - below + value.itemsize, place
