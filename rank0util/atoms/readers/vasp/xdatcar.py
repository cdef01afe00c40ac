"""XDATCAR: a header as in a POSCAR, which comes again whenever the cell changes, and fractional positions."""

import re
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from rank0util.atoms.readers.bounds import check_atom_count
from rank0util.atoms.readers.options import ReadOptions
from rank0util.atoms.readers.runs import RunReader, named
from rank0util.atoms.readers.sources import Source
from rank0util.atoms.readers.structures import Structure
from rank0util.atoms.readers.text import CutError, Lines, excerpt
from rank0util.atoms.readers.units import FIXED
from rank0util.atoms.readers.vasp.rows import element, rows

_NUMBER = rb"[-+]?(?:\d+\.?\d*|\.\d+)(?:[eEdD][-+]?\d+)?"
_SCALE = re.compile(rb"\s*%b\s*" % _NUMBER)
_POSITION = re.compile(rb"\s*%b[-\s]+%b[-\s]+%b" % ((_NUMBER,) * 3))
_COUNTS = re.compile(rb"[\d\s]+")
_MODE = re.compile(rb"(?i)\s*(?:(?P<cartesian>cart)|direct|konfig|selective)")


def _structures(source: Source, options: ReadOptions) -> Iterator[Structure]:
    """Between frames there is a line such as `Direct configuration= 2`, a blank one, or the header again."""
    lines, types, cartesian = Lines(source.files[0]), None, False
    for line in iter(lines.line, None):
        lines.step_back()
        if types is None or not (_MODE.match(line) or _POSITION.match(line)):
            scale, cell, types = _header(lines, options)
        while mode := _MODE.match(_next(lines)):
            cartesian = bool(mode["cartesian"])
        lines.step_back()
        points = rows(lines, len(types), 3)
        yield Structure(types, points * scale if cartesian else points @ cell, cell, True, [dict(FIXED)])


def _header(lines: Lines, options: ReadOptions) -> tuple[float, NDArray[np.float64], NDArray[np.str_]]:
    title, line = _next(lines), _next(lines)
    if not _SCALE.fullmatch(line):
        if not _SCALE.fullmatch(line := title):  # The title may be blank.
            raise lines.error(
                f"expected a frame, or a title and a scale as in VASP 5, but found {excerpt(line)}",
                lines.number - 1,
            )
        lines.step_back()
    scale, cell = float(line), rows(lines, 3, 3)
    scale = scale if scale > 0 else float(np.cbrt(-scale / abs(np.linalg.det(cell))))
    names: list[str] = []
    while not _COUNTS.fullmatch(line := _next(lines)):
        names += map(element, line.split())
        if not all(names):
            raise lines.error(f"expected the species or their counts, but found {excerpt(line)}")
    counts = list(map(int, line.split()))
    while len(counts) < len(names):
        counts += map(int, _next(lines).split())
    check_atom_count(sum(counts), lines.path)
    if not sum(counts) or len(names) not in (0, len(counts)):
        raise lines.error(f"{len(names)} species have the counts {excerpt(line)}")
    types = np.array(names) if names else named(np.arange(1, len(counts) + 1), options)
    return scale, scale * cell, types.repeat(counts)


def _next(lines: Lines) -> bytes:
    if (line := lines.line()) is None:
        raise lines.error("the file ends before the atoms of its last frame", kind=CutError)
    return line


_READER = RunReader(_structures)
count, split, read = _READER.count, _READER.split, _READER.read
