"""What the ranks compare of their arguments: the fields that count in the key. No file is looked at."""

import contextlib
import dataclasses
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from rank0util.base.origins import class_names, is_library_class
from rank0util.state.arguments import Invocation
from rank0util.state.fields import Absent, ClassOnly, Identities, Memoised, all_fields
from rank0util.state.identities import Text, declared_identity
from rank0util.state.shapes import DEFINITIONS, SEQUENCES, SETS, Shape, attributes_of, shape_of
from rank0util.state.tokens import PER_RANK, hex_digest, is_device
from rank0util.state.walk import Walk

_SIMPLE = (str, int, float, os.PathLike, type(None))
_CONFIGS = {"types SimpleNamespace", "argparse Namespace", "omegaconf DictConfig"}
_DEPTH = 6
_OBJECT = b"object"


def argument_digests(call: Invocation) -> dict[str, str | None]:
    """Digests by labels such as `cfg.cutoff`.

    A value of None has the digest "None". What `key` names, devices and libraries' objects have no digest.
    """
    return dict(pair for label, value in call.fields() for pair in _digests(label, value, call.key, _DEPTH))


def _digests(label: str, value: Any, key: Identities, depth: int) -> Iterator[tuple[str, str | None]]:
    for name in value.assigned if type(value) is ClassOnly else ():
        # To assign a field the value that it has is no change, and would not reach a rank that has another.
        earlier = attributes_of(value.value).get(name)
        if type(earlier) in (bool, int, str) and not PER_RANK.fullmatch(name):
            yield from _digests(f"{label}.{name}", earlier, key, 0)
    # A model's weights may differ until DDP sends rank 0's.
    is_weight = "." in label and "torch Parameter" in class_names(type(value))
    if label in key or is_weight or is_device(label, value) or type(value) in (ClassOnly, Memoised):
        yield label, None
    elif value is None or value is Absent.FIELD:
        yield label, "None"
    elif depth and (fields := _compared_fields(value)) is not None:
        yield label, None
        for name, item in fields.items():
            if not PER_RANK.fullmatch(name):
                yield from _digests(f"{label}.{name}", item, key, depth - 1)
    else:
        token = _OBJECT
        with contextlib.suppress(RecursionError):
            token = _DataOnly(between_ranks=True).token(value)
        yield label, None if token == _OBJECT else hex_digest(token)


def _compared_fields(value: Any) -> dict[str, Any] | None:
    """All of a config. Of the user's other objects the settings, since ranks may well hold other data."""
    cls = type(value)
    if _is_config(cls):
        return all_fields(value)
    if is_library_class(cls) or declared_identity(cls) or issubclass(cls, (*_SIMPLE, dict, tuple, list)):
        return None
    is_stream = "torch IterableDataset" in class_names(cls)  # Each rank may have been given its own files.
    return (fields := all_fields(value)) and {
        name: item
        for name, item in fields.items()
        if (
            name[:1] != "_"
            and (issubclass(type(item), _SIMPLE) or _is_config(type(item)) or name == "hparams")
        )
        or (is_stream and type(item) in (list, tuple, range))
    }


def _is_config(cls: type) -> bool:
    return declared_identity(cls) is None and (
        dataclasses.is_dataclass(cls)
        or not _CONFIGS.isdisjoint(class_names(cls))
        or any(hasattr(cls, name) for name in ("__attrs_attrs__", "__pydantic_fields__"))
    )


class _DataOnly(Walk):
    """Objects may well differ between ranks."""

    def _way(self, cls: type) -> Callable[[Any], bytes]:
        is_data = (
            issubclass(cls, (dict, bytearray, Text, *SEQUENCES, *SETS))
            or (shape_of(cls) in (Shape.VALUE, Shape.ARRAY) and not issubclass(cls, DEFINITIONS))
            or (dataclasses.is_dataclass(cls) and not declared_identity(cls))
            or (cls.__module__.startswith("omegaconf") and issubclass(cls, Mapping | Sequence))
        )
        return super()._way(cls) if is_data else lambda _: _OBJECT
