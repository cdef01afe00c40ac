"""A frame's second line: `key=value` pairs in extended xyz, i-PI's cell, or free text.

The frames of a file have the same few sets of keys, so what a set means is worked out once.
"""

import contextlib
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from itertools import islice

import orjson

from rank0util.atoms.readers.bounds import MAX_COLUMNS
from rank0util.atoms.readers.cells import ASK_FOR_CELL, NO_CELL
from rank0util.atoms.readers.keys import KeyChooser, LabelKeys, weight_keys
from rank0util.atoms.readers.labels import VOIGT
from rank0util.atoms.readers.options import ReadOptions
from rank0util.atoms.readers.sources import Source
from rank0util.atoms.readers.text import excerpt, parse_numbers
from rank0util.atoms.readers.units import Declarations, Units, declared_units, is_energy_unit, is_unit_key
from rank0util.atoms.readers.xyz import ipi
from rank0util.atoms.readers.xyz.columns import (
    TRUTH,
    Columns,
    choose_columns,
    parse_properties,
    without_forces,
)
from rank0util.atoms.readers.xyz.cp2k import Cp2kCells
from rank0util.base.errors import DatasetError

_QUOTED = r'"(?:[^"]*(?<!\\)"|[^"\\]*(?:\\.[^"\\]*)*")'
"""The first branch adds only speed: the search for one character is the fastest."""
_PAIR = re.compile(
    rf"""
    ([^\s="]+ | {_QUOTED}) \s* = (?:\s+(?![\w-]+=|\s))?  # an empty value must not swallow the next pair
    (   (?: {_QUOTED} | '[^']*' | \{{[^{{}}]*\}} | \[[^][]*(?:\[[^][]*\][^][]*)*\] ) (?![^\s,;A-Za-z_])
      | \S*
    ) [\s,;]*
    | \S+ \s*  # a word of free text, or a flag
    """,
    re.VERBOSE,
)
_STRAY = re.compile(r'(?<![a-z_.-])(lattice|properties|pbc)(?=\s*=(?!\s*\\)|:?\s+"|:")', re.IGNORECASE)
_ENERGY_FLAG = re.compile(r"(?<!\S)[Ee]nergy=T(rue)?(?!\S)")
"""What ASE writes back after it has read that word in a title."""
_NESTED = re.compile(r"\[\s*\[")
_BRACKETS = str.maketrans("[]{}(),", "       ")
_DECIMAL_COMMA = re.compile(r"\d,\d")

_QM9_KEYS = tuple("index A B C mu alpha homo lumo gap r2 zpve U0 U H G Cv".split())  # noqa: SIM905
_OPEN: tuple[bool, ...] = (False,) * 3
_PERIODIC: tuple[bool, ...] = (True,) * 3
_HARTREE: Declarations = (("its_energy_unit", "hartree"),)
"""Noted, and not applied."""
_CELL_KEY = re.compile(r"(?i)(unit_?|super_?)?(cell|box|lattice)_?(vec\w*|mat\w*|par\w*|lengths?|size)?")
_BARE_CELL = re.compile(
    r"\s*(?:{0}\s+){{3}}(?:(?:{0}\s+){{3}}|(?:-?{0}\s+){{6}})?|(?i:\W*(?:cell|box|lattice)\b\D*{0}\s+-?{0}.*\s*)".format(
        r"\d+\.?\d*"
    )
)
"""A comment that is 3, 6 or 9 numbers, as PLUMED writes a box, or that calls its numbers a cell."""
_MAX_MEANINGS = 1000
_LONG = 100
"""A longer value has numbers of many digits, which orjson reads several times as fast as `float`."""
_OF_NUMBERS = b"0123456789.eE+- "
_RawKeys = tuple[str | None, ...]
"""None for a word of free text."""


@dataclass(frozen=True, eq=False)
class Remarks:
    """What the report should say about frames with one set of keys."""

    keys: LabelKeys
    notes: tuple[str, ...] = ()
    unseen: str | None = None
    """As in `Block`."""
    lacks_cell: str | None = None
    """What says that the frames have a cell, which was not found."""


@dataclass(slots=True)
class Comment:
    columns: Columns
    cell: Sequence[float]
    """In Å, like `energy` in eV: `units` is left to be applied to the atom lines."""
    pbc: tuple[bool, ...]
    energy: float | None
    stress: list[float] | None
    virial: list[float] | None
    isolated: bool
    units: Units
    remarks: Remarks

    def drop(self, label: str) -> None:
        if label == "forces":
            self.columns = without_forces(self.columns)
        else:
            setattr(self, label, None)

    def with_vectors(self, numbers: list[float]) -> "Comment":
        """The frame with the one to three cell vectors that follow its atoms."""
        cell = [number * self.units.length for number in numbers] + [0.0] * (9 - len(numbers))
        pbc = tuple(3 * axis < len(numbers) for axis in range(3))
        return replace(self, cell=cell, pbc=pbc, remarks=Remarks(self.remarks.keys))


@dataclass(frozen=True)
class _Places:
    """Where the values that matter are among a comment's pairs."""

    keys: tuple[str, ...]
    lattice: int | None
    pbc: int | None
    properties: int | None
    config_type: int | None
    units: tuple[int, ...]
    weights: tuple[tuple[str, int], ...]
    twins: tuple[tuple[int, int], ...]
    """Keys that occur twice, whose values must agree."""

    def is_followed_by_word(self, place: int) -> bool:
        return self.keys[place + 1 : place + 2] == ("",)


@dataclass(frozen=True)
class _Meaning:
    columns: Columns
    energy: tuple[int, ...]
    stress: int | None
    virial: int | None
    units: Declarations
    """Those that the comment implies, without a key."""
    remarks: Remarks
    without_cell: Remarks


class CommentReader:
    """Reads the comment lines of one file."""

    def __init__(self, source: Source, options: ReadOptions) -> None:
        self._name, self._companions, self._options = source.name, source.files[1:], options
        self._chooser = KeyChooser(options)
        self._undeclared = declared_units((), options.units)
        self._meanings: dict[tuple[_RawKeys, str | None], _Meaning] = {}

    def read(self, line: bytes, number: int) -> Comment:
        try:
            return self._read(line.decode(), number)
        except ValueError as error:
            raise DatasetError(f"{self._name}, line {number}: {error}") from None

    def _read(self, text: str, number: int) -> Comment:
        if len(text) > MAX_COLUMNS and next(islice(_PAIR.finditer(text), MAX_COLUMNS, None), None):
            raise ValueError(f"the comment has more keys and words than the limit of {MAX_COLUMNS:,}")
        if "nergy=T" in text:
            text = _ENERGY_FLAG.sub("", text)
        keys, values = _keys_and_values(text)
        places = _places(keys)
        for first, second in places.twins:
            _check_agree(places.keys[first], values[first], values[second])
        properties = None if places.properties is None else values[places.properties]
        meaning = self._meanings.get((keys, properties))
        if meaning is None:
            if len(self._meanings) >= _MAX_MEANINGS:
                self._meanings.clear()
            meaning = self._meanings[keys, properties] = self._meaning(places, properties, text, number)

        declared, cell, remarks = meaning.units, None, meaning.remarks
        if places.units:
            declared += tuple((places.keys[i], _unquoted(values[i])) for i in places.units)
        if places.lattice is not None:
            cell = _lattice(values[places.lattice])
        elif marker := "CELL" in text.upper() and ipi.CELL.search(text):
            cell, of_lengths = ipi.read_comment(text, marker, self._options.units)
            declared, remarks = declared + of_lengths, _from("i-PI's comment", remarks)
        units = declared_units(declared, self._options.units) if declared else self._undeclared
        comment = Comment(
            meaning.columns,
            NO_CELL
            if cell is None
            else cell
            if units.length == 1.0
            else [each * units.length for each in cell],
            _PERIODIC
            if places.pbc is None
            else _pbc(values[places.pbc], places.is_followed_by_word(places.pbc)),
            _energy(places, meaning.energy, values) * units.energy if meaning.energy else None,
            None if meaning.stress is None else _tensor(values[meaning.stress]),
            None if meaning.virial is None else _tensor(values[meaning.virial]),
            places.config_type is not None and _unquoted(values[places.config_type]) == "IsolatedAtom",
            units,
            remarks,
        )
        if cell is None and comment.pbc != _OPEN:
            self._find_cell(comment, places, values, meaning)
        for label, place in places.weights:
            if not any(_numbers(places.keys[place], values[place])):
                comment.drop(label)
        return comment

    def _find_cell(self, comment: Comment, places: _Places, values: Sequence[str], meaning: _Meaning) -> None:
        """For a comment that has none."""
        if _is_cp2k(places) and self._companions and (cell := self._cp2k.at(int(_unquoted(values[0])))):
            comment.cell, comment.pbc = cell, self._cp2k.pbc
            comment.remarks = _from("CP2K's other files", meaning.remarks)
        elif self._options.cell == NO_CELL:
            comment.pbc = _OPEN
        elif self._options.cell:
            comment.cell = [each * comment.units.length for each in self._options.cell]
            comment.remarks = _from("--cell", meaning.remarks)
        elif places.pbc is not None:
            raise ValueError(f"pbc marks a periodic axis, but there is no Lattice. {ASK_FOR_CELL}")
        else:
            comment.pbc, comment.remarks = _OPEN, meaning.without_cell

    @cached_property
    def _cp2k(self) -> Cp2kCells:
        return Cp2kCells(self._companions)

    def _meaning(self, places: _Places, properties: str | None, text: str, number: int) -> _Meaning:
        for word in _STRAY.findall(text):
            if getattr(places, word.lower()) is None:
                raise ValueError(
                    f"{word} is there, but not as a key=value pair. Is a quote, a space or an = missing?"
                )
        properties = None if properties is None else _unquoted(properties)
        names = [column.name for column in parse_properties(properties)]
        choice = self._chooser.choose(filter(None, places.keys), names, f"{self._name}, line {number}")
        lammps = text.lstrip().startswith("Atoms. Timestep")
        units = _implied_units(places, choice.energy, text)
        spelled = {"Lattice": places.lattice, "Properties": places.properties, "pbc": places.pbc}
        keys = (places.keys[at] for name, at in spelled.items() if at is not None and places.keys[at] != name)
        misspelled = next((f"the key {key}, in that letter case" for key in keys), None)
        return _Meaning(
            choose_columns(properties, choice.forces, lammps),
            tuple(place for place, key in enumerate(places.keys) if key and key == choice.energy),
            places.keys.index(choice.stress) if choice.stress else None,
            places.keys.index(choice.virial) if choice.virial else None,
            units,
            Remarks(choice, unseen=misspelled),
            Remarks(
                choice,
                ("frames without a Lattice are read as not periodic",),
                misspelled,
                lacks_cell="LAMMPS wrote it" if lammps else _sign_of_a_cell(places, text),
            ),
        )


@lru_cache(maxsize=_MAX_MEANINGS)
def _from(origin: str, remarks: Remarks) -> Remarks:
    return replace(remarks, unseen=f"the cell from {origin}")


def _is_cp2k(places: _Places) -> bool:
    return places.keys[:1] == ("i",) and "E" in places.keys


def _sign_of_a_cell(places: _Places, text: str) -> str | None:
    if _is_cp2k(places):
        return "CP2K wrote it, and no .cell file or .restart file of a fixed cell lies beside it"
    if _BARE_CELL.fullmatch(text[:1000]) or any(map(_CELL_KEY.fullmatch, places.keys)):
        return f"its comment is {excerpt(text)}"
    return None


def _implied_units(places: _Places, energy: str | None, text: str) -> Declarations:
    units: Declarations = ()
    if energy and (places.keys == _QM9_KEYS or (energy == "E" and _is_cp2k(places))):
        units = _HARTREE
    elif (
        energy
        and (word := re.search(rf"{re.escape(energy)}\s*=\s*\S+\s+(\S+)", text))
        and is_energy_unit(word[1])
    ):
        units = (("its_energy_unit", word[1]),)
    if "{" in text and (places.lattice is not None or not ipi.CELL.search(text)):
        units += ipi.leftover_units(text)
    return units


def _keys_and_values(text: str) -> tuple[_RawKeys, list[str]]:
    if text.startswith("gdb") and "=" not in text and len(words := text.split()[1:]) == len(_QM9_KEYS):
        return _QM9_KEYS, words
    parts = _PAIR.split(text)
    return tuple(parts[1::3]), parts[2::3]


@lru_cache(maxsize=_MAX_MEANINGS)
def _places(raw_keys: _RawKeys) -> _Places:
    keys = tuple((key or "").strip('"').lstrip("#") for key in raw_keys)
    found: dict[str, int | None] = dict.fromkeys(("lattice", "pbc", "properties", "config_type"))
    twins = []
    for place, key in enumerate(map(str.lower, keys)):
        if key in found:
            if (first := found[key]) is None:
                found[key] = place
            elif key != "config_type":
                twins.append((first, place))
    units = tuple(place for place, key in enumerate(keys) if is_unit_key(key))
    weights = tuple((label, keys.index(key)) for label, key in weight_keys(keys).items())
    return _Places(keys, **found, units=units, weights=weights, twins=tuple(twins))


def _check_agree(key: str, first: str, second: str) -> None:
    if _unquoted(first).split() != _unquoted(second).split():
        raise ValueError(f"{key} is given twice, as {excerpt(first)} and as {excerpt(second)}")


def _unquoted(value: str) -> str:
    if len(value) > 1 and value[0] == value[-1] and value[0] in "\"'":
        return value[1:-1].strip()
    return value.rstrip(",;")


def _numbers(key: str, value: str) -> list[float]:
    text = _unquoted(value)
    # In JSON, -0 is an integer, which has no sign.
    if len(text) > _LONG and "-0 " not in text + " " and not text.encode().translate(None, _OF_NUMBERS):
        with contextlib.suppress(ValueError):
            return list(orjson.loads(f"[{','.join(text.split())}]"))
    try:
        return parse_numbers(text)
    except ValueError:
        pass
    try:
        if _DECIMAL_COMMA.search(text) and " " in text and "[" not in text and "." not in text:
            raise ValueError("a comma may be a decimal mark here")
        return parse_numbers(text.removeprefix("_JSON").translate(_BRACKETS))
    except ValueError as error:
        raise ValueError(f"{key}={excerpt(value)} cannot be read: {error}") from None


def _energy(places: _Places, at: tuple[int, ...], values: Sequence[str]) -> float:
    key, value = places.keys[at[0]], values[at[0]]
    for twin in at[1:]:
        _check_agree(key, value, values[twin])
    numbers = _numbers(key, value)
    if len(numbers) != 1:
        raise ValueError(f"{key} should be one number, not {excerpt(value)}")
    return numbers[0]


def _tensor(value: str) -> list[float] | None:
    """The nine components of a stress or virial; None for a value that is something else."""
    try:
        numbers = _numbers("", value)
    except ValueError:
        return None
    return (
        [numbers[place] for place in VOIGT] if len(numbers) == 6 else numbers if len(numbers) == 9 else None
    )


def _lattice(value: str) -> list[float]:
    numbers = _numbers("Lattice", value)
    if len(numbers) == 3:
        numbers = [numbers[0], 0.0, 0.0, 0.0, numbers[1], 0.0, 0.0, 0.0, numbers[2]]
    if len(numbers) != 9:
        raise ValueError(f"Lattice should be 9 numbers in quotes, not {len(numbers)}: {excerpt(value)}")
    if "[" in value and _NESTED.search(value) and numbers != numbers[0::3] + numbers[1::3] + numbers[2::3]:
        raise ValueError(
            "programs disagree on whether the rows or the columns of a nested Lattice are the cell vectors. "
            'Write it as Lattice="ax ay az bx by bz cx cy cz"'
        )
    return numbers


@lru_cache(maxsize=64)
def _pbc(value: str, followed_by_word: bool) -> tuple[bool, ...]:
    words = _unquoted(value).lower().removeprefix("_json").translate(_BRACKETS).split()
    if len(words) == 1 and len(words[0]) == 3:  # TTF
        words = list(words[0])
    if len(words) == 1 and followed_by_word:
        raise ValueError('pbc needs quotes around its three values, as in pbc="T T F"')
    if len(words) not in (1, 3) or not all(word in TRUTH for word in words):
        raise ValueError(f'pbc should be like "T T F", not {excerpt(value)}')
    return tuple(TRUTH[word] for word in words) * (3 // len(words))
