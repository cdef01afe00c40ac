"""LAMMPS's text dumps. ASE's reader takes half a frame for a whole one, and refuses unknown columns."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rank0util.atoms.readers.bounds import check_atom_count
from rank0util.atoms.readers.options import ReadOptions
from rank0util.atoms.readers.runs import RunReader, named
from rank0util.atoms.readers.sources import Source
from rank0util.atoms.readers.structures import Structure
from rank0util.atoms.readers.text import CutError, Lines, excerpt

_ITEM_LINES = {"UNITS": 1, "TIMESTEP": 1, "TIME": 1, "NUMBER OF ATOMS": 1, "BOX BOUNDS": 3, "ATOMS": 0}
_POSITIONS = ("", "u", "s", "su")
"""What follows x, y and z in their names, best first. With an s they are fractions of the box."""
_STYLES = {
    "metal": {"length_unit": "Å", "force_unit": "eV/Å"},
    "real": {"length_unit": "Å", "force_unit": "kcal/mol/Å"},
    "electron": {"length_unit": "bohr", "force_unit": "hartree/bohr"},
    "nano": {"length_unit": "nm", "force_unit": "ag nm/ns^2"},
    "micro": {"length_unit": "micrometer"},
    "cgs": {"length_unit": "cm"},
    "si": {"length_unit": "m"},
}


def units_of_style(style: str) -> dict[str, str]:
    return _STYLES.get(style, {})


def _structures(source: Source, options: ReadOptions) -> Iterator[Structure]:
    lines = Lines(source.files[0])
    items: dict[str, list[list[str]]] = {}
    units: dict[str, str] = {}
    try:
        for line in iter(lines.line, None):
            item, words = _item(line)
            if item != "ATOMS":
                if item in items:
                    raise ValueError(f"ITEM: {item} comes twice before the atoms")
                items[item] = [words, *(each.decode().split() for each in _take(lines, _ITEM_LINES[item]))]
                continue
            units = units_of_style(items["UNITS"][1][0]) if "UNITS" in items else units
            if lacking := {"NUMBER OF ATOMS", "BOX BOUNDS"} - items.keys():
                raise ValueError(f"the frame has no ITEM: {min(lacking)}")
            check_atom_count(atoms := int(items["NUMBER OF ATOMS"][1][0]), source.name)
            yield _frame(_Table(words, _take(lines, atoms)), items["BOX BOUNDS"], units, options)
            items = {}
    except ValueError as error:
        number = lines.number
        kind = CutError if lines.line() is None and isinstance(error, _ShortError) else None
        raise lines.error(str(error), number, kind) from None
    if items:
        raise lines.error("the file ends before the atoms of its last frame", kind=CutError)


class _ShortError(ValueError):
    """At the end of the file, this is where it was cut."""


def _item(line: bytes) -> tuple[str, list[str]]:
    text = " ".join(line.decode().split())
    item = next((item for item in _ITEM_LINES if f"{text} ".startswith(f"ITEM: {item} ")), None)
    if item is None:
        raise _ShortError(f"expected an ITEM line of a dump of atoms, but found {excerpt(line)}")
    return item, text[len(f"ITEM: {item}") :].split()


def _take(lines: Lines, count: int) -> list[bytes]:
    if len(taken := lines.take(count)) < count:
        raise _ShortError(f"the file ends after {len(taken):,} of the {count:,} lines of an ITEM")
    return taken


class _Table:
    def __init__(self, names: list[str], rows: list[bytes]) -> None:
        self.names, self._words = names, b" ".join(rows).split()
        if len(self._words) != len(names) * len(rows) or b"ITEM:" in self._words:
            wrong = next(row for row in rows if len(row.split()) != len(names) or b"ITEM:" in row)
            raise _ShortError(
                f"expected {len(rows):,} atoms of {len(names)} columns, but found {excerpt(wrong)}"
            )

    def text(self, name: str) -> NDArray[np.str_]:
        return np.array([word.decode() for word in self._column(name)], str)

    def numbers(self, *names: str) -> NDArray[np.float64] | None:
        if not set(names) <= set(self.names):
            return None
        return np.column_stack([np.fromiter(map(float, self._column(name)), np.float64) for name in names])

    def _column(self, name: str) -> list[bytes]:
        return self._words[self.names.index(name) :: len(self.names)]


def _frame(table: _Table, box: list[list[str]], units: dict[str, str], options: ReadOptions) -> Structure:
    cell, origin = _box(box[0], np.array(box[1:], np.float64))
    for style in _POSITIONS:
        if (positions := table.numbers(*(axis + style for axis in "xyz"))) is not None:
            break
    else:
        raise ValueError("the dump has no columns x, y and z")
    positions = positions @ cell + origin if "s" in style else positions
    ids, forces = table.numbers("id"), table.numbers("fx", "fy", "fz")
    order: Any = slice(None) if ids is None else np.argsort(ids[:, 0])
    boundaries = [word for word in box[0] if set(word) <= set("pfsm")] or ["pp"] * 3
    values = {"forces": None if forces is None else forces[order], **units}
    return Structure(
        _types(table, options)[order],
        positions[order],
        cell,
        [each[0] == "p" for each in boundaries],
        [values],
    )


def _box(words: list[str], rows: NDArray[np.float64]) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """The cell and its origin. A tilted box is stored as the bounds of the upright one around it."""
    if rows.shape[1] != (4 if "abc" in words else 3 if "xy" in words else 2):
        raise ValueError(f"BOX BOUNDS {' '.join(words)} has {rows.shape[1]} numbers a line")
    if "abc" in words:
        return rows[:, :3], rows[:, 3]
    xy, xz, yz = rows[:, 2] if "xy" in words else (0.0, 0.0, 0.0)
    low = rows[:, 0] - [min(0, xy, xz, xy + xz), min(0, yz), 0]
    a, b, c = rows[:, 1] - [max(0, xy, xz, xy + xz), max(0, yz), 0] - low
    return np.array([[a, 0, 0], [xy, b, 0], [xz, yz, c]]), low


def _types(table: _Table, options: ReadOptions) -> NDArray[np.str_]:
    columns = {name: table.text(name) for name in ("element", "typelabel", "type") if name in table.names}
    # Until `dump_modify element` names them, LAMMPS calls every type C.
    if "element" in columns and "type" in columns and set(columns["element"]) == {"C"}:
        if options.type_map:
            del columns["element"]
        elif len(set(columns["type"])) > 1:
            raise ValueError("every type has LAMMPS's default element, C. Name the types with --type-map")
    if not columns:
        raise ValueError("the dump has neither a column `type` nor a column `element`")
    names = next(iter(columns.values()))
    return named(names.astype(np.int64), options) if np.char.isdigit(names).all() else names


_READER = RunReader(_structures)
count, split, read = _READER.count, _READER.split, _READER.read
