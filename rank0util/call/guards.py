"""Refusing two mistakes inside the work: a collective would hang, and one rank's data would pass for all."""

import contextlib
import sys
from collections.abc import Iterator

from rank0util.base.errors import ComputeError
from rank0util.call.loaders import dividing_sampler
from rank0util.ranks import Hooks, check_before, forbid_collectives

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

    with forbid_collectives(refusal), _hooks.active((title, separate_results)):
        yield


def _install(removal: contextlib.ExitStack) -> None:
    data = sys.modules.get("torch.utils.data")
    for name in ("DataLoader", "DistributedSampler"):
        if hasattr(data, name):
            check_before(getattr(data, name), "__iter__", _check_sampler, removal)


def _check_sampler(source: object) -> None:
    sampler, replicas = dividing_sampler(source)
    for title, separate_results in _hooks.values():
        if replicas > separate_results:
            raise ComputeError(
                f"{title} iterated a {type(sampler).__name__} over {replicas} replicas. It yields only one "
                f"rank's part of the data, and every rank would get the result of that part. {_ADVICE}"
            )


_hooks: Hooks[tuple[str, float]] = Hooks(_install)
