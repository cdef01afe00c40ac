"""NequIP's `nequip-train`, with its data statistics computed once, on rank 0, through the cache.

python -m rank0util.integrations.nequip -cn config.yaml
"""

import sys
import tempfile
from collections.abc import Sequence
from typing import Any, NoReturn

from rank0util.base.context import precomputing
from rank0util.integrations.launcher import is_known_version, launch
from rank0util.integrations.nequip_stats import Statistics

__all__ = ["main"]


def main(argv: Sequence[str] | None = None) -> int:
    """Run `nequip-train` with these arguments, and return its exit status."""
    return launch(_train, argv)


def _train(words: list[str]) -> None:
    is_known = is_known_version("NequIP", "nequip", "nequip", ["0.18", "0.19"])
    from nequip.scripts import train

    sys.argv[1:] = words
    if is_known:
        _replace_statistics()
    if precomputing():
        _dry_run(train)
    else:
        train.main()


def _replace_statistics() -> None:
    from nequip.data.datamodule import NequIPDataModule

    stock = NequIPDataModule.get_statistics

    def get_statistics(self: Any, dataset: str = "train", dataset_idx: int = 0) -> Any:
        if self.stats_manager_cfg is None or (dataset, dataset_idx) != ("train", 0):
            return stock(self, dataset, dataset_idx)
        return Statistics(self, stock)

    NequIPDataModule.get_statistics = get_statistics


def _dry_run(train: Any) -> None:
    """Build the data module and resolve the model's settings, but build no trainer, logger or model."""
    stock = train.instantiate

    def instantiate(config: Any, **options: Any) -> Any:
        if "info_dict" in options:  # the training module, whose settings hold the statistics
            sys.exit(0)
        return _NoTrainer() if "inference_mode" in options else stock(config, **options)

    train.instantiate = instantiate
    with tempfile.TemporaryDirectory() as scratch:
        # Hydra wants its overrides side by side, and the last one wins.
        overrides = [at for at, word in enumerate(sys.argv) if at and "=" in word and word[0] != "-"]
        end = overrides[-1] + 1 if overrides else len(sys.argv)
        sys.argv[end:end] = [f"hydra.{kind}.dir='{scratch}'" for kind in ("run", "sweep")]
        train.main()


class _NoTrainer:
    @property
    def world_size(self) -> NoReturn:
        """A restart comes straight here, since its checkpoint holds the statistics."""
        sys.exit(0)


if __name__ == "__main__":
    sys.exit(main())
