"""What identifies a call: its code, its arguments and its input files."""

from rank0util.state.arguments import named, package_of
from rank0util.state.calls import (
    CallKey,
    call_key,
    provenance,
)
from rank0util.state.comparison import argument_digests
from rank0util.state.fields import Identities, without_cached_properties
from rank0util.state.files import FileSet
from rank0util.state.hdf5 import missing_sources
from rank0util.state.identities import class_names, known_identity, no_effect, register_key
from rank0util.state.objects import LRU_CACHE
from rank0util.state.observed import (
    Observer,
    Record,
    Scope,
    depends_on,
    journals,
    note_untouched,
    observing,
    ready_to_observe,
    reporting_to,
)
from rank0util.state.origins import is_installed, is_library_class
from rank0util.state.paths import by_content
from rank0util.state.reach import Reach
from rank0util.state.shards import shard_keys, whole_key
from rank0util.state.short_repr import short_repr
from rank0util.state.source import has_matching_source, nested_code
from rank0util.state.values import digest_of, is_device

__all__ = [
    "LRU_CACHE",
    "CallKey",
    "FileSet",
    "Identities",
    "Observer",
    "Reach",
    "Record",
    "Scope",
    "argument_digests",
    "by_content",
    "call_key",
    "class_names",
    "depends_on",
    "digest_of",
    "has_matching_source",
    "is_device",
    "is_installed",
    "is_library_class",
    "journals",
    "known_identity",
    "missing_sources",
    "named",
    "nested_code",
    "no_effect",
    "note_untouched",
    "observing",
    "package_of",
    "provenance",
    "ready_to_observe",
    "register_key",
    "reporting_to",
    "shard_keys",
    "short_repr",
    "whole_key",
    "without_cached_properties",
]
