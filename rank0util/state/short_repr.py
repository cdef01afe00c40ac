"""A few characters that tell a person which value this is."""

import os
import pathlib
from typing import Any

_ITEMS = 4
_LONGEST_WORD = 20


def short_repr(value: Any, depth: int = 2) -> str:
    """Calls no `__repr__` of the user's. Long text is left out unless it is a path: it may be a secret."""
    cls = type(value)
    if value is None or cls in (bool, float, complex) or (cls is int and value.bit_length() < 128):
        return repr(value)
    if cls is str:
        return repr(value) if len(value) <= _LONGEST_WORD or os.path.exists(value) else "<str>"
    if issubclass(cls, pathlib.PurePath):
        return f"Path({str(value)!r})"
    if cls in (list, tuple) and depth:
        items = [short_repr(item, depth - 1) for item in value[:_ITEMS]] + ["..."] * (len(value) > _ITEMS)
        return ("[{}]" if cls is list else "({},)" if len(value) == 1 else "({})").format(", ".join(items))
    if cls.__module__ in ("numpy", "torch") and cls.__name__ in ("ndarray", "Tensor"):
        return f"<{cls.__name__} {str(value.dtype).removeprefix('torch.')} {list(value.shape)}>"
    return f"<{cls.__name__}>"
