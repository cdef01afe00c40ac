"""The gradient of one training step, kept apart from earlier gradients until the whole batch has succeeded.

A backward pass that fails has already written some gradients. Discarding the step's own and starting again
takes no more memory than a plain step, whereas keeping each part's apart would take a second copy of them
all.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor, nn
from torch.amp.autocast_mode import is_autocast_available


class StepGradients:
    """Sets the `.grad` of `parameters` aside. End with `commit` or `roll_back`."""

    def __init__(self, parameters: Iterable[Tensor]) -> None:
        self._earlier: dict[Tensor, Tensor | None] = {}
        self._set_aside(parameters)

    @property
    def parameters(self) -> list[Tensor]:
        """Those that take a gradient, with any that the loss has outside the model."""
        return [
            parameter
            for parameter in self._earlier
            if isinstance(parameter, nn.Parameter) and parameter.requires_grad
        ]

    def backward(self, loss: Tensor, backward: Callable[[Tensor], object]) -> None:
        # The loss may have weights of its own, outside the model.
        self._set_aside(_leaves(loss))
        with ExitStack() as stack:
            # The caller's autocast is meant for the forward pass alone.
            kind = loss.device.type
            if is_autocast_available(kind) and torch.is_autocast_enabled(kind):
                stack.enter_context(torch.autocast(kind, enabled=False))
            backward(loss)

    def exists(self, parameter: Tensor) -> bool:
        """Whether `parameter` will have a gradient after `commit`."""
        return parameter.grad is not None or self._earlier.get(parameter) is not None

    def discard(self) -> None:
        """Forget what this step has computed so far."""
        for parameter in self._earlier:
            parameter.grad = None

    def roll_back(self) -> None:
        for parameter, earlier in self._earlier.items():
            parameter.grad = earlier

    @torch.no_grad()
    def commit(self) -> None:
        for parameter, earlier in self._earlier.items():
            if earlier is None:
                continue
            if parameter.grad is None:
                parameter.grad = earlier
            elif earlier.is_sparse:
                parameter.grad = parameter.grad + earlier
            else:
                # In place: that needs no memory, and DDP's buckets may be views of the earlier tensor.
                parameter.grad = earlier.add_(parameter.grad)

    def _set_aside(self, parameters: Iterable[Tensor]) -> None:
        for parameter in parameters:
            if parameter not in self._earlier:
                earlier = self._earlier[parameter] = parameter.grad
                if earlier is not None:
                    parameter.grad = None


@contextmanager
def without_hooks(parameters: Iterable[Tensor], kind: str) -> Iterator[None]:
    """`kind` is the attribute in which a tensor keeps its hooks of that kind."""
    taken = [(hooks, dict(hooks)) for parameter in parameters if (hooks := getattr(parameter, kind))]
    for hooks, _ in taken:
        hooks.clear()
    try:
        yield
    finally:
        for hooks, before in taken:
            hooks.update(before)


def _leaves(loss: Tensor) -> Iterator[Tensor]:
    """The tensors to whose `.grad` a backward pass from `loss` adds."""
    seen = {None, loss.grad_fn}
    pending = [loss.grad_fn] if loss.grad_fn else []
    while pending:
        node = pending.pop()
        inputs = node.next_functions
        if not inputs and hasattr(node, "variable"):
            yield node.variable
        for child, _ in inputs:
            if child is not None and child not in seen:
                seen.add(child)
                pending.append(child)
