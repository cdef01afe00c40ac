"""Find the lines of a job's log that report memory running out."""

from bisect import bisect_right
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import accumulate, islice, tee

from rank0util.oom.classify import OomMatch, classify_oom, printed_lines
from rank0util.oom.quoting import without_source
from rank0util.oom.rule import phrases
from rank0util.oom.rules import RULES
from rank0util.oom.search import occurrences

RETRYING = "retrying with a smaller batch"

_BLOCK = 4096
"""Lines searched at once. Searching them one by one would be far slower."""
_LEAD_IN = 3


@dataclass(frozen=True)
class Finding:
    """One line of a log, counted from 1, and what it reports."""

    line: int
    text: str
    match: OomMatch


def findings(lines: Iterable[str]) -> Iterator[Finding]:
    """Each report in `lines`, in order, in bounded memory."""
    # A progress bar puts many printed lines into one line of the file.
    numbers, texts = tee(
        (number, text) for number, line in enumerate(lines, 1) for text in printed_lines(line)
    )
    reported = zip((number for number, _ in numbers), without_source(text for _, text in texts), strict=True)
    carried: list[tuple[int, str]] = []
    while fresh := list(islice(reported, _BLOCK)):
        block = carried + fresh
        block_texts = [text for _, text in block]
        for index in _candidates(block_texts):
            if index >= len(carried) and (match := _classify_line(block_texts, index)):
                yield Finding(block[index][0], block_texts[index].strip(), match)
        carried = block[-_LEAD_IN:]


def _candidates(texts: list[str]) -> list[int]:
    lowered = [text.lower().rstrip() for text in texts]
    starts = list(accumulate((len(text) + 1 for text in lowered), initial=0))
    whole = "\n".join(lowered)
    patterns = {pattern for rule in RULES for pattern in phrases(rule)}
    return sorted(
        {bisect_right(starts, match.start()) - 1 for each in patterns for match in occurrences(each, whole)}
    )


def _classify_line(texts: list[str], index: int) -> OomMatch | None:
    if RETRYING in texts[index]:
        return None  # The executor recovered from this one.
    alone = classify_oom(texts[index])
    if alone and index and texts[index - 1].rstrip().endswith(":"):
        # The lines that lead up to "Last error:" say whose error it is.
        return classify_oom("\n".join(texts[max(0, index - _LEAD_IN) : index + 1])) or alone
    return alone
