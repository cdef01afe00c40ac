"""Take a mapping, a tuple or a dataclass apart, and make one of its kind with other values."""

import copy
import dataclasses
from collections import defaultdict
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from rank0util.state import without_cached_properties


def fields_of(record: Any) -> dict[Any, Any]:
    """By key, by position or by name."""
    if isinstance(record, Mapping):
        return dict(record.items())
    if isinstance(record, list | tuple):
        return dict(enumerate(record))
    # `__post_init__` may have derived further arrays from the fields.
    attributes = without_cached_properties(type(record), getattr(record, "__dict__", {}))
    derived = {name: value for name, value in attributes.items() if getattr(value, "shape", ())}
    return {field.name: getattr(record, field.name, None) for field in dataclasses.fields(record)} | derived


def rebuilt(record: Any, fields: dict[Any, Any]) -> Any:
    """One like `record`, which is left as it is, that holds `fields`."""
    if isinstance(record, Mapping):
        return _mapping(record, fields)
    if isinstance(record, list):
        return list(fields.values())
    if isinstance(record, tuple):
        is_struct = hasattr(record, "n_fields")  # What `tensor.max(dim)` returns.
        return getattr(record, "_make", type(record) if is_struct else tuple)(list(fields.values()))
    # Not through `__init__`, where `__post_init__` would convert the values a second time.
    other = copy.copy(record)
    attributes = getattr(other, "__dict__", {})
    for name in attributes.keys() - without_cached_properties(type(record), attributes):
        del attributes[name]
    for name, value in fields.items():
        object.__setattr__(other, name, value)
    return other


def _mapping(record: Mapping[Any, Any], fields: dict[Any, Any]) -> Mapping[Any, Any]:
    kind: Any = type(record)
    if kind is dict:
        return fields
    if isinstance(record, defaultdict):
        return defaultdict(record.default_factory, fields)
    for by_keyword in (False, True):
        # A mapping that neither call rebuilds, such as an open file, becomes a dict.
        with suppress(Exception):
            other: Mapping[Any, Any] = kind(**fields) if by_keyword else kind(fields)
            if all(other[key] is value for key, value in fields.items()):
                return other
    return fields
