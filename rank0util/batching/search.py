"""What an executor has learned about sizes, and the attempts at one batch that teach it more."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import TypeVar

from rank0util.base.log import logger
from rank0util.batching.accelerator import AcceleratorMeter
from rank0util.batching.pending import Portion
from rank0util.batching.recovery import Done, active_backends, attempt
from rank0util.batching.sizing import Sizing
from rank0util.processes import current_device

T = TypeVar("T")

_LONGEST_WAIT = 64
"""Steps that are split without trying the whole batch."""


class SizeSearch:
    """Lives as long as its executor."""

    def __init__(self, start: float, max_size: float, device: str | None) -> None:
        self.sizing = Sizing(start, max_size)
        self.start = start
        self.device = device
        self.accelerator = AcceleratorMeter()
        self._warned: set[str] = set()

    def warn_once(self, message: str, topic: str | None = None) -> None:
        """Log `message`, unless it or another on the same `topic` has been logged."""
        if (topic or message) not in self._warned:
            self._warned.add(topic or message)
            logger.warning("%s", message)


class StepSearch(SizeSearch):
    """For steps, whose batches come ready made. One of `start` or less is first tried whole.

    One large sample should not get the batches after it split. But where every batch is too large, trying
    each whole would waste half a step, so the wait doubles with each failure in a row.
    """

    def __init__(self, start: float, max_size: float, device: str | None) -> None:
        super().__init__(start, max_size, device)
        self.rehearsed = False
        self.refusal: str | None = None
        """Why an earlier batch could not be split."""
        self.volatile: set[str] = set()
        """See `Snapshot`."""
        self._failures_in_a_row = 0
        self._wait = 0

    def should_try_whole(self, cost: Callable[[], float]) -> bool:
        if self._wait and cost() >= self.sizing.failed:
            self._wait -= 1
            return False
        return self.start == math.inf or cost() <= self.start

    def note_whole(self, *, fitted: bool) -> None:
        self._failures_in_a_row = 0 if fitted else self._failures_in_a_row + 1
        self._wait = 0 if fitted else min(2 ** (self._failures_in_a_row - 1) - 1, _LONGEST_WAIT)


class Trial:
    """The attempts at one batch. They change the search only if one succeeds: else the item was at fault."""

    def __init__(self, search: SizeSearch, fixed: int | None, *, training: bool = False) -> None:
        self.device = search.device or current_device()
        self._search = search
        self._sizing = search.sizing
        self._fixed = fixed
        self._training = training
        self._retried = False

    @property
    def budget(self) -> float:
        return self._fixed or self._sizing.size

    @property
    def on_accelerator(self) -> bool:
        return bool(active_backends(None)) if self.device is None else self.device != "cpu"

    def attempt(
        self, work: Callable[[], T], portion: Portion, first_item: Callable[[], str]
    ) -> Done[T] | None:
        """The result of `work` on `portion`; or None, with a smaller budget, if it should be tried again."""
        worked = self._sizing.worked
        ramps_up = not (self._training or self.on_accelerator)
        own_choice = portion.cost > self._search.start or self._sizing.failed < math.inf or ramps_up
        grown = own_choice and 0 < worked < portion.cost

        def on_unknown(error: Exception) -> None:
            self._sizing = replace(self._sizing, size=worked)
            self._search.warn_once(
                f"a batch of {portion.cost:.12g} raised {type(error).__name__}: {error}. Going back to "
                f"{worked:.12g}, which has worked. If the size is the cause, set max_size",
                topic=type(error).__name__,
            )

        done = attempt(
            work,
            size=portion.cost,
            device=self.device,
            last=first_item if portion.count == 1 else None,
            fixed=bool(self._fixed),
            on_unknown=on_unknown if grown and not (self._fixed or self._retried) else None,
            collective_free=self._training,
        )
        if done is None:
            self.shrink_below(portion.cost)
        return done

    def shrink_below(self, cost: float) -> None:
        self._sizing, self._retried = self._sizing.after_failure(cost), True

    def finish(self, largest: Portion, *, at_limit: bool = True) -> None:
        """The batch is done. `at_limit` says that the budget, and not host memory, has limited its size."""
        if self._fixed:
            return
        sizing = self._sizing.after_success(largest.cost)
        if self._retried:
            sizing = sizing.after_retries()
        elif at_limit and largest.full and 2 * largest.cost > sizing.size and sizing.size < sizing.max_size:
            most = self._search.start
            if self.on_accelerator and (growth := self._search.accelerator.growth(self.device)) is not None:
                fits = largest.cost * growth
                most = fits if fits == math.inf else math.floor(fits)
            sizing = sizing.grown(most, bisect=self.on_accelerator)
        self._search.sizing = sizing
