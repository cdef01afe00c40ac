"""What the launchers share. Under `precompute` they write no file, and exit once they have the statistics."""

import importlib
import sys
from collections.abc import Callable, Sequence
from typing import Any

from rank0util.base.context import precomputing
from rank0util.base.errors import Rank0Error
from rank0util.base.log import logger


def launch(train: Callable[[list[str]], None], argv: Sequence[str] | None) -> int:
    """Call `train` with the command's arguments, and return the exit status."""
    try:
        train(list(sys.argv[1:] if argv is None else argv))
    except Rank0Error as error:
        print(f"rank0util: error: {error}", file=sys.stderr)
        return 1
    return 0


def is_known_version(title: str, module: str, distribution: str, known: Sequence[str]) -> bool:
    """A launcher relies on its trainer's internals, so any other version must run stock. This warns of that.

    `known` holds the leading parts of versions.
    """
    install = f'pip install "{distribution}=={known[-1]}.*"'
    try:
        version = str(getattr(importlib.import_module(module), "__version__", "of unknown version"))
    except ImportError as error:
        raise Rank0Error(f"{title} cannot be imported ({error}). Install it with: {install}") from None
    if any(f"{version.partition('+')[0]}.".startswith(f"{release}.") for release in known):
        return True
    logger.warning(
        "%s %s is not a version that this launcher knows (%s), so %s. "
        "Use `%s`, or `rank0util stats --export %s`",
        title,
        version,
        ", ".join(known),
        "nothing is precomputed" if precomputing() else "it runs as it would without rank0util",
        install,
        module,
    )
    if precomputing():
        sys.exit(0)
    return False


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
