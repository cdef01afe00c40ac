"""One step on a batch that is split if it does not fit: all of its effect, or none."""

import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, cast

from torch import Tensor, nn

from rank0util.base.errors import InexactSplitError, also_a
from rank0util.batching.ddp import (
    DdpStep,
    ddp_wrappers,
    refusal_of,
    refuse_if_inside_ddp,
    synchronise_buffers,
)
from rank0util.batching.exactness import TOO_FEW_ROWS, Inexact, whole_of
from rank0util.batching.gradients import StepGradients
from rank0util.batching.metrics import replay
from rank0util.batching.passes import Outcome, Passes, Report, State, Task
from rank0util.batching.pending import Portion, pending_rows
from rank0util.batching.probes import Prober, Run, Sketch
from rank0util.batching.recovery import Done, attempt
from rank0util.batching.rows import Rows
from rank0util.batching.search import StepSearch, Trial
from rank0util.batching.shares import BadWeight, Shares, weighted_sum, weighted_terms
from rank0util.batching.sizing import fixed_size
from rank0util.ranks import forbid_collectives


@dataclass(frozen=True)
class Result:
    """Of the whole batch."""

    loss: Tensor | None
    report: Report
    was_split: bool = False


@dataclass(frozen=True)
class _Part:
    span: range
    portion: Portion

    def describe(self) -> str:
        return f"item {self.span.start}"


def accumulate(
    search: StepSearch, model: nn.Module, loss_fn: Callable[[Any, Any], Any], batch: Any, **options: Any
) -> Tensor:
    """See `BatchExecutor.accumulate`."""

    def forward(part: Any) -> tuple[Any, Report]:
        if (loss := loss_fn(model, part)) is None:
            raise TypeError("loss_fn must return the mean loss of its part, not None")
        return loss, {}

    return cast(Tensor, train(search, Task(model, forward, **options), partial(_as_one_part, batch)).loss)


def train(search: StepSearch, task: Task, batch: Callable[[], Any]) -> Result:
    """Add the gradient of `batch()` to `.grad`, averaged over the ranks under DDP."""
    with _all_or_nothing(task.model) as (gradients, on_failure):
        step = _Step(search, task, batch(), gradients)
        on_failure.callback(step.undo)
        return step.run()


def evaluate(search: StepSearch, task: Task, batch: Any) -> Result:
    """A step with no backward pass. The ranks need not agree on it, nor have as many."""
    for wrapper in ddp_wrappers(task.model):
        synchronise_buffers(wrapper)
    with forbid_collectives(refusal_of):
        return _Step(search, task, batch, None).run()


class _Step:
    def __init__(self, search: StepSearch, task: Task, batch: Any, gradients: StepGradients | None) -> None:
        self._search, self._task, self._batch, self._gradients = search, task, batch, gradients
        self._trial = Trial(search, fixed_size(), training=True)
        self._start = State(task.model, batch, search.volatile)

    def run(self) -> Result:
        result = self._try_whole() or self._in_parts()
        self._start.note_volatile()
        if self._task.exact and not self._search.rehearsed:
            self._search.rehearsed = result.was_split or self._rehearse()
        return result

    def undo(self) -> None:
        with suppress(Exception):  # The error that ended the step says more.
            self._start.restore()

    @cached_property
    def _rows(self) -> Rows:
        try:
            return Rows([self._batch], collated=True)
        except (TypeError, ValueError) as error:
            raise InexactSplitError(f"this batch cannot be split. {error}") from None

    @cached_property
    def _total_cost(self) -> float:
        return pending_rows(self._rows, self._task.cost).portion(2**62).cost

    def _try_whole(self) -> Result | None:
        if fixed_size() or not self._search.should_try_whole(lambda: self._total_cost):
            return None
        done = attempt(self._whole, size=None, device=self._trial.device, collective_free=True)
        self._search.note_whole(fitted=done is not None)
        if done is None:
            self._begin_again()
            self._trial.shrink_below(self._total_cost)
        return done.value if done else None

    def _whole(self) -> Result:
        loss, report = self._task.forward(self._batch)
        if loss is None or self._gradients is None:
            return Result(None, report)
        total = weighted_sum(weighted_terms(loss, {None: 1}))
        self._gradients.backward(total, self._task.backward)
        return Result(total.detach(), report)

    def _in_parts(self) -> Result:
        while True:
            parts = _split(self._rows, self._task.cost, self._trial.budget)
            if len(parts) == 1:
                done = self._trial.attempt(self._whole, parts[0].portion, parts[0].describe)
                result = done.value if done else None
            else:
                result = self._try_parts(parts)
            if result:
                self._trial.finish(
                    max((part.portion for part in parts), key=lambda each: (each.full, each.cost))
                )
                return result
            self._begin_again()

    def _try_parts(self, parts: list[_Part]) -> Result | None:
        spans = [part.span for part in parts]
        passes, outcomes = self._passes(spans, self._start), []
        for part in (part for part in parts if passes.has_weight(part.span)):
            done = self._attempt(passes, part)
            if done is None:
                return None
            outcomes.append(done.value)
        losses = [outcome.loss for outcome in outcomes if outcome.loss is not None]
        needs_merging = self._task.exact or any(outcome.report for outcome in outcomes)
        report = self._merge(passes, spans, outcomes) if needs_merging else {}
        return Result(sum(losses[1:], losses[0]) if losses else None, report, was_split=True)

    def _attempt(self, passes: Passes, part: _Part) -> Done[Outcome] | None:
        try:
            return self._trial.attempt(
                partial(passes.run, part.span, self._gradients), part.portion, part.describe
            )
        except (ValueError, IndexError) as error:
            if len(part.span) > 1 or isinstance(error, BadWeight):
                raise
            message = f"the batch has to be split, but one row alone raises {error!r}. {TOO_FEW_ROWS}"
            raise also_a(InexactSplitError, error, message) from error

    def _merge(self, passes: Passes, spans: list[range], outcomes: list[Outcome]) -> Report:
        """Leave the model as the whole batch would have, and return its report."""
        parameters = self._parameters() if self._task.exact else []
        sketch = Sketch(parameters)
        for parameter in parameters:
            sketch.add(parameter)
        final = self._start if self._task.exact else State(self._task.model, None, self._search.volatile)
        try:
            prober = Prober(passes, parameters, self._trial.device)
            whole = whole_of(self._task, prober, spans, Run(outcomes, [sketch.bins]))
            if self._task.exact and self._search.refusal and not whole.was_compared:
                raise Inexact(self._search.refusal)
        except Inexact as error:
            self._search.refusal = str(error)
            raise InexactSplitError(
                f"a batch of {len(self._rows)} has to be split into {len(spans)} parts, but {error}"
            ) from error.__cause__
        final.model.restore()
        for change, value in whole.changes:
            change.assign(value)
        self._start.metrics.restore()
        with self._task.context():
            return replay(self._start.metric_objects, whole.report)

    def _rehearse(self) -> bool:
        """Warn now if a batch that does not fit could not be split. False if this batch cannot show it."""
        after = State(self._task.model, self._batch, self._search.volatile)
        try:
            self._start.batch.restore()
        except InexactSplitError:
            after.restore()
            return False  # The next step will keep a copy of the tensor that this one has changed.
        try:
            if (count := len(self._rows)) < 2:
                return False
            spans = [range(count // 2), range(count // 2, count)]
            passes = self._passes(spans, after.with_batch_of(self._start))
            whole_of(self._task, Prober(passes, self._parameters(), self._trial.device), spans, None)
        except (Inexact, InexactSplitError) as error:
            self._search.refusal = str(error)
            self._search.warn_once(f"running out of memory would end this run, because {error}")
        finally:
            after.restore()
        return True

    def _passes(self, spans: list[range], start: State) -> Passes:
        shares = Shares(self._task.weight, lambda span: self._rows.part(span)[0], spans)
        return Passes(self._task, self._rows, shares, start)

    def _parameters(self) -> list[Tensor]:
        return self._gradients.parameters if self._gradients else []

    def _begin_again(self) -> None:
        if self._gradients:
            self._gradients.discard()
        self._start.restore()


@contextmanager
def _all_or_nothing(model: nn.Module) -> Iterator[tuple[StepGradients, ExitStack]]:
    """Commits the gradients if the block succeeds on every rank. Otherwise every rank raises.

    Also yields a stack of what else to undo then.
    """
    with ExitStack() as stack:
        if not (wrappers := ddp_wrappers(model)):
            refuse_if_inside_ddp(model)
        steps = []
        for wrapper in wrappers:
            steps.append(DdpStep(wrapper))
            stack.callback(steps[-1].restore)
        gradients = StepGradients(model.parameters())
        with ExitStack() as on_failure:
            on_failure.callback(gradients.roll_back)
            try:
                with forbid_collectives(refusal_of):
                    yield gradients, on_failure
            except Exception as error:
                gradients.discard()
                with suppress(Exception):  # With a dead device or peer, this rank's own error says the most.
                    for step in steps[:1]:
                        step.agree(error, gradients)
                raise
            for step in steps:
                step.agree(None, gradients)
            on_failure.pop_all()
        gradients.commit()
        for step in steps:
            step.reduce()


def _as_one_part(batch: Any) -> Any:
    rows = Rows([batch], collated=True)
    if not len(rows):
        raise ValueError("BatchExecutor.accumulate was given a batch with no rows, which has no mean loss")
    return rows.part(range(len(rows)))[0]


def _split(rows: Rows, cost: Callable[[Any], float] | None, budget: float) -> list[_Part]:
    pending, parts, left = pending_rows(rows, cost), [], len(rows)
    while left:
        if cost is None:
            # Parts of nearly one size, since a remainder of one row would fail in batch norm.
            count = math.ceil(left / math.ceil(left / max(1, int(min(budget, left)))))
            portion = Portion(count, count, full=len(rows) >= budget)
        else:
            portion = pending.portion(budget)
        parts.append(_Part(pending.batch(portion), portion))
        pending.finish(portion)
        left -= portion.count
    return parts
