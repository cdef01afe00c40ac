"""One cell list for many frames, in torch: the atoms sorted by frame and bin.

Bins are half a cutoff wide, in the fractional coordinates of each frame's reduced cell. They are found by
binary search among the atoms' keys, so empty space costs nothing and memory is linear in the atoms.
"""

from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from rank0util.atoms.frames import PADDING, Frames

_FOLD = 4096
"""Bins this far apart share a key, which keeps keys in 64 bits. Their atoms are only false candidates."""


@dataclass(frozen=True)
class Grids:
    """A row for each frame. See `LATTICE` for the matrices."""

    cell: Tensor
    transform: Tensor
    upright: Tensor
    periodic: Tensor
    reach: Tensor
    """The cutoff along each axis, with room for rounding."""
    radius: Tensor
    """The cutoff, with room for rounding."""
    bins: Tensor
    """Bins to a unit of each fractional coordinate: a whole number on a periodic axis."""
    lowest: Tensor
    highest: Tensor
    """The outermost bins that hold atoms."""


@dataclass(frozen=True)
class CellList:
    """A row for each atom that is not padding, in the order of `keys`."""

    grids: Grids
    keys: Tensor
    atom: Tensor
    """Its index in `Frames.positions`."""
    frame: Tensor
    kind: Tensor
    position: Tensor
    fraction: Tensor
    """Wrapped into the reduced cell."""
    wrapped: Tensor
    """The same point in the upright cell's Cartesian coordinates."""
    home: Tensor
    """How many of each given cell vector the wrapping took off."""


def cell_list(
    frames: Frames, lattices: NDArray[np.void], cutoff: float, which: range, device: str
) -> CellList:
    """The cell list of the consecutive frames `which`, on `device`."""

    def sent(array: NDArray[np.generic]) -> Tensor:
        return torch.tensor(np.ascontiguousarray(array), device=device)

    assert lattices.dtype.names is not None
    lattice = {name: sent(lattices[name][which.start : which.stop]) for name in lattices.dtype.names}
    offsets = frames.offsets[which.start : which.stop + 1]
    atoms = slice(int(offsets[0]), int(offsets[-1]))
    kind = sent(frames.types[atoms]).long()
    real = torch.nonzero(kind != PADDING)[:, 0]
    frame = torch.repeat_interleave(sent(np.diff(offsets)))[real]
    position = sent(frames.positions[atoms])[real]

    fraction = times(position, lattice["inverse"][frame])
    home = fraction.floor() * lattice["periodic"][frame]
    fraction = fraction - home
    grids, own_bin = _grids(lattice, cutoff, frame, position, fraction)
    keys, order = torch.sort(_key(frame, own_bin))
    return CellList(
        grids,
        keys,
        atom=real[order] + atoms.start,
        frame=frame[order],
        kind=kind[real][order],
        position=position[order],
        fraction=fraction[order],
        wrapped=times(fraction, grids.upright[frame])[order],
        home=times(home, grids.transform[frame])[order],
    )


def neighbors(cells: CellList, centres: Tensor, cutoff: float) -> tuple[Tensor, Tensor, Tensor]:
    """Each directed pair: its place in `centres`, the neighbor's row, and the squared distance."""
    place, other, shift = _candidates(cells, centres)
    centre = centres[place]
    # The deciding formula of `counts`. Each torch operation rounds, so nothing is fused.
    d = (cells.position[other] - cells.position[centre]) + times(shift, cells.grids.cell[cells.frame[centre]])
    d2 = _squared(d)
    keep = torch.nonzero((d2 < cutoff * cutoff) & ((centre != other) | (shift != 0).any(dim=1)))[:, 0]
    return place[keep], other[keep], d2[keep]


def times(rows: Tensor, matrices: Tensor) -> Tensor:
    """Each row vector times its own 3 by 3 matrix, summed in a fixed order."""
    return (rows[:, 0:1] * matrices[:, 0] + rows[:, 1:2] * matrices[:, 1]) + rows[:, 2:3] * matrices[:, 2]


def _grids(
    lattice: dict[str, Tensor], cutoff: float, frame: Tensor, position: Tensor, fraction: Tensor
) -> tuple[Grids, Tensor]:
    """Each frame's grid, and each atom's bin."""
    periodic = lattice["periodic"] > 0
    largest = _by_frame(position.abs().sum(dim=1, keepdim=True), frame, len(periodic), "amax")[:, 0]
    size = lattice["upright"].abs().sum(dim=(1, 2))
    slack = 1 + 2 * lattice["rounding"] * (1 + (largest + size) / cutoff)
    reach = cutoff * lattice["reach"] * slack[:, None]
    bins = torch.where(periodic, (2 / reach).floor().clamp(min=1), 2 / reach)
    own_bin = (fraction * bins[frame]).floor()
    # Wrapping a tiny negative coordinate gives exactly 1.
    own_bin = torch.where(periodic[frame], torch.minimum(own_bin, bins[frame] - 1), own_bin)
    lowest, highest = (_by_frame(own_bin, frame, len(periodic), how) for how in ("amin", "amax"))
    matrices = lattice["cell"], lattice["transform"], lattice["upright"]
    return Grids(*matrices, periodic, reach, cutoff * slack, bins, lowest, highest), own_bin.long()


def _by_frame(values: Tensor, frame: Tensor, frames: int, how: str) -> Tensor:
    result = values.new_zeros((frames, values.shape[1]))
    return result.scatter_reduce_(0, frame[:, None].expand_as(values), values, how, include_self=False)


def _key(frame: Tensor, bins: Tensor) -> Tensor:
    folded = bins % _FOLD
    return ((frame * _FOLD + folded[:, 0]) * _FOLD + folded[:, 1]) * _FOLD + folded[:, 2]


def _candidates(cells: CellList, centres: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The images that are within the cutoff but for rounding, with their shifts in given cell vectors."""
    grids = cells.grids
    place, first, count, shift = _bins_in_reach(cells, centres)
    centre = centres[place]
    frame = cells.frame[centre]
    origin = cells.wrapped[centre] - times(shift, grids.upright[frame])
    shift = times(shift, grids.transform[frame]) + cells.home[centre]

    visit, nth = _expanded(count)
    other = first[visit] + nth
    close = _squared(cells.wrapped[other] - origin[visit]) <= grids.radius[frame].square()[visit]
    keep = torch.nonzero(close)[:, 0]
    visit, other = visit[keep], other[keep]
    return place[visit], other, shift[visit] - cells.home[other]


def _bins_in_reach(cells: CellList, centres: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """For each centre and occupied bin near it: the centre's place, the bin's rows, and its image's shift."""
    grids, frame, fraction = cells.grids, cells.frame[centres], cells.fraction[centres]
    periodic, bins, reach = grids.periodic[frame], grids.bins[frame], grids.reach[frame]
    low, high = ((fraction - reach) * bins).floor(), ((fraction + reach) * bins).floor()
    low = torch.where(periodic, low, torch.maximum(low, grids.lowest[frame])).long()
    high = torch.where(periodic, high, torch.minimum(high, grids.highest[frame])).long()
    sides = high - low + 1

    # Not `prod`, whose CUDA kernel torch compiles at run time, with NVRTC.
    place, nth = _expanded(sides[:, 0] * sides[:, 1] * sides[:, 2])
    deep, wide = sides[place, 2], sides[place, 1]
    reached = low[place] + torch.stack([nth // (deep * wide), nth // deep % wide, nth % deep], dim=1)
    period = torch.where(periodic, bins, 1).long()[place]
    shift = reached // period * periodic[place]
    keys = _key(frame[place], reached - shift * period)
    first = torch.searchsorted(cells.keys, keys)
    count = torch.searchsorted(cells.keys, keys, right=True) - first
    occupied = torch.nonzero(count)[:, 0]
    return place[occupied], first[occupied], count[occupied], shift[occupied].double()


def _expanded(counts: Tensor) -> tuple[Tensor, Tensor]:
    """For `counts[k]` rows of each k: that k, and the row's number among them."""
    owner = torch.repeat_interleave(counts)
    return owner, torch.arange(len(owner), device=counts.device) - (counts.cumsum(0) - counts)[owner]


def _squared(d: Tensor) -> Tensor:
    return (d[:, 0] * d[:, 0] + d[:, 1] * d[:, 1]) + d[:, 2] * d[:, 2]
