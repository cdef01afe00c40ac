"""How far apart the two values of a difference are: a number of steps, or a time."""

import numbers
import re
from datetime import timedelta
from typing import Any

import numpy as np

from rank0util.base.errors import DatasetError

Lag = int | timedelta
_SECONDS = {"w": 604_800, "d": 86_400, "h": 3600, "m": 60, "s": 1}
_TIME = re.compile(r"(\d+\.?\d*) ?(w|weeks?|d|days?|h|hrs?|hours?|m|min|minutes?|s|sec|seconds?|D|H)")


def parse_lag(given: Any) -> Lag:
    lag = given
    if (
        isinstance(given, numbers.Integral | str)
        and not isinstance(given, np.timedelta64)
        and str(given).isdecimal()
    ):
        lag = int(given)
    elif isinstance(given, str) and (match := _TIME.fullmatch(given.strip())):
        lag = timedelta(seconds=float(match[1]) * _SECONDS[match[2][0].lower()])
    elif isinstance(given, np.timedelta64 | timedelta):
        lag = timedelta(seconds=float(np.timedelta64(given) / np.timedelta64(1, "s")))
    if type(lag) not in (int, timedelta) or lag <= type(lag)(0):
        raise DatasetError(f"a lag is a number of steps or a time such as 6h, above zero, not {given!r}")
    return lag  # type: ignore[no-any-return]


def lag_text(lag: Lag) -> str:
    """As `parse_lag` reads it, and as anemoi names a tendency."""
    if isinstance(lag, int):
        return str(lag)
    unit = next((unit for unit in "dhm" if not lag.total_seconds() % _SECONDS[unit]), "s")
    return f"{lag.total_seconds() / _SECONDS[unit]:.12g}{unit}"
