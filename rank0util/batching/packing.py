"""Divide items among a fixed number of batches of about one cost.

A shuffled order is cut into equal shares of the total cost, which leaves each batch off by up to an item.
Heavy batches then trade items with light ones. Few items move, so a batch mixes large and small ones as the
shuffle did, which sorting and first-fit do not. Where trading stalls, a few batches are packed again, largest
first.
"""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.random import Generator, default_rng

from rank0util.batching.trading import Batches, Costs, Numbers

_FILLS = (1, 0.985, 0.97, 0.955, 0.93, 0.9, 0.86, 0.8, 0.72, 0.64, 0.56, 0.48)
"""The shares of the limit that a batch may hold on average, tried in this order."""
_TRIAL_ITEMS = 20_000
"""A much larger dataset finds its fill on a sample of this many, or of `_TRIAL_BATCHES` if that is more."""
_TRIAL_BATCHES = 200


class Packing:
    """Settles the number of steps, which every epoch then keeps."""

    def __init__(self, costs: Costs, max_cost: float, ranks: int, seed: int | None) -> None:
        """With no `seed`, the items are not shuffled."""
        if len(costs) < ranks:
            raise ValueError(f"{ranks} ranks need {ranks} items at least, but there are {len(costs)}")
        self.ranks, self._costs, self._seed = ranks, costs, seed
        # However the user's own sum of fractions rounds, it must not pass the limit.
        exact_sums = np.array_equal(scaled := costs * 1024, scaled.round())
        self._limit = max_cost if exact_sums else max_cost * (1 - 1e-6)
        numbers = np.arange(len(costs), dtype=np.min_scalar_type(-len(costs) - 1))
        alone, self._shared = numbers[costs > self._limit], numbers[costs <= self._limit]
        self._alone = Batches(alone, costs[alone], np.arange(len(alone) + 1))
        self.steps, self._first = self._fewest_steps()

    def of_rank(self, rank: int, epoch: int) -> tuple[Numbers, Numbers]:
        """The rank's items in order, and the positions at which its batches begin and end."""
        random = default_rng([self._seed or 0, 0 if self._seed is None else epoch, 1])
        groups = self._first
        if epoch and self._seed is not None:
            anew = self._pack(self._shared, self._shared_batches(self.steps), random)
            groups = anew or [group.stirred(self._limit, random) for group in groups]
        groups = [*groups, self._alone]
        # Batches of neighboring loads make a step, so no rank waits long for another.
        loads = np.concatenate([group.loads[group.kept] for group in groups])
        steps = np.argsort(loads, kind="stable").reshape(self.steps, self.ranks)
        if self._seed is None:
            steps = np.sort(steps, axis=1)[np.argsort(steps.min(axis=1))]
        else:
            steps = random.permuted(steps, axis=1)[random.permutation(self.steps)]
        return _contents(groups, steps[:, rank])

    def _fewest_steps(self) -> tuple[int, list[Batches]]:
        most = len(self._costs) // self.ranks
        # A number that one shuffle of few items meets by luck would leave later epochs little choice.
        shuffles = 2 if len(self._shared) <= _TRIAL_ITEMS and self._seed is not None else 1
        for steps in self._steps_to_try(most):
            for shuffle in range(shuffles):
                random = default_rng([self._seed or 0, shuffle])
                if not (groups := self._pack(self._shared, self._shared_batches(steps), random)):
                    break
            if groups:
                return steps, groups
        if (count := self._shared_batches(most)) > 0:
            batches = _largest_first(self._shared, self._costs, self._costs[self._shared], count)
            if not len(batches.level(self._limit, default_rng(0))):
                return most, [batches]
        raise ValueError(
            f"these {len(self._costs)} items cannot give each of {self.ranks} ranks the same number of "
            "batches: too few of them fit together in one. Raise max_cost, or leave out "
            f"{len(self._costs) % self.ranks} of them"
        )

    def _steps_to_try(self, most: int) -> Iterator[int]:
        total, tried = float(self._costs[self._shared].sum()), 0
        size = max(_TRIAL_ITEMS, _TRIAL_BATCHES * len(self._shared) * self._limit / (total or 1))
        sample = default_rng(0).choice(self._shared, int(size)) if 2 * size < len(self._shared) else None
        for fill in _FILLS:
            count = max(math.ceil(total / (fill * self._limit)), min(1, len(self._shared)))
            steps = math.ceil((count + len(self._alone.kept)) / self.ranks)
            if tried < steps <= most and (sample is None or self._suits(sample, fill)):
                yield (tried := steps)

    def _suits(self, sample: Numbers, fill: float) -> bool:
        count = math.ceil(self._costs[sample].sum() / (fill * self._limit) * (1 - 1e-9))
        is_even = np.ptp(self._costs[sample]) == 0
        return (
            (fill < 1 or is_even)
            and 0 < count <= len(sample)
            and bool(self._pack(sample, count, default_rng(0)))
        )

    def _shared_batches(self, steps: int) -> int:
        return steps * self.ranks - len(self._alone.kept)

    def _pack(self, items: Numbers, count: int, random: Generator) -> list[Batches]:
        """`count` batches, none empty or over the limit; or nothing, if this shuffle gives none."""
        items = items if self._seed is None else random.permutation(items)
        batches = _cut_evenly(items, self._costs[items], count)
        if not len(over := batches.level(self._limit, random)):
            return [batches]
        for size in sorted({min(count, times * (len(over) + 2)) for times in (8, 64, 512)}):
            pool = np.union1d(over, random.choice(count, size, replace=False))
            pooled, _ = batches.contents(pool)
            # In only roughly descending order, or every epoch would bring the same items together.
            ranking = self._costs[pooled] * random.uniform(0.9, 1, len(pooled))
            repacked = _largest_first(pooled, self._costs, ranking, len(pool))
            if not len(repacked.level(self._limit, random)):
                batches.kept = np.delete(batches.kept, pool)
                return [batches, repacked]
        return []


def checked_costs(costs: Any) -> Costs:
    """A copy, or an error that says what is wrong with them."""
    given = np.asanyarray(costs.detach().cpu().double() if hasattr(costs, "detach") else costs)
    if given.ndim != 1 or given.dtype.kind not in "iuf":
        found = f"{given.dtype} values of shape {given.shape}" if given.ndim else f"a {type(costs).__name__}"
        raise ValueError(f"costs must be a sequence or an array with one number for each item, not {found}")
    if not len(given):
        raise ValueError("costs is empty: there is nothing to put in a batch")
    values: Costs = np.asarray(np.ma.filled(given.astype(np.float64), np.nan))
    if len(bad := np.flatnonzero(~((values >= 0) & (values < math.inf)))):
        raise ValueError(
            f"the cost of item {bad[0]} is {values[bad[0]]}; a cost must be finite and not negative"
        )
    return values


def _cut_evenly(items: Numbers, costs: Costs, count: int) -> Batches:
    if not count:
        return Batches(items, costs, np.zeros(1, np.int64))
    totals = np.cumsum(costs) if costs.any() else np.arange(1.0, len(costs) + 1)
    cuts = np.searchsorted(totals, np.arange(1, count) * totals[-1] / count, side="right")
    # Each batch gets an item, also beside one that costs more than a whole share.
    ahead = np.clip(np.maximum.accumulate(cuts - np.arange(1, count)), 0, len(costs) - count)
    return Batches(items, costs, np.concatenate([[0], ahead + np.arange(1, count), [len(costs)]]))


def _largest_first(items: Numbers, costs: Costs, ranking: Costs, count: int) -> Batches:
    """At each turn, deal an item to every batch that is within half an item of the lightest."""
    items = items[np.argsort(-ranking, kind="stable")]
    own = costs[items]
    batch, loads, dealt = np.arange(len(items)), own[:count].copy(), count
    while dealt < len(items):
        order = np.argsort(loads, kind="stable")
        turn = order[loads[order] <= loads[order[0]] + own[dealt] / 2][: len(items) - dealt]
        batch[dealt : dealt + len(turn)] = turn
        loads[turn] += own[dealt : dealt + len(turn)]
        dealt += len(turn)
    order = np.argsort(batch, kind="stable")
    return Batches(items[order], own[order], np.concatenate([[0], np.cumsum(np.bincount(batch))]))


def _contents(groups: list[Batches], chosen: Numbers) -> tuple[Numbers, Numbers]:
    """`chosen` numbers the batches of all groups in a row."""
    items, steps, first = [], [], 0
    for group in groups:
        (own,) = np.nonzero((first <= chosen) & (chosen < first + len(group.kept)))
        found, at = group.contents(group.kept[chosen[own] - first])
        items.append(found)
        steps.append(own[at])
        first += len(group.kept)
    step = np.concatenate(steps)
    return np.concatenate(items)[np.argsort(step, kind="stable")], np.concatenate(
        [[0], np.cumsum(np.bincount(step))]
    )
