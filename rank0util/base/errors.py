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


class InexactSplitError(Rank0Error):
    """A batch has to be split, and its parts would not give the whole batch's result."""


class DatasetError(Rank0Error):
    """A dataset is missing, malformed, ambiguous or past a stated limit."""


def also_a(kind: type[Rank0Error], error: Exception, message: str) -> Exception:
    """An error with `message`, caused by `error`, that both `except kind` and `except type(error)` catch."""
    original = type(error)
    # The original class may build its text, and rebuild itself, from arguments that we do not know.
    members = {"__str__": lambda _: message, "__reduce__": lambda _: (kind, (message,))}
    try:
        bases = (original,) if issubclass(original, kind) else (kind, original)
        both: Exception = original.__new__(
            type(original.__name__, bases, {**members, "__module__": original.__module__})
        )
        both.args = (message,)
    except TypeError:
        both = kind(message)
    both.__cause__ = error
    return both
