"""Apply a function to items in batches that fit in memory: every item once, and in order."""

import math
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar

from rank0util.batching.backlog import Backlog, Portion, is_array, length
from rank0util.batching.host import HostMeter
from rank0util.batching.join import join
from rank0util.batching.recovery import Done, active_backends, attempt
from rank0util.batching.sizing import Sizing, checked_size, fixed_size
from rank0util.devices import current_device

if TYPE_CHECKING:
    import torch

R = TypeVar("R")


class BatchExecutor:
    """Runs work in batches, and finds a batch size that fits.

    `size` is where it starts and `max_size` the most it may reach, both in items or in the units of `cost`.
    It shrinks after an out-of-memory error and remembers the result, so keep one executor for one kind of
    work. On an accelerator it also grows. On the CPU it works up to `size` from a single item, measuring
    each batch against the memory that is left. `device` is where the work runs: by default the pinned
    device, else any accelerator that torch has started, else the CPU.

    A function that runs collectives must not be batched this way, since each rank retries alone.
    """

    def __init__(
        self, size: int = 1024, *, max_size: int | None = None, device: "str | torch.device | None" = None
    ) -> None:
        most = math.inf if max_size is None else checked_size("max_size", max_size)
        self._sizing = Sizing(min(checked_size("size", size), most), most)
        self._device = _device_name(device)
        self._meter = HostMeter()
        self._metered: object = None

    def __rank0_key__(self) -> None:
        """A batch size never enters a cache key."""

    @property
    def size(self) -> int:
        """The present limit on a batch. Host memory may keep batches below it."""
        return fixed_size() or max(1, int(self._sizing.size))

    def map(
        self, fn: Callable[[Any], R], items: Iterable[Any], *, cost: Callable[[Any], float] | None = None
    ) -> Iterator[R]:
        """Yield `fn(batch)` lazily and in order. A batch is a slice of an array or tensor, else a list.

        With `cost`, a batch holds items whose costs add up to the size at most, or one item that costs more.
        `fn` sees the items of a failed batch again, so it should change nothing until it has succeeded.
        """
        backlog = Backlog(items, cost, sliced=is_array(items))
        return self._results(fn, backlog, self._meter_for(fn, cost), fixed_size())

    def run(self, fn: Callable[..., Any], *arrays: Any) -> Any:
        """`fn(*arrays)`, computed on slices along axis 0. Joins arrays, tensors, lists, tuples and dicts."""
        lengths = list(map(length, arrays))
        if len(set(lengths)) != 1:
            raise ValueError(f"BatchExecutor.run needs arrays of one length along axis 0, not {lengths}")
        if not lengths[0]:
            return fn(*arrays)

        def on_rows(rows: range) -> Any:
            # Joining one part copies it. CUDA graphs, for one, write each output over the last.
            return join([fn(*(array[rows.start : rows.stop] for array in arrays))])

        backlog = Backlog(range(lengths[0]), None, sliced=True)
        shapes = [getattr(array, "shape", ())[1:] for array in arrays]
        return join(list(self._results(on_rows, backlog, self._meter_for(fn, None, shapes), fixed_size())))

    def _meter_for(self, fn: object, cost: object, shapes: object = None) -> HostMeter:
        """What one function was measured to take says nothing about another."""
        work = (_identity(fn), _identity(cost), shapes)
        if work != self._metered:
            self._meter, self._metered = HostMeter(), work
        return self._meter

    def _results(
        self, fn: Callable[[Any], R], backlog: Backlog, meter: HostMeter, fixed: int | None
    ) -> Iterator[R]:
        # A result is popped as it is yielded: a name for it would keep it alive through the next batch.
        while ready := self._next_result(fn, backlog, meter, fixed):
            yield ready.pop()

    def _next_result(
        self, fn: Callable[[Any], R], backlog: Backlog, meter: HostMeter, fixed: int | None
    ) -> list[R]:
        device = self._device or current_device()
        # Kept only if a smaller batch succeeds. Otherwise the fault was the item's, and not the size's.
        sizing = self._sizing
        done: Done[R] | None = None
        while done is None:
            budget = fixed or min(sizing.size, meter.begin(probe=device in (None, "cpu")))
            portion = backlog.portion(budget)
            if not portion.count:
                return []
            done = attempt(
                partial(_apply, fn, backlog, portion),
                size=portion.cost,
                device=device,
                last=backlog.describe_first if portion.count == 1 else None,
                fixed=bool(fixed),
            )
            sizing = sizing.after_success(portion.cost) if done else sizing.after_failure(portion.cost)
        backlog.finish(portion)
        if not fixed:
            meter.end(portion)
            filled = portion.full and budget == sizing.size and 2 * portion.cost > budget
            first_try = sizing.failed == self._sizing.failed
            self._sizing = sizing.grown() if filled and first_try and _is_accelerator(device) else sizing
        return [done.value]


def _apply(fn: Callable[[Any], R], backlog: Backlog, portion: Portion) -> R:
    return fn(backlog.batch(portion))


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


def _is_accelerator(device: str | None) -> bool:
    return bool(active_backends(None)) if device is None else device != "cpu"
