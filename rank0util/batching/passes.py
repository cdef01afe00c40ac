"""One forward and backward pass on a part of a batch, and what it leaves behind."""

import copy
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from rank0util.batching.averaging import counts_per_share
from rank0util.batching.gradients import StepGradients
from rank0util.batching.metrics import MetricCalls, is_metric
from rank0util.batching.rows import Rows
from rank0util.batching.shares import ByTerm, Shares, Weight, weighted_sum, weighted_terms
from rank0util.batching.snapshot import Change, Snapshot, detached

Report = dict[Any, Any]
"""What a step gives besides its loss, such as what it logs. The keys name the values in error messages."""


@dataclass(frozen=True)
class Task:
    """A step that can be run on any part of a batch."""

    model: nn.Module
    forward: Callable[[Any], tuple[Any, Report]]
    """Returns the part's loss, or None if there is no backward pass, and its report."""
    backward: Callable[[Tensor], object] = torch.autograd.backward
    cost: Callable[[Any], float] | None = None
    weight: Weight | None = None
    exact: bool = True
    reports: bool = False
    """Whether a part with no weight must still run, for its report."""
    context: Callable[[], AbstractContextManager[object]] = nullcontext
    """What `forward` runs in, such as a default dtype. Metrics are updated in it too."""
    hints: dict[str, str] = field(default_factory=dict)
    """See `Merger.hints`. A value with the hint "count" is a sum, and other values may be means over it."""


@dataclass(frozen=True)
class Outcome:
    span: range
    shares: ByTerm
    loss: Tensor | None
    """Times the part's share."""
    report: Report
    """With the arguments of each call of a metric."""
    changes: dict[str, Change]
    counts: list[tuple[float, float]]


class State:
    """The model and the batch at one moment."""

    def __init__(self, model: nn.Module, batch: object, volatile: set[str]) -> None:
        modules = dict(model.named_modules())
        self.metric_objects = {name: module for name, module in modules.items() if is_metric(module)}
        self.model = Snapshot(volatile).add_modules(
            each for each in modules.items() if each[0] not in self.metric_objects
        )
        self.metrics = Snapshot(volatile).add_modules(self.metric_objects.items())
        self.batch = Snapshot(volatile).add_batch(batch)

    def restore(self) -> None:
        for snapshot in (self.model, self.metrics, self.batch):
            snapshot.restore()

    def with_batch_of(self, other: "State") -> "State":
        mixed = copy.copy(self)
        mixed.batch = other.batch
        return mixed

    def note_volatile(self) -> None:
        for snapshot in (self.model, self.metrics, self.batch):
            snapshot.note_volatile()


@dataclass(frozen=True)
class Passes:
    """Runs parts of one batch."""

    task: Task
    rows: Rows
    shares: Shares
    start: State

    def has_weight(self, span: range) -> bool:
        return self.task.reports or any(self.shares.of(span).values())

    def run(self, span: range, gradients: StepGradients | None) -> Outcome:
        """In an exact step each part finds the model as the whole batch would have."""
        shares, calls = self.shares.of(span), MetricCalls()
        self.start.batch.restore()
        self.start.metrics.restore()
        if self.task.exact:
            self.start.model.restore()
        with calls.recorded(self.start.metric_objects):
            loss, report = self.task.forward(*self.rows.part(span))
        terms = [] if loss is None else weighted_terms(loss, shares)
        counts = counts_per_share(terms) if self.task.exact else []
        total = None if loss is None else weighted_sum(terms)
        if gradients and total is not None and total.requires_grad:
            gradients.backward(total, self.task.backward)
        changes = self.start.model.changes() if self.task.exact else {}
        report = {**calls.with_placeholders(report), **calls.arguments}
        return Outcome(span, shares, detached(total), detached(report), changes, counts)
