"""Decide whether an exception or a piece of text reports that memory ran out.

Classes are known by name and messages by wording, so no framework is imported.
"""

import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace

from rank0util.oom.quoting import without_echoes, without_handled_errors, without_source
from rank0util.oom.rule import Memory
from rank0util.oom.rules import RULES
from rank0util.oom.search import first_rule, occurrences
from rank0util.oom.vocabulary import DEVICE_DEAD, PROCESS_ENDED

_COLOURS = re.compile(r"\x1b\[[\d;]{0,20}[A-Za-z]")
_REPORTS_FAILURE = re.compile(r"fail|error|exception|abort|unable|could not", re.IGNORECASE)


@dataclass(frozen=True)
class OomMatch:
    """What `classify_oom` found."""

    certain: bool
    """False for an error that is often about memory or size, and sometimes not."""
    retryable: bool
    """Whether a smaller batch can succeed in the same process."""
    memory: Memory | None
    """"device", "host" or "shm". None if the text does not say, or for a limit on size."""
    rule: str
    """The name of the rule that matched."""


def classify_oom(error_or_text: BaseException | str) -> OomMatch | None:
    """How an exception, or the text of one, is an out-of-memory error; None if it is not. Never raises."""
    try:
        if isinstance(error_or_text, BaseException):
            return _classify_chain(error_or_text)
        if isinstance(error_or_text, bytes):
            return _classify_text(error_or_text.decode(errors="replace"))
        return _classify_text(error_or_text) if isinstance(error_or_text, str) else None
    except MemoryError:
        # This is called when memory is short. Too little to read a message settles the matter.
        return _NO_MEMORY_LEFT


def is_oom(error_or_text: BaseException | str) -> bool:
    """Whether `classify_oom` is certain."""
    match = classify_oom(error_or_text)
    return match is not None and match.certain


_NO_MEMORY_LEFT = OomMatch(certain=False, retryable=True, memory="host", rule="memory-error")


def printed_lines(text: str) -> list[str]:
    """The lines of `text`, without terminal colours or the no-break spaces of a web page."""
    return _COLOURS.sub("", text).replace("\xa0", " ").splitlines()


def _classify_text(text: str) -> OomMatch | None:
    lines = without_handled_errors(without_source(printed_lines(text)))
    reported = without_echoes("\n".join(dict.fromkeys(line.rstrip() for line in lines)).lower())
    found = first_rule(RULES, reported)
    if found is None:
        return None
    rule, guessed = found
    certain = rule.certain and not guessed
    device_dead = _says(DEVICE_DEAD, reported)
    if device_dead and not certain and rule.retryable:
        return None  # A vague error from a dead device is a consequence of its death.
    retryable = rule.retryable and not device_dead and not _says(PROCESS_ENDED, reported)
    return OomMatch(certain, retryable, rule.memory, rule.name)


def _says(patterns: tuple[str, ...], text: str) -> bool:
    return any(next(occurrences(pattern, text), None) for pattern in patterns)


def _classify_chain(error: BaseException) -> OomMatch | None:
    matches = []
    hopeless = False
    for link, direct in _links(error):
        text = _text_of(link)
        hopeless = hopeless or _says(DEVICE_DEAD, text.lower())
        if match := _classify_text(text):
            matches.append(match if direct else replace(match, certain=False))
    if not matches:
        return None
    best = max(matches, key=lambda match: match.certain)
    return replace(best, retryable=not hopeless and all(match.retryable for match in matches))


def _links(error: BaseException) -> Iterator[tuple[BaseException, bool]]:
    """`error` and the errors behind it, each with whether it is known to have led to `error`."""
    pending = [(error, True)]
    seen = {}
    while pending:
        link, direct = pending.pop()
        if id(link) in seen:
            continue
        seen[id(link)] = link
        yield link, direct
        with suppress(Exception):  # An exception's class may override any attribute.
            if isinstance(link.__cause__, BaseException):
                pending.append((link.__cause__, direct))
            elif link.__context__ is not None and not link.__suppress_context__ and _may_wrap(link):
                pending.append((link.__context__, False))
            pending.extend((member, direct) for member in reversed(group_members(link)))


def group_members(error: BaseException) -> list[BaseException]:
    """The members of an exception group, built in or from the backport; none for any other error."""
    members = getattr(error, "exceptions", ())
    return [m for m in members if isinstance(m, BaseException)] if isinstance(members, tuple | list) else []


def _may_wrap(error: BaseException) -> bool:
    """Whether an error that was raised inside a handler could be passing on the one that was handled.

    A KeyError there is a bug in the handler. A bare "step failed" may be a `raise` that lacks its `from`.
    """
    built_in = next(kind for kind in type(error).__mro__ if kind.__module__ == "builtins")
    return built_in in (RuntimeError, Exception) and _REPORTS_FAILURE.search(_message(error)) is not None


def _text_of(error: BaseException) -> str:
    """The error as a traceback ends, but led by its base classes and its system error codes too."""
    parts = [
        kind.__name__ if kind.__module__ == "builtins" else f"{kind.__module__}.{kind.__name__}"
        for kind in reversed(type(error).__mro__[:-2])
    ]
    for name in ("errno", "winerror"):
        with suppress(Exception):
            parts.append(f"[{name} {getattr(error, name):d}]")
    return ": ".join([*parts, _message(error)])


def _message(error: BaseException) -> str:
    try:
        return str(error)
    except Exception:
        return ""
