"""MACE's `mace_run_train`, with its passes over the training set made once, on rank 0, through the cache.

    python -m rank0util.integrations.mace [--split-on-oom] [--max-edges N] --config config.yaml

On any number of ranks, the figures are those that MACE computes in one process.
"""

import argparse
import collections
import functools
import sys
import tempfile
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rank0util.base.context import precomputing
from rank0util.base.log import logger
from rank0util.integrations.launcher import is_known_version, launch
from rank0util.integrations.mace_batches import batch_by_edges
from rank0util.integrations.mace_graphs import share_graphs
from rank0util.integrations.mace_totals import Totals, shared_totals, totals_of

__all__ = ["main"]

_OUTPUT_FOLDERS = ("work_dir", "log_dir", "model_dir", "checkpoints_dir", "results_dir")


def main(argv: Sequence[str] | None = None) -> int:
    """Run `mace_run_train` with these arguments, and return its exit status."""
    return launch(_train, argv)


def _train(words: list[str]) -> None:
    own, sys.argv[1:] = _parser().parse_known_args(words)
    if {"-h", "--help"} & set(words):
        _parser().print_help()
    is_known = is_known_version("MACE", "mace", "mace-torch", ["0.3.15", "0.3.16", "0.3.17"])
    from mace.cli import run_train

    if is_known:
        _replace_parts(own)
    elif own.split_on_oom or own.max_edges:
        logger.warning("--split-on-oom and --max-edges have no effect on this version of MACE")
    run_train.main()


def _parser() -> argparse.ArgumentParser:
    """MACE spells its own flags with underscores."""
    parser = argparse.ArgumentParser(
        "python -m rank0util.integrations.mace", add_help=False, allow_abbrev=False
    )
    flags = parser.add_argument_group("besides those of mace_run_train")
    flags.add_argument(
        "--split-on-oom",
        "--split_on_oom",
        action="store_true",
        help="run a batch in parts if it does not fit",
    )
    flags.add_argument(
        "--max-edges", "--max_edges", type=_positive, metavar="N", help="train on batches of at most N edges"
    )
    return parser


def _positive(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"must be a positive whole number, not {text!r}")
    return int(text)


def _replace_parts(own: argparse.Namespace) -> None:
    from mace import modules
    from mace.cli import run_train

    share_graphs()
    modules.compute_avg_num_neighbors = _avg_num_neighbors
    modules.scaling_classes.update(rms_forces_scaling=_mean_and_force_rms, std_scaling=_mean_and_std)
    if own.max_edges:
        batch_by_edges(own.max_edges)
    if own.split_on_oom:
        from rank0util.integrations.mace_steps import split_on_oom

        split_on_oom()
    if precomputing():
        run_train.run = functools.partial(_dry_run, run_train.run)


def _dry_run(run: Any, args: argparse.Namespace) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        vars(args).update(dict.fromkeys(_OUTPUT_FOLDERS, scratch), device="cpu", dry_run=True)
        vars(args).update(dict.fromkeys(["distributed", "wandb", "enable_cueq", "enable_oeq"], False))
        run(args)


def _avg_num_neighbors(loader: Any) -> float:
    totals, dropped = _one_pass(loader)
    connected = totals.connected - dropped.connected
    return (totals.edges - dropped.edges) / connected if connected else float("nan")


def _mean_and_force_rms(loader: Any, atomic_energies: Any) -> tuple[Any, Any]:
    totals, dropped = _one_pass(loader)
    components = 3 * np.maximum(totals.atoms - dropped.atoms, 1)
    rms = np.sqrt(np.maximum(totals.force_squares - dropped.force_squares, 0) / components)
    frames, mean, _ = _residuals(totals, dropped, atomic_energies)
    return _as_in_mace(mean, frames).squeeze(), _as_in_mace(np.where(rms == 0, 1, rms), frames)


def _mean_and_std(loader: Any, atomic_energies: Any) -> tuple[Any, Any]:
    frames, mean, squares = _residuals(*_one_pass(loader), atomic_energies)
    std = np.sqrt(squares / (np.maximum(frames - 1, 1) + 1e-6))  # MACE's scatter_std adds this
    return _as_in_mace(mean, frames).squeeze(), _as_in_mace(np.where(std == 0, 1, std), frames).squeeze()


def _residuals(totals: Totals, dropped: Totals, atomic_energies: Any) -> tuple[NDArray[Any], ...]:
    """For each head: its frames, their mean energy per atom above the E0s, and the squared deviations."""
    frames, e0s = totals.frames - dropped.frames, np.atleast_2d(atomic_energies)
    mean = (totals.residual_sums(e0s)[0] - dropped.residual_sums(e0s)[0]) / np.maximum(frames, 1)
    shifted = e0s + mean[:, None]
    return frames, mean, np.maximum(totals.residual_sums(shifted)[1] - dropped.residual_sums(shifted)[1], 0)


def _as_in_mace(per_head: NDArray[Any], frames: NDArray[Any]) -> NDArray[Any]:
    """In the default dtype, and only up to the last head that has a frame."""
    import torch

    return torch.tensor(per_head[: np.flatnonzero(frames)[-1] + 1], dtype=torch.get_default_dtype()).numpy()


def _one_pass(loader: Any) -> tuple[Totals, Totals]:
    """The totals of the training set, and of the incomplete last batch that MACE's pass would drop.

    The loader's random numbers advance as in that pass, so training sees the frames in the same order.
    """
    from torch.utils.data import DataLoader

    totals = shared_totals(loader.dataset)
    if precomputing():
        sys.exit(0)
    frames = len(loader.dataset)
    drops = loader.drop_last or getattr(loader.sampler, "drop_last", False)
    last = frames % loader.batch_size if drops and frames > loader.batch_size else 0
    numbers: Any = range(frames)
    shuffled = DataLoader(numbers, shuffle=True, generator=loader.generator)
    iter(shuffled)  # draws the workers' seed
    dropped = [loader.dataset[index] for index in collections.deque(shuffled.sampler, maxlen=last)]
    return totals, totals_of(dropped, like=totals)


if __name__ == "__main__":
    sys.exit(main())
