"""Decide whether the parts of a batch add up to the step that the whole batch would have been.

If they do, every partition gives the same gradient. So a second one is run, whose parts lie across the cuts
of the first, with random numbers held still. That knows nothing of layers or losses, and is repeated at every
split, since a mask that is even in one batch may not be in the next.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from rank0util.batching.averaging import flaw_in
from rank0util.batching.merging import Column, Merger, Piece, Unmergeable, same
from rank0util.batching.passes import Outcome, Report, Task
from rank0util.batching.probes import PartFailed, Prober, Run, across
from rank0util.batching.snapshot import Change

_NOISE_MARGIN = 3
_NO_MEAN = "the loss is not the mean of its parts' losses"
_GUESS = (
    "rows affect each other, as in batch norm or a contrastive loss, or the loss is a mean over something "
    "other than rows, such as unmasked labels or atoms"
)
_WEIGHT = (
    "Pass weight= to say what the loss is a mean over, with a dict of terms if they differ, or exact=False "
    "to accept another step"
)
_ACCEPT = "Pass exact=False to accept that; no weight= can make up for it"
TOO_FEW_ROWS = (
    "Likely cause: the step needs more rows, as batch norm and a bare squeeze() need two. With exact=False "
    "it runs on no smaller parts than memory requires"
)


class Inexact(Exception):
    """Its text says what a split would change, why, and what to do."""


@dataclass(frozen=True)
class Whole:
    """What the whole batch would have left."""

    report: Report
    changes: list[tuple[Change, Any]]
    was_compared: bool = False


@dataclass(frozen=True)
class _Rounding:
    """Relative differences between two partitions of an exact step."""

    negligible: float
    usual: float
    """Of gradients. Beyond this the losses must agree."""
    most: float
    """Of gradients, where a ReLU or a maximum has tipped the other way."""
    loss: float
    value: float
    """Of buffers and reported values."""

    @classmethod
    def at(cls, epsilon: float) -> "_Rounding":
        if epsilon < 1e-10:
            return cls(1e-9, 1e-7, 1e-3, 1e-12, 1e-6)
        return cls(
            3e-5, 1e-4, max(2e-2, 0.7 * math.sqrt(epsilon)), max(1e-6, 2 * epsilon), max(1e-4, 4 * epsilon)
        )


@dataclass(frozen=True)
class _Evidence:
    counted: Run
    """The run whose gradient and values are kept."""
    compared: list[Run]
    """Partitions with random numbers held still, the first like `counted`. Empty if no other fits."""
    again: Run | None = None
    """The last of them once more, shaken, which shows the noise."""

    @property
    def runs(self) -> list[Run]:
        return [self.counted, *self.compared, *filter(None, [self.again])]

    @property
    def noise(self) -> tuple[float, float]:
        return _differences(self.compared[-1], self.again) if self.again else (0, 0)


def whole_of(task: Task, prober: Prober, spans: Sequence[range], real: Run | None) -> Whole:
    """`real` is the run of `spans` that counts, or None for a rehearsal. May raise `Inexact`."""
    try:
        if not (evidence := _gather(prober, spans, real)):
            return Whole({}, [])
        try:
            return _judge(task, evidence, prober.randomness.epsilon)
        except Inexact:
            if not evidence.compared:
                raise
        # The cause may be rounding that the model magnifies, or random numbers that cannot be held still.
        prober.randomness.shaken = True
        again = prober.run([each.span for each in evidence.compared[-1].outcomes])
        return _judge(task, replace(evidence, again=again), prober.randomness.epsilon)
    except PartFailed as failure:
        if real and not task.exact:
            return _judge(task, _Evidence(real, []), 0)
        raise Inexact(f"{failure}. {TOO_FEW_ROWS}") from failure.__cause__


def _gather(prober: Prober, spans: Sequence[range], real: Run | None) -> _Evidence | None:
    second = prober.run(across(spans))
    first = real if real and not (second and prober.randomness.drew) else prober.run(spans)
    if not (counted := real or first):
        return None
    # Constants in place of random numbers may mask every label.
    if not (first and second) or (math.isnan(first.loss) and not math.isnan(counted.loss)):
        return _Evidence(counted, [])
    # Among parts of two rows, a lone labelled row gets the same wrong share in both partitions.
    needs_singles = 2 in map(len, spans) and _is_sparse(counted)
    singles = prober.run([range(row, row + 1) for row in range(spans[-1].stop)]) if needs_singles else None
    return _Evidence(counted, [first, *filter(None, [singles]), second])


def _is_sparse(run: Run) -> bool:
    values = (value for outcome in run.outcomes for value in outcome.report.values())
    return 0 in run.losses or bool(_flaw(run, strict=False)) or any(same(value, 0) for value in values)


def _judge(task: Task, evidence: _Evidence, epsilon: float) -> Whole:
    rounding = _Rounding.at(epsilon)
    merger = Merger(rounding.value if task.exact else math.inf, task.hints, evidence.again is not None)
    # Where random numbers cannot be held still, a comparison shows nothing.
    is_noisy = any(noise > rounding.most for noise in evidence.noise)
    telling = _Evidence(evidence.counted, []) if is_noisy else evidence
    try:
        changes = _merged_changes(telling.runs, merger)
    except Unmergeable as error:
        raise Inexact(
            f"{error} would end up with another value. Likely cause: it is a statistic of all the rows of a "
            f"batch, as in batch norm. {_ACCEPT}"
        ) from None
    if task.exact and any(run.losses for run in evidence.runs):
        _check_step(telling, rounding, weighted=task.weight is not None)
    try:
        return Whole(
            merger.merged([_reports(run, task.hints) for run in evidence.runs], ""),
            changes,
            bool(telling.compared),
        )
    except Unmergeable as error:
        raise Inexact(
            f"the value of {error} would change: it is no mean, sum or extreme of its parts' values. Pass "
            "weight= if it is a mean over something other than rows, compute it with a torchmetrics Metric, "
            "or pass exact=False to accept an estimate"
        ) from None


def _check_step(evidence: _Evidence, rounding: _Rounding, *, weighted: bool) -> None:
    if any(len(run.losses) < len(run.outcomes) for run in evidence.runs):
        raise Inexact(f"the step returns a loss for some parts and none for others. {_ACCEPT}")
    counted, flaw = evidence.counted, _flaw(evidence.counted, strict=False)
    for other in evidence.compared[1:]:
        if what := _change(evidence, other, rounding, suspect=bool(flaw)):
            flaw = _flaw(counted, strict=True)
            cause = f"{_NO_MEAN}: {flaw}" if flaw else _GUESS
            raise Inexact(f"where the batch is cut changes the {what}. Likely cause: {cause}. {_WEIGHT}")
    # A comparison says nothing about the two sides of a cut that every partition has.
    cuts = [{outcome.span.start for outcome in run.outcomes[1:]} for run in evidence.compared]
    if not cuts or (set.intersection(*cuts) and (flaw or 0 in counted.losses)):
        _check_alone(counted, weighted)


def _change(evidence: _Evidence, other: Run, rounding: _Rounding, *, suspect: bool) -> str | None:
    """What differs between two partitions, beyond rounding and noise."""
    gradient, loss = _differences(evidence.compared[0], other)
    gradient_noise, loss_noise = (_NOISE_MARGIN * noise for noise in evidence.noise)
    if loss == math.inf:
        return "loss to NaN"
    loss_differs = loss > rounding.loss + loss_noise
    if math.isnan(gradient):
        return (
            f"loss by {_percent(loss)}" if loss > rounding.value + loss_noise else "loss" if suspect else None
        )
    limit = rounding.negligible if suspect else rounding.usual if loss_differs else rounding.most
    return f"gradient by {_percent(gradient)}" if gradient > limit + gradient_noise else None


def _flaw(run: Run, *, strict: bool) -> str | None:
    return flaw_in([outcome.counts for outcome in run.outcomes], strict=strict)


def _check_alone(run: Run, weighted: bool) -> None:
    """With nothing to compare it with, as when no two rows fit together."""
    if flaw := _flaw(run, strict=True):
        raise Inexact(f"{_NO_MEAN}: {flaw}. {_WEIGHT}")
    if not any(run.losses):
        raise Inexact(f"each part alone has a loss of 0. Likely cause: the loss is contrastive. {_ACCEPT}")
    if 0 in run.losses and not weighted:
        raise Inexact(f"some parts have a loss of 0. Likely cause: they have no labels. {_WEIGHT}")


def _differences(first: Run, second: Run) -> tuple[float, float]:
    """Of the gradients and of the losses, relative to their size. The first is NaN if unknown."""
    if math.isnan(first.loss) or math.isnan(second.loss):
        return math.nan, 0 if math.isnan(first.loss) and math.isnan(second.loss) else math.inf
    loss = abs(first.loss - second.loss) / (sum(map(abs, first.losses + second.losses)) / 2 or 1)
    if not (first.gradients and second.gradients):
        return math.nan, loss
    totals = [torch.stack(run.gradients or []).sum(0) for run in (first, second)]
    # Near a minimum the parts' gradients cancel, but their rounding errors do not.
    size = max(_norm(each) for each in (*totals, torch.stack(second.gradients)))
    difference = _norm(totals[0] - totals[1]) / (size or 1)
    return difference if math.isfinite(difference) else math.nan, loss  # A GradScaler lets steps overflow.


def _merged_changes(runs: list[Run], merger: Merger) -> list[tuple[Change, Any]]:
    merged = []
    latest = {name: change for outcome in runs[0].outcomes for name, change in outcome.changes.items()}
    for name, change in latest.items():
        columns = [_changes_to(name, run) for run in runs]
        try:
            if len(runs) == 1 and not all(same(piece.value, change.value) for piece in columns[0]):
                raise Unmergeable(name)
            merged.append((change, merger.merged(columns, name, change.before)))
        except Unmergeable:
            if change.matters:
                raise
            merged.append((change, change.value))
    return merged


def _changes_to(name: str, run: Run) -> Column:
    return [Piece(each.changes[name].value, _weights(each)) for each in run.outcomes if name in each.changes]


def _reports(run: Run, hints: dict[str, str]) -> Column:
    def counts(report: Report) -> dict[Any, float]:
        return {name: float(value) for name, value in report.items() if hints.get(name) == "count"}

    return [Piece(each.report, counts(each.report) | _weights(each)) for each in run.outcomes]


def _weights(outcome: Outcome) -> dict[Any, float]:
    return {**outcome.shares, "rows": len(outcome.span)}


def _norm(bins: Tensor) -> float:
    return float(bins.square().sum().sqrt())


def _percent(fraction: float) -> str:
    return f"{100 * fraction:.2g}%" if fraction < 1 else "100% or more"
