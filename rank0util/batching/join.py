"""Join the outputs of consecutive batches into the output of one call on everything."""

import sys
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from typing import Any


def join(parts: Sequence[Any], where: str = "the output") -> Any:
    """Arrays, tensors and lists are concatenated; tuples and mappings are joined field by field."""
    first = parts[0]
    if any(_structure(part) != _structure(first) for part in parts):
        raise ValueError(f"BatchExecutor.run: {where} differs in type or fields from one batch to another")
    if first is None:
        return None
    if isinstance(first, Mapping):
        joined = {key: join([part[key] for part in parts], f"{where}[{key!r}]") for key in first}
        return type(first)(joined) if isinstance(first, OrderedDict) else joined
    if isinstance(first, tuple):
        fields = [join(column, f"{where}[{i}]") for i, column in enumerate(zip(*parts, strict=True))]
        is_struct = hasattr(first, "n_fields")  # What `tensor.max(dim)` returns.
        return getattr(first, "_make", type(first) if is_struct else tuple)(fields)
    if isinstance(first, list):
        return [element for part in parts for element in part]
    if getattr(first, "ndim", 0) > 0:
        numpy, torch = sys.modules.get("numpy"), sys.modules.get("torch")
        if torch and isinstance(first, torch.Tensor):
            return torch.cat(list(parts))
        if numpy and isinstance(first, numpy.ndarray):
            return (numpy.ma if hasattr(first, "mask") else numpy).concatenate(parts)
    raise TypeError(
        f"BatchExecutor.run cannot join {where}, a {type(first).__name__} with no axis to join along. "
        "Return one row for each item, or use map and combine the results yourself"
    )


def _structure(part: Any) -> object:
    if isinstance(part, Mapping):
        return set(part)
    return (type(part), len(part)) if isinstance(part, tuple) else type(part)
