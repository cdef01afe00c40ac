"""What identifies the objects of the field's libraries, where their pickled state is the wrong thing.

That state may hold caches, locks and random names, or leave out the data. No library is imported here.
"""

import builtins
import contextlib
import glob
import io
import json
import os
import sys
import warnings
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from rank0util.base.origins import class_names, per_class
from rank0util.codec import faithful
from rank0util.state.hdf5 import files_behind

T = TypeVar("T")
Identity = Callable[[Any], Any]

_registered: dict[type, Identity] = {}


class Text(NamedTuple):
    """No string in `value` is a path."""

    value: Any


def register_key(cls: type[T], function: Callable[[T], object]) -> None:
    """Let `function(instance)` identify instances of `cls` and of its subclasses in cache keys.

    It is `__rank0_key__` for a class that you do not own, and may return paths and `by_content` too.
    """
    if not isinstance(cls, type) or not callable(function):
        raise TypeError(f"register_key takes a class and a function, not {cls!r} and {function!r}")
    if vars(builtins).get(cls.__name__) is cls:
        raise TypeError(f"{cls.__name__} always counts by its value; use key= for one argument")
    _registered[cls] = function


def declared_identity(cls: type) -> Identity | None:
    """What the user has said identifies it. The nearest class decides."""
    for base in cls.__mro__:
        if base in _registered:
            return _registered[base]
        if "__rank0_key__" in vars(base):
            return lambda value: value.__rank0_key__()
    return None


@per_class
def known_identity(cls: type) -> Identity | None:
    """The table's row for the nearest class. A row may return `NotImplemented` for the pickled state."""
    return next((_TABLE[name] for name in class_names(cls) if name in _TABLE), None)


@per_class
def hidden_attributes(cls: type) -> frozenset[str]:
    """Those that a library keeps for its own use.

    They neither count in a key, nor are their changes repeated.
    """
    return frozenset(name for base in class_names(cls) for name in _HIDDEN.get(base, "").split())


def no_effect(value: Any) -> None:
    return None


def _without(value: Any, *names: str) -> dict[str, Any]:
    return {name: item for name, item in vars(value).items() if name not in names}


def _omegaconf(config: Any) -> Any:
    """Resolved, and without its parent."""

    def resolved(key: Any) -> Any:
        try:
            return config[key]
        except Exception:  # The work fails too, if it reads this.
            return Text(str(config._get_node(key)))

    if config._is_none() or config._is_missing() or config._is_interpolation():
        return Text(str(config))
    if isinstance(config, Mapping):
        return {key: resolved(key) for key in config}
    return list(map(resolved, range(len(config))))


def _frame(frame: Any) -> Text:
    columns = [frame.iloc[:, index].array for index in range(frame.shape[1])]
    return Text((frame.columns, frame.index, columns, frame.attrs))


def _pandas_index(index: Any) -> Text:
    if type(index).__name__ == "RangeIndex":
        return Text((index.name, range(index.start, index.stop, index.step)))
    levels = [index.get_level_values(level).array for level in range(index.nlevels)]
    return Text((list(index.names), levels, str(getattr(index, "freq", None))))


def _pandas_array(array: Any) -> Text:
    if array.dtype.name == "category":
        return Text((array.categories, array.codes, array.ordered))
    # What lies under a missing value is arbitrary.
    return Text((repr(array.dtype), array.isna(), array[~array.isna()].to_numpy()))


def _polars_series(series: Any) -> Text:
    numeric = series.dtype.is_integer() or series.dtype.is_float() or series.dtype.is_temporal()
    present = series.drop_nulls()
    values = (
        present.to_physical().to_numpy() if numeric and "128" not in str(series.dtype) else present.to_list()
    )
    return Text((series.name, str(series.dtype), series.is_null().to_numpy(), values))


def _polars_plan(frame: Any) -> tuple[bytes, list[Path]]:
    """The query, and the files that it scans."""

    def sources(node: Any, inside: bool) -> Iterator[str]:
        if isinstance(node, dict):
            for name, item in node.items():
                yield from sources(item, inside or name == "sources")
        elif isinstance(node, list):
            for item in node:
                yield from sources(item, inside)
        elif inside and isinstance(node, str):
            yield node

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        plan = frame.serialize(format="json")
    return plan.encode(), _expanded(list(sources(json.loads(plan), False)))


def _expanded(patterns: list[str]) -> list[Path]:
    found = (sorted(glob.glob(pattern, recursive=True)) or [pattern] for pattern in patterns)
    return [Path(path) for paths in found for path in paths]


def _hdf5(item: Any) -> Any:
    if not item.id.valid or not (paths := files_behind(item)):
        return NotImplemented
    return _expanded(paths), Text(item.name)


def _netcdf(item: Any) -> Any:
    group = item.group() if hasattr(item, "group") else item
    if not group.isopen() or not os.path.isfile(group.filepath()):
        return NotImplemented
    settings = [getattr(item, name, None) for name in ("mask", "scale")] if item is not group else None
    return Path(group.filepath()), Text((group.path, item.name, settings))


def _xarray_variable(variable: Any) -> Any:
    """Data that is still on disk counts by its file, and by how it is indexed and decoded."""
    data = variable._data
    encoding = {name: item for name, item in variable.encoding.items() if name != "source"}
    return Text((variable.dims, variable.attrs, encoding)), Text(
        variable.values
    ) if variable._in_memory else data


def _xarray_file(manager: Any) -> Any:
    arguments = [Path(item) if isinstance(item, str) else item for item in manager._args]
    return arguments, manager._kwargs


def _scipy_sparse(array: Any) -> Any:
    """Its own state notes whether it is known to be sorted, which using it finds out."""
    entries = array.tocoo(copy=True)
    entries.sum_duplicates()
    coordinates = getattr(entries, "coords", None) or (entries.row, entries.col)
    return array.shape, [axis.astype("int64") for axis in coordinates], entries.data


def _transformers_tokenizer(tokenizer: Any) -> Text:
    """Each call sets the backend's truncation and padding from its own arguments."""
    state = _without(tokenizer, "deprecation_warnings", "name_or_path", "init_kwargs", "files_loaded")
    if hasattr(backend := state.get("_tokenizer", state), "to_str"):
        state["_tokenizer"] = json.dumps(
            {**json.loads(backend.to_str()), "truncation": None, "padding": None}
        )
    return Text(state)


def _arrow_dataset(dataset: Any) -> Any:
    """Its fingerprint may be random. The tables are files that it has mapped, or data in memory."""
    formatting = dataset._format_type, dataset._format_kwargs, dataset._format_columns
    return (
        dataset._data,
        dataset._indices,
        Text((repr(dataset.features), formatting, dataset._output_all_columns)),
    )


def _streaming_dataset(dataset: Any) -> Any:
    """Its epoch is in shared memory, its position and `info` change with use, and its clients by process."""
    clients = ("_token_per_repo_id", "_IterableDataset__hffs_cache")
    state = _without(dataset, "_epoch", "_info", "_state_dict", "_prepared_ex_iterable", *clients)
    return state, dataset.epoch, Text(repr(dataset.features))


def _arrow_data(data: Any) -> bytes:
    arrow, sink = sys.modules["pyarrow"], io.BytesIO()
    with arrow.ipc.new_stream(sink, data.schema) as writer:
        writer.write_table(data.combine_chunks())
    return sink.getvalue()


def _graph(data: Any) -> Any:
    """For speed: a dataset has many."""
    extra = vars(data).keys() - {"_store", "_edge_attr_cls", "_tensor_attr_cls"}
    return NotImplemented if extra else data._store._mapping


def _zarr(node: Any) -> Any:
    """In version 2, its pickled state holds an array of uninitialised memory."""
    return node.store, getattr(node, "chunk_store", None), Text(node.path)


def _lmdb(environment: Any) -> Any:
    with contextlib.suppress(Exception):  # It is closed.
        return Path(environment.path())
    return NotImplemented


def is_database_file(value: Any) -> bool:
    return "sqlite3 Connection" in class_names(type(value)) and _sqlite(value) is NotImplemented


def _sqlite(connection: Any) -> Any:
    """One in memory counts by its content."""
    with contextlib.suppress(Exception):  # It is closed, or another thread's.
        if not any(path for *_, path in connection.execute("PRAGMA database_list")):
            return Text(list(connection.iterdump()))
    return NotImplemented


def _each(names: str, identity: Identity) -> dict[str, Identity]:
    package, *classes = names.split()
    return {f"{package} {name}": identity for name in classes}


_TABLE: dict[str, Identity] = {
    **_each("logging Logger LoggerAdapter Handler", no_effect),
    **_each("os _Environ", no_effect),
    **_each("loguru Logger", no_effect),
    **_each("structlog BoundLoggerBase BoundLoggerLazyProxy", no_effect),
    **_each("rich Console Progress", no_effect),
    **_each("wandb Run", no_effect),
    **_each("torch SummaryWriter", no_effect),
    **_each("tensorboardX SummaryWriter", no_effect),
    **{f"{package} Logger": no_effect for package in ("lightning", "lightning_fabric", "pytorch_lightning")},
    **_each("omegaconf DictConfig ListConfig", _omegaconf),
    "torch OptimizedModule": lambda model: model._orig_mod,
    "torch DistributedDataParallel": lambda model: model.module,
    "torch ScriptModule": lambda model: Text(
        (str(model.inlined_graph), dict(model.state_dict()), model.training)
    ),
    "torch Generator": lambda generator: generator.get_state(),
    "numpy NpzFile": lambda file: (
        Path(name) if isinstance(name := getattr(file.zip, "filename", None), str) else NotImplemented
    ),
    "torch_geometric Data": _graph,
    "rdkit Mol": faithful.molecule_bytes,
    "ctypes CDLL": lambda library: library._name,
    "pandas DataFrame": _frame,
    "pandas Series": lambda series: Text((series.name, series.index, series.array, series.attrs)),
    "pandas Index": _pandas_index,
    "pandas ExtensionArray": _pandas_array,
    "polars DataFrame": lambda frame: frame.get_columns(),
    "polars Series": _polars_series,
    "polars LazyFrame": _polars_plan,
    "pyarrow Table": _arrow_data,
    "pyarrow FileSystemDataset": lambda dataset: (list(map(Path, dataset.files)), dataset.__reduce__()[1]),
    **_each("scipy _spbase spmatrix", _scipy_sparse),
    **_each("h5py Group Dataset", _hdf5),
    **_each("netCDF4 Dataset Variable", _netcdf),
    **_each("zarr Array Group", _zarr),
    "builtins Environment": _lmdb,
    "sqlite3 Connection": _sqlite,
    "xarray Dataset": lambda data: (dict(data.variables), Text((set(data.coords), data.attrs))),
    "xarray DataArray": lambda data: (data.variable, dict(data.coords.variables), Text(data.name)),
    "xarray Variable": _xarray_variable,
    "xarray CachingFileManager": _xarray_file,
    **_each("xarray SerializableLock CombinedLock", no_effect),
    "dask SerializableLock": no_effect,
    "tokenizers Tokenizer": lambda tokenizer: tokenizer.to_str().encode(),
    "transformers PreTrainedTokenizerBase": _transformers_tokenizer,
    "datasets Dataset": _arrow_dataset,
    "datasets IterableDataset": _streaming_dataset,
}
_LIGHTNING = (
    "trainer _trainer _fabric _fabric_optimizers _current_fx_name _metric_attributes _device_mesh "
    "_hparams_initial"
)
_HIDDEN = {
    **{
        f"{package} {name}": _LIGHTNING
        for package in ("lightning", "pytorch_lightning")
        for name in ("LightningModule", "LightningDataModule")
    },
    # How a DataLoader fetches does not change what it yields.
    "torch DataLoader": "num_workers prefetch_factor persistent_workers pin_memory pin_memory_device timeout "
    "_DataLoader__multiprocessing_context",
    "torch DistributedDataParallel": "reducer logger process_group _has_rebuilt_buckets",
    "torch_geometric InMemoryDataset": "_data_list",
    "torch_geometric BaseStorage": "_parent",
    "numpy vectorize": "_ufunc _doc",
    "joblib MemorizedFunc": "timestamp _func_code_info _func_code_id",
    "datasets _BaseExamplesIterable": "_state_dict",
    "omegaconf Node": "_parent _flags_cache",
    **dict.fromkeys(("xarray Dataset", "xarray DataArray"), "_cache"),
}
