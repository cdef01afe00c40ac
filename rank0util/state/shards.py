"""The keys of an `on_shards` call: one for each shard, and one for the merged result."""

import dataclasses
import inspect
import pathlib
from collections.abc import Callable, Sequence
from typing import Any

from rank0util.state.calls import CallKey, add_argument, keys_of
from rank0util.state.code import Parts
from rank0util.state.fields import Identities
from rank0util.state.short_repr import short_repr
from rank0util.state.values import digest_of, parts_digest

_COMMON_PATHS = 16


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
        add_argument(parts, function, parameter, shard, key)
        parts.finish()
        parts.digests["the code and the other arguments"] = common.digest
        calls.append((parts, {parameter: shard}))
    # A scope travels with each shard, so it holds only a few of the common paths. The rest get recorded.
    shared = common.scope._replace(located=common.scope.located[:_COMMON_PATHS])
    return [
        dataclasses.replace(own, scope=shared.joined(own.scope))
        for own in keys_of(f"shard of {common.name}", calls, directory)
    ]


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
    shared = len(common.scope.by_content)
    own = [{label: digest for label, digest in key.parts.items() if digest != common.digest} for key in keys]
    parts = common.parts | {"shards": digest_of(repr(own)), "merge": digest_of(merging.digests)}
    return dataclasses.replace(
        common,
        digest=parts_digest(common.name, parts) + common.digest[32:],
        parts=parts,
        scope=common.scope._replace(
            by_content=[
                *common.scope.by_content,
                *(path for key in keys for path in key.scope.by_content[shared:]),
            ],
            in_globals=sorted(merging.in_globals),
            libraries=sorted(merging.libraries.union(common.scope.libraries)),
            memoised=sorted(merging.memoised.union(*(key.scope.memoised for key in (common, *keys)))),  # type: ignore[type-var]
        ),
        arguments={parameter: short_repr(shards), **common.arguments},
    )
