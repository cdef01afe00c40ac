"""Timing, peak memory, and the one line that each comparison prints."""

import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

# A child's peak memory starts at its parent's, so a small process stands between.
_WATCH = """
import os, subprocess, sys, time
start = time.perf_counter()
_, status, usage = os.wait4(subprocess.Popen(sys.argv[1:], stderr=subprocess.STDOUT).pid, 0)
print(time.perf_counter() - start, usage.ru_maxrss / 1024)
sys.exit(status > 0)
"""


@dataclass(frozen=True)
class Run:
    seconds: float
    mebibytes: float
    output: str


def median_times(*sides: Callable[[], object], rounds: int = 9) -> list[float]:
    """Each side's median wall time. The sides take turns, so that a slow spell of the machine hits all.

    On a shared machine the shortest time would favour the side that is brief enough to fit in a fast spell.
    """
    times: list[list[float]] = [[] for _ in sides]
    for _ in range(rounds):
        for side, own in zip(sides, times, strict=True):
            start = time.perf_counter()
            side()
            own.append(time.perf_counter() - start)
    return list(map(statistics.median, times))


def in_page_cache(path: Path) -> Path:
    """Read a file or a folder's files, so that no timing waits for the disk or for a write-back."""
    os.sync()
    for file in filter(Path.is_file, path.rglob("*")) if path.is_dir() else [path]:
        with open(file, "rb") as stream:
            while stream.read(1 << 20):
                pass
    return path


def run_process(*words: object, env: dict[str, str] | None = None) -> Run:
    watched = [sys.executable, "-S", "-c", _WATCH, *map(str, words)]
    result = subprocess.run(watched, capture_output=True, text=True, env=env, timeout=1800)
    if result.returncode:
        raise SystemExit(f"{words} failed:\n{result.stdout}{result.stderr}")
    *output, figures = result.stdout.splitlines()
    seconds, mebibytes = map(float, figures.split())
    return Run(seconds, mebibytes, "\n".join(output))


def require_equal(what: str, answers: Sequence[object]) -> None:
    if any(answer != answers[0] for answer in answers):
        raise SystemExit(f"{what}: the answers differ: {answers}")


def report(
    what: str, ratio: float, detail: str, *, least: float | None = None, most: float | None = None
) -> None:
    target = f"at least {least:g}" if least else f"at most {most:g}" if most else ""
    missed = bool((least is not None and ratio < least) or (most is not None and ratio > most))
    print(f"  {what:<42}{ratio:7.2f}  {target:<14}{'MISSED  ' * missed}{detail}", flush=True)
