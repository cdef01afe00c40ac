"""The memory of a pandas table's columns, which the user's arrays may share.

A changed table is given its new state whole. Columns that the work did not move stay in their memory.
"""

import contextlib
import sys
from collections.abc import Iterator, Sequence
from typing import Any

from rank0util.base.origins import class_names
from rank0util.codec.faithful import is_lazy_copy


def is_table(value: Any) -> bool:
    return "pandas NDFrame" in class_names(type(value))


def columns_of(table: Any) -> dict[int, Any]:
    """The columns that NumPy holds, by position."""
    return {at: rows[row] for _, rows, positions in _blocks(table) for row, at in enumerate(positions)}


def unmoved_columns(before: dict[int, Any], table: Any) -> list[tuple[int, int]]:
    """The new and the old position of each column that lies where it lay `before`, if no other does."""
    places = {_place(column): at for at, column in before.items()}
    return [
        (at, places.pop(place))
        for at, column in columns_of(table).items()
        if (place := _place(column)) in places
    ]


@contextlib.contextmanager
def keeping_memory(table: Any, unmoved: Sequence[tuple[int, int]]) -> Iterator[None]:
    """Around giving the table its new state."""
    earlier = dict(unmoved)
    homes = {
        at: (rows, row)
        for block, rows, positions in _blocks(table)
        if rows.flags.writeable and not is_lazy_copy(block)
        for row, at in enumerate(positions)
    }
    yield
    for block, rows, positions in _blocks(table):
        places = [homes.get(earlier.get(at, -1), (None, 0)) for at in positions]
        for (home, row), column in zip(places, rows, strict=True):
            if home is not None:
                home[row] = column
        home, first = places[0]
        if home is not None and all(one is home and row == at for at, (one, row) in enumerate(places, first)):
            block.values = home[first : first + len(rows)] if block.values.ndim == 2 else home[first]


def _blocks(table: Any) -> Iterator[tuple[Any, Any, list[int]]]:
    """Each with its columns as the rows of an array, and their positions."""
    for block in table._mgr.blocks:
        if type(block.values) is sys.modules["numpy"].ndarray and block.values.size:
            is_series = block.values.ndim == 1
            yield (
                (block, block.values[None], [0]) if is_series else (block, block.values, list(block.mgr_locs))
            )


def _place(column: Any) -> tuple[Any, ...]:
    return column.ctypes.data, column.shape, column.strides, column.dtype
