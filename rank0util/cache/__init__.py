"""Results on disk, under keys made of code, arguments and input files."""

from rank0util.cache.files import FileSet
from rank0util.cache.keys import CallKey, argument_digests, call_key
from rank0util.cache.names import cache_directory
from rank0util.cache.paths import by_content
from rank0util.cache.store import Cache, Entry
from rank0util.cache.values import digest_of

__all__ = [
    "Cache",
    "CallKey",
    "Entry",
    "FileSet",
    "argument_digests",
    "by_content",
    "cache_directory",
    "call_key",
    "digest_of",
]
