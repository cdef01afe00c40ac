"""The items that are still to be processed. One leaves only when its batch has succeeded."""

import math
import reprlib
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any

from rank0util.batching.rows import Rows, length


@dataclass(frozen=True)
class Portion:
    """The first `count` pending items."""

    count: int
    cost: float
    full: bool
    """Whether the budget ended it, and not the end of the items."""


class PendingItems:
    """Hands out batches as slices of `items` if `sliced`, and as lists otherwise. Iterates `items` once."""

    def __init__(self, items: Any, cost: Callable[[Any], float] | None, *, sliced: bool) -> None:
        self._items = items if sliced else None
        self._cost = cost
        self._done = 0
        self._unread = _indexed(items) if sliced or _is_dataset(items) else iter(items)
        self._waiting: deque[tuple[Any, float]] = deque()

    @property
    def has_costs(self) -> bool:
        return self._cost is not None

    def portion(self, budget: float) -> Portion:
        """As many items as `budget` pays for, and at least one unless none is left."""
        if self._items is not None and self._cost is None:
            wanted = max(1, int(budget))
            count = min(wanted, length(self._items) - self._done)
            return Portion(count, count, count == wanted)
        count, total = 0, 0.0
        for cost in self._costs():
            if count and total + cost > budget:
                return Portion(count, total, full=True)
            count, total = count + 1, total + cost
            if self._cost is None and total + 1 > budget:
                return Portion(count, total, full=True)  # The next item's cost is known without reading it.
        return Portion(count, total, full=False)

    def batch(self, portion: Portion) -> Any:
        """A new slice or list, so that an attempt which empties its list loses nothing."""
        if self._items is not None:
            return self._items[self._done : self._done + portion.count]
        return [item for item, _ in islice(self._waiting, portion.count)]

    def finish(self, portion: Portion) -> None:
        self._done += portion.count
        for _ in range(min(portion.count, len(self._waiting))):
            self._waiting.popleft()

    def describe_first(self) -> str:
        """The next item, for an error message."""
        if not self._waiting:
            return f"item {self._done}"
        item, cost = self._waiting[0]
        details = [] if self._items is not None else [_short(item)]
        details += [] if self._cost is None else [f"cost {cost:.12g}"]
        return f"item {self._done} ({', '.join(details)})"

    def _costs(self) -> Iterator[float]:
        yield from (cost for _, cost in self._waiting)
        for item in self._unread:
            cost = self._cost_of(item)
            self._waiting.append((item if self._items is None else None, cost))
            yield cost

    def _cost_of(self, item: Any) -> float:
        cost = 1.0 if self._cost is None else float(self._cost(item))
        if not 0 <= cost < math.inf:
            index = self._done + len(self._waiting)
            raise ValueError(f"the cost of item {index} is {cost}; a cost must be finite and not negative")
        return cost or 1.0  # Free items would make a batch that no smaller budget can split.


def pending_rows(rows: Rows, cost: Callable[..., float] | None) -> PendingItems:
    """Hands out ranges of row numbers."""
    return PendingItems(range(len(rows)), cost and (lambda index: cost(*rows.row(index))), sliced=True)


def _is_dataset(items: object) -> bool:
    return not hasattr(items, "__iter__") and hasattr(items, "__len__")


def _indexed(items: Any) -> Iterator[Any]:
    return (items[index] for index in range(length(items)))


def _short(item: object) -> str:
    shape = getattr(item, "shape", None)
    return f"shape {tuple(shape)}" if isinstance(shape, tuple) else reprlib.repr(item)
