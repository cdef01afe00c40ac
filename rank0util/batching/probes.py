"""Run a partition of a batch only to see what it gives. Gradients and generators are left as they were."""

import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial

import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes

from rank0util.base.errors import InexactSplitError
from rank0util.batching.gradients import StepGradients, without_hooks
from rank0util.batching.passes import Outcome, Passes
from rank0util.batching.randomness import HeldRandomness
from rank0util.batching.recovery import attempt
from rank0util.batching.shares import BadWeight

_BINS = 61
"""A prime, so that the bins cut across a tensor's rows and columns."""


class Sketch:
    """A gradient, with each parameter's elements added up in a few bins. It takes next to no memory."""

    def __init__(self, parameters: Sequence[Tensor]) -> None:
        self._places = {parameter: at for at, parameter in enumerate(parameters)}
        self.bins = torch.zeros(len(parameters), _BINS, dtype=torch.float64, device="cpu")

    def add(self, parameter: Tensor) -> None:
        if (gradient := parameter.grad) is None:
            return
        gradient = gradient.detach()._values().sum(0) if gradient.is_sparse else gradient.detach()
        flat = (torch.view_as_real(gradient) if gradient.is_complex() else gradient).reshape(-1)
        whole, precise = len(flat) // _BINS * _BINS, torch.promote_types(flat.dtype, torch.float32)
        bins = flat[:whole].view(-1, _BINS).sum(0, dtype=precise)
        bins[: len(flat) - whole] += flat[whole:]
        self.bins[self._places[parameter]] += bins.cpu()

    def take(self, parameter: Tensor) -> None:
        with _disable_current_modes():
            self.add(parameter)
        parameter.grad = None


@dataclass
class Run:
    """The outcomes of one partition."""

    outcomes: list[Outcome] = field(default_factory=list)
    gradients: list[Tensor] | None = field(default_factory=list)
    """Sketches that add up to the gradient. None if some part had room for its forward pass alone."""

    @property
    def loss(self) -> float:
        return math.fsum(self.losses) if all(map(math.isfinite, self.losses)) else math.nan

    @property
    def losses(self) -> list[float]:
        return [float(outcome.loss) for outcome in self.outcomes if outcome.loss is not None]


class PartFailed(Exception):
    """A part raised the error that is the cause, where the step itself did not."""


class Prober:
    def __init__(self, passes: Passes, parameters: Sequence[Tensor], device: str | None) -> None:
        self.randomness = HeldRandomness()
        self._passes, self._parameters, self._device = passes, parameters, device

    def run(self, spans: Sequence[range]) -> Run | None:
        """A part that does not fit is cut smaller. None if it is a single row, or if no two rows fit."""
        run, pending = Run(), list(reversed(spans))
        while pending:
            span = pending.pop()
            if not self._passes.has_weight(span) or self._add(span, run):
                continue
            if len(span) == 1 or (len(span) == 2 and all(len(each.span) == 1 for each in run.outcomes)):
                return None
            # In three, so that the middle piece still lies across the cut that this part was meant to cover.
            edge = max(1, len(span) // 3)
            pieces = [span[:edge], span[edge:-edge], span[-edge:]] if len(span) > 3 else [span[:1], span[1:]]
            pending += reversed(pieces)
        return run

    def _add(self, span: range, run: Run) -> bool:
        for with_gradient in (True, False) if len(span) == 2 and self._parameters else (True,):
            work = partial(self._pass, span, with_gradient)
            try:
                done = attempt(work, size=len(span), device=self._device, quiet=True)
            except (InexactSplitError, BadWeight):
                raise
            except Exception as error:
                if not with_gradient:  # A model of forces cannot run without a graph.
                    return False
                raise PartFailed(f"a part of {len(span)} raises {type(error).__name__}: {error}") from error
            if done:
                run.outcomes.append(done.value[0])
                kept = with_gradient and run.gradients is not None
                run.gradients = [*(run.gradients or ()), done.value[1]] if kept else None
                return True
        return False

    def _pass(self, span: range, with_gradient: bool) -> tuple[Outcome, Tensor]:
        sketch = Sketch(self._parameters)
        with (
            _gradients_into(sketch, self._parameters) as gradients,
            torch.set_grad_enabled(with_gradient and torch.is_grad_enabled()),
            self.randomness.held(),
        ):
            return self._passes.run(span, gradients if self._parameters else None), sketch.bins


def across(spans: Sequence[range]) -> list[range]:
    """Another partition, whose parts lie across the cuts of `spans` and are smaller if they can be.

    A row in parts of one size would get one share in both, and a wrong share would not show.
    """
    sizes = [len(span) for span in spans for _ in span]
    cuts, parts, start = {span.start for span in spans}, [], 0
    while start < len(sizes):
        longest = min(sizes[start : start + sizes[start]]) - 1
        stops = (min(start + size, len(sizes)) for size in range(longest, 0, -1))
        stop = next((stop for stop in stops if stop not in cuts), min(start + 2, len(sizes)))
        parts.append(range(start, stop))
        start = stop
    return parts


@contextmanager
def _gradients_into(sketch: Sketch, parameters: Sequence[Tensor]) -> Iterator[StepGradients]:
    """Each gradient is freed as soon as it is complete, so a probe needs no more memory than a part."""
    with ExitStack() as stack:
        gradients = StepGradients(parameters)
        stack.callback(gradients.roll_back)
        stack.enter_context(without_hooks(parameters, "_post_accumulate_grad_hooks"))
        for parameter in parameters:
            stack.enter_context(parameter.register_post_accumulate_grad_hook(sketch.take))  # type: ignore[no-untyped-call]
        yield gradients
