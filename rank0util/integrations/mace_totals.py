"""Sums over MACE's training set, from which its statistics follow for any E0s, batch size and seed.

The frames of an xyz file are graphs by then, with their neighbor lists, and those are only added up. HDF5
and LMDB files it would turn into graphs frame by frame, so our readers and kernel take them instead.
"""

import copy
import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from rank0util import DatasetError, __version__, by_content
from rank0util.atoms import Frames, neighbor_stats, read_frames
from rank0util.base.log import logger
from rank0util.call import Call, Options
from rank0util.integrations.mace_graphs import SharedGraphs
from rank0util.state import digest_of

_Floats = NDArray[np.float64]
_BLOCK = 1024
"""Graphs that are held at once."""


class _Block(NamedTuple):
    """Some frames. The arrays have a row for each."""

    heads: NDArray[np.int64]
    composition: _Floats
    energies: _Floats
    force_squares: _Floats
    edges: int
    connected: int


@dataclass
class Totals:
    """The arrays have a row for each head."""

    frames: _Floats
    atoms: _Floats
    force_squares: _Floats
    triangles: _Floats
    """R of the QR decomposition of the frames' rows [1, each element's share of the atoms, energy per atom].
    Plain sums of products would lose the small residuals of large energies."""
    edges: int = 0
    connected: int = 0
    """Atoms that have a neighbor."""

    @classmethod
    def empty(cls, heads: int, elements: int) -> "Totals":
        zeros = np.zeros(heads)
        return cls(zeros.copy(), zeros.copy(), zeros.copy(), np.zeros((heads, elements + 2, elements + 2)))

    def add(self, block: _Block) -> None:
        atoms = block.composition.sum(axis=1)
        rows = np.column_stack([atoms, block.composition, block.energies]) / atoms[:, None]
        for head in np.unique(block.heads):
            own = block.heads == head
            self.frames[head] += own.sum()
            self.atoms[head] += atoms[own].sum()
            self.force_squares[head] += block.force_squares[own].sum()
            self.triangles[head] = np.linalg.qr(np.vstack([self.triangles[head], rows[own]]), mode="r")
        self.edges += block.edges
        self.connected += block.connected

    def residual_sums(self, e0s: _Floats) -> tuple[_Floats, _Floats]:
        """For each head, the sum of the frames' energies per atom above its E0s, and of their squares."""
        rotated = self.triangles[..., -1] - np.einsum(
            "hij,hj->hi", self.triangles[..., 1:-1], e0s[: len(self.frames)]
        )
        return self.triangles[:, 0, 0] * rotated[:, 0], np.square(rotated).sum(axis=1)


def totals_of(graphs: Sequence[Any], like: Totals) -> Totals:
    totals = Totals.empty(len(like.frames), like.triangles.shape[1] - 2)
    for block in _graph_blocks(graphs):
        totals.add(block)
    return totals


@functools.lru_cache(maxsize=1)  # MACE asks twice
def shared_totals(dataset: Any) -> Totals:
    """Every rank calls this. Rank 0 does the work, unless the cache has it."""
    options = Options(key={"parts": lambda parts: list(map(_identity, parts))}, version=(__version__, 1))
    call = Call(mace_statistics, ([part for part in _parts(dataset) if len(part)],), {}, options)
    call.observed = False  # The key holds all that it reads.
    return Totals(**call.run().value)


def mace_statistics(parts: list[Any]) -> dict[str, Any]:
    heads = [graph.head for part in parts for graph in (part if isinstance(part, list) else [part[0]])]
    totals = Totals.empty(max(map(int, heads)) + 1, parts[0][0].node_attrs.shape[1])
    for part in parts:
        if not isinstance(part, Sequence):
            try:
                totals = _with_files(totals, part)
                continue
            except DatasetError as error:
                logger.warning("counting the frames as MACE loads them, which is slower: %s", error)
        for block in _graph_blocks(part):
            totals.add(block)
    return vars(totals)


def _parts(dataset: Any) -> Iterator[Any]:
    """The lists of graphs, `HDF5Dataset`s and `LMDBDataset`s in a `ConcatDataset`."""
    if hasattr(dataset, "datasets"):
        for part in dataset.datasets:
            yield from _parts(part)
    else:
        yield dataset


def _identity(part: Any) -> object:
    """Graphs count by what they hold, which covers MACE's split, label keys and pseudolabels."""
    if isinstance(part, SharedGraphs):
        return part
    if not isinstance(part, list):
        keys, first = part.kwargs.get("key_specification"), part[0]
        labels = keys and (keys.info_keys["energy"], keys.arrays_keys["forces"])
        settings = labels, part.r_max, part.z_table.zs, int(first.head), str(first.energy.dtype)
        return by_content(_files(part)), settings
    return [
        digest_of(
            [
                *(_joined(graphs, name) for name in ("positions", "cell", "pbc", "node_attrs", "forces")),
                np.array([(g.head.item(), g.energy.item(), g.positions.shape[0]) for g in graphs]),
                sum(graph.edge_index.shape[1] for graph in graphs),
            ]
        )
        for graphs in _in_blocks(part)
    ]


def _graph_blocks(part: Sequence[Any]) -> Iterator[_Block]:
    for graphs in _in_blocks(part):
        sizes = np.array([graph.positions.shape[0] for graph in graphs])
        starts = np.cumsum(sizes) - sizes
        yield _Block(
            np.array([graph.head.item() for graph in graphs]),
            np.add.reduceat(_joined(graphs, "node_attrs"), starts, dtype=np.float64),
            np.array([graph.energy.item() for graph in graphs]),
            np.add.reduceat(np.square(_joined(graphs, "forces"), dtype=np.float64).sum(axis=1), starts),
            sum(graph.edge_index.shape[1] for graph in graphs),
            sum(int(np.count_nonzero(np.bincount(graph.edge_index.numpy()[1]))) for graph in graphs),
        )


def _in_blocks(part: Sequence[Any]) -> Iterator[list[Any]]:
    for start in range(0, len(part), _BLOCK):
        yield [part[index] for index in range(start, min(start + _BLOCK, len(part)))]


def _joined(graphs: list[Any], name: str) -> NDArray[Any]:
    import torch

    return torch.cat([getattr(graph, name) for graph in graphs]).numpy()


def _with_files(totals: Totals, part: Any) -> Totals:
    """Raises DatasetError where our reading of the files may not be MACE's."""
    files, totals, done = _files(part), copy.deepcopy(totals), 0
    for file in files:
        for frames in read_frames(file, **_label_keys(part)):
            if done + len(frames) > len(part):
                raise DatasetError(f"{file} holds more frames than MACE reads from it")
            (theirs,) = _graph_blocks([part[done]])
            ours = _file_block(frames, part, theirs.heads[0], file)
            for name in ("composition", "energies", "force_squares"):
                if not np.allclose(getattr(ours, name)[0], getattr(theirs, name)[0], rtol=1e-6, atol=0):
                    raise DatasetError(f"MACE takes other labels or units from {file}")
            totals.add(ours)
            done += len(frames)
    if done < len(part):
        raise DatasetError(f"MACE finds more frames in {files[0]}")
    return totals


def _file_block(frames: Frames, part: Any, head: int, file: str) -> _Block:
    from ase.data import chemical_symbols

    if frames.energies is None or frames.forces is None or not (frames.has_energy & frames.has_forces).all():
        raise DatasetError(f"some frames of {file} lack an energy or forces")
    elements = [chemical_symbols[number] for number in part.z_table.zs]
    columns = np.array([elements.index(name) if name in elements else -1 for name in frames.type_names])
    column, frame = columns[frames.types], np.repeat(np.arange(len(frames)), np.diff(frames.offsets))
    if (column < 0).any():
        raise DatasetError(f"{file} has an element that --atomic_numbers lacks")
    composition = np.bincount(frame * len(elements) + column, minlength=len(frames) * len(elements))
    histogram = np.array(neighbor_stats(frames, part.r_max).histogram)
    return _Block(
        np.full(len(frames), head),
        composition.reshape(len(frames), -1).astype(np.float64),
        frames.energies,
        np.add.reduceat(np.square(frames.forces).sum(axis=1), frames.offsets[:-1]),
        int(histogram @ np.arange(len(histogram))),
        int(histogram[1:].sum()),
    )


def _files(part: Any) -> list[str]:
    return [str(db.filename) for db in part.AseDB.dbs] if hasattr(part, "AseDB") else [part.file_path]


def _label_keys(part: Any) -> dict[str, Any]:
    """MACE gives a database row's own energy and forces the names of its default keys."""
    keys = part.kwargs.get("key_specification")  # Before 0.3.17, a database always has the default ones.
    if not (keys and hasattr(part, "AseDB")):
        return {"energy_key": "energy", "forces_key": "forces"}
    own = {"REF_energy": "energy", "REF_forces": "forces"}
    given = {"energy_key": keys.info_keys["energy"], "forces_key": keys.arrays_keys["forces"]}
    return {option: own.get(key, key) for option, key in given.items()}
