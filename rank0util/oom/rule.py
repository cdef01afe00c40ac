"""What a rule of the out-of-memory classifier is."""

import re
from dataclasses import KW_ONLY, dataclass
from typing import Literal, get_args

Memory = Literal["device", "host", "shm"]


@dataclass(frozen=True)
class OomRule:
    """One kind of out-of-memory message. All patterns are regular expressions, and ignore case."""

    name: str
    patterns: str | tuple[str, ...]
    """Any one of these must occur in the message, which starts with the names of the exception's classes."""
    _: KW_ONLY
    memory: Memory | None = "device"
    """None if the message does not say, or for a limit on size."""
    certain: bool = True
    """False for a message that is often about memory and sometimes not."""
    retryable: bool = True
    """Whether a smaller batch can succeed in the same process."""
    near: str | None = None
    """This must also occur, within a few lines of the pattern."""
    unless: str | None = None
    """This must not occur within a few lines of the pattern."""
    vendor: str = ""
    source: str = ""
    """Where the wording can be seen."""
    example: str = ""
    """A message that the rule matches."""
    advice: str = ""
    """What to try, beyond what helps with this memory in general."""


def phrases(rule: OomRule) -> tuple[str, ...]:
    """The rule's patterns, whether it was given one or several."""
    return (rule.patterns,) if isinstance(rule.patterns, str) else tuple(rule.patterns)


def check(rule: OomRule) -> None:
    """Raise for a rule that would fail, or match everything, at the moment when memory has run out."""
    if rule.memory is not None and rule.memory not in get_args(Memory):
        raise ValueError(f"OomRule {rule.name!r}: memory must be one of {get_args(Memory)} or None")
    if not phrases(rule):
        raise ValueError(f"OomRule {rule.name!r} has no pattern")
    for pattern in (*phrases(rule), rule.near, rule.unless):
        try:
            matches_anything = pattern is not None and re.search(pattern, "")
        except (re.error, TypeError) as error:
            raise ValueError(f"OomRule {rule.name!r}: {pattern!r} is not a pattern: {error}") from None
        if matches_anything:
            raise ValueError(f"OomRule {rule.name!r}: {pattern!r} matches an empty message")
