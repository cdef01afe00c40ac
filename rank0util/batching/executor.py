"""Apply a function to items in batches that fit in memory: every item once, and in order."""

import math
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar

from rank0util.batching.host import HostMeter
from rank0util.batching.pending import PendingItems, Portion, pending_rows
from rank0util.batching.rows import Rows, is_array, is_batch
from rank0util.batching.run import run_by_rows
from rank0util.batching.search import SizeSearch, StepSearch, Trial
from rank0util.batching.sizing import checked_size, fixed_size
from rank0util.processes import current_device

if TYPE_CHECKING:
    import torch

R = TypeVar("R")

_START = 1024


class BatchExecutor:
    """Runs work in batches, and finds a batch size that fits.

    `size` is where it starts and `max_size` the most it may reach, both in items or in the units of `cost`.
    By default `map` and `run` start at 1024, and `accumulate` with the whole batch.
    It shrinks after an out-of-memory error, and tries a larger size again only now and then, so keep one
    executor for one kind of work. On an accelerator it also grows. On the CPU `map` and `run` work up to
    `size` from a single item, measuring each batch against the memory that is left. `device` is where the
    work runs: by default the pinned device, else any accelerator that torch has started, else the CPU.

    A function that runs collectives must not be batched this way, since each rank retries alone.
    """

    def __init__(
        self,
        size: int | None = None,
        *,
        max_size: int | None = None,
        device: "str | torch.device | None" = None,
    ) -> None:
        most = math.inf if max_size is None else checked_size("max_size", max_size)
        given = most if size is None else min(checked_size("size", size), most)
        self._search = SizeSearch(min(_START, most) if size is None else given, most, _device_name(device))
        self._steps = StepSearch(given, most, _device_name(device))
        self._latest: SizeSearch = self._search
        self._meter = HostMeter()
        self._metered: object = None

    def __rank0_key__(self) -> None:
        """A batch size never enters a cache key."""

    @property
    def size(self) -> int:
        """The present limit on a batch. Host memory may keep batches below it."""
        return fixed_size() or max(1, int(min(self._latest.sizing.size, sys.maxsize)))

    def map(
        self,
        fn: Callable[[Any], R],
        items: Iterable[Any] | Any,
        *,
        cost: Callable[[Any], float] | None = None,
    ) -> Iterator[R]:
        """Yield `fn(batch)` lazily and in order.

        Arrays, alone or in a mapping, a tuple or a dataclass, and batches of graphs are split by row. The
        items of any other iterable come in lists. With `cost`, a batch holds items whose costs add up to the
        size at most, or one item that costs more. `fn` sees the items of a failed batch again, so it should
        change nothing until it has succeeded.
        """
        meter, fixed = self._meter_for(fn, cost), fixed_size()
        if is_array(items) or not is_batch(items):
            return self._results(fn, PendingItems(items, cost, sliced=is_array(items)), meter, fixed)
        rows = Rows([items])
        return self._results(lambda span: fn(*rows.part(span)), pending_rows(rows, cost), meter, fixed)

    def run(self, fn: Callable[..., Any], *arrays: Any, cost: Callable[..., float] | None = None) -> Any:
        """`fn(*arrays)`, computed on slices along axis 0, whose outputs are joined.

        An argument may also be a mapping, a tuple or a dataclass of arrays, or a batch of graphs. `cost` is
        called with one row of each argument. A model in training mode whose rows affect each other gets all
        of them at once.
        """
        rows = Rows(arrays)
        if not len(rows):
            return fn(*arrays)
        meter = self._meter_for(fn, cost, rows.shapes)
        results = partial(self._results, pending=pending_rows(rows, cost), meter=meter, fixed=fixed_size())

        def rows_within_size() -> int:
            return pending_rows(rows, cost).portion(self.size).count

        return run_by_rows(
            fn, arrays, rows, results, rows_within_size, self._search.device or current_device()
        )

    def accumulate(
        self,
        model: "torch.nn.Module",
        loss_fn: "Callable[[Any, Any], torch.Tensor | Mapping[Any, torch.Tensor]]",
        batch: Any,
        *,
        cost: Callable[[Any], float] | None = None,
        weight: Callable[[Any], Any] | Mapping[Any, Callable[[Any], Any]] | None = None,
        exact: bool = True,
    ) -> "torch.Tensor":
        """In place of `loss_fn(model, batch).backward()`: add the gradient to `.grad`, and return the loss.

        A batch that does not fit is split. `loss_fn(model, part)` returns the mean loss of a part, or a dict
        of terms to be added up. Parts are weighted by their rows, or by `weight(part)`: a count, such as of
        tokens, or a dict with one for each term. A split that would change the step raises
        `InexactSplitError`, unless `exact` is false. After any error, `.grad` and the buffers are as they
        were.

        Under DistributedDataParallel every rank calls this, and each splits its batch as it needs. An error
        on one rank is raised on all.
        """
        from rank0util.batching.step import accumulate

        self._latest = self._steps
        return accumulate(self._steps, model, loss_fn, batch, cost=cost, weight=weight, exact=exact)

    def _meter_for(self, fn: object, cost: object, shapes: object = None) -> HostMeter:
        """What one function was measured to take says nothing about another."""
        self._latest = self._search
        work = (_identity(fn), _identity(cost), shapes)
        if work != self._metered:
            self._meter, self._metered = HostMeter(), work
        return self._meter

    def _results(
        self, fn: Callable[[Any], R], pending: PendingItems, meter: HostMeter, fixed: int | None
    ) -> Iterator[R]:
        # A result is popped as it is yielded: a name for it would keep it alive through the next batch.
        while ready := self._next_result(fn, pending, meter, fixed):
            yield ready.pop()

    def _next_result(
        self, fn: Callable[[Any], R], pending: PendingItems, meter: HostMeter, fixed: int | None
    ) -> list[R]:
        trial = Trial(self._search, fixed)
        done = None
        while done is None:
            budget = fixed or min(trial.budget, meter.begin(probe=trial.device in (None, "cpu")))
            if not (fixed or trial.on_accelerator or pending.has_costs):
                budget = meter.allow_for_drift(budget)
            portion = pending.portion(budget)
            if not portion.count:
                return []
            done = trial.attempt(partial(_apply, fn, pending, portion), portion, pending.describe_first)
        pending.finish(portion)
        if not fixed:
            meter.end(portion)
        trial.finish(portion, at_limit=budget == trial.budget)
        return [done.value]


def _apply(fn: Callable[[Any], R], pending: PendingItems, portion: Portion) -> R:
    return fn(pending.batch(portion))


def _identity(fn: object) -> object:
    """The same for each closure or partial that one line of a loop makes."""
    fn = fn.func if isinstance(fn, partial) else fn
    return getattr(fn, "__code__", None) or id(fn)


def _device_name(device: object) -> str | None:
    if device is None:
        return None
    name = str(device)
    if not name[:1].isalpha():
        raise ValueError(f"device must be a name such as 'cpu' or 'cuda:0', not {device!r}")
    return "cpu" if name.startswith("cpu") else name
