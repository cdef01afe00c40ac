"""Apply a function to items in batches that fit in memory: every item once, and in order."""

import math
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar

from rank0util.batching.host import HostMeter
from rank0util.batching.join import join
from rank0util.batching.pending import PendingItems, Portion, pending_rows
from rank0util.batching.rows import Rows, is_array, is_batch
from rank0util.batching.search import SizeSearch, Trial
from rank0util.batching.sizing import checked_size, fixed_size

if TYPE_CHECKING:
    import torch

R = TypeVar("R")


class BatchExecutor:
    """Runs work in batches, and finds a batch size that fits.

    `size` is where it starts and `max_size` the most it may reach, both in items or in the units of `cost`.
    It shrinks after an out-of-memory error, and tries a larger size again only now and then, so keep one
    executor for one kind of work. On an accelerator it also grows. On the CPU `map` and `run` work up to
    `size` from a single item, measuring each batch against the memory that is left. `device` is where the
    work runs: by default the pinned device, else any accelerator that torch has started, else the CPU.

    A function that runs collectives must not be batched this way, since each rank retries alone.
    """

    def __init__(
        self, size: int = 1024, *, max_size: int | None = None, device: "str | torch.device | None" = None
    ) -> None:
        most = math.inf if max_size is None else checked_size("max_size", max_size)
        self._search = SizeSearch(min(checked_size("size", size), most), most, _device_name(device))
        self._meter = HostMeter()
        self._metered: object = None

    def __rank0_key__(self) -> None:
        """A batch size never enters a cache key."""

    @property
    def size(self) -> int:
        """The present limit on a batch. Host memory may keep batches below it."""
        return fixed_size() or max(1, int(self._search.sizing.size))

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
        rows = Rows([items], self._search.warn_once)
        return self._results(lambda span: fn(*rows.part(span)), pending_rows(rows, cost), meter, fixed)

    def run(self, fn: Callable[..., Any], *arrays: Any, cost: Callable[..., float] | None = None) -> Any:
        """`fn(*arrays)`, computed on slices along axis 0, whose outputs are joined.

        An argument may also be a mapping, a tuple or a dataclass of arrays, or a batch of graphs. `cost` is
        called with one row of each argument.
        """
        warn = self._search.warn_once
        rows = Rows(arrays, warn)
        if not len(rows):
            return fn(*arrays)

        def on_span(span: range) -> tuple[Any, int]:
            # Joining one part copies it. CUDA graphs, for one, write each output over the last.
            return join([fn(*rows.part(span))], [len(span)], warn), len(span)

        meter = self._meter_for(fn, cost, rows.shapes)
        outputs, counts = zip(
            *self._results(on_span, pending_rows(rows, cost), meter, fixed_size()), strict=True
        )
        return join(outputs, counts, warn)

    def accumulate(
        self,
        model: "torch.nn.Module",
        loss_fn: "Callable[[Any, Any], torch.Tensor]",
        batch: Any,
        *,
        cost: Callable[[Any], float] | None = None,
        weight: Callable[[Any], Any] | None = None,
    ) -> "torch.Tensor":
        """In place of `loss_fn(model, batch).backward()`: add the gradient to `.grad`, and return the loss.

        `loss_fn(model, part)` returns the mean loss of a part of the batch. Parts are weighted by their rows,
        or by `weight(part)`, such as a count of tokens. If it raises, `.grad` is as it was.

        Under DistributedDataParallel every rank calls this, and each splits its batch as it needs. An error
        on one rank is raised on all.
        """
        from rank0util.batching.step import accumulate

        return accumulate(self._search, model, loss_fn, batch, cost, weight)

    def _meter_for(self, fn: object, cost: object, shapes: object = None) -> HostMeter:
        """What one function was measured to take says nothing about another."""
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
