"""MACE's graphs of xyz files, built once by MACE's own code on all ranks, and kept once on each node.

Each file's frames are one dataset, and their graphs another. MACE splits and repeats the frames as it always
does, and its lists of graphs become lists of indices. So another seed builds nothing again.
"""

import contextlib
import functools
import importlib
import logging
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rank0util import by_content
from rank0util.call import Call, Options, ShardedCall
from rank0util.dataset import Items, dataset_of, joined

_VERSION = 1
_FRAMES_A_SHARD = 500
_WHOLE_NUMBERS = ("edge_index", "unit_shifts", "node_attrs")


class SharedGraphs(Sequence[Any]):
    """Stands in for MACE's list of `AtomicData`."""

    def __init__(self, files: Sequence["_FileGraphs"], places: NDArray[np.int64]) -> None:
        """Each row of `places` is the number of a file, and of a frame in it."""
        self._graphs, self._places = [file.graphs for file in files], places
        self.num_edges = np.array([files[file].edges[frame] for file, frame in places.tolist()], np.int64)

    def __len__(self) -> int:
        return len(self._places)

    def __getitem__(self, index: Any) -> Any:
        file, frame = self._places[index].tolist()
        return _expanded(*self._graphs[file][frame])

    def __rank0_key__(self) -> object:
        return self._graphs, self._places


@dataclass(frozen=True)
class _FileGraphs:
    graphs: Any
    edges: NDArray[np.int64]


@dataclass(eq=False)
class _File:
    frames: Any
    configurations: list[Any]
    """Held, so that their ids stay theirs."""
    built: dict[object, _FileGraphs] = field(default_factory=dict)

    def graphs(self, elements: Sequence[int], cutoff: float, heads: Sequence[str]) -> _FileGraphs:
        import torch

        settings = tuple(map(int, elements)), cutoff, tuple(heads), str(torch.get_default_dtype())
        if settings not in self.built:
            frames = range(len(self.configurations))
            shards = [frames[start : start + _FRAMES_A_SHARD] for start in frames[::_FRAMES_A_SHARD]]
            options = Options(version=_version(), sharded=True)
            call = _Build(mace_graphs, (shards, self.frames, *settings), {}, options)
            call.dataset = lambda items, _: _FileGraphs(dataset_of(items), items.returned)
            self.built[settings] = call.run().value
        return self.built[settings]


_origins: dict[int, tuple[_File, int]] = {}
"""The file and frame of each `Configuration` that `_load_from_xyz` has given out, by its id."""


def share_graphs() -> None:
    """Replace the two steps of `mace_run_train` that read an xyz file and that make its graphs."""
    from mace import data
    from mace.cli import run_train

    data.load_from_xyz = _load_from_xyz
    run_train.load_dataset_for_path = functools.partial(_load_dataset, run_train.load_dataset_for_path)


def _load_from_xyz(file_path: str, **settings: Any) -> tuple[dict[int, float], list[Any]]:
    from mace.data import utils

    if not os.path.isfile(file_path):
        return utils.load_from_xyz(file_path, **settings)  # type: ignore[no-any-return]
    key = {"file": lambda file: (by_content(file), Path(file).suffixes)}  # ASE tells formats by their names.
    call = Call(mace_frames, (file_path, settings), {}, Options(key=key, version=_version()))
    call.observed = False  # The key holds all that it reads.
    frames, cached, _ = call.run()
    isolated_energies, messages = frames[-1]
    for level, message in messages if cached else ():
        logging.log(level, "%s", message)
    file = _File(frames, [utils.Configuration(**fields) for fields in frames[:-1]])
    _origins.update({id(each): (file, frame) for frame, each in enumerate(file.configurations)})
    return isolated_energies, list(file.configurations)


def mace_frames(file: str, settings: dict[str, Any]) -> Iterator[Any]:
    """The fields of each `Configuration`. Last come the isolated atoms' energies, and what MACE logged."""
    from mace.data import utils

    with _logged() as messages:
        isolated_energies, configurations = utils.load_from_xyz(file, **settings)
    yield from map(vars, configurations)
    yield isolated_energies, messages


@contextlib.contextmanager
def _logged() -> Iterator[list[tuple[int, str]]]:
    """MACE warns of missing labels while it reads, and a hit must do so too."""
    messages: list[tuple[int, str]] = []

    class Keeper(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            if record.name == "root":
                messages.append((record.levelno, record.getMessage()))

    logging.root.addHandler(keeper := Keeper())
    try:
        yield messages
    finally:
        logging.root.removeHandler(keeper)


def _load_dataset(stock: Callable[..., Any], **arguments: Any) -> Any:
    """Frames that are no longer a file's, such as those with pseudolabels, are left to MACE."""
    collection, head = arguments.get("collection"), arguments["head_config"]
    if not collection or not all(id(each) in _origins for each in collection):
        return stock(**arguments)
    if head.valid_file is None and head.collections.valid:
        # MACE then asks here for the frames that it has split off, and does not list their graphs itself.
        head.valid_file = arguments["file_path"]
    files: dict[_File, int] = {}
    origins = (_origins[id(each)] for each in collection)
    places = np.array([(files.setdefault(file, len(files)), frame) for file, frame in origins], np.int64)
    settings = arguments["z_table"].zs, arguments["r_max"], arguments["heads"]
    return SharedGraphs([file.graphs(*settings) for file in files], places)


class _Build(ShardedCall):
    observed = False

    def reduce(self, results: Sequence[Any]) -> Items:
        shards = list(results)
        edges = np.concatenate([shard.returned for shard in shards])
        return joined(shards, self.files.staging, self.title)._replace(returned=edges)


def mace_graphs(
    numbers: range, frames: Any, elements: Sequence[int], cutoff: float, heads: Sequence[str], dtype: str
) -> Any:
    """The graphs of these frames. Returns their numbers of edges. `dtype` is the default one, for the key."""
    from mace import data, tools

    table, edges = tools.AtomicNumberTable(list(elements)), []
    for number in numbers:
        configuration = data.Configuration(**frames[number])
        graph = data.AtomicData.from_config(configuration, z_table=table, cutoff=cutoff, heads=list(heads))
        edges.append(graph.edge_index.shape[1])
        yield _compacted(graph, configuration.cell)
    return np.array(edges, np.int64)


def _compacted(graph: Any, cell: Any) -> tuple[dict[str, Any], dict[str, str], Any]:
    """The arguments of `_expanded`. An edge then takes 5 bytes in place of 64, and nothing is lost."""
    import torch

    fields, dtypes = dict(vars(graph)), {}
    for name in _WHOLE_NUMBERS:
        array = fields[name].numpy()
        narrow = array.astype(np.min_scalar_type(-int(np.abs(array).max(initial=0)) - 1))
        if np.array_equal(narrow, array):
            fields[name], dtypes[name] = narrow, array.dtype.char
    if cell is None or not torch.equal(_shifts(graph.unit_shifts, cell), graph.shifts):
        return fields, dtypes, None
    return fields | {"shifts": None}, dtypes, cell


def _expanded(fields: dict[str, Any], dtypes: dict[str, str], cell: Any) -> Any:
    import torch
    from mace.data import AtomicData

    graph = AtomicData.__new__(AtomicData)
    vars(graph).update(
        fields, **{name: torch.from_numpy(fields[name].astype(dtypes[name])) for name in dtypes}
    )
    if cell is not None:
        graph.shifts = _shifts(graph.unit_shifts, cell)
    return graph


def _shifts(unit_shifts: Any, cell: Any) -> Any:
    import torch

    cells = unit_shifts.numpy()
    return torch.from_numpy(np.dot(cells, cell).astype(cells.dtype, copy=False))


@functools.cache
def _version() -> object:
    """All the code that makes a graph. MACE's counts by content, since people edit their copy of it."""
    from mace import data

    sources = [path.read_bytes() for path in sorted(Path(data.__file__).parent.glob("*.py"))]
    return (
        _VERSION,
        sources,
        [importlib.import_module(name).__version__ for name in ("mace", "ase", "matscipy")],
    )
