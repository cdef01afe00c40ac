"""Bytes under a name: entries, the lease on one, and the inventory of a cache directory."""

from rank0util.cache import inventory, item_files
from rank0util.cache.directory import MEMO_FOLDER, cache_directory, is_own_name, size_limit
from rank0util.cache.inventory import ListedEntry, OwnFile
from rank0util.cache.memo import Memo
from rank0util.cache.store import Cache, Entry, provenance

__all__ = [
    "MEMO_FOLDER",
    "Cache",
    "Entry",
    "ListedEntry",
    "Memo",
    "OwnFile",
    "cache_directory",
    "inventory",
    "is_own_name",
    "item_files",
    "provenance",
    "size_limit",
]
