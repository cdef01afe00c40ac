"""One training step on a batch that is split into parts: all of its gradient is added, or none."""

import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import Tensor, nn

from rank0util.batching.ddp import DdpStep, ddp_wrappers, refusal_of
from rank0util.batching.gradients import StepGradients
from rank0util.batching.pending import Portion, pending_rows
from rank0util.batching.rows import Rows
from rank0util.batching.search import SizeSearch, Trial
from rank0util.batching.sizing import fixed_size
from rank0util.ranks import forbid_collectives


@dataclass(frozen=True)
class _Part:
    span: range
    portion: Portion

    def describe(self) -> str:
        return f"item {self.span.start}"


def accumulate(
    search: SizeSearch,
    model: nn.Module,
    loss_fn: Callable[[Any, Any], Tensor],
    batch: Any,
    cost: Callable[[Any], float] | None,
    weight: Callable[[Any], Any] | None,
) -> Tensor:
    """See `BatchExecutor.accumulate`."""
    with _all_or_nothing(model) as gradients:
        rows = Rows([batch], search.warn_once, collated=True)
        if not len(rows):
            raise ValueError(
                "BatchExecutor.accumulate was given a batch with no rows, which has no mean loss"
            )
        trial = Trial(search, fixed_size(), training=True)

        def backward(span: range, share: float) -> Tensor:
            return gradients.backward(loss_fn(model, *rows.part(span)), share)

        def losses_of(parts: list[_Part]) -> list[Tensor]:
            """Empty if a part has failed."""
            losses = []
            for part, share in zip(parts, _shares(rows, parts, weight), strict=True):
                if share:  # The mean over no tokens is NaN.
                    done = trial.attempt(partial(backward, part.span, share), part.portion, part.describe)
                    if done is None:
                        return []
                    losses.append(done.value)
            return losses

        while not (losses := losses_of(parts := _split(rows, cost, trial.budget))):
            gradients.discard()
        trial.finish(max((part.portion for part in parts), key=lambda portion: (portion.full, portion.cost)))
        return sum(losses[1:], losses[0])


@contextmanager
def _all_or_nothing(model: nn.Module) -> Iterator[StepGradients]:
    """Commits the gradients if the block succeeds on every rank. Otherwise every rank raises."""
    with ExitStack() as stack:
        steps = []
        for wrapper in ddp_wrappers(model):
            steps.append(DdpStep(wrapper))
            stack.callback(steps[-1].restore)
        gradients = StepGradients(model.parameters())
        try:
            try:
                with forbid_collectives(refusal_of):
                    yield gradients
            except Exception as error:
                gradients.discard()
                with suppress(Exception):  # With a dead device or peer, this rank's own error says the most.
                    for step in steps[:1]:
                        step.agree(error, gradients)
                raise
            for step in steps:
                step.agree(None, gradients)
        except BaseException:
            gradients.roll_back()
            raise
        gradients.commit()
        for step in steps:
            step.reduce()


def _split(rows: Rows, cost: Callable[[Any], float] | None, budget: float) -> list[_Part]:
    pending, parts, left = pending_rows(rows, cost), [], len(rows)
    while left:
        if cost is None:
            # Parts of nearly one size, since a remainder of one row would fail in batch norm.
            count = math.ceil(left / math.ceil(left / max(1, int(budget))))
            portion = Portion(count, count, full=len(rows) >= budget)
        else:
            portion = pending.portion(budget)
        parts.append(_Part(pending.batch(portion), portion))
        pending.finish(portion)
        left -= portion.count
    return parts


def _shares(rows: Rows, parts: list[_Part], weight: Callable[[Any], Any] | None) -> list[float]:
    """Each part's share of the whole batch's mean loss."""
    weights = [float(len(part.span)) for part in parts]
    if weight is not None and len(parts) > 1:
        given = [float(weight(*rows.part(part.span))) for part in parts]
        if not all(0 <= each < math.inf for each in given):
            raise ValueError(f"a weight must be finite and not negative, but the parts weigh {given}")
        weights = given if any(given) else weights
    total = sum(weights)
    return [each / total for each in weights]
