"""DeePMD-kit's `dp` command, with its neighbor statistics computed once, on rank 0, through the cache.

    torchrun --nproc-per-node 2 -m rank0util.integrations.deepmd --pt train input.json

DeePMD-kit still chooses the systems, judges the result and derives `sel`.
"""

import os
import sys
from collections.abc import Iterator, Sequence
from typing import Any

from rank0util.errors import Rank0Error
from rank0util.integrations.deepmd_scan import Request, shared_extremes
from rank0util.log import logger
from rank0util.ranks import world

__all__ = ["main"]

_SUPPORTED = "3.2"
"""The release whose internals this module and `deepmd_scan` rely on."""


def main(argv: Sequence[str] | None = None) -> int:
    """Run `dp` with these arguments, and return its exit status."""
    words = list(sys.argv[1:] if argv is None else argv)
    try:
        _check_version()
        import deepmd.main

        args = deepmd.main.parse_args(words)
        if args.command is None:  # it has printed the help
            return 0
        if args.backend != "pytorch":
            raise Rank0Error(f"this launcher supports only DeePMD-kit's --pt backend, not {args.backend}")
        _replace_scan()
        if args.command == "train" and "LOCAL_RANK" in os.environ:
            _allow_ranks_without_gpus()
        deepmd.main.main(words)
    except Rank0Error as error:
        print(f"rank0util: error: {error}", file=sys.stderr)
        return 1
    return 0


def _check_version() -> None:
    install = f'pip install "deepmd-kit=={_SUPPORTED}.*"'
    try:
        import deepmd
    except ImportError as error:
        raise Rank0Error(f"DeePMD-kit cannot be imported ({error}). Install it with: {install}") from None
    version = str(getattr(deepmd, "__version__", "of unknown version"))
    if version.split(".")[:2] != _SUPPORTED.split("."):
        raise Rank0Error(
            f"DeePMD-kit {version} is not supported; this launcher needs {_SUPPORTED}.x ({install}). With "
            "another version, use `rank0util stats --export deepmd`"
        )


def _replace_scan() -> None:
    from deepmd.utils import data_system
    from deepmd.utils.neighbor_stat import NeighborStat
    from deepmd.utils.update_sel import BaseUpdateSel

    stock_process_systems = data_system.process_systems
    configured: list[str] = []

    def process_systems(systems: str | list[str], *args: Any, **kwargs: Any) -> Any:
        configured[:] = [systems] if isinstance(systems, str) else systems
        return stock_process_systems(systems, *args, **kwargs)

    def get_nbor_stat(
        self: object, train_data: Any, type_map: list[str] | None, rcut: float, mixed_type: bool = False
    ) -> Any:
        train_data.get_batch()  # as in a stock run, where it advances the random numbers
        types = max(len(type_map or ()), int(train_data.get_ntypes()))
        request = Request(float(rcut), types, mixed_type, list(type_map or ()), configured.copy())

        class InOneStep(NeighborStat):  # type: ignore[misc]
            def iterator(self, data: Any) -> Iterator[tuple[list[int], float, str]]:
                found = shared_extremes(data, request)
                yield found.most_neighbors, found.min_distance**2, found.closest_in

        return InOneStep(types, rcut, mixed_type).get_stat(train_data)

    data_system.process_systems = process_systems
    BaseUpdateSel.get_nbor_stat = get_nbor_stat


def _allow_ranks_without_gpus() -> None:
    """Under torchrun DeePMD-kit asks for NCCL, a CUDA device and device ids, even when it runs on the CPU."""
    import torch
    from deepmd.pt.train import training
    from deepmd.pt.utils import env

    if env.DEVICE.type != "cpu":
        return
    if world().rank == 0:
        logger.warning("DeePMD-kit is not using a GPU, so the ranks train on the CPU, over Gloo")
    stock_init, stock_ddp = torch.distributed.init_process_group, training.DDP
    torch.distributed.init_process_group = lambda backend=None, **options: stock_init("gloo", **options)
    torch.cuda.set_device = lambda device: None
    training.DDP = lambda module, device_ids, output_device, **options: stock_ddp(module, **options)


if __name__ == "__main__":
    sys.exit(main())
