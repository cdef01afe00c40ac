"""What the launchers share. Under `precompute` they write no file, and exit once they have the statistics."""

import importlib
import sys
from collections.abc import Callable, Sequence
from typing import Any

from rank0util.base.errors import Rank0Error


def launch(train: Callable[[list[str]], None], argv: Sequence[str] | None) -> int:
    """Call `train` with the command's arguments, and return the exit status."""
    try:
        train(list(sys.argv[1:] if argv is None else argv))
    except Rank0Error as error:
        print(f"rank0util: error: {error}", file=sys.stderr)
        return 1
    return 0


def require_version(title: str, module: str, distribution: str, supported: Sequence[str]) -> None:
    """A launcher relies on its trainer's internals. `supported` holds the leading parts of versions."""
    install = f'pip install "{distribution}=={supported[-1]}.*"'
    try:
        version = str(getattr(importlib.import_module(module), "__version__", "of unknown version"))
    except ImportError as error:
        raise Rank0Error(f"{title} cannot be imported ({error}). Install it with: {install}") from None
    if not any(f"{version.partition('+')[0]}.".startswith(f"{release}.") for release in supported):
        raise Rank0Error(
            f"{title} {version} is not supported; this launcher needs {' or '.join(supported)} ({install}). "
            f"With another version, use `rank0util stats --export {module}`"
        )


def keep_ranks_on_the_cpu() -> None:
    """Let code that asks for NCCL, a CUDA device and DDP's device ids run without a GPU, over Gloo."""
    import torch

    distributed: Any = torch.distributed
    cuda: Any = torch.cuda
    ddp: Any = torch.nn.parallel.DistributedDataParallel
    stock_init, stock_ddp = distributed.init_process_group, ddp.__init__

    def init_process_group(backend: object = None, *args: Any, **options: Any) -> None:
        stock_init("gloo", *args, **{**options, "device_id": None, "pg_options": None})

    def on_the_cpu(
        self: Any,
        module: Any,
        device_ids: object = None,
        output_device: object = None,
        *args: Any,
        **rest: Any,
    ) -> None:
        stock_ddp(self, module, None, None, *args, **rest)

    distributed.init_process_group, ddp.__init__ = init_process_group, on_the_cpu
    cuda.set_device = lambda device: None
