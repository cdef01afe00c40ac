"""Cells that do not come as three vectors in the file itself."""

import math
from typing import Any

import numpy as np

from rank0util.base.errors import DatasetError

NO_CELL = (0.0,) * 9
ASK_FOR_CELL = (
    "Give it with --cell A B C, or say --cell none if the frames are not periodic (cell= in Python)"
)


def given_cell(cell: Any) -> tuple[float, ...] | None:
    """The user's cell as nine numbers, which are zeros for "none"."""
    if cell is None:
        return None
    try:
        words = np.ravel(cell).tolist()
        numbers = list(NO_CELL if words == ["none"] else map(float, words))
        if len(numbers) in (3, 6):
            numbers = from_lengths_and_angles(*(numbers + [90.0] * 3)[:6])
        if len(numbers) != 9:
            raise ValueError(f"it has {len(numbers)} numbers")
    except (TypeError, ValueError) as error:
        raise DatasetError(
            f'a cell is 3 lengths, 3 lengths and 3 angles, 9 numbers or "none", unlike {cell!r}: {error}'
        ) from None
    return tuple(numbers)


def from_lengths_and_angles(a: float, b: float, c: float, *degrees: float) -> list[float]:
    """The first vector along x and the second in the xy plane. Raises ValueError."""
    if min(a, b, c) > 0 and all(0 < angle < 180 for angle in degrees):
        cos_a, cos_b, cos_c = (0.0 if angle == 90 else math.cos(math.radians(angle)) for angle in degrees)
        sin_c = math.sqrt(1 - cos_c**2)
        y = (cos_a - cos_b * cos_c) / sin_c if sin_c else math.inf
        height_squared = 1 - cos_b**2 - y * y
        if height_squared > 0:
            return [a, 0.0, 0.0, b * cos_c, b * sin_c, 0.0, c * cos_b, c * y, c * math.sqrt(height_squared)]
    raise ValueError(f"no cell has the lengths {a:g}, {b:g}, {c:g} and the angles {list(degrees)}")
