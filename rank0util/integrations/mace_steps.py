"""`--split-on-oom`: MACE's steps and evaluations, with the model run on parts of a batch that does not fit.

MACE's own functions still run, and are handed stand-ins for the model and the loss. Every loss of MACE adds
up an error for each element, and divides by counts of the whole batch, or of all ranks. So a part's loss is
the whole batch's with the other graphs' labels as their predictions, and needs no weights.
"""

import resource
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from inspect import signature
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils.data import DistributedSampler

from rank0util import BatchExecutor
from rank0util.base.attributes import replaced
from rank0util.base.limits import memory_headroom, process_memory
from rank0util.ranks import ranks_on_node

_OF_GRAPHS = ("energy", "stress", "virials", "dipole", "polarizability")
_OF_ATOMS = ("forces", "magforces")
_EVALUATED = (*_OF_GRAPHS, *_OF_ATOMS, "interaction_energy")
_GRAPH_BY_GRAPH = ("MACE", "ScaleShiftMACE", "AtomicDipolesMACE", "AtomicDielectricMACE", "EnergyDipolesMACE")
"""Models whose graphs do not affect each other. The splits of any other are checked."""
_HOST_SHARE = 0.75
"""Of the head-room. The rest is for pages that are mapped already and get touched or copied in the step."""


def split_on_oom() -> None:
    from mace.cli import visualise_train
    from mace.tools import tables_utils

    training: Any = sys.modules["mace.tools.train"]  # The package's attribute of that name is a function.
    steps, evaluations = BatchExecutor(), BatchExecutor(2**31)
    for name in ("take_step", "take_step_lbfgs"):
        setattr(training, name, _by_name(getattr(training, name), partial(_train, steps)))
    evaluate = partial(_evaluate, evaluations)
    training.evaluate = tables_utils.evaluate = _by_name(training.evaluate, evaluate)
    visualise_train.model_inference = _by_name(visualise_train.model_inference, evaluate)


def _by_name(stock: Callable[..., Any], wrapper: Callable[..., Any]) -> Callable[..., Any]:
    bind = signature(stock).bind
    return lambda *args, **kwargs: wrapper(stock, **bind(*args, **kwargs).arguments)


def _train(executor: BatchExecutor, stock: Any, model: Any, loss_fn: Any, **rest: Any) -> Any:
    # L-BFGS takes one step for the whole set, and scales each batch's loss by its share of the frames.
    frames = _count_frames(rest["data_loader"]) if "data_loader" in rest else None

    def loss_with_its_gradient_added(pred: dict[str, Any], ref: Any) -> Tensor:
        scale = ref.num_graphs / frames if frames else 1
        with _failing_before_a_kill(rest["device"]):
            loss = _accumulate(executor, model, pred, loss_fn, ref, scale)
        return (loss / scale).requires_grad_()

    # In place of predictions, the loss gets the options for computing them.
    return stock(
        model=_StandIn(model, lambda _, **options: options), loss_fn=loss_with_its_gradient_added, **rest
    )


def _accumulate(
    executor: BatchExecutor, model: Any, options: dict[str, Any], loss_fn: Any, batch: Any, scale: float
) -> Tensor:
    labels = {name: batch[name] for name in (*_OF_GRAPHS, *_OF_ATOMS) if batch[name] is not None}
    loss_of = _without_collectives(partial(loss_fn, ref=batch), labels)
    batch["number_in_batch"] = torch.arange(batch.num_graphs)

    def loss_of_part(model: Any, part: Any) -> Any:
        output = model(part.to_dict(), **options)
        if part.num_graphs < batch.num_graphs:
            first = int(part["number_in_batch"][0])
            starts = dict.fromkeys(_OF_GRAPHS, first) | dict.fromkeys(_OF_ATOMS, int(batch.ptr[first]))
            predicted = (name for name in labels if output.get(name) is not None)
            output = {name: _put_into(labels[name], starts[name], output[name]) for name in predicted}
        return loss_of(output) * (scale * batch.num_graphs / part.num_graphs)

    is_known = type(getattr(model, "module", model)).__name__ in _GRAPH_BY_GRAPH
    return executor.accumulate(model, loss_of_part, batch, cost=_edges, exact=not is_known)


def _put_into(labels: Tensor, start: int, predictions: Tensor) -> Tensor:
    labels = labels.reshape(-1, *predictions.shape[1:])
    return torch.cat([labels[:start], predictions, labels[start + len(predictions) :]])


def _without_collectives(loss_fn: Any, labels: dict[str, Tensor]) -> Callable[[Any], Any]:
    """The loss adds up its counts over the ranks. That is done once now, and each part gets those sums."""
    from mace.modules import loss as losses

    if not losses.is_ddp_enabled():
        return lambda output: loss_fn(pred=output)
    sums: list[Tensor] = []

    def call(output: Any, all_reduce: Callable[..., object]) -> Tensor:
        known = {name: getattr(dist, name) for name in ("is_initialized", "get_world_size", "ReduceOp")}
        with replaced(losses, "dist", SimpleNamespace(all_reduce=all_reduce, **known)):
            loss: Tensor = loss_fn(pred=output)
        return loss

    def recall(earlier: Iterator[Tensor], count: Tensor, op: object) -> None:
        count.copy_(next(earlier))

    call(labels, lambda count, op: (dist.all_reduce(count, op), sums.append(count)))  # type: ignore[func-returns-value]
    return lambda output: call(output, partial(recall, iter(sums)))


def _evaluate(executor: BatchExecutor, stock: Any, model: Any, **rest: Any) -> Any:
    """MACE's metrics get the whole batch's outputs, so its reported loss does not depend on a split."""
    # DDP's forward pass communicates.
    model = model.module if isinstance(model, torch.nn.parallel.DistributedDataParallel) else model
    latest: list[Any] = []

    def noted(loader: Any) -> Iterator[Any]:
        for batch in loader:
            latest[:] = [batch]  # MACE moves it to the device in place.
            yield batch

    def outputs_of(part: Any, options: dict[str, Any]) -> dict[str, Tensor]:
        output = model(part.to_dict(), **options)
        return {name: output[name].detach() for name in _EVALUATED if output.get(name) is not None}

    def predict(_: object, **options: Any) -> dict[str, Tensor]:
        with _failing_before_a_kill(rest["device"]):
            parts = list(executor.map(partial(outputs_of, options=options), latest[0], cost=_edges))
        return {name: torch.cat([part[name] for part in parts]) for name in parts[0]}

    if "data_loader" in rest:
        rest["data_loader"] = noted(rest["data_loader"])
    else:
        rest["all_data_loaders"] = {name: noted(loader) for name, loader in rest["all_data_loaders"].items()}
    return stock(model=_StandIn(model, predict), **rest)


class _StandIn:
    """A model with another forward pass."""

    def __init__(self, model: Any, forward: Callable[..., Any]) -> None:
        self.parameters, self._forward = model.parameters, forward

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._forward(*args, **kwargs)


def _edges(graph: Any) -> int:
    return int(graph.edge_index.shape[1] + graph.positions.shape[0])


def _count_frames(loader: Any) -> int:
    """Of all ranks. Iterating would change the order of the frames."""
    is_padded = isinstance(loader.sampler, DistributedSampler)
    return int(loader.sampler.total_size) if is_padded else len(loader.dataset)


@contextmanager
def _failing_before_a_kill(device: object) -> Iterator[None]:
    """On the CPU, Linux kills a job that passes its limit. Under a lower one of ours, an allocation fails."""
    if str(device) != "cpu" or "VmData" not in (memory := process_memory()):
        yield
        return
    soft, hard = resource.getrlimit(resource.RLIMIT_DATA)
    limit = memory["VmData"] + int(_HOST_SHARE * memory_headroom() / ranks_on_node())
    resource.setrlimit(resource.RLIMIT_DATA, (limit, hard))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_DATA, (soft, hard))
