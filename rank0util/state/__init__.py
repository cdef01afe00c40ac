"""The one walk over code and objects: a call's key, what the ranks compare, and what the work has changed."""

from rank0util.state.arguments import Invocation
from rank0util.state.calls import CallKey, Scope, call_key, key_of
from rank0util.state.files import FileSet
from rank0util.state.hdf5 import missing_sources
from rank0util.state.identities import register_key
from rank0util.state.paths import by_content
from rank0util.state.shapes import without_cached_properties
from rank0util.state.walk import digest_of

__all__ = [
    "CallKey",
    "FileSet",
    "Invocation",
    "Scope",
    "by_content",
    "call_key",
    "digest_of",
    "key_of",
    "missing_sources",
    "register_key",
    "without_cached_properties",
]
