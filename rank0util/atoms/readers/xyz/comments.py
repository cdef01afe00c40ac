"""A frame's second line: `key=value` pairs in extended xyz, i-PI's cell, or free text.

The frames of a file have the same few sets of keys, so what a set means is worked out once.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import islice

from rank0util.atoms.readers.bounds import MAX_COLUMNS
from rank0util.atoms.readers.keys import KeyChooser, LabelKeys
from rank0util.atoms.readers.labels import VOIGT
from rank0util.atoms.readers.options import ReadOptions
from rank0util.atoms.readers.text import excerpt, parse_numbers
from rank0util.atoms.readers.units import Units, declared_units, is_unit_key
from rank0util.atoms.readers.xyz import ipi
from rank0util.atoms.readers.xyz.columns import TRUTH, Columns, choose_columns, parse_properties
from rank0util.base.errors import DatasetError

_QUOTED = r'"[^"\\]*(?:\\.[^"\\]*)*"'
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
_NO_CELL = (0.0,) * 9
_OPEN: tuple[bool, ...] = (False,) * 3
_PERIODIC: tuple[bool, ...] = (True,) * 3
_AS_STORED = Units()
_MAX_MEANINGS = 1000


@dataclass(frozen=True, eq=False)
class Remarks:
    """What the report should say about frames with one set of keys."""

    keys: LabelKeys
    notes: tuple[str, ...] = ()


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
    remarks: Remarks
    remarks_without_cell: Remarks


class CommentReader:
    """Reads the comment lines of one file."""

    def __init__(self, name: str, options: ReadOptions) -> None:
        self._name = name
        self._chooser = KeyChooser(options)
        self._meanings: dict[tuple[tuple[str, ...], str | None], _Meaning] = {}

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
        pairs = _qm9_pairs(text) or _PAIR.findall(text)
        keys, values = zip(*pairs, strict=True) if pairs else ((), ())
        places = _places(keys)
        for first, second in places.twins:
            _check_agree(places.keys[first], values[first], values[second])
        properties = None if places.properties is None else values[places.properties]
        meaning = self._meanings.get((keys, properties))
        if meaning is None:
            if len(self._meanings) >= _MAX_MEANINGS:
                self._meanings.clear()
            meaning = self._meanings[keys, properties] = self._meaning(places, properties, text, number)

        units, remarks = _AS_STORED, meaning.remarks
        if places.units:
            units = declared_units(tuple((places.keys[i], _unquoted(values[i])) for i in places.units))
        cell: Sequence[float] = _NO_CELL
        if places.lattice is not None:
            cell = _lattice(values[places.lattice], units.length)
        elif marker := "CELL" in text.upper() and ipi.CELL.search(text):
            cell, lengths = ipi.read_comment(text, marker)
            units = replace(units, length=lengths.length, notes=units.notes + lengths.notes)
        else:
            remarks = meaning.remarks_without_cell
        pbc = _OPEN if cell is _NO_CELL else _PERIODIC
        if places.pbc is not None:
            pbc = _pbc(values[places.pbc], places.is_followed_by_word(places.pbc))
            if cell is _NO_CELL and pbc != _OPEN:
                raise ValueError("pbc marks a periodic axis, but there is no Lattice")

        energy = None
        if meaning.energy:
            place = meaning.energy[0]
            for twin in meaning.energy[1:]:
                _check_agree(places.keys[place], values[place], values[twin])
            energy = _energy(places.keys[place], values[place]) * units.energy
        isolated = places.config_type is not None and _unquoted(values[places.config_type]) == "IsolatedAtom"
        stress = None if meaning.stress is None else _tensor(values[meaning.stress])
        virial = None if meaning.virial is None else _tensor(values[meaning.virial])
        return Comment(meaning.columns, cell, pbc, energy, stress, virial, isolated, units, remarks)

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
        columns = choose_columns(properties, choice.forces, lammps)
        notes: tuple[str, ...] = ()
        if choice.energy == "E" and places.keys[0] == "i":
            notes = ("CP2K writes E in hartree; it is taken as stored",)
        if choice.energy and places.keys == _QM9_KEYS:
            notes = ("QM9's energies are in hartree; they are taken as stored",)
        energy = tuple(place for place, key in enumerate(places.keys) if key and key == choice.energy)
        if energy and places.is_followed_by_word(energy[0]):
            notes += (f"a word follows {choice.energy}. If it is a unit, it is not applied",)
        if "{" in text and (places.lattice is not None or not ipi.CELL.search(text)):
            notes += ipi.unapplied_units(text)
        without_cell = notes
        if places.pbc is None:
            without_cell += ("frames without a Lattice are read as not periodic",)
        return _Meaning(
            columns,
            energy,
            places.keys.index(choice.stress) if choice.stress else None,
            places.keys.index(choice.virial) if choice.virial else None,
            Remarks(choice, notes),
            Remarks(choice, without_cell),
        )


def _qm9_pairs(text: str) -> list[tuple[str, str]]:
    if not text.startswith("gdb") or "=" in text or len(words := text.split()[1:]) != len(_QM9_KEYS):
        return []
    return list(zip(_QM9_KEYS, words, strict=True))


@lru_cache(maxsize=_MAX_MEANINGS)
def _places(raw_keys: tuple[str, ...]) -> _Places:
    keys = tuple(key.strip('"').lstrip("#") for key in raw_keys)
    found: dict[str, int | None] = dict.fromkeys(("lattice", "pbc", "properties", "config_type"))
    twins = []
    for place, key in enumerate(map(str.lower, keys)):
        if key in found:
            if (first := found[key]) is None:
                found[key] = place
            elif key != "config_type":
                twins.append((first, place))
    units = tuple(place for place, key in enumerate(keys) if is_unit_key(key))
    return _Places(keys, **found, units=units, twins=tuple(twins))


def _check_agree(key: str, first: str, second: str) -> None:
    if _unquoted(first).split() != _unquoted(second).split():
        raise ValueError(f"{key} is given twice, as {excerpt(first)} and as {excerpt(second)}")


def _unquoted(value: str) -> str:
    if len(value) > 1 and value[0] == value[-1] and value[0] in "\"'":
        return value[1:-1].strip()
    return value.rstrip(",;")


def _numbers(key: str, value: str) -> list[float]:
    text = _unquoted(value)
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


def _energy(key: str, value: str) -> float:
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


def _lattice(value: str, factor: float) -> list[float]:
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
    return numbers if factor == 1.0 else [number * factor for number in numbers]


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
