"""A batch sampler whose batches have about one cost, on every rank."""

import math
import sys
from collections.abc import Iterator, Mapping
from numbers import Real
from typing import TYPE_CHECKING, Any

import xxhash

from rank0util.batching.sizing import checked_size
from rank0util.ranks import world

if TYPE_CHECKING:  # `import rank0util` does not load NumPy.
    from numpy.typing import ArrayLike

    from rank0util.batching.packing import Packing


class BalancedBatchSampler:
    """Yields lists of indices whose `costs` add up to `max_cost` at most. Pass it as a `batch_sampler`.

    Each index comes once an epoch, on one rank, and an item that costs more than `max_cost` comes alone. All
    ranks have the same number of batches in every epoch, and the batches of one step cost about the same.
    Call `set_epoch` before each epoch, as for a `DistributedSampler`. `num_replicas` and `rank` default to
    those of the process group or, without one, of the launcher.
    """

    def __init__(
        self,
        costs: "ArrayLike",
        max_cost: float,
        *,
        shuffle: bool = True,
        seed: int = 0,
        num_replicas: int | None = None,
        rank: int | None = None,
    ) -> None:
        from rank0util.batching.packing import checked_costs

        self.costs, self.max_cost = checked_costs(costs), _checked_limit(max_cost)
        self.shuffle, self.seed, self.epoch = shuffle, _natural("seed", seed), 0
        self._given = num_replicas, rank
        self._packing = self._packed(self._place()[0])
        self._position = self._resume_at = 0

    def __len__(self) -> int:
        return self._packing_for(self._place()[0]).steps

    def __iter__(self) -> Iterator[list[int]]:
        # A generator, since a DataLoader with workers makes an iterator that it never uses.
        ranks, rank = self._place()
        items, ends = self._packing_for(ranks).of_rank(rank, self.epoch)
        self._position, self._resume_at = self._resume_at, 0
        for step in range(self._position, len(ends) - 1):
            self._position = step + 1
            yield items[ends[step] : ends[step + 1]].tolist()

    @property
    def sampler(self) -> "BalancedBatchSampler":
        """Lightning and accelerate call `set_epoch` on a batch sampler's `sampler`."""
        return self

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch's batches. A position that was loaded for this epoch is kept."""
        if _natural("epoch", epoch) != self.epoch:
            self.epoch, self._position, self._resume_at = int(epoch), 0, 0

    def state_dict(self, consumed: int | None = None) -> dict[str, Any]:
        """The epoch and the position in it, which are the same on every rank.

        A DataLoader with workers draws batches ahead. Then pass `consumed`, the number of this epoch's
        batches that have been trained on, or let torchdata's `StatefulDataLoader` save the state.
        """
        position = self._position if consumed is None else _natural("consumed", consumed)
        if position > len(self):
            raise ValueError(f"consumed is {position}, but an epoch has {len(self)} batches")
        return {"epoch": self.epoch, "position": position, **self._settings()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Have the next iteration go on from `state`. Within an epoch, the settings must be the same."""
        if not {"epoch", "position", *self._settings()} <= state.keys():
            raise ValueError(
                f"this is not the state of a BalancedBatchSampler: it has the keys {list(state)}"
            )
        changed = [name for name, value in self._settings().items() if state[name] != value]
        if changed and 0 < state["position"] < state["steps"]:
            raise ValueError(
                f"this state was saved within an epoch, with other {', '.join(changed)}, so items would be "
                "repeated or left out. Use the same, or begin the next epoch with set_epoch"
            )
        self.epoch = _natural("epoch", state["epoch"])
        finished = state["position"] >= state["steps"]
        self._position = self._resume_at = len(self) if finished else _natural("position", state["position"])

    def _settings(self) -> dict[str, Any]:
        return {
            "costs": xxhash.xxh3_64_hexdigest(self.costs.data),
            "max_cost": self.max_cost,
            "shuffle": bool(self.shuffle),
            "seed": self.seed,
            "num_replicas": self._place()[0],
            "steps": len(self),
        }

    def _place(self) -> tuple[int, int]:
        """Read at each use: Lightning starts the other ranks after a script has built its loaders."""
        dist = sys.modules.get("torch.distributed")
        if None not in self._given:
            found = (1, 0)
        elif dist and dist.is_available() and dist.is_initialized():
            found = dist.get_world_size(), dist.get_rank()
        else:
            found = world().size, world().rank
        ranks = found[0] if self._given[0] is None else checked_size("num_replicas", self._given[0])
        if self._given[1] is None and ranks not in (1, found[0]):
            raise ValueError(
                f"num_replicas is {ranks} and the job has {found[0]} ranks, so rank must be given too"
            )
        rank = found[1] % ranks if self._given[1] is None else _natural("rank", self._given[1])
        if rank >= ranks:
            raise ValueError(f"rank must be less than num_replicas, which is {ranks}, not {rank}")
        return ranks, rank

    def _packing_for(self, ranks: int) -> "Packing":
        if self._packing.ranks != ranks:
            self._packing = self._packed(ranks)
        return self._packing

    def _packed(self, ranks: int) -> "Packing":
        from rank0util.batching.packing import Packing

        return Packing(self.costs, self.max_cost, ranks, self.seed if self.shuffle else None)


def _checked_limit(max_cost: Any) -> float:
    value = max_cost.item() if hasattr(max_cost, "item") else max_cost
    if isinstance(value, bool) or not isinstance(value, Real):
        raise TypeError(f"max_cost must be a number, not {max_cost!r}")
    if not 0 < float(value) < math.inf:
        raise ValueError(f"max_cost must be positive and finite, not {max_cost}")
    return float(value)


def _natural(name: str, value: Any) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be an integer, not {value!r}")
    if value < 0:
        raise ValueError(f"{name} must not be negative, not {value}")
    return int(value)
