"""Refusing two mistakes inside the work: a collective would hang, and one rank's data would pass for all."""

import contextlib
import sys
from collections.abc import Iterator

from rank0util.base.errors import ComputeError
from rank0util.base.patches import Patches, check_before
from rank0util.call.loaders import dividing_sampler, is_out_of_reach
from rank0util.ranks import forbid_collectives, world

_ADVICE = (
    "Pass unsharded(loader) to read all the data here, or divide the work among the ranks with @on_shards."
)


@contextlib.contextmanager
def guarded(title: str, separate_results: float) -> Iterator[None]:
    """A sampler may have as many replicas as the job has `separate_results`, such as one for each node."""

    def refusal(name: str) -> Exception:
        return ComputeError(
            f"{title} ran the collective {name}, which would wait for ever, since the other ranks do not run "
            "it. Make collectives outside the function, and call a DDP model's .module, or an unwrapped copy "
            f"of an FSDP model. {_ADVICE}"
        )

    with forbid_collectives(refusal), _patches.active((title, separate_results)):
        yield


def _install(removal: contextlib.ExitStack) -> None:
    data = sys.modules.get("torch.utils.data")
    for name in ("DataLoader", "DistributedSampler"):
        if hasattr(data, name):
            check_before(getattr(data, name), "__iter__", _check_sampler, removal)
    streams = [data.IterableDataset] if data and hasattr(data, "IterableDataset") else []
    for cls in streams:
        if not cls.__module__.startswith("torch.utils.data.datapipes"):
            streams += [inner for inner in type.__subclasses__(cls) if inner not in streams]
        if not cls.__module__.startswith("torch."):
            check_before(cls, "__iter__", _check_sampler, removal)


def _check_sampler(source: object) -> None:
    sampler, replicas = dividing_sampler(source)
    for title, separate_results in _patches.values():
        if is_out_of_reach(source) and world().size > separate_results:
            raise ComputeError(
                f"{title} iterated an IterableDataset in workers that are older than the call. If it divides "
                f"itself by rank, every rank would get the result of one part. {_ADVICE}"
            )
        if replicas > separate_results:
            raise ComputeError(
                f"{title} iterated a {type(sampler).__name__} over {replicas} replicas. It yields only one "
                f"rank's part of the data, and every rank would get the result of that part. {_ADVICE}"
            )


_patches: Patches[tuple[str, float]] = Patches(_install)
