"""Count neighbors with torch on any device, in batches that fit its memory.

One executor chooses how many frames share a cell list. Another chooses how many of their atoms are centres
at once. The centres' pairs take far more memory than the list, so this splits a frame that is too large.
"""

import functools
import math
from collections.abc import Iterable
from dataclasses import replace

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from rank0util.atoms.frames import Frames
from rank0util.atoms.neighbors.counts import MAX_NEIGHBORS, OVERLAP, Counts, crowded, earlier
from rank0util.atoms.neighbors.torch_cells import CellList, cell_list, neighbors
from rank0util.base.errors import BatchTooLargeError
from rank0util.batching import BatchExecutor
from rank0util.processes import DeviceError

_LISTED_ATOMS = 2**20
_FIRST_CENTRES = 2**13
_MOST_CENTRES = 2**17
"""Enough to keep a GPU busy. More would only take memory from whoever shares it."""
_NOBODY = torch.iinfo(torch.int64).max


def count(frames: Frames, lattices: NDArray[np.void], cutoff: float, device: str) -> Counts:
    """Count the neighbors in `frames`, whose `lattices` come from `prepare`."""
    if device.startswith("mps"):
        raise DeviceError(f"neighbors are counted in float64, which {device} lacks. Use the CPU.")
    over_frames, over_centres = _executors(device, cutoff)
    kinds, sizes = len(frames.type_names), np.diff(frames.offsets)
    edges, d2, finished = np.zeros(len(frames), np.int64), np.full(len(frames), np.inf), 0

    def count_frames(batch: NDArray[np.int64]) -> Counts:
        nonlocal finished
        cells = cell_list(frames, lattices, cutoff, range(batch[0], batch[-1] + 1), device)
        _check_crowding(cells, cutoff, batch[0], sizes[batch])
        count_centres = functools.partial(_count_centres, cells, cutoff, kinds, len(frames.types), len(batch))
        counts = _joined(
            over_centres.map(count_centres, torch.arange(len(cells.atom), device=device)), kinds, len(batch)
        )
        edges[batch], d2[batch] = counts.frame_edges, counts.frame_d2
        finished += len(batch)
        return replace(counts, frame_edges=edges[:0], frame_d2=d2[:0])

    try:
        counts = _joined(over_frames.map(count_frames, np.arange(len(frames)), cost=sizes.item), kinds, 0)
    except BatchTooLargeError as error:
        raise BatchTooLargeError(
            f"a frame of {sizes[finished]:,} atoms does not fit in the free memory of {device}, even one "
            "atom's neighbors at a time. Free some memory, or count on the CPU"
        ) from error
    return replace(counts, frame_edges=edges, frame_d2=d2)


@functools.lru_cache(maxsize=16)
def _executors(device: str, cutoff: float) -> tuple[BatchExecutor, BatchExecutor]:
    """Kept, so that what one chunk of a dataset has taught them serves the next."""
    return (
        BatchExecutor(_LISTED_ATOMS, max_size=_LISTED_ATOMS, device=device),
        BatchExecutor(_FIRST_CENTRES, max_size=_MOST_CENTRES, device=device),
    )


def _check_crowding(cells: CellList, cutoff: float, first: int, sizes: NDArray[np.int64]) -> None:
    """By one atom of each large frame's fullest bin, before any memory goes to the pairs of the rest."""
    for frame in np.flatnonzero(sizes > MAX_NEIGHBORS).tolist():
        rows = torch.nonzero(cells.frame == frame)[:, 0]
        if len(rows) > MAX_NEIGHBORS:
            _, in_bin = torch.unique_consecutive(cells.keys[rows], return_counts=True)
            centre = rows[in_bin.cumsum(0)[in_bin.argmax()] - 1]
            if len(neighbors(cells, centre[None], cutoff)[0]) > MAX_NEIGHBORS:
                raise crowded(int(first) + frame)


def _count_centres(
    cells: CellList, cutoff: float, kinds: int, atoms: int, frames: int, centres: Tensor
) -> Counts:
    place, other, d2 = neighbors(cells, centres, cutoff)
    own_kind, other_kind = cells.kind[centres], cells.kind[other]
    frame = cells.frame[centres]
    centre_atom, other_atom = cells.atom[centres], cells.atom[other]

    per_type = torch.bincount(place * kinds + other_kind, minlength=len(centres) * kinds).view(-1, kinds)
    in_all = per_type.sum(dim=1)
    totals = torch.bincount(in_all)
    entries = per_type * kinds + torch.arange(kinds, device=centres.device)
    by_type = torch.bincount(entries[per_type > 0], minlength=len(totals) * kinds).view(-1, kinds)

    pair = centre_atom[place] * atoms + other_atom
    closest, closest_pair = _nearest(own_kind[place] * kinds + other_kind, kinds * kinds, d2, pair)
    closest_atoms = torch.stack([closest_pair // atoms, closest_pair % atoms], dim=1)
    closest_atoms[closest_pair == _NOBODY] = -1

    close = torch.nonzero(d2 < OVERLAP**2)[:, 0]
    overlap_d2, partner = _nearest(place[close], len(centres), d2[close], other_atom[close])
    overlapping = torch.nonzero(partner != _NOBODY)[:, 0]
    fields = {
        "atoms": torch.bincount(own_kind, minlength=kinds),
        "pairs": in_all.new_zeros(kinds).index_add_(0, own_kind, in_all),
        "totals": totals,
        "by_type": by_type,
        "closest": closest.view(kinds, kinds),
        "closest_atoms": closest_atoms.view(kinds, kinds, 2),
        "overlaps": torch.stack([centre_atom[overlapping], partner[overlapping]], dim=1),
        "overlap_d2": overlap_d2[overlapping],
        "frame_edges": in_all.new_zeros(frames).index_add_(0, frame, in_all),
        "frame_d2": d2.new_full((frames,), math.inf).scatter_reduce_(0, frame[place], d2, "amin"),
    }
    return Counts(**{name: tensor.cpu().numpy() for name, tensor in fields.items()})


def _nearest(group: Tensor, groups: int, d2: Tensor, label: Tensor) -> tuple[Tensor, Tensor]:
    """The smallest `d2` in each group, and the lowest `label` that has it."""
    smallest = d2.new_full((groups,), math.inf).scatter_reduce_(0, group, d2, "amin")
    tied = torch.nonzero(d2 == smallest[group])[:, 0]
    return smallest, label.new_full((groups,), _NOBODY).scatter_reduce_(0, group[tied], label[tied], "amin")


def _joined(parts: Iterable[Counts], kinds: int, frames: int) -> Counts:
    """The counts of all the parts, which have no centre in common."""
    atoms, pairs = np.zeros((2, kinds), np.int64)
    totals, by_type = np.zeros(1, np.int64), np.zeros((1, kinds), np.int64)
    closest, closest_atoms = np.full((kinds, kinds), np.inf), np.full((kinds, kinds, 2), -1, np.int64)
    overlaps, overlap_d2 = [np.zeros((0, 2), np.int64)], [np.zeros(0)]
    edges, d2 = np.zeros(frames, np.int64), np.full(frames, np.inf)
    for part in parts:
        edges, d2 = edges + part.frame_edges, np.minimum(d2, part.frame_d2)
        atoms, pairs = atoms + part.atoms, pairs + part.pairs
        totals, by_type = _added(totals, part.totals), _added(by_type, part.by_type)
        better = earlier(
            (part.closest, *part.closest_atoms.transpose(2, 0, 1)),
            (closest, *closest_atoms.transpose(2, 0, 1)),
        )
        closest[better], closest_atoms[better] = part.closest[better], part.closest_atoms[better]
        overlaps.append(part.overlaps)
        overlap_d2.append(part.overlap_d2)
    found, found_d2 = np.concatenate(overlaps), np.concatenate(overlap_d2)
    order = np.argsort(found[:, 0])
    return Counts(
        atoms, pairs, totals, by_type, closest, closest_atoms, found[order], found_d2[order], edges, d2
    )


def _added(one: NDArray[np.int64], other: NDArray[np.int64]) -> NDArray[np.int64]:
    shorter, longer = sorted((one, other), key=len)
    total = longer.copy()
    total[: len(shorter)] += shorter
    return total
