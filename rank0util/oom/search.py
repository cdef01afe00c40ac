"""Find the first rule that a text satisfies, in time linear in the text."""

import re
from collections import deque
from collections.abc import Iterable, Iterator
from functools import cache
from itertools import islice

from rank0util.oom.rule import OomRule, phrases
from rank0util.oom.vocabulary import LOCKED_MEMORY, RECOVERED

_NEAR = 300
"""Characters on either side of a pattern in which a rule's `near` and `unless` are looked for."""
_MENTIONS = 50
"""How many mentions of one pattern are weighed at each end of a text."""

_ADVICE = re.compile(
    r"\b(?:avoid\w*|prevent\w*|if|whether|in case|risk"
    r"|(?:may|might|can|could) (?!be |not )|not an?\b)[^.:;,\n]*\Z"
    r"|\b(?:no|reduces?|without) (?:cuda |gpu )?\Z"
)
_HARMLESS = re.compile(f"{LOCKED_MEMORY}|{RECOVERED}")
_GUESS = re.compile(r"\b(?:possibl[ey]|probably|perhaps|likely|maybe|(?:may|might|could) be)\b[^.:;\n]*\Z")
_PATH_BEFORE = re.compile(r"(?:^|\s)\.{0,2}/[\w./-]*\Z")
_PATH_AFTER = re.compile(r"[\w-]*(?:/\w|\.(?!tried)[a-z])")


def first_rule(rules: Iterable[OomRule], text: str) -> tuple[OomRule, bool] | None:
    """The first rule that lower-case `text` satisfies, and whether the text only offers it as a guess."""
    mentions: dict[str, list[re.Match[str]]] = {}
    guessed = None
    for rule in rules:
        for pattern in phrases(rule):
            if pattern not in mentions:
                mentions[pattern] = _mentions(pattern, text)
            for match in mentions[pattern]:
                if _fits(rule, text[max(0, match.start() - _NEAR) : match.end() + _NEAR]):
                    if not _GUESS.search(_before(match)):
                        return rule, False
                    guessed = guessed or (rule, True)
    return guessed


def occurrences(pattern: str, text: str) -> Iterator[re.Match[str]]:
    """Every match of `pattern` in lower-case `text`."""
    return _compiled(pattern).finditer(text) if _plain_text(pattern) in text else iter(())


def _mentions(pattern: str, text: str) -> list[re.Match[str]]:
    matches = occurrences(pattern, text)
    ends = [*islice(matches, _MENTIONS), *deque(matches, maxlen=_MENTIONS)]
    return [
        match
        for match in ends
        if not (_ADVICE.search(_before(match)) or _in_path(match) or _HARMLESS.search(_line_around(match)))
    ]


def _line_around(match: re.Match[str]) -> str:
    before = match.string[max(0, match.start() - _NEAR) : match.start()].rpartition("\n")[2]
    return before + match.string[match.start() : match.end() + _NEAR].partition("\n")[0]


def _before(match: re.Match[str]) -> str:
    return match.string[max(0, match.start() - 60) : match.start()]


def _in_path(match: re.Match[str]) -> bool:
    first, last = match[0][:1], match[0][-1:]
    return bool(
        (first.isalpha() and _PATH_BEFORE.search(_before(match)))
        or (
            last.isalpha()
            and "/" not in match[0]
            and _PATH_AFTER.match(match.string, match.end(), match.end() + 60)
        )
    )


def _fits(rule: OomRule, window: str) -> bool:
    if rule.near is not None and not _compiled(rule.near).search(window):
        return False
    return rule.unless is None or not _compiled(rule.unless).search(window)


@cache
def _compiled(pattern: str) -> re.Pattern[str]:
    # Ignoring case is slow, and needless when the pattern is in lower case like the text.
    return re.compile(pattern, re.MULTILINE | (0 if pattern == pattern.lower() else re.IGNORECASE))


@cache
def _plain_text(pattern: str) -> str:
    """The longest text that every match of `pattern` is sure to contain; empty when in doubt."""
    if _compiled(pattern).flags & re.VERBOSE or re.search(r"\\[\dxuUN]|\[\^?\]", pattern):
        return ""
    rest = re.sub(r"\\.|\[(?:\\.|[^\]\\])*\]", ".", pattern)
    groups = 1
    while groups:
        rest, groups = re.subn(r"\([^()]*\)", ".", rest)
    if "|" in rest:
        return ""
    return max(re.split(r".?(?:[?*]|\{[\d,]*\})|[.+^$]", rest), key=len).lower()
