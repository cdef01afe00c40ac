"""The exceptions that rank0util raises on purpose."""


class Rank0Error(Exception):
    """Base of every error that rank0util defines."""


class ComputeError(Rank0Error):
    """The work failed in another process. The message holds that process's traceback."""


class CoordinationError(Rank0Error):
    """The ranks could not meet, disagreed about a call, or lost one of their number."""


class CacheKeyError(Rank0Error):
    """An argument has no stable identity, so no cache key can be made from it."""


class BatchTooLargeError(Rank0Error):
    """One item alone runs out of memory."""


class DatasetError(Rank0Error):
    """A dataset is missing, malformed, ambiguous or past a stated limit."""
