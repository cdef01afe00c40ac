"""What the ranks compare of their arguments: the fields that count in the key. No file is looked at."""

import dataclasses
import os
import re
import sys
import types
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from rank0util.state.arguments import bind, counted
from rank0util.state.fields import Absent, ClassOnly, Identities, Memoised, all_fields
from rank0util.state.identities import declared_identity, known_identity
from rank0util.state.origins import is_library_class
from rank0util.state.values import Hasher, combine, hex_digest, is_device

# Where all of an object counts, these fields say which rank holds it.
PER_RANK = re.compile(
    r"(.*_)?(rank|gpu|device|pid)(_id|_index)?|(local_)?process_index|is_(main|master).*", re.I
)
_SIMPLE = (str, int, float, os.PathLike, type(None))
_DEPTH = 6


def argument_digests(
    function: Callable[..., Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    *,
    key: Identities | None = None,
) -> dict[str, str | None]:
    """Digests by labels such as `cfg.cutoff`.

    A value of None has the digest "None". What `key` names, devices and libraries' objects have no digest.
    """
    key = key or {}
    return {
        label: digest
        for name, argument in bind(function, args, kwargs, key).items()
        for field, value in counted(function, name, argument, key)
        for label, digest in _digests(field, value, key, _DEPTH)
    }


def _digests(label: str, value: Any, key: Identities, depth: int) -> Iterator[tuple[str, str | None]]:
    if label in key or is_device(label, value) or type(value) in (ClassOnly, Memoised):
        yield label, None
    elif value is None or value is Absent.FIELD:
        yield label, "None"
    elif depth and (fields := _compared_fields(value)) is not None:
        yield label, None
        for name, item in fields.items():
            if not PER_RANK.fullmatch(name):
                yield from _digests(f"{label}.{name}", item, key, depth - 1)
    else:
        yield label, _ComparingHasher().digest(value)


def _compared_fields(value: Any) -> dict[str, Any] | None:
    """All of a config. Of the user's other objects the settings, since ranks may well hold other data."""
    cls = type(value)
    if _is_config(cls):
        return all_fields(value)
    if (
        is_library_class(cls)
        or declared_identity(cls)
        or issubclass(type(value), (*_SIMPLE, dict, tuple, list))
    ):
        return None
    fields = all_fields(value)
    return fields and {
        name: item
        for name, item in fields.items()
        if not name.startswith("_")
        and (issubclass(type(item), _SIMPLE) or _is_config(type(item)) or name == "hparams")
    }


def _is_config(cls: type) -> bool:
    argparse = sys.modules.get("argparse")
    return declared_identity(cls) is None and (
        issubclass(cls, (types.SimpleNamespace, *([argparse.Namespace] if argparse else ())))
        or dataclasses.is_dataclass(cls)
        or any(hasattr(cls, name) for name in ("__attrs_attrs__", "__pydantic_fields__"))
        or (cls.__module__.startswith("omegaconf") and issubclass(cls, Mapping))
    )


class _ComparingHasher(Hasher):
    """Equal arguments must compare equal, so dicts are sorted. Objects may well differ between ranks."""

    _OBJECT = b"object"

    def digest(self, value: Any) -> str | None:
        try:
            token = self.token(value)
        except RecursionError:
            return None
        return None if token == self._OBJECT else hex_digest(token)

    def items(self, tokens: Iterable[bytes]) -> bytes:
        return combine("dict", sorted(tokens))

    def gradient(self, tensor: Any) -> list[bytes]:
        return []

    def unknown(self, value: Any) -> bytes:
        cls = type(value)
        if cls.__module__.startswith("omegaconf") and (resolved := known_identity(cls)):
            return self.token(resolved(value))
        return self._OBJECT
