"""DeePMD systems of text files, with a frame a line."""

from collections.abc import Iterator
from itertools import islice, zip_longest
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rank0util.atoms.readers.bounds import MAX_LINE_BYTES
from rank0util.atoms.readers.chunks import Block, frames_per_block
from rank0util.atoms.readers.deepmd_npy import open_system, plan_sets
from rank0util.atoms.readers.keys import NO_LABELS
from rank0util.atoms.readers.options import ReadOptions
from rank0util.atoms.readers.selection import Selection, pick
from rank0util.atoms.readers.sources import Part, Source
from rank0util.atoms.readers.text import Lines, parse_numbers

_MAX_NUMBER_BYTES = 64


def count(source: Source) -> int:
    width = open_system(source, NO_LABELS).widths()["coord"]
    (plan,) = plan_sets(source, NO_LABELS)
    return sum(1 for _ in iter(_open(source.files[plan.files["coord"]], width).line, None))


def split(source: Source, part_bytes: int, threads: int) -> list[Part]:
    return []


def read(source: Source, options: ReadOptions, select: Selection) -> Iterator[Block]:
    system = open_system(source, options)
    widths = system.widths()
    (plan,) = plan_sets(source, options)
    files = {role: _open(source.files[place], widths[role]) for role, place in plan.files.items()}
    in_step = _lines_in_step(files)
    frames = (
        (frame, {role: _numbers(files[role], line, widths[role]) for role, line in lines.items()})
        for frame, lines in pick(in_step, select)
    )
    while batch := list(islice(frames, min(frames_per_block(widths["types"]), 1000))):
        rows = {role: np.concatenate([numbers[role] for _, numbers in batch]) for role in files}
        yield system.block(np.array([frame for frame, _ in batch]), rows, plan.roles)
    for _ in in_step:  # Files of unequal length show only at their ends, and put the chosen labels in doubt.
        pass


def _open(path: str, width: int) -> Lines:
    return Lines(path, max(MAX_LINE_BYTES, _MAX_NUMBER_BYTES * width))


def _lines_in_step(files: dict[str, Lines]) -> Iterator[dict[str, bytes]]:
    for frame, lines in enumerate(zip_longest(*(iter(file.line, None) for file in files.values()))):
        found = {role: line for role, line in zip(files, lines, strict=True) if line is not None}
        if len(found) < len(files):
            longer = files[next(iter(found))]
            shorter = next(file for role, file in files.items() if role not in found)
            raise longer.error(f"this is frame {frame}, but {shorter.path} has only {frame} lines")
        yield found


def _numbers(file: Lines, line: bytes, width: int) -> NDArray[Any]:
    try:
        numbers = parse_numbers(line.decode().partition("#")[0])
    except ValueError as error:
        raise file.error(str(error)) from None
    if len(numbers) != width:
        raise file.error(f"expected one frame, which is {width} numbers, but found {len(numbers)}")
    return np.array(numbers)
