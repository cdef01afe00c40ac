"""Progress of long work: a bar on a terminal, and otherwise a line in the log now and then."""

import sys
import time
from typing import Any

from rank0util.base.log import logger

_FIRST_LINE_SECONDS = 5.0
_FIRST_LINE_BESIDE_OTHERS = 30.0
_LONGEST_SILENCE = 600.0


class Progress:
    """Work that runs `beside_others` has no bar, and logs only once it has taken long."""

    def __init__(
        self,
        title: str,
        total: int | None,
        unit: str,
        *,
        doing: str = "scanning",
        beside_others: bool = False,
    ) -> None:
        self._title, self._total, self._unit = title, total, unit
        self._done, self._start, self._next_line = 0, time.monotonic(), _FIRST_LINE_SECONDS
        self._bar: Any = None
        if beside_others:
            self._next_line = _FIRST_LINE_BESIDE_OTHERS
        elif sys.stderr is not None and (sys.stderr.isatty() or "ipykernel" in sys.modules):
            from tqdm import tqdm

            self._bar = tqdm(total=total, desc=f"{title}: {doing}", unit=f" {unit}", leave=False)

    def advance(self, count: int) -> None:
        self._done += count
        seconds = time.monotonic() - self._start
        if self._bar is not None:
            self._bar.update(count)
        elif count and seconds >= self._next_line and self._done != self._total:
            self._next_line = seconds + min(seconds, _LONGEST_SILENCE)
            of = f" of {self._total:,}" if self._total else ""
            logger.info(
                "%s: %s%s %s done after %.0f s", self._title, f"{self._done:,}", of, self._unit, seconds
            )

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
