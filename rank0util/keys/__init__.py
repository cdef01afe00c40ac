"""What identifies a call: its code, its arguments and its input files."""

from rank0util.keys.calls import CallKey, argument_digests, call_key, describe_difference, provenance
from rank0util.keys.files import FileSet
from rank0util.keys.paths import by_content
from rank0util.keys.short_repr import short_repr
from rank0util.keys.values import digest_of

__all__ = [
    "CallKey",
    "FileSet",
    "argument_digests",
    "by_content",
    "call_key",
    "describe_difference",
    "digest_of",
    "provenance",
    "short_repr",
]
