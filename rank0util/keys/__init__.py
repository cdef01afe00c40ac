"""What identifies a call: its code, its arguments and its input files."""

from rank0util.keys.calls import (
    CallKey,
    Identities,
    argument_digests,
    call_key,
    describe_difference,
    provenance,
)
from rank0util.keys.files import FileSet
from rank0util.keys.paths import by_content
from rank0util.keys.shards import shard_keys, whole_key
from rank0util.keys.short_repr import short_repr
from rank0util.keys.values import digest_of

__all__ = [
    "CallKey",
    "FileSet",
    "Identities",
    "argument_digests",
    "by_content",
    "call_key",
    "describe_difference",
    "digest_of",
    "provenance",
    "shard_keys",
    "short_repr",
    "whole_key",
]
