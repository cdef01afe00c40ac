"""A Lightning callback that splits a batch which does not fit in memory.

    Trainer(callbacks=[SplitOnOom()])

Lightning has no hook around a forward pass together with its backward pass. So while the trainer runs, the
strategy's step methods and the optimisation loop's closure are replaced.
"""

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from inspect import signature
from typing import Any

import lightning.pytorch
import pytorch_lightning
import torch
from torch import Tensor

from rank0util.base.attributes import replaced
from rank0util.batching.passes import Report, Task
from rank0util.batching.search import StepSearch
from rank0util.batching.shares import Weight
from rank0util.batching.step import evaluate, train

__all__ = ["SplitOnOom"]

_STEPS = ("training_step", "validation_step", "test_step", "predict_step")
_OUTPUT = "the step's output"
_SUM_OF_TERMS = object()


# The two packages are copies of each other, and each accepts only its own class of callback.
class SplitOnOom(lightning.pytorch.Callback, pytorch_lightning.Callback):  # type: ignore[misc]
    """Runs each training, validation, test or prediction step again in parts if it runs out of memory.

    The gradient, the logged values and the step's output are those of the whole batch. `cost`, `weight` and
    `exact` are as for `BatchExecutor.accumulate`. If `weight` gives a dict, the step must return a dict that
    has those terms beside "loss", which is their sum.
    """

    def __init__(
        self, *, cost: Callable[[Any], float] | None = None, weight: Weight | None = None, exact: bool = True
    ) -> None:
        self.cost, self.weight, self.exact = cost, weight, exact
        self._replacements = ExitStack()

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        if stage == "fit" and not pl_module.automatic_optimization:
            raise TypeError(
                "SplitOnOom needs automatic optimization, since it cannot repeat a step that calls the "
                "optimizer"
            )
        if any("dataloader_iter" in signature(getattr(pl_module, name)).parameters for name in _STEPS):
            raise TypeError(
                "SplitOnOom cannot repeat a step that takes dataloader_iter. Let it take the batch"
            )
        self._replacements.close()
        strategy, loop = trainer.strategy, trainer.fit_loop.epoch_loop.automatic_optimization
        for name in _STEPS:
            search = StepSearch(math.inf, math.inf, str(strategy.root_device))
            step = partial(self._step, trainer, name, getattr(strategy, name), search)
            self._replacements.enter_context(replaced(strategy, name, step))
        closure = partial(_closure, trainer, loop._make_closure)
        self._replacements.enter_context(replaced(loop, "_make_closure", closure))

    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        self._replacements.close()

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        self._replacements.close()

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_replacements": ExitStack()}

    def _step(self, trainer: Any, name: str, stock: Any, search: StepSearch, batch: Any, *rest: Any) -> Any:
        step = _Step(lambda part: stock(part, *rest), batch, self.weight, training=name == "training_step")
        context = trainer.precision_plugin.forward_context
        options: dict[str, Any] = {"cost": self.cost, "weight": self.weight, "exact": self.exact}
        options |= {"reports": True, "context": context, "hints": step.hints}
        task = Task(trainer.strategy.model, step.forward, partial(_backward, trainer), **options)
        with step.logs_held(trainer.lightning_module):
            result = train(search, task, lambda: batch) if step.training else evaluate(search, task, batch)
        with context():  # It sets the type of a logged Python number.
            return step.finish(result.loss, result.report)


class _Step:
    """Turns what one step returns and logs into a report, and the whole batch's report back."""

    def __init__(self, run: Callable[[Any], Any], batch: Any, weight: Weight | None, training: bool) -> None:
        self.training = training
        self.hints: dict[str, str] = {}
        self._run, self._batch, self._weight = run, batch, weight
        self._report: Report = {}
        self._logs: dict[str, Callable[..., None]] = {}
        self._terms: list[Any] = []

    @contextmanager
    def logs_held(self, module: Any) -> Iterator[None]:
        """Logging may communicate, and must happen once."""
        with replaced(module, "log", partial(_hold_uncompiled, self, module.log)):
            yield

    def forward(self, part: Any) -> tuple[Any, Report]:
        try:
            output, report = self._run(part), self._report
        finally:
            self._report = {}
        loss = None
        if self.training and isinstance(output, Mapping) and "loss" in output:
            loss, output = output["loss"], {**output, "loss": None}
        elif self.training and isinstance(output, Tensor):
            loss, output = output, None
        report[_OUTPUT] = output
        return (loss, report) if part is self._batch else self._with_terms(part, loss, report)

    def finish(self, loss: Tensor | None, report: Report) -> Any:
        """Log, and return the step's output."""
        output = report[_OUTPUT]

        def value_of(value: Any) -> Any:
            return sum(output[term] for term in self._terms) if value is _SUM_OF_TERMS else value

        for key, value in report.items():
            if key in self._logs:
                self._logs[key](value_of(value), batch_size=report.get(f"the batch_size of {key}"))
        if self._terms and isinstance(output, Mapping):
            output = {key: value_of(value) for key, value in output.items()}
        return output if loss is None else loss if output is None else {**output, "loss": loss}

    def _hold(self, log: Callable[..., None], name: str, value: Any, *args: Any, **options: Any) -> None:
        key = f"self.log({name!r})"
        while key in self._report:
            key += " again"
        self._report[key] = value
        if (batch_size := options.pop("batch_size", None)) is not None:
            self._report[f"the batch_size of {key}"] = batch_size
            self.hints[f"the batch_size of {key}"] = "count"
        reduction = options.get("reduce_fx", "mean")
        self.hints[key] = getattr(reduction, "__name__", reduction)
        self._logs[key] = lambda value, batch_size: log(name, value, *args, batch_size=batch_size, **options)

    def _with_terms(self, part: Any, loss: Any, report: Report) -> tuple[Any, Report]:
        """The sum of terms with weights of their own is no mean of its parts, wherever it is logged."""
        weights = self._weight(part) if callable(self._weight) else self._weight
        if not isinstance(weights, Mapping):
            return loss, report
        output = report[_OUTPUT]
        if not (isinstance(output, Mapping) and weights.keys() <= output.keys()):
            if loss is None:
                return None, report
            raise ValueError(
                f"weight has the keys {list(weights)}, so training_step must return a dict with them"
            )
        self._terms = list(weights)
        total: Any = sum(output[term] for term in weights)
        if loss is not None and not (_is_close(loss, total) and total.requires_grad == loss.requires_grad):
            raise ValueError(
                f"training_step must return {self._terms} with their graphs, and their sum as 'loss'"
            )

        def marked(values: Mapping[Any, Any]) -> Report:
            is_total = {
                key for key, value in values.items() if key not in weights and _is_close(value, total)
            }
            return {key: _SUM_OF_TERMS if key in is_total else value for key, value in values.items()}

        report = marked({**report, _OUTPUT: marked(output)})
        return None if loss is None else {term: output[term] for term in weights}, report


_hold_uncompiled: Any = torch.compiler.disable(_Step._hold)  # type: ignore[no-untyped-call]


def _is_close(value: object, total: Any) -> bool:
    if not isinstance(value, float) and not (isinstance(value, Tensor) and value.numel() == 1):
        return False
    value = torch.as_tensor(value).detach().to(total)
    return bool(
        torch.isclose(value, total.detach(), rtol=4 * torch.finfo(total.dtype).eps, atol=0, equal_nan=True)
    )


def _backward(trainer: Any, loss: Tensor) -> None:
    precision, loss = trainer.precision_plugin, loss / trainer.accumulate_grad_batches
    if scaler := getattr(precision, "scaler", None):
        loss = scaler.scale(loss)
    precision.backward(loss, trainer.lightning_module, next(iter(trainer.optimizers), None))


def _closure(trainer: Any, make_closure: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Lightning's closure zeroes the gradients between the two passes. Here the step itself has both."""
    closure, precision = make_closure(*args, **kwargs), trainer.precision_plugin
    step, zero_grad = closure._step_fn, closure._zero_grad_fn

    def zero_and_step() -> Any:
        if zero_grad:
            zero_grad()
        return step()

    def call_hooks(loss: Tensor) -> None:
        precision.post_backward(
            precision.pre_backward(loss, trainer.lightning_module), trainer.lightning_module
        )

    closure._step_fn, closure._zero_grad_fn, closure._backward_fn = zero_and_step, None, call_hooks
    return closure
