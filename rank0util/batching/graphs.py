"""Split a PyTorch Geometric `Batch` by graph. It is known by its methods: MACE has a copy of the class."""

import copy
from typing import Any


def is_graph_batch(value: object) -> bool:
    return hasattr(type(value), "from_data_list") and hasattr(type(value), "get_example")


def take(batch: Any, index: int | slice) -> Any:
    """One graph, or a batch of several."""
    if isinstance(index, int):
        return batch.get_example(index)
    chosen = range(batch.num_graphs)[index]
    if len(chosen) == batch.num_graphs:
        return copy.copy(batch)
    names = {name for store in _stores(batch).values() for name in _names(store)}
    followed = [name for name in names if f"{name}_batch" in names]
    collate: Any = next(kind for kind in type(batch).__mro__ if "from_data_list" in vars(kind))
    part = collate.from_data_list([batch.get_example(each) for each in chosen], follow_batch=followed)
    parts = _stores(part)
    for key, store in _stores(batch).items():
        for name in _names(store) - _names(parts[key]):
            parts[key][name] = _added_later(store, name, chosen, batch.num_graphs)
    return part


def _stores(batch: Any) -> dict[object, Any]:
    """A heterogeneous graph keeps the attributes of each type of node and edge in a store of its own."""
    return {store._key: store for store in batch.stores} if hasattr(batch, "stores") else {None: batch}


def _names(store: Any) -> set[str]:
    return set(store.keys() if callable(store.keys) else store.keys)


def _added_later(store: Any, name: str, chosen: range, graphs: int) -> Any:
    """The chosen graphs' share of an attribute that was set on the batch, and so belongs to no graph."""
    value = store[name]
    if not (isinstance(value, list) or getattr(value, "ndim", 0) > 0):
        return value
    if len(value) == graphs:
        return value[chosen.start : chosen.stop]
    if "ptr" in _names(store) and len(value) == store["ptr"][-1] and "index" not in name:
        return value[store["ptr"][chosen.start] : store["ptr"][chosen.stop]]
    raise ValueError(
        f"BatchExecutor cannot split {name!r}, which was set after the graphs were collated and has a row "
        "neither for each graph nor for each node. Set it on each graph, or inside the function"
    )
