"""Lines of numbers and names, as VASP prints them."""

import re

import numpy as np
from numpy.typing import NDArray

from rank0util.atoms.readers.text import CutError, Lines, excerpt, parse_numbers

_FUSED = re.compile(rb"(?<=\d)-(?=\d)")
"""A number that fills its field touches the one before it."""


def numbers_in(line: bytes, most: int) -> list[float]:
    """Raises ValueError."""
    return parse_numbers(b" ".join(_FUSED.sub(b" -", line).split()[:most]).decode())


def rows(lines: Lines, count: int, width: int) -> NDArray[np.float64]:
    """The first `width` numbers of each of the next `count` lines."""
    found: list[list[float]] = []
    for _ in range(count):
        if (line := lines.line()) is None:
            raise lines.error(
                f"the file ends after {len(found):,} of {count:,} lines of numbers", kind=CutError
            )
        try:
            found.append(numbers_in(line, width))
        except ValueError:
            found.append([])
        if len(found[-1]) < width:
            number, kind = lines.number, None if lines.line() else CutError
            raise lines.error(f"expected {width} numbers, but found {excerpt(line)}", number, kind)
    return np.array(found).reshape(count, width)


def element(label: bytes) -> str:
    """Of a potential's name, such as Li_sv, H1.25 or Fe/5a3c."""
    return re.split(r"[_/.\d]", label.decode())[0]
