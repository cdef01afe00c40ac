"""DataLoaders that give each rank only its own part of a dataset."""

import copy
from typing import TYPE_CHECKING, Any, TypeVar

if TYPE_CHECKING:
    from torch.utils.data import DataLoader

Loader = TypeVar("Loader", bound="DataLoader[Any]")

# As torch and its imitators, Accelerate and the Hugging Face trainer name the number of ranks.
_REPLICAS = ("num_replicas", "num_processes", "world_size")
_INNER = ("batch_sampler", "sampler")


def unsharded(loader: Loader) -> Loader:
    """The same DataLoader over the whole dataset, in order. No sample is dropped or repeated.

    It keeps the class, the batch size, the workers and the collate function. `loader` is not changed.
    """
    from torch.utils.data import BatchSampler, DataLoader, IterableDataset, SequentialSampler

    # Lightning Fabric and Accelerate wrap the loader.
    attributes = getattr(loader, "__dict__", {})
    loader = attributes.get("_dataloader", attributes.get("base_dataloader", loader))
    if not isinstance(loader, DataLoader):
        raise TypeError(f"unsharded takes a DataLoader, not a {type(loader).__name__}")
    if isinstance(loader.dataset, IterableDataset):
        raise TypeError(
            f"unsharded cannot tell how {type(loader.dataset).__name__}, an IterableDataset, divides itself "
            "among the ranks. Build one that yields all the data, or give its files to @on_shards."
        )
    sampler, batches = SequentialSampler(loader.dataset), None  # type: ignore[arg-type]
    if loader.batch_sampler is not None:
        sizes = (getattr(part, "batch_size", None) for part in _samplers(loader))
        size = next((size for size in sizes if isinstance(size, int)), None)
        if size is None:
            raise TypeError(
                f"unsharded found no batch_size in {type(loader.batch_sampler).__name__}. Use "
                "DataLoader(loader.dataset, batch_size=..., collate_fn=loader.collate_fn) instead."
            )
        batches = BatchSampler(sampler, size, drop_last=False)
    elif any(isinstance(part, BatchSampler) for part in _samplers(loader)):
        # With batch_size=None, a BatchSampler as the sampler has the dataset fetch whole batches.
        sampler = BatchSampler(sampler, loader.sampler.batch_size, drop_last=False)  # type: ignore[attr-defined, assignment]
    whole = copy.copy(loader)
    # A DataLoader refuses to have these assigned, and a subclass's constructor may take other arguments.
    vars(whole).update(sampler=sampler, batch_sampler=batches, drop_last=False, in_order=True, _iterator=None)
    return whole


def dividing_sampler(source: object) -> tuple[object, int]:
    """The sampler in a loader or sampler that divides the data among several ranks, and their number.

    That is 1 if there is none.
    """
    for sampler in _samplers(source)[hasattr(source, "collate_fn") :]:  # Not a loader's own attributes.
        for name in _REPLICAS:
            if isinstance(replicas := getattr(sampler, name, None), int) and replicas > 1:
                return sampler, replicas
    return None, 1


def _samplers(source: object, depth: int = 4) -> list[object]:
    """`source`, and the samplers that it is built from, outermost first."""
    inner = [vars(source).get(name) for name in _INNER if depth and hasattr(source, "__dict__")]
    return [source, *(part for one in inner if one is not None for part in _samplers(one, depth - 1))]
