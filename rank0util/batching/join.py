"""Join the outputs of consecutive batches into the output of one call on everything."""

import dataclasses
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from rank0util.batching.records import fields_of, rebuilt
from rank0util.batching.rows import is_array

_USE_MAP = "or use map and combine the results yourself"


class SameLength(ValueError):
    """An output has one length in every batch. That proves nothing until one of them has been cut in two."""


def join(parts: Sequence[Any], rows: Sequence[int], where: str = "the output", *, trust: bool = False) -> Any:
    """Concatenate arrays, tensors and lists, and join tuples, mappings and dataclasses field by field.

    `rows` holds the number of input rows behind each part. With `trust`, outputs of one length are joined
    too.
    """
    first = parts[0]
    if any(_structure(part) != _structure(first) for part in parts):
        raise ValueError(f"BatchExecutor.run: {where} differs in type or fields from one batch to another")
    if first is None:
        return None
    is_record = isinstance(first, Mapping | tuple) or dataclasses.is_dataclass(first)
    if (is_record and _concatenation(first) is None) or _are_heads(parts, rows):
        fields = list(map(fields_of, parts))
        joined = {
            key: join([each[key] for each in fields], rows, f"{where}[{key!r}]", trust=trust)
            for key in fields[0]
        }
        return rebuilt(first, joined)
    concatenate = _concatenation(first)
    if concatenate is None:
        raise TypeError(
            f"BatchExecutor.run cannot join {where}, a {type(first).__name__} with no axis to join along. "
            f"Return one row for each item, such as a loss with reduction='none', {_USE_MAP}"
        )
    if len(shapes := {tuple(part.shape[1:]) for part in parts if is_array(part)}) > 1:
        raise ValueError(
            f"BatchExecutor.run cannot join {where}, whose rows have the shapes {sorted(shapes)[:3]}. Put "
            "the items along axis 0 and pad every batch to one width, return a list with an entry for each "
            f"item, {_USE_MAP}"
        )
    one_length = len(parts) > 1 and len(set(map(len, parts))) == 1 and len(first)
    if one_length and not trust:
        raise SameLength(
            f"BatchExecutor.run cannot join {where}, which has a length of {len(first)} whatever the size of "
            "the batch, as a sum over rows has. Return one row for each item, and several outputs as a "
            f"tuple, {_USE_MAP}"
        )
    return concatenate(parts)


def _are_heads(parts: Sequence[Any], rows: Sequence[int]) -> bool:
    """Whether the parts are lists of outputs that each cover the batch, and not of rows."""
    if not isinstance(parts[0], list) or not parts[0] or len(set(map(len, parts))) > 1:
        return False
    for part, count in zip(parts, rows, strict=True):
        if not all(is_array(entry) and entry.shape[:1] == (count,) for entry in part):
            return False
    return set(rows) != {len(parts[0])}


def _concatenation(first: Any) -> Callable[[Any], Any] | None:
    numpy, torch = sys.modules.get("numpy"), sys.modules.get("torch")
    if isinstance(first, list):
        return lambda parts: [element for part in parts for element in part]
    if torch and hasattr(type(first), "__torch_function__") and getattr(first, "ndim", 0) > 0:
        return lambda parts: torch.cat(list(parts))
    if numpy and isinstance(first, numpy.ndarray) and first.ndim:
        return lambda parts: (numpy.ma if hasattr(first, "mask") else numpy).concatenate(parts)
    return None


def _structure(part: Any) -> object:
    if isinstance(part, Mapping):
        return set(part.keys())
    return (type(part), len(part)) if isinstance(part, tuple) else type(part)
