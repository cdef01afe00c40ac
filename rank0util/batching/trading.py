"""Batches that even out their costs by trading single items, many pairs of batches at once."""

import copy
import math
from typing import Any

import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray

Costs = NDArray[np.float64]
Numbers = NDArray[np.integer[Any]]

_CANDIDATES = 5
"""Of a batch's items, for one trade."""
_SPARE = 2
"""Empty places in each batch. Trading an item for one moves it."""
_PATIENCE = 12
"""Rounds of trades in which the overload may fail to fall by a fifth."""
_STIRS = 60
_FEW_BATCHES = 10_000
_PAIRS_AT_ONCE = 4096
_EMPTY = -1


class Batches:
    """Batch `b` has the places from `starts[b]` to `starts[b + 1]`, and spare ones at the end."""

    def __init__(self, items: Numbers, costs: Costs, starts: Numbers) -> None:
        count = len(starts) - 1
        self.loads: Costs = np.add.reduceat(costs, starts[:-1]) if count else np.zeros(0)
        self.kept: Numbers = np.arange(count)
        """The batches whose items have not been packed again elsewhere."""
        self._starts = starts
        self._items = np.concatenate([items, np.full(_SPARE * count, _EMPTY)], dtype=items.dtype)
        self._costs = np.concatenate([costs, np.zeros(_SPARE * count)])

    def level(self, limit: float, random: Generator) -> Numbers:
        """Trade until no batch is over `limit`, or that stalls. Returns those that still are."""
        count = len(self.loads)
        # With few batches, sorting them into steps does not even out a step.
        for _ in range(min(8, 1 + _FEW_BATCHES // (count + 1))):
            order = np.argsort(self.loads, kind="stable")
            self._trade(order[::-1][: count // 2], order[: count // 2], random)
        over, least, waited = np.flatnonzero(self.loads > limit), math.inf, 0
        while len(over) and waited < _PATIENCE:
            drawn = random.integers(count, size=(len(over), 4))
            partners = drawn[np.arange(len(over)), self.loads[drawn].argmin(axis=1)]
            light, at = np.unique(partners, return_index=True)
            free = self.loads[light] <= limit
            self._trade(over[at[free]], light[free], random)
            over = np.concatenate([over, light[free]])
            over = over[self.loads[over] > limit]
            overload = float((self.loads[over] - limit).sum())
            least, waited = (overload, 0) if overload < 0.8 * least else (least, waited + 1)
        return over

    def stirred(self, limit: float, random: Generator) -> "Batches":
        """A copy after random trades within `limit`, for an epoch whose own shuffle could not be levelled."""
        other = copy.deepcopy(self)
        half = len(self.kept) // 2
        for _ in range(_STIRS):
            order = random.permutation(self.kept)
            other._trade(order[:half], order[half : 2 * half], random, any_within=limit)
        return other

    def contents(self, chosen: Numbers) -> tuple[Numbers, Numbers]:
        """The items of the chosen batches, and for each the position of its batch in `chosen`."""
        sizes = np.diff(self._starts)[chosen] + _SPARE
        batch = np.repeat(np.arange(len(chosen)), sizes)
        offset = np.arange(len(batch)) - (np.cumsum(sizes) - sizes)[batch]
        spare = offset - (sizes - _SPARE)[batch]
        places = np.where(spare < 0, self._starts[chosen][batch] + offset, self._spare(chosen)[batch] + spare)
        items = self._items[places]
        return items[items != _EMPTY], batch[items != _EMPTY]

    def _trade(
        self, heavy: Numbers, light: Numbers, random: Generator, any_within: float | None = None
    ) -> None:
        """In each pair, swap the two places that best even out the loads; or any two items within a limit."""
        for start in range(0, len(heavy), _PAIRS_AT_ONCE):
            givers, takers = heavy[start : start + _PAIRS_AT_ONCE], light[start : start + _PAIRS_AT_ONCE]
            given, taken = self._candidates(givers, random), self._candidates(takers, random)
            moved = (self._costs[given][:, :, None] - self._costs[taken][:, None, :]).reshape(len(givers), -1)
            own, other = self.loads[givers, None], self.loads[takers, None]
            if any_within is None:
                misfit, worst = np.abs(moved - (own - other) / 2), (own - other)[:, 0] / 2 * (1 - 1e-9)
            else:
                filled = (self._items[given][:, :, None] >= 0) & (self._items[taken][:, None, :] >= 0)
                fits = filled.reshape(moved.shape) & (np.maximum(own - moved, other + moved) <= any_within)
                misfit, worst = random.random(moved.shape) - fits, np.zeros(len(givers))
            best = misfit.argmin(axis=1)
            (pairs,) = np.nonzero(misfit[np.arange(len(best)), best] < worst)
            row, column = np.divmod(best[pairs], taken.shape[1])
            self._swap(given[pairs, row], taken[pairs, column])
            self.loads[givers[pairs]] -= moved[pairs, best[pairs]]
            self.loads[takers[pairs]] += moved[pairs, best[pairs]]

    def _swap(self, first: Numbers, second: Numbers) -> None:
        arrays: list[NDArray[Any]] = [self._items, self._costs]
        for values in arrays:
            values[first], values[second] = values[second], values[first]

    def _candidates(self, batches: Numbers, random: Generator) -> Numbers:
        starts, sizes = (
            self._starts[batches, None],
            (self._starts[batches + 1] - self._starts[batches])[:, None],
        )
        own = starts + (random.integers(sizes) + np.arange(min(_CANDIDATES, sizes.max()))) % sizes
        return np.hstack([own, self._spare(batches)[:, None] + np.arange(_SPARE)])

    def _spare(self, batches: Numbers) -> Numbers:
        return int(self._starts[-1]) + _SPARE * batches
