"""HDF5 files. Each group that holds frames is in one of three layouts, and they are numbered in turn."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from itertools import accumulate
from typing import Protocol

from rank0util.atoms.readers.chunks import Block
from rank0util.atoms.readers.fields import listing
from rank0util.atoms.readers.hdf5.conformers import Conformers
from rank0util.atoms.readers.hdf5.deepmd_systems import DeepmdSystems
from rank0util.atoms.readers.hdf5.mace_batches import MaceBatches
from rank0util.atoms.readers.hdf5.nodes import Group, open_root
from rank0util.atoms.readers.keys import NO_LABELS
from rank0util.atoms.readers.options import ReadOptions
from rank0util.atoms.readers.selection import Selection, is_past, within
from rank0util.atoms.readers.sources import Part, Source, even_parts, library_errors
from rank0util.base.errors import DatasetError


class _Layout(Protocol):
    def holds(self, group: Group) -> bool: ...
    def count(self, group: Group) -> int: ...
    def read(self, group: Group, first: int, select: Selection) -> Iterator[Block]: ...


def count(source: Source) -> int:
    return sum(_frames_by_group(source).values())


def split(source: Source, part_bytes: int, threads: int) -> list[Part]:
    """`seek` is the number of the first group's first frame, and then the groups that hold the part."""
    frames = _frames_by_group(source)
    paths, starts = list(frames), [0, *accumulate(frames.values())]
    parts = []
    for first, stop, _ in even_parts(source, starts[-1], part_bytes):
        low, high = bisect_right(starts, first) - 1, bisect_left(starts, stop or 0)
        parts.append(Part(first, stop, (starts[low], *paths[low:high])))
    return parts


def read(source: Source, options: ReadOptions, select: Selection) -> Iterator[Block]:
    first = int(source.part.seek[0]) if source.part else 0
    with library_errors(source.name):
        for layout, group in _groups(source, options):
            stop = first + layout.count(group)
            if len(within(select, first, stop)):
                yield from layout.read(group, first, select)
            if is_past(select, stop):
                return
            first = stop


def _frames_by_group(source: Source) -> dict[str, int]:
    with library_errors(source.name):
        return {group.path: layout.count(group) for layout, group in _groups(source, NO_LABELS)}


def _groups(source: Source, options: ReadOptions) -> Iterator[tuple[_Layout, Group]]:
    """Each group that holds frames, once, in order of name."""
    with open_root(source) as root:
        layouts: list[_Layout] = [kind(root, options) for kind in (MaceBatches, DeepmdSystems, Conformers)]
        if source.part:
            for group in map(root.at, map(str, source.part.seek[1:])):
                yield next(layout for layout in layouts if layout.holds(group)), group
            return
        top, found = root.at(source.detail), False
        for layout, group in _walk(top, layouts, set()):
            found = True
            yield layout, group
        if not found:
            raise DatasetError(
                f"{source.name} holds no DeePMD system, no MACE batch, and no group with positions "
                f"and atomic numbers under names that are known. It holds {listing(top.contents())}"
            )


def _walk(group: Group, layouts: list[_Layout], seen: set[object]) -> Iterator[tuple[_Layout, Group]]:
    if (address := group.address) in seen:
        return
    seen.add(address)
    layout = next((layout for layout in layouts if layout.holds(group)), None)
    if layout is not None:
        yield layout, group
    if layout is None or isinstance(layout, DeepmdSystems):  # Other layouts keep copies and extras below.
        for name in group.sorted_names():
            if not name.startswith("set.") and (child := group.group(name)):
                yield from _walk(child, layouts, seen)
