"""`rank0util explain-oom`: which memory ran out, where the log says so, and what to try."""

import argparse
import gzip
import io
import sys
import zlib
from collections.abc import Iterator
from typing import IO, Any

from rank0util.base.errors import Rank0Error
from rank0util.base.text import decode_pieces
from rank0util.oom import UNNAMED, OomReport, explain, oom_reports

_VERDICTS = {
    "device": "device memory (the GPU's or another accelerator's) ran out",
    "host": "host memory (RAM) ran out",
    "shm": "shared memory (/dev/shm) ran out",
    UNNAMED: "memory ran out, and the message does not say which",
    None: "a batch passed a limit on size, whatever memory was free",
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
    with sys.stdin.buffer if args.log == "-" else open(args.log, "rb") as file:
        reports = oom_reports(_lines(file, name))
    if not reports:
        print(f"No out-of-memory error found in {name}.")
        print("The kernel kills a process without a word: see `dmesg`, or the scheduler's accounting.")
        return 0

    print(_headline(reports[0], name))
    explanation = explain(reports[0])
    for title, sentences in (("What the log shows", explanation.facts), ("What to try", explanation.advice)):
        if sentences:
            print(f"\n{title}:", *sentences, sep="\n  - ")
    for report in reports[1:]:
        print(f"\nAlso: {_headline(report, name)}")
    return 0


def _lines(file: IO[bytes], name: str) -> Iterator[str]:
    """Only a newline ends one, so that they are numbered as `grep -n` does, whatever progress bars print."""
    source: Any = file if hasattr(file, "peek") else io.BufferedReader(file)
    if source.peek(2)[:2] == b"\x1f\x8b":
        source = gzip.GzipFile(fileobj=source)
    rest = ""
    try:
        for text in decode_pieces(iter(lambda: source.read(2**20), b"")):
            *lines, rest = (rest + text).split("\n")
            yield from (f"{line}\n" for line in lines)
    except (EOFError, zlib.error) as error:
        raise Rank0Error(f"{name} is a damaged gzip file: {error}") from None
    yield rest


def _headline(report: OomReport, name: str) -> str:
    what = _VERDICTS[UNNAMED if report.match.rule == UNNAMED else report.match.memory]
    verdict = f"Possibly {what}. This error has other causes too."
    if report.match.certain:
        verdict = f"{what[0].upper()}{what[1:]}."
    more = f", and {report.count - 1} more like it" if report.count > 1 else ""
    excerpt = "".join(c if c.isprintable() else " " for c in report.text[:_EXCERPT])
    excerpt += "..." if len(report.text) > _EXCERPT else ""
    text = f"{verdict}\n  {name}, line {report.line}{more} (rule {report.match.rule}):\n    {excerpt}"
    encoding = sys.stdout.encoding or "utf-8"  # A batch job may have an ASCII locale.
    return text.encode(encoding, "backslashreplace").decode(encoding)
