"""Pinning: making one device the default while the work runs, and leaving no trace of it afterwards."""

import contextlib
import gc
import sys
import traceback
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from rank0util.base import context
from rank0util.base.errors import Rank0Error
from rank0util.base.log import logger
from rank0util.processes.names import split_device

if TYPE_CHECKING:
    import torch


def pinned_device() -> "torch.device":
    """The device of the decorated call that is running."""
    name = context.current_device()
    if name is None:
        raise Rank0Error(
            "pinned_device() has an answer only inside a function under @on_rank0 or @on_shards."
        )
    import torch

    return torch.device(name)


@contextlib.contextmanager
def pinned(device: str, title: str) -> Iterator[None]:
    """Run a block on `device`. The block must drop its tensors for their memory to be returned."""
    with contextlib.ExitStack() as afterwards:
        outermost = context.current_device() != device
        if device != "cpu":
            afterwards.enter_context(_accelerator(device, release=outermost))
        elif outermost:
            afterwards.enter_context(_warning_if_cuda_starts(title))
        if "torch" in sys.modules:
            from rank0util.processes.default_device import default_device

            afterwards.enter_context(default_device(device))
        afterwards.enter_context(context.working_on(device))
        yield


@contextlib.contextmanager
def _accelerator(device: str, *, release: bool) -> Iterator[None]:
    """Make `device` current. To `release` its memory afterwards is slow, so nested work does not."""
    import torch

    kind, index = split_device(device)
    backend: Any = getattr(torch, kind, None)
    first_use_of_cuda = kind == "cuda" and not _cuda_started()
    with backend.device(index) if hasattr(backend, "device") else contextlib.nullcontext():
        try:
            yield
        except BaseException as error:
            traceback.clear_frames(error.__traceback__)
            raise
        finally:
            if release:
                gc.collect()
                # An earlier user of CUDA may have captured cuBLAS's workspaces in a graph. Then they stay.
                if first_use_of_cuda and hasattr(torch._C, "_cuda_clearCublasWorkspaces"):
                    torch._C._cuda_clearCublasWorkspaces()
                if hasattr(backend, "empty_cache"):
                    backend.empty_cache()


@contextlib.contextmanager
def _warning_if_cuda_starts(title: str) -> Iterator[None]:
    started = _cuda_started()
    yield
    if _cuda_started() and not started:
        logger.warning(
            "%s is pinned to the CPU but started CUDA, so this process now holds GPU memory. "
            'Look for .cuda() or "cuda" in it, or pass isolate=True to hide the GPUs from it.',
            title,
        )


def _cuda_started() -> bool:
    cuda = sys.modules.get("torch.cuda")
    return cuda is not None and bool(cuda.is_initialized())
