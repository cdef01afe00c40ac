"""DeePMD-kit's `dp` command, with its data statistics computed once, on rank 0, through the cache.

    torchrun --nproc-per-node 2 -m rank0util.integrations.deepmd --pt train input.json

DeePMD-kit still chooses the systems, judges the neighbor statistics and derives `sel`.
"""

import os
import sys
from collections.abc import Iterator, Sequence
from typing import Any

from rank0util import Rank0Error, world
from rank0util.base.context import precomputing
from rank0util.base.log import logger
from rank0util.integrations.deepmd_data_stat import replace_data_stat
from rank0util.integrations.deepmd_scan import Request, shared_extremes
from rank0util.integrations.launcher import is_known_version, keep_ranks_on_the_cpu, launch

__all__ = ["main"]


def main(argv: Sequence[str] | None = None) -> int:
    """Run `dp` with these arguments, and return its exit status."""
    return launch(_dp, argv)


def _dp(words: list[str]) -> None:
    is_known = is_known_version("DeePMD-kit", "deepmd", "deepmd-kit", ["3.0", "3.1", "3.2"])
    import deepmd.main

    if not is_known:
        sys.argv[1:] = words
        deepmd.main.main()
        return
    args = deepmd.main.parse_args(words)
    if args.command is None:  # it has printed the help
        return
    if args.backend != "pytorch":
        raise Rank0Error(f"this launcher supports only DeePMD-kit's --pt backend, not {args.backend}")
    if precomputing() and args.command != "train":
        raise Rank0Error(f"precompute takes DeePMD-kit's train command, not {args.command}")
    _replace_scan()
    if args.command == "train":
        replace_data_stat()
        if precomputing():
            _write_no_files(words)
        elif "LOCAL_RANK" in os.environ:
            _allow_ranks_without_gpus()
    deepmd.main.main(words)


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


def _write_no_files(words: list[str]) -> None:
    from deepmd.pt.entrypoints import main as entry_points

    stock_update = entry_points.update_deepmd_input
    entry_points.update_deepmd_input = lambda config, warning, dump: stock_update(config, warning, None)
    words += ["--output", os.devnull, "--log-path", ""]


def _allow_ranks_without_gpus() -> None:
    """Under torchrun DeePMD-kit asks for NCCL, a CUDA device and device ids, even when it runs on the CPU."""
    from deepmd.pt.utils import env

    if env.DEVICE.type == "cpu":
        if world().rank == 0:
            logger.warning("DeePMD-kit is not using a GPU, so the ranks train on the CPU, over Gloo")
        keep_ranks_on_the_cpu()


if __name__ == "__main__":
    sys.exit(main())
