"""Hold a model's random numbers still, so that a row gives one result whichever rows come with it."""

import pickle
import random
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from rank0util.batching.recovery import active_backends, devices_in_use

_CONSTANTS: dict[str, Callable[[dict[str, Any]], Any]] = {
    "bernoulli": lambda given: 1,
    "exponential": lambda given: 1,
    "rand": lambda given: 0.5,
    "randn": lambda given: 0.5,
    "uniform": lambda given: (given.get("from", 0) + given.get("to", 1)) / 2,
    "normal": lambda given: given.get("mean", 0) + given.get("std", 1) / 2,
    "randint": lambda given: (given.get("low", 0) + given["high"]) // 2,
    "random": lambda given: given.get("from", 0),
}
"""What each of torch's samplers gives in place of a draw, from its arguments."""
_PRODUCTS = ("convolution", "mm", "addmm", "bmm", "baddbmm")
_SUMS = (*_PRODUCTS, "index_add", "scatter_add")
"""Operators whose rounding depends on the size of the batch."""
_ULPS = 8
_OTHER_SEED = 1_000_003
_TF32_EPSILON = 2**-10


class HeldRandomness(TorchDispatchMode):
    """Inside `held()`, dropout keeps everything and torch's samplers give constants.

    It works on operators, so it also reaches functional dropout, attention kernels and TorchScript.
    """

    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.drew = False
        """Whether the work has asked for a random number."""
        self.epsilon = 0.0
        """Of the coarsest type of float that the work has computed in."""
        self.shaken = False
        """Whether to vary what cannot be held: the generators' states, and the last bits of each long sum."""
        self._ends: set[int] = set()

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Nothing is compiled in `held`, and hiding from the compiler would take seconds to import it."""
        return False

    @contextmanager
    def held(self) -> Iterator[None]:
        """Every generator is left as it was, so Python's and NumPy's give each block the same numbers."""
        python, numpy, start = random.getstate(), np.random.get_state(), _position()
        with ExitStack() as stack:
            stack.callback(random.setstate, python)
            stack.callback(np.random.set_state, numpy)
            stack.callback(torch.set_rng_state, torch.get_rng_state())
            for backend in active_backends(None):
                for device in devices_in_use(backend):
                    stack.callback(backend.set_rng_state, backend.get_rng_state(device), device)
            # Compiled code draws inside its own kernels.
            if "torch._dynamo" in sys.modules and hasattr(torch.compiler, "set_stance"):
                stack.enter_context(torch.compiler.set_stance("force_eager"))
            if self.shaken:
                # Draws for a whole batch are alike in all parts. Draws for each row are not.
                for seed in (_seed_torch, *(random.seed, np.random.seed) * (len(self._ends) > 1)):
                    seed(_OTHER_SEED)
            with self:
                yield
            self._ends.add(end := _position())
            self.drew |= end != start

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not hasattr(func, "overloadpacket"):  # Such as flex_attention.
            return func(*args, **kwargs or {})
        name, rate, is_sampler = _describe(func)
        if rate or is_sampler:
            result = self._held_call(func, args, kwargs or {})
        else:
            result = func(*args, **kwargs or {})
        if isinstance(result, Tensor) and result.is_floating_point() and result.numel() > 1:
            self.epsilon = max(self.epsilon, _epsilon(name, result))
        if self.shaken and name.rstrip("_") in _SUMS and result.dtype in (torch.float32, torch.float64):
            result.mul_(
                torch.empty_like(result).uniform_(-1, 1).mul_(_ULPS * torch.finfo(result.dtype).eps).add_(1)
            )
        return result

    def _held_call(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        name, rate, is_sampler = _describe(func)
        positional = [argument.name for argument in func._schema.arguments[: len(args)]]
        given = dict(zip(positional, args, strict=True)) | kwargs
        self.drew |= is_sampler or (bool(given.get(rate)) and given.get("train") is not False)
        # The caller's own generator would advance.
        given |= {key: held for key, held in ((rate, 0.0), ("generator", None)) if key in given}
        result = func(*map(given.get, positional), **{key: given[key] for key in kwargs})
        if is_sampler:
            _replace_draw(name, given, result)
        return result


@cache
def _describe(operator: Any) -> tuple[str, str, bool]:
    """Its name, the name of its argument for a rate of dropout if it has one, and whether it is a sampler."""
    name, arguments = operator.overloadpacket.__name__, {each.name for each in operator._schema.arguments}
    rates = arguments & {"dropout_p", "dropout", "p" if "dropout" in name else ""}
    return name, min(rates, default=""), not rates and torch.Tag.nondeterministic_seeded in operator.tags


def _position() -> int:
    """Of Python's and NumPy's generators."""
    return hash((random.getstate(), pickle.dumps(np.random.get_state())))


def _seed_torch(seed: int) -> None:
    """Unlike `torch.manual_seed`, only the generators that `held` puts back."""
    torch.default_generator.manual_seed(seed)
    for backend in active_backends(None):
        for device in devices_in_use(backend):
            backend.default_generators[device].manual_seed(seed)


def _replace_draw(name: str, given: dict[str, Any], result: Tensor) -> None:
    name = name.removesuffix("_like").rstrip("_")
    if name == "randperm":  # Not the identity, which would hide that rows are mixed.
        result.copy_(torch.arange(len(result)).flip(0))
    elif name in _CONSTANTS:
        result.copy_(torch.as_tensor(_CONSTANTS[name](given)))


def _epsilon(name: str, result: Tensor) -> float:
    if result.is_cuda and result.dtype == torch.float32 and name in _PRODUCTS:
        return _TF32_EPSILON  # torch allows it for convolutions by default, and many trainers for products.
    return float(torch.finfo(result.dtype).eps)
