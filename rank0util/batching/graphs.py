"""Split a PyTorch Geometric `Batch` by graph. It is known by its methods: MACE has a copy of the class."""

import copy
from collections.abc import Sequence
from functools import partial
from typing import Any


def is_graph_batch(value: object) -> bool:
    return hasattr(type(value), "from_data_list") and hasattr(type(value), "get_example")


def take(batch: Any, index: int | slice) -> Any:
    """One graph, or a batch of several."""
    if isinstance(index, int):
        return _graphs(batch, [index])[0]
    chosen = range(batch.num_graphs)[index]
    if len(chosen) == batch.num_graphs:
        return copy.copy(batch)
    names = {name for store in _stores(batch).values() for name in _names(store)}
    followed = [name for name in names if f"{name}_batch" in names]
    collate: Any = next(kind for kind in type(batch).__mro__ if "from_data_list" in vars(kind))
    part = collate.from_data_list(_graphs(batch, chosen), follow_batch=followed)
    parts = _stores(part)
    for key, store in _stores(batch).items():
        for name in _names(store) - _names(parts[key]):
            parts[key][name] = _added_later(store, name, chosen, batch.num_graphs)
    return part


def _graphs(batch: Any, numbers: Sequence[int]) -> list[Any]:
    """The batch cuts its attributes where they were joined, even if they have been replaced since."""
    bounds = vars(batch).get("__slices__") or getattr(batch, "_slice_dict", {})
    for key, store in _stores(batch).items():
        for name, ends in (bounds if key is None else bounds.get(key, {})).items():
            value: Any = store[name] if name in _names(store) else None
            if getattr(value, "ndim", 0) and hasattr(ends, "__len__") and not isinstance(ends, dict):
                axis = batch.__cat_dim__(name, value, *[store] * hasattr(batch, "stores"))
                if not isinstance(axis, tuple) and value.shape[axis or 0] != ends[-1]:
                    raise _replaced(name)
    if "__data_class__" in vars(batch):  # MACE's would call `AtomicData()`, which needs arguments.
        batch = copy.copy(batch)
        batch.__data_class__ = partial(_empty_graph, batch.__data_class__)
    graphs = [batch.get_example(number) for number in numbers]
    for graph in graphs if None in _stores(batch) else ():
        # An edge that was moved into a later graph's share gets a negative number there.
        edges: Any = getattr(graph, "edge_index", None)
        if hasattr(edges, "numel") and (edges < 0).any():
            raise _replaced("edge_index")
    return graphs


def _empty_graph(kind: Any) -> Any:
    graph = kind.__new__(kind)
    next(base for base in reversed(kind.__mro__) if "__cat_dim__" in vars(base)).__init__(graph)
    return graph


def _replaced(name: str) -> ValueError:
    return ValueError(
        f"BatchExecutor cannot split {name!r}, whose size or order was changed after the graphs were "
        "collated. Change it on each graph, or inside the function"
    )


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
