"""Blocks, which a format's reader yields as it finds them, joined into chunks of a steady size."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rank0util.atoms.frames import PADDING, Frames
from rank0util.atoms.readers.keys import LabelKeys
from rank0util.atoms.readers.selection import Indices
from rank0util.atoms.readers.units import LabelUnit

CHUNK_ATOMS = 100_000
BLOCK_ATOMS = CHUNK_ATOMS // 4 - 1000
"""Where a reader that collects frames one by one ends a block. Four such blocks make a chunk."""
_BLOCK_WEIGHT = 20
"""A block's own objects take about the memory of this many atoms."""


@dataclass(slots=True)
class Block:
    """Frames of one source. The arrays are those of `Frames`, in any real dtype and any shape of that size.

    Nothing is converted or checked here, so that a source of one small frame costs almost nothing.
    """

    index: Indices
    sizes: Sequence[int]
    positions: NDArray[Any]
    types: NDArray[Any]
    type_names: tuple[str, ...]
    cells: NDArray[Any] | None = None
    pbc: NDArray[np.bool_] | None = None
    """None: periodic along every axis if there are cells, and along none otherwise."""
    energies: NDArray[Any] | None = None
    forces: NDArray[Any] | None = None
    has_energy: NDArray[np.bool_] | None = None
    """None: true for every frame if there are energies."""
    has_forces: NDArray[np.bool_] | None = None
    fixed: NDArray[np.bool_] | None = None
    isolated: NDArray[np.bool_] | None = None
    stress: NDArray[Any] | None = None
    virial: NDArray[Any] | None = None
    has_stress: NDArray[np.bool_] | None = None
    has_virial: NDArray[np.bool_] | None = None
    declares_types: bool = False
    """Whether `type_names` is the source's own type map, whose order and unused names mean something."""
    notes: Sequence[str] = ()
    keys: Sequence[LabelKeys] = ()
    units: Collection[LabelUnit] = ()
    """Those of its lengths and labels."""
    unseen: Collection[str] = ()
    """What was read that a trainer, which reads with ASE, would not find."""


@dataclass(frozen=True)
class Chunk:
    """About `CHUNK_ATOMS` atoms, from one source or from many, with types matched by name."""

    frames: Frames
    source: NDArray[np.int64]
    """[F] indices into the sources that were read."""
    index: NDArray[np.int64]
    """[F] frame numbers within those sources."""
    notes: tuple[tuple[int, str], ...] = ()
    """(source, sentence): unit conversions and assumptions."""
    label_keys: tuple[tuple[int, str, str], ...] = ()
    """(source, "energy" or "forces", key): keys that look like that label, in frames that lack it."""
    type_maps: tuple[tuple[int, tuple[str, ...]], ...] = ()
    """(source, names) for sources that list their types: in their own order, unused names included."""
    used_keys: tuple[tuple[int, str, str], ...] = ()
    """(source, "energy" or "forces", key): where that label was read from."""
    rival_keys: tuple[tuple[int, str, str], ...] = ()
    """(source, "energy" or "forces", key): other keys that look like that label, in frames that have it."""
    units: tuple[tuple[int, LabelUnit], ...] = ()
    unseen: tuple[tuple[int, str], ...] = ()


def frames_per_block(atoms: int) -> int:
    return CHUNK_ATOMS // (atoms + 1) or 1


def join_blocks(blocks: Iterable[tuple[int, Block]]) -> Iterator[Chunk]:
    """Chunks made of the (source, block) pairs, in their order. No block is split."""
    sources: list[int] = []
    held: list[Block] = []
    weight = 0
    for source, block in blocks:
        added = max(block.types.size + len(block.sizes), _BLOCK_WEIGHT)
        if held and weight + added > CHUNK_ATOMS:
            yield _chunk(sources, held)
            sources, held, weight = [], [], 0
        sources.append(source)
        held.append(block)
        weight += added
    if held:
        yield _chunk(sources, held)


def _chunk(sources: list[int], blocks: list[Block]) -> Chunk:
    counts = [len(block.sizes) for block in blocks]
    pairs = list(zip(sources, blocks, strict=True))
    chosen = dict.fromkeys((source, keys) for source, block in pairs for keys in block.keys)
    used: list[tuple[int, str, str]] = []
    rivals, unread = used.copy(), used.copy()
    for source, keys in chosen:
        used += [(source, label, key) for label in ("energy", "forces") if (key := getattr(keys, label))]
        for label, key in keys.others:
            (rivals if getattr(keys, label) else unread).append((source, label, key))
    return Chunk(
        _frames(blocks, counts),
        np.repeat(np.array(sources, dtype=np.int64), counts),
        np.fromiter(chain.from_iterable(block.index for block in blocks), np.int64, sum(counts)),
        notes=tuple(dict.fromkeys((source, note) for source, b in pairs for note in b.notes)),
        label_keys=tuple(dict.fromkeys(unread)),
        used_keys=tuple(dict.fromkeys(used)),
        rival_keys=tuple(dict.fromkeys(rivals)),
        units=tuple(dict.fromkeys((source, unit) for source, b in pairs for unit in b.units)),
        unseen=tuple(dict.fromkeys((source, what) for source, b in pairs for what in b.unseen)),
        type_maps=tuple(dict.fromkeys((source, b.type_names) for source, b in pairs if b.declares_types)),
    )


def _frames(blocks: list[Block], counts: list[int]) -> Frames:
    atoms = [block.types.size for block in blocks]
    sizes = np.fromiter(chain([0], *(block.sizes for block in blocks)), np.int64)
    types, names = _matched_types(blocks, atoms)
    cells = [block.cells for block in blocks]
    energies = [block.energies for block in blocks]
    forces = [block.forces for block in blocks]
    stress, virial = [block.stress for block in blocks], [block.virial for block in blocks]
    joined_cells = joined(cells, counts, np.float64, 3, 3)
    return Frames(
        np.concatenate([block.positions for block in blocks], axis=None, dtype=np.float64).reshape(-1, 3),
        types,
        np.cumsum(sizes),
        np.zeros((sum(counts), 3, 3)) if joined_cells is None else joined_cells,
        _flags([block.pbc for block in blocks], cells, [3 * count for count in counts]).reshape(-1, 3),
        names,
        energies=joined(energies, counts, np.float64),
        forces=joined(forces, atoms, np.float64, 3),
        has_energy=_flags([block.has_energy for block in blocks], energies, counts),
        has_forces=_flags([block.has_forces for block in blocks], forces, counts),
        fixed=joined([block.fixed for block in blocks], atoms, np.bool_),
        isolated=joined([block.isolated for block in blocks], counts, np.bool_),
        stress=joined(stress, counts, np.float64, 3, 3),
        virial=joined(virial, counts, np.float64, 3, 3),
        has_stress=_flags([block.has_stress for block in blocks], stress, counts),
        has_virial=_flags([block.has_virial for block in blocks], virial, counts),
    )


def _matched_types(blocks: list[Block], atoms: list[int]) -> tuple[NDArray[np.int32], tuple[str, ...]]:
    """Every block's types as indices into one list of names, through one table for all type maps."""
    names: dict[str, int] = {}
    starts: dict[tuple[str, ...], int] = {}
    table: list[int] = []
    for block in blocks:
        if block.type_names not in starts:
            table.append(PADDING)
            starts[block.type_names] = len(table)
            table.extend(names.setdefault(name, len(names)) for name in block.type_names)
    places = np.concatenate([block.types for block in blocks], axis=None, dtype=np.int64, casting="unsafe")
    places += np.repeat([starts[block.type_names] for block in blocks], atoms)
    return np.array(table, dtype=np.int32)[places], tuple(names)


def joined(
    parts: Sequence[NDArray[Any] | None], rows: list[int], dtype: type, *shape: int
) -> NDArray[Any] | None:
    """The parts end to end, with zeros for those that are missing; None if all are."""
    if all(part is None for part in parts):
        return None
    filled = [np.zeros((n, *shape), dtype) if p is None else p for p, n in zip(parts, rows, strict=True)]
    whole: NDArray[Any] = np.concatenate(filled, axis=None, dtype=dtype)
    return whole.reshape(-1, *shape)


def _flags(
    masks: Sequence[NDArray[np.bool_] | None], values: Sequence[object], lengths: list[int]
) -> NDArray[np.bool_]:
    """The masks end to end. A missing one says for its whole length whether the block has the value."""
    flags = np.repeat([value is not None for value in values], lengths)
    start = 0
    for mask, length in zip(masks, lengths, strict=True):
        if mask is not None:
            flags[start : start + length] = mask.ravel()
        start += length
    return flags
