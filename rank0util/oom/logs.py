"""Find the reports of memory running out in a job's log, and which of them ended the job."""

import re
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import accumulate, islice, tee

from rank0util.oom.classify import OomMatch, classify_oom, printed_lines
from rank0util.oom.quoting import without_source
from rank0util.oom.rule import phrases
from rank0util.oom.rules import RULES, UNNAMED
from rank0util.oom.search import occurrences

_BLOCK = 4096
"""Lines searched at once. Searching them one by one would be far slower."""
_LEAD_IN = 3
_LONGEST_TRACEBACK = 400
_STRAGGLERS = 2
"""Lines of progress that other ranks may still print after one has died."""

_PROGRESS = (
    r"step\W{1,3}\d", r"epoch\W{1,3}\d", r"iter(?:ation)?\W{1,3}\d", r"batch\W{1,12}\d+: ", r"loss\W{1,3}\d",
    r"\dit/s", r"\ds/it", r"training (?:is )?(?:finished|complete)",
)  # fmt: skip
_EXCEPTION = re.compile(r"[a-z](?:Error|Exception)(?::|\(|$)|what\(\):")
_WARNING = re.compile(r"\[W[\d\] ]|(?:^|\s)W\d{4} |: W |Warning:|\b(?:WARN|WARNING|INFO|DEBUG)\b|\bwarning:")
_RANK = re.compile(
    r"\[(?:rank ?|default)(\d+)\]|^\s*(\d+): |^\[\d+,(\d+)\]<std|\btask (\d+):|\b[Rr]ank[ =](\d+)"
)


@dataclass
class OomReport:
    """The lines of a log that report one kind of error in one way."""

    match: OomMatch
    strength: int
    """2 for an exception or a fatal error, 1 for another report of a failure, 0 for a warning or prose."""
    line: int = 0
    """Counted from 1. The first of the lines, or the first since the job last carried on after one."""
    text: str = ""
    traceback: str = ""
    """The one that this line ends, if any."""
    count: int = 0
    ranks: set[int] = field(default_factory=set)
    progress_before: int = 0
    """How many lines of training progress precede the last of the lines."""
    progress_after: int = 0

    @property
    def survived(self) -> bool:
        return self.progress_after > (_STRAGGLERS if self.strength else 0)


def oom_reports(lines: Iterable[str]) -> list[OomReport]:
    """Those in `lines`, led by the likeliest to have ended the job. Takes bounded memory."""
    reports: dict[tuple[OomMatch, int], OomReport] = {}
    progress = 0
    for block, start in _blocks(lines):
        numbers, printed, texts = map(list, zip(*block, strict=True))
        wordings = {pattern for rule in RULES for pattern in phrases(rule)}
        candidates, steps = _lines_with(texts, start, wordings, _PROGRESS)
        found = {index: match for index in candidates if (match := _classify_line(texts, index))}
        steps = [index for index in steps if index not in found]
        for index, match in found.items():
            strength, before = _strength(texts[index], match), progress + bisect_left(steps, index)
            report = reports.setdefault((match, strength), OomReport(match, strength))
            if not report.count or before - report.progress_before > _STRAGGLERS:
                report.line, report.text = numbers[index], texts[index].strip()
                report.traceback, report.ranks = _traceback(printed, texts, index), set()
            report.count, report.progress_before = report.count + 1, before
            report.ranks |= {_rank(texts[index])} - {-1}
        progress += len(steps)
    for report in reports.values():
        report.progress_after = progress - report.progress_before
    return sorted(reports.values(), key=_precedence)


def _precedence(report: OomReport) -> tuple[object, ...]:
    # Of errors with nothing between them, the later ones are mostly consequences of the first.
    unlikely = (not report.strength, report.survived, not report.match.certain, report.progress_after > 0)
    return (*unlikely, -report.strength, report.line)


def _blocks(lines: Iterable[str]) -> Iterator[tuple[list[tuple[int, str, str]], int]]:
    """Lists of (number, line, the line less any source code), each with the index of its first new line."""
    # A progress bar puts many printed lines into one line of the file.
    one, other = tee((number, text) for number, line in enumerate(lines, 1) for text in printed_lines(line))
    rows = ((*row, text) for row, text in zip(one, without_source(text for _, text in other), strict=True))
    carried: list[tuple[int, str, str]] = []
    while fresh := list(islice(rows, _BLOCK)):
        yield carried + fresh, len(carried)
        carried = fresh[-_LONGEST_TRACEBACK:]


def _lines_with(texts: list[str], start: int, *groups: Iterable[str]) -> Iterator[list[int]]:
    """For each group of patterns, the indices from `start` on of the lines that hold one."""
    lowered = [text.lower().rstrip() for text in texts[start:]]
    offsets = list(accumulate((len(text) + 1 for text in lowered), initial=0))
    whole = "\n".join(lowered)
    for patterns in groups:
        places = (match.start() for pattern in patterns for match in occurrences(pattern, whole))
        yield sorted({start + bisect_right(offsets, place) - 1 for place in places})


def _classify_line(texts: list[str], index: int) -> OomMatch | None:
    alone = classify_oom(texts[index])
    if alone and index and texts[index - 1].rstrip().endswith(":"):
        # The lines that lead up to "Last error:" say whose error it is.
        return classify_oom("\n".join(texts[max(0, index - _LEAD_IN) : index + 1])) or alone
    return alone


def _strength(text: str, match: OomMatch) -> int:
    if not match.retryable:
        return 2
    if _WARNING.search(text[:200]):
        return 0
    # These rules take any sentence that speaks of running out.
    return 2 if _EXCEPTION.search(text) else int(match.rule not in ("host-exhausted", UNNAMED))


def _rank(text: str) -> int:
    """-1 for a line that names none."""
    found = _RANK.search(text[:200])
    return int(found[found.lastindex or 0][:9]) if found else -1


def _traceback(printed: list[str], texts: list[str], index: int) -> str:
    """The frames above an error's line, without those of other ranks that are printed in between."""
    rank = _rank(printed[index])
    frames: list[str] = []
    for above in range(index - 1, max(-1, index - _LONGEST_TRACEBACK), -1):
        if _rank(printed[above]) != rank:
            continue
        if "Traceback (most recent call last)" in printed[above] or _EXCEPTION.search(texts[above]):
            break
        if printed[above] == texts[above] and not frames and index - above > _LONGEST_TRACEBACK // 10:
            break
        frames += [printed[above]] if printed[above] != texts[above] else []
    return "\n".join(reversed(frames))
