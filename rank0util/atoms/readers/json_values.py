"""JSON, and the arrays that ASE writes into it."""

import json
from typing import Any

import numpy as np
import orjson

_NESTED = (dict, list)


def parse(text: bytes | str) -> Any:
    try:
        return orjson.loads(text)
    except orjson.JSONDecodeError:  # Python writes NaN and Infinity, which orjson refuses.
        return json.loads(text)


def loads(text: bytes | str) -> Any:
    """As `ase.io.jsonio.decode`, for arrays and cells."""
    return _restored(parse(text))


def _restored(value: Any) -> Any:
    if type(value) is not dict:
        return (
            list(map(_restored, value)) if type(value) is list and value and type(value[0]) is dict else value
        )
    if "__ndarray__" in value:
        shape, dtype, numbers = value["__ndarray__"]
        return (
            numbers
            if not dtype.startswith(("float", "int", "uint", "bool"))
            else np.fromiter(numbers, dtype, len(numbers)).reshape(shape)
        )
    if value.get("__ase_objtype__") == "cell":
        return _restored(value["array"])
    for key, item in value.items():
        if type(item) in _NESTED and item:
            value[key] = _restored(item)
    return value
