"""The torchmetrics objects of a model, which a split step updates once, as the whole batch would have.

Updating one for each part would be wrong for a mean of batch losses, and for the batch's own value of an F1
score.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from rank0util.base.attributes import replaced
from rank0util.batching.snapshot import mapped

_METHODS = ("forward", "update", "reset")


@dataclass(frozen=True)
class MetricCall:
    """The key of the call's arguments in a report."""

    metric: str
    method: str
    number: int

    def __repr__(self) -> str:
        return f"the arguments of {self.metric}.{self.method}"


class _Placeholder(str):
    """For a tensor that a call returned. As text, it is equal for all parts and is not taken apart."""


def _placeholder(number: int, key: object) -> _Placeholder:
    return _Placeholder(f"{number} {key}")


def _entries(result: object) -> Iterable[tuple[object, object]]:
    return result.items() if isinstance(result, dict) else [(None, result)]


def is_metric(module: nn.Module) -> bool:
    """A Metric or a MetricCollection."""
    return "_reductions" in vars(module) or "_groups_checked" in vars(module)


class MetricCalls:
    """The calls of one forward pass."""

    def __init__(self) -> None:
        self.arguments: dict[MetricCall, Any] = {}
        self._results: list[tuple[Tensor, _Placeholder]] = []
        self._inside = False

    @contextmanager
    def recorded(self, metrics: Mapping[str, nn.Module]) -> Iterator[None]:
        with ExitStack() as stack:
            for name, metric in metrics.items():
                for method in _METHODS:
                    stack.enter_context(replaced(metric, method, self._recorder(name, metric, method)))
            yield

    def with_placeholders(self, report: Any) -> Any:
        """`report`, with a placeholder for each tensor that a metric returned."""
        return mapped(
            report, lambda leaf: next((call for value, call in self._results if value is leaf), leaf)
        )

    def _recorder(self, name: str, metric: nn.Module, method: str) -> Callable[..., Any]:
        stock = getattr(metric, method)

        def record(*args: Any, **kwargs: Any) -> Any:
            if self._inside:
                return stock(*args, **kwargs)
            number = len(self.arguments)
            self.arguments[MetricCall(name, method, number)] = self.with_placeholders((args, kwargs))
            self._inside = True
            try:
                result = stock(*args, **kwargs)
            finally:
                self._inside = False
            tensors = ((key, value) for key, value in _entries(result) if isinstance(value, Tensor))
            self._results += [(value, _placeholder(number, key)) for key, value in tensors]
            return result

        return record


def replay(metrics: Mapping[str, nn.Module], report: Mapping[Any, Any]) -> dict[Any, Any]:
    """Make the calls among the keys of `report`. Return the rest of it, with their results filled in."""
    results: dict[_Placeholder, object] = {}

    def filled(value: Any) -> Any:
        return mapped(value, lambda leaf: results[leaf] if isinstance(leaf, _Placeholder) else leaf)

    for call in (key for key in report if isinstance(key, MetricCall)):
        args, kwargs = filled(report[call])
        result = getattr(metrics[call.metric], call.method)(*args, **kwargs)
        results.update((_placeholder(call.number, key), value) for key, value in _entries(result))
    return {key: filled(value) for key, value in report.items() if not isinstance(key, MetricCall)}
