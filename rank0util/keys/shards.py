"""The keys of an `on_shards` call: one for each shard, and one for the merged result."""

import dataclasses
import inspect
import pathlib
from collections.abc import Callable, Sequence
from typing import Any

from rank0util.keys.calls import CallKey, Identities, add_argument, keys_of
from rank0util.keys.code import Parts
from rank0util.keys.short_repr import short_repr
from rank0util.keys.values import digest_of


def shard_keys(
    function: Callable[..., Any],
    common: CallKey,
    parameter: str,
    shards: Sequence[Any],
    *,
    key: Identities,
    version: object,
    directory: pathlib.Path,
) -> list[CallKey]:
    """`common` is the key of the call without `parameter`. Each key's `changed_inputs` are its shard's."""
    template = Parts(inspect.unwrap(function), follow_classes=version is None, ignored=key)
    calls = []
    for shard in shards:
        parts = template.blank()
        add_argument(parts, common.name, parameter, shard, key)
        parts.finish()
        parts.digests["the code and the other arguments"] = common.digest
        calls.append((parts, {parameter: shard}))
    return keys_of(f"shard of {common.name}", calls, directory)


def whole_key(
    function: Callable[..., Any],
    common: CallKey,
    parameter: str,
    shards: Sequence[Any],
    keys: Sequence[CallKey],
    merge: object,
) -> CallKey:
    """Its `changed_inputs` are those of `common`."""
    merging = Parts(inspect.unwrap(function), follow_classes=True, ignored=())
    merging.add_variable("merge", "", merge, track_files=False)
    merging.finish()
    own = [{label: digest for label, digest in key.parts.items() if digest != common.digest} for key in keys]
    parts = common.parts | {"shards": digest_of(own), "merge": digest_of(merging.digests)}
    return dataclasses.replace(
        common,
        digest=digest_of([common.name, sorted(parts.items())]) + common.digest[32:],
        parts=parts,
        arguments={parameter: short_repr(shards), **common.arguments},
    )
