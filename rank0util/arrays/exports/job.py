"""What an export is given, and what it gives back."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from rank0util.arrays.lags import Lag
from rank0util.arrays.moments import Moments
from rank0util.arrays.request import Request
from rank0util.arrays.scan import Scanned
from rank0util.base.errors import DatasetError, Rank0Error


@dataclass(frozen=True)
class Job:
    paths: Sequence[str]
    request: Request
    """What the user chose. The export adds the arrays, the channels and the differences."""
    lags: tuple[Lag, ...]
    output: Path | None
    scan: Callable[[Sequence[str], Request], Scanned]

    @property
    def lag(self) -> Lag:
        if len(self.lags) > 1:
            raise Rank0Error("this trainer reads the differences at one lag")
        return self.lags[0] if self.lags else 1

    def required_output(self, what: str) -> Path:
        if self.output is None:
            raise Rank0Error(f"this export writes several arrays. Give --output {what}")
        if not os.access(self.output if self.output.exists() else self.output.parent, os.W_OK):
            raise Rank0Error(f"cannot write {self.output}: it is read-only, or its folder is missing")
        return self.output


@dataclass(frozen=True)
class GridExport:
    scanned: Scanned
    instructions: str
    text: str | None = None
    """What the trainer reads, if that is one text file."""
    save: Callable[[], None] | None = None
    """Otherwise, this writes it."""


def finite(name: str | None, moments: Moments, what: str = "values") -> Moments:
    if not np.isfinite(moments.std).all():
        raise DatasetError(f"cannot export {name}: among the selected steps, a channel has no finite {what}")
    return moments
