"""DataLoaders that give each rank only its own part of a dataset."""

import copy
from typing import TYPE_CHECKING, Any, TypeVar

from rank0util.base.origins import class_names, per_class
from rank0util.state.references import code_of, touched_attributes

if TYPE_CHECKING:
    from torch.utils.data import DataLoader

Loader = TypeVar("Loader", bound="DataLoader[Any]")

# As torch and its imitators, Accelerate and the Hugging Face trainer name the number of ranks.
_REPLICAS = ("num_replicas", "num_processes", "world_size")
_RANKS = ("rank", "global_rank", "process_index")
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
        return _with(loader, dataset=_whole_stream(loader.dataset), persistent_workers=False)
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
    return _with(loader, sampler=sampler, batch_sampler=batches)


def dividing_sampler(source: object) -> tuple[object, int]:
    """The sampler or stream in a loader that divides the data among several ranks, and their number.

    That is 1 if there is none.
    """
    parts = [
        *_samplers(source)[hasattr(source, "collate_fn") :],
        getattr(source, "__dict__", {}).get("dataset"),
    ]
    return next(
        (
            (part, count)
            for part in parts
            if (count := replicas_of(part, is_sampler=part is not parts[-1])) > 1
        ),
        (None, 1),
    )


def replicas_of(value: object, *, is_sampler: bool = False) -> int:
    """Among how many ranks a sampler or a stream divides the data. 0 if it is neither, or does not say."""
    kind = _kind(type(value))
    holders = _holders(value) if kind == "stream" else [value] * (is_sampler or kind == "sampler")
    counts = [getattr(holder, name, None) for holder in holders for name in _REPLICAS]
    return max((count for count in counts if isinstance(count, int)), default=0)


def is_out_of_reach(loader: object) -> bool:
    """Whether it has a stream in workers that are running already, and so cannot be told to yield all."""
    attributes = getattr(loader, "__dict__", {})
    return _kind(type(attributes.get("dataset"))) == "stream" and attributes.get("_iterator") is not None


@per_class
def _kind(cls: type) -> str | None:
    names = class_names(cls)
    return (
        "stream"
        if {"torch IterableDataset", "datasets IterableDataset"} & {*names}
        else "sampler"
        if "torch Sampler" in names
        else None
    )


def _holders(stream: object) -> list[object]:
    """It, and those of its attributes that may hold its place in the job, such as Hugging Face's config."""
    inner = [
        item
        for item in getattr(stream, "__dict__", {}).values()
        if hasattr(type(item), "__dataclass_fields__")
    ]
    return [stream, *inner]


def _whole_stream(stream: Any) -> Any:
    """One that asks for its rank while it yields is told, inside the work, that there is one rank."""
    if replicas_of(stream) <= 1:
        return stream
    codes = [code for base in type(stream).__mro__ if (code := code_of(vars(base).get("__iter__")))]
    read = touched_attributes(type(stream), codes)[1]
    whole = copy.copy(stream)
    for name, holder in [("", whole), *vars(stream).items()]:
        if any(holder is each for each in (whole, *_holders(stream))) and (
            fields := {*_REPLICAS, *_RANKS} & vars(holder).keys()
        ):
            if read.isdisjoint({name, *fields}):
                raise TypeError(
                    f"{type(stream).__name__} took its part of the data when it was made, so unsharded "
                    "cannot have all. Build one that yields all the data, or give its files to @on_shards."
                )
            if name:
                holder = vars(whole)[name] = copy.copy(holder)
            vars(holder).update({field: int(field in _REPLICAS) for field in fields})
    return whole


def _with(loader: Loader, **attributes: Any) -> Loader:
    """A DataLoader refuses to have these assigned, and a subclass's constructor may take other arguments."""
    whole = copy.copy(loader)
    vars(whole).update(attributes, drop_last=False, in_order=True, _iterator=None)
    return whole


def _samplers(source: object, depth: int = 4) -> list[object]:
    """`source`, and the samplers that it is built from, outermost first."""
    inner = [vars(source).get(name) for name in _INNER if depth and hasattr(source, "__dict__")]
    return [source, *(part for one in inner if one is not None for part in _samplers(one, depth - 1))]
