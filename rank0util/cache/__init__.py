"""Results on disk: entries, the lease on one, and the inventory of a cache directory."""

from rank0util.base.cache_dir import cache_directory
from rank0util.cache import inventory
from rank0util.cache.inventory import ListedEntry, OwnFile
from rank0util.cache.store import Cache, Entry

__all__ = ["Cache", "Entry", "ListedEntry", "OwnFile", "cache_directory", "inventory"]
