"""The keys of an `on_shards` call: one for each shard, and one for the merged result."""

import dataclasses
import pathlib
from collections.abc import Sequence
from typing import Any

from rank0util.state.arguments import Invocation
from rank0util.state.calls import FACTS, NAME_DIGITS, CallKey, Scope, keys_of
from rank0util.state.code import Parts
from rank0util.state.paths import Prober
from rank0util.state.short_repr import short_repr
from rank0util.state.tokens import parts_digest
from rank0util.state.walk import digest_of

_COMMON_PATHS = 16
_ALL_COMMON = "the other arguments"


def shard_keys(
    call: Invocation, common: CallKey, parameter: str, shards: Sequence[Any], directory: pathlib.Path
) -> list[CallKey]:
    """`common` is the key of the call without `parameter`. Each key's `changed_inputs` are its shard's."""
    origins, root, prober, each = call.origins(), call.root, Prober(), []
    for shard in shards:
        parts = Parts(origins, root, call.key, prober, follows_code=not common.scope.is_vouched)
        call.add_to(parts, {parameter: shard}, strict=True)
        parts.finish()
        parts.digests["the code and the other arguments"] = common.digest
        each.append((parts, {parameter: shard}))
    shared = _compact(common.scope)
    keys = keys_of(call, f"shard of {common.name}", each, directory)
    return [dataclasses.replace(own, scope=_joined(shared, own.scope)) for own in keys]


def whole_key(
    call: Invocation,
    common: CallKey,
    parameter: str,
    shards: Sequence[Any],
    keys: Sequence[CallKey],
    merge: object,
) -> CallKey:
    """Its `changed_inputs` are those of `common`."""
    merging = Parts(call.origins(), call.root, {}, Prober())
    merging.add_reached("merge", "", merge)
    merging.finish()
    own = keys_of(call, "", [(merging, {})], None)[0]
    each = [{label: digest for label, digest in key.parts.items() if digest != common.digest} for key in keys]
    parts = common.parts | {"shards": digest_of(repr(each)), "merge": own.digest}
    shared = len(common.scope.by_content)
    scope = own.scope._replace(
        by_content=[
            *common.scope.by_content,
            *(path for key in keys for path in key.scope.by_content[shared:]),
        ],
        facts=_all_facts([key.scope for key in (common, *keys, own)]),
        is_vouched=common.scope.is_vouched,
        directory=common.scope.directory,
    )
    digest = parts_digest(common.name, parts) + common.digest[-NAME_DIGITS:]
    arguments = {parameter: short_repr(shards), **common.arguments}
    return dataclasses.replace(common, digest=digest, parts=parts, scope=scope, arguments=arguments)


def _compact(scope: Scope) -> Scope:
    """A scope travels with each shard and into its record, so many common paths count as one."""
    if len(scope.named) <= _COMMON_PATHS:
        return scope
    facts = {**scope.facts, "named": {_ALL_COMMON: digest_of(sorted(scope.facts["named"].items()))}}
    return scope._replace(named=[("", _ALL_COMMON, _ALL_COMMON)], facts=facts)


def _joined(first: Scope, second: Scope) -> Scope:
    lists = ("named", "by_content", "in_globals", "libraries", "mentions", "doubts")
    joined: dict[str, Any] = {name: [*getattr(first, name), *getattr(second, name)] for name in lists}
    return first._replace(**joined, facts=_all_facts([first, second]))


def _all_facts(scopes: Sequence[Scope]) -> dict[str, dict[str, str]]:
    return {kind: dict(fact for scope in scopes for fact in scope.facts[kind].items()) for kind in FACTS}
