"""Results on disk: entries, the lease on one, and the inventory of a cache directory."""

from rank0util.cache.store import Cache, Entry
from rank0util.cache_dir import cache_directory

__all__ = ["Cache", "Entry", "cache_directory"]
