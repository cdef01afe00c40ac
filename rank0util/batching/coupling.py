"""Tell whether a model in training mode lets the rows of a batch affect each other's outputs."""

import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.nn.parameter import is_lazy

from rank0util.batching.merging import Merger, Piece, Unmergeable
from rank0util.batching.randomness import HeldRandomness
from rank0util.batching.recovery import attempt
from rank0util.batching.snapshot import Snapshot, detached

_PROBED_ROWS = 4


class ModelInTraining(BaseException):
    """Stops the work before a module in training mode has run. It passes an `except Exception`."""


def stopping_at_training(work: Callable[[], Any]) -> Any:
    def stop(module: nn.Module) -> None:
        raise ModelInTraining

    with _before_modules_in_training(stop):
        return work()


def why_rows_interact(
    on_span: Callable[[range], Any], count: int, batch: object, device: str | None
) -> str | None:
    """Compare the outputs of up to `count` first rows, or of two, with those of their halves.

    The modules are left as they were.
    """
    randomness = HeldRandomness()
    statistics: list[str] = []

    def probe(span: range) -> Piece:
        with _rewound(batch) as snapshots, randomness.held():
            output = detached(on_span(span))
            # Outputs such as class numbers may agree by chance.
            statistics.extend(name for each in snapshots for name in each.changed_statistics())
            return Piece(output, {"rows": len(span)})

    def partitions(rows: int) -> list[list[Piece]]:
        with _rewound(batch):  # Whatever sets itself up on first use must draw real numbers.
            on_span(range(rows))
        halves = [range(rows // 2), range(rows // 2, rows)] if rows > 1 else [range(1)]
        return [[probe(range(rows))], list(map(probe, halves))]

    for rows in sorted({min(count, _PROBED_ROWS), 2, 1}, reverse=True):
        try:
            if done := attempt(partial(partitions, rows), size=rows, device=device, quiet=True):
                merger = Merger(max(1e-3, 8 * randomness.epsilon))
                merger.merged([done.value[0], *done.value], "the output")
                break
        except Unmergeable as error:
            return f"{error} depends on which rows come together"
        except Exception as error:
            return f"a few rows alone raise {type(error).__name__}: {error}"
    return f"each call changes {statistics[0]}" if statistics else None


@contextmanager
def _rewound(batch: object) -> Iterator[list[Snapshot]]:
    """Puts back the batch, and each module in training mode that is called. Yields the modules' snapshots."""
    snapshots: list[Snapshot] = []
    seen: set[nn.Module] = set()

    def save(module: nn.Module) -> None:
        if module not in seen:
            named = list(module.named_modules(seen))
            # A lazy module sets itself up once.
            ready = [(name, each) for name, each in named if not any(map(is_lazy, each.parameters(False)))]
            snapshots.append(Snapshot(None).add_modules(ready))
            stack.callback(snapshots[-1].restore)

    with ExitStack() as stack, _before_modules_in_training(save):
        stack.callback(Snapshot(None).add_batch(batch).restore)
        yield snapshots


@contextmanager
def _before_modules_in_training(call: Callable[[nn.Module], None]) -> Iterator[None]:
    thread = threading.get_ident()

    def hook(module: nn.Module, _: object) -> None:
        if not torch.compiler.is_compiling() and module.training and threading.get_ident() == thread:
            call(module)

    with register_module_forward_pre_hook(hook), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Using `torch.compile.module.` when there are global hooks")
        yield
