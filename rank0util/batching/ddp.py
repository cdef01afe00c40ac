"""A step under DistributedDataParallel in which no collective runs until a rank has all its gradients.

So each rank may split its batch as it needs, and retry alone. The ranks then agree that all have succeeded,
and DDP's own reducer averages the gradients, with its buckets and communication hook.
"""

from typing import Any, cast
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge
from torch.nn.parallel import DistributedDataParallel
from torch.nn.parameter import is_lazy

from rank0util.base.errors import BatchTooLargeError, ComputeError, InexactSplitError
from rank0util.base.heap import instances_of
from rank0util.batching.gradients import StepGradients, without_hooks
from rank0util.batching.recovery import synchronize

_RETRY_ALONE = "A rank that splits its batch or retries alone would leave the others waiting"

_SHARDED = {
    "FullyShardedDataParallel": "FSDP gathers parameters in every forward pass",
    "FSDPModule": "FSDP gathers parameters in every forward pass",
    "DeepSpeedEngine": "DeepSpeed communicates in its own forward and backward passes",
    "DDP": "torch's replicate() reduces in every backward pass (DistributedDataParallel can be used)",
}
_UNSUPPORTED_OPTIONS = {
    "static_graph": "static_graph=True",
    "mixed_precision": "mixed_precision (torch.autocast can be used)",
    "_delay_all_reduce_params": "delay_all_reduce_named_params",
    "_use_python_reducer": "the Python reducer",
}
_names_of_wrappers: WeakKeyDictionary[nn.Module, list[str]] = WeakKeyDictionary()


def ddp_wrappers(model: nn.Module) -> list[DistributedDataParallel]:
    """Those in `model`, which may be compiled or wrapped again. Refuses any other that communicates."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"BatchExecutor.accumulate needs a torch.nn.Module, not a {type(model).__name__}")
    if not (dist.is_available() and dist.is_initialized()):
        return []
    if model not in _names_of_wrappers:
        modules = dict(model.named_modules())
        for module in modules.values():
            if reason := _why_it_communicates(module):
                raise TypeError(f"rank0util cannot split this model's steps: {reason}. {_RETRY_ALONE}")
        _names_of_wrappers[model] = [
            name for name, module in modules.items() if isinstance(module, DistributedDataParallel)
        ]
    wrappers: list[Any] = [model.get_submodule(name) for name in _names_of_wrappers[model]]
    if any(wrapper._join_config.enable for wrapper in wrappers):
        raise TypeError(f"rank0util cannot split a step inside DDP's join(). {_RETRY_ALONE}")
    return wrappers


def refuse_if_inside_ddp(model: nn.Module) -> None:
    if dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1 and _is_inside_ddp(model):
        raise TypeError(
            "BatchExecutor.accumulate was given the module inside a DistributedDataParallel, whose gradients "
            "would not be averaged over the ranks. Pass the wrapper. In Lightning, use the callback "
            "rank0util.integrations.lightning.SplitOnOom"
        )


def _is_inside_ddp(model: nn.Module) -> bool:
    """A module does not know its wrapper, so the heap is searched.

    That is slow. But a reducer keeps each parameter's last node of the graph alive, so there is no need to
    search unless a note on that node lasts, nor to search again while it does.
    """
    trainable = [
        parameter for parameter in model.parameters() if parameter.requires_grad and not is_lazy(parameter)
    ]
    if not trainable or torch.is_inference_mode_enabled():
        return False

    def notes() -> Any:
        with torch.enable_grad():
            node: Any = get_gradient_edge(trainable[0]).node
        return node.metadata

    notes().setdefault(__name__, None)
    if notes().get(__name__, False) is None:
        own = set(trainable)
        wrappers = instances_of(DistributedDataParallel, collect=True)
        notes()[__name__] = any(own.intersection(each.parameters()) for each in wrappers)
    return bool(notes().get(__name__))


def refusal_of(collective: str) -> Exception:
    return TypeError(f"rank0util cannot split a step that runs {collective}. {_RETRY_ALONE}")


def _why_it_communicates(module: nn.Module) -> str | None:
    for kind in type(module).__mro__:
        if kind.__name__ in _SHARDED and kind.__module__.startswith(("torch.", "deepspeed.", "fairscale.")):
            return _SHARDED[kind.__name__]
    if isinstance(module, nn.SyncBatchNorm) and module.training and dist.get_world_size() > 1:
        return "SyncBatchNorm gathers statistics in every forward pass"
    if any(hasattr(parameter, "device_mesh") for parameter in module.parameters(recurse=False)):
        return "its parameters are DTensors, whose operations communicate"
    if isinstance(module, DistributedDataParallel):
        for attribute, option in _UNSUPPORTED_OPTIONS.items():
            if getattr(module, attribute, None):
                return f"DDP with {option} communicates during the backward pass"
    return None


def synchronise_buffers(wrapper: Any) -> None:
    """Do now what the next forward pass would, and keep it from doing so."""
    if wrapper.will_sync_module_buffers():
        wrapper._sync_buffers()
    wrapper.require_forward_param_sync = False


class DdpStep:
    """Every rank makes one before its forward passes. Inside the caller's `no_sync`, nothing is reduced."""

    def __init__(self, wrapper: Any) -> None:
        self._wrapper = wrapper
        self._synchronised = wrapper.require_backward_grad_sync
        self._parameters = [p for p in wrapper._module_parameters if p.requires_grad]
        # Allocated now, while there is memory for it.
        self._status = torch.zeros(1 + len(self._parameters), dtype=torch.int32, device=wrapper.device)
        self._used_anywhere: list[int] = []
        # These two collectives would otherwise run in the first forward pass, which a failing rank may not
        # reach.
        if wrapper.reducer._rebuild_buckets():
            wrapper._has_rebuilt_buckets = True
        synchronise_buffers(wrapper)
        wrapper.require_backward_grad_sync = False

    def restore(self) -> None:
        """Leave the wrapper as a plain forward pass does."""
        self._wrapper.require_forward_param_sync = self._synchronised
        self._wrapper.require_backward_grad_sync = self._synchronised

    def agree(self, error: Exception | None, gradients: StepGradients) -> None:
        """Tell the other ranks whether this one has failed. If it has not and another has, raise."""
        if not self._synchronised:
            return
        group = self._wrapper.process_group
        failed = dist.get_rank() + 1 if error else 0
        self._status.copy_(
            torch.tensor([failed, *map(gradients.exists, self._parameters)], dtype=torch.int32)
        )
        dist.all_reduce(self._status, dist.ReduceOp.MAX, group)
        failed, *self._used_anywhere = self._status.tolist()
        if not failed:
            return
        kind = next(
            (each for each in (BatchTooLargeError, InexactSplitError) if isinstance(error, each)),
            ComputeError,
        )
        report: list[Any] = [kind, f"{type(error).__name__}: {error}"[:2000]]
        dist.broadcast_object_list(report, failed - 1, group, self._status.device)
        if error is None:
            raise report[0](
                f"the step failed on rank {failed - 1}, so no rank has its gradients. {report[1]}"
            )

    def reduce(self) -> None:
        """Average `.grad` over the ranks by a backward pass that reaches every parameter and adds nothing."""
        if not self._synchronised:
            return
        if any(parameter.grad is None for parameter in self._parameters):
            _fill_sparse_gradients(self._wrapper)
        if self._wrapper.find_unused_parameters:
            # The reducer then expects a gradient wherever a failed attempt has left one.
            for parameter in self._parameters:
                if parameter.grad is None:
                    parameter.grad = torch.zeros_like(parameter)
        output = _NoGradient.apply(*self._parameters)  # type: ignore[no-untyped-call]
        self._wrapper.reducer.prepare_for_forward()
        self._wrapper.reducer.prepare_for_backward([output] if self._wrapper.find_unused_parameters else [])
        # The reducer reads `.grad` on the stream that DDP was built on. autograd orders that stream only
        # after the gradients which it passes, and this pass has none.
        synchronize(str(self._status.device))
        # Those of `register_hook` have seen the real gradients, and would now be given None.
        with without_hooks(self._parameters, "_backward_hooks"):
            output.backward()
        for parameter, used in zip(self._parameters, self._used_anywhere, strict=True):
            if not used:
                parameter.grad = None


def _fill_sparse_gradients(model: nn.Module) -> None:
    """The reducer takes a missing dense gradient for zero, but fails on a missing sparse one."""
    for module in model.modules():
        is_sparse = isinstance(module, nn.Embedding | nn.EmbeddingBag) and module.sparse
        if is_sparse and (weight := cast(Tensor, module.weight)).requires_grad and weight.grad is None:
            rows = torch.empty((1, 0), dtype=torch.int64, device=weight.device)
            weight.grad = torch.sparse_coo_tensor(
                rows, weight.detach()[:0], weight.shape, check_invariants=False
            )


class _NoGradient(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, *parameters: Tensor) -> Tensor:
        return torch.zeros(())

    @staticmethod
    def backward(context: Any, *_: Tensor) -> tuple[None, ...]:
        return (None,) * len(context.needs_input_grad)
