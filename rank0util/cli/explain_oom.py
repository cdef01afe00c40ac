"""`rank0util explain-oom`: which memory ran out, where the log says so, and what to try."""

import argparse
import codecs
import gzip
import io
import sys
import zlib
from collections import Counter
from collections.abc import Iterator
from typing import IO, Any

from rank0util.errors import Rank0Error
from rank0util.oom.logs import Finding, findings
from rank0util.oom.rule import Memory
from rank0util.oom.rules import RULES

_SMALLER = "Use a smaller batch. rank0util.BatchExecutor finds one that fits."
_MEMORIES: dict[Memory | None, tuple[str, tuple[str, ...]]] = {
    "device": (
        "device memory (the GPU's or another accelerator's) ran out",
        (
            _SMALLER,
            "Check that each rank uses its own device, and that no other process holds it (`nvidia-smi`).",
            "If every rank scans the data before training, do that once with @rank0util.on_rank0.",
        ),
    ),
    "host": (
        "host memory (RAM) ran out",
        (
            _SMALLER,
            "Ask for more memory, or run fewer ranks or DataLoader workers on each node.",
            "If every rank loads the same data, load it once with @rank0util.on_rank0.",
        ),
    ),
    "shm": (
        "shared memory (/dev/shm) ran out",
        (
            "Enlarge /dev/shm: `docker run --shm-size`, or a memory-backed emptyDir in Kubernetes.",
            "Use fewer DataLoader workers, or a lower prefetch_factor.",
        ),
    ),
    None: ("a batch passed a limit on size, whatever memory was free", (_SMALLER,)),
}
_EXCERPT = 300


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "log", nargs="?", default="-", metavar="LOGFILE", help="plain or gzipped (default: standard input)"
    )


def run(args: argparse.Namespace) -> int:
    name = "standard input" if args.log == "-" else args.log
    if args.log == "-" and sys.stdin.isatty():
        raise Rank0Error("name a log file, or pipe a log in: rank0util explain-oom job.log")
    first: dict[tuple[str, bool], Finding] = {}
    counts: Counter[tuple[str, bool]] = Counter()
    with sys.stdin.buffer if args.log == "-" else open(args.log, "rb") as file:
        for finding in findings(_lines(file, name)):
            kind = (finding.match.rule, finding.match.certain)
            first.setdefault(kind, finding)
            counts[kind] += 1
    if not first:
        print(f"No out-of-memory error found in {name}.")
        print("The kernel kills a process without a word: see `dmesg`, or the scheduler's accounting.")
        return 0

    # Later errors are mostly consequences, so the first one that is certain leads.
    kinds = sorted(first, key=lambda kind: not first[kind].match.certain)
    print(_headline(first[kinds[0]], name, counts[kinds[0]]))
    print("\nWhat to try:")
    for step in _advice(first[kinds[0]]):
        print(f"  - {step}")
    for kind in kinds[1:]:
        print(f"\nAlso: {_headline(first[kind], name, counts[kind])}")
    return 0


def _lines(file: IO[bytes], name: str) -> Iterator[str]:
    source: Any = file if hasattr(file, "peek") else io.BufferedReader(file)
    if source.peek(2)[:2] == b"\x1f\x8b":
        source = gzip.GzipFile(fileobj=source)
    try:
        encoding = "utf-16" if source.peek(2)[:2] == codecs.BOM_UTF16_LE else "utf-8"
        with io.TextIOWrapper(source, encoding, errors="replace", newline="\n") as text:
            yield from text
    except (EOFError, zlib.error) as error:
        raise Rank0Error(f"{name} is a damaged gzip file: {error}") from None


def _headline(finding: Finding, name: str, count: int) -> str:
    what = _MEMORIES[finding.match.memory][0]
    verdict = f"Possibly {what}. This error has other causes too."
    if finding.match.certain:
        verdict = f"{what[0].upper()}{what[1:]}."
    more = f", and {count - 1} more like it" if count > 1 else ""
    excerpt = "".join(c if c.isprintable() else " " for c in finding.text[:_EXCERPT])
    excerpt += "..." if len(finding.text) > _EXCERPT else ""
    return f"{verdict}\n  {name}, line {finding.line}{more} (rule {finding.match.rule}):\n    {excerpt}"


def _advice(finding: Finding) -> list[str]:
    particular = [rule.advice for rule in RULES if rule.name == finding.match.rule and rule.advice]
    return [*particular, *_MEMORIES[finding.match.memory][1]]
