"""Units that a frame declares in keys such as `energy-unit`, as factors to eV and Å (CODATA 2018)."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from rank0util.base.errors import DatasetError

_HARTREE = 27.211386245988
_BOHR = 0.529177210903
_KJ_PER_MOL = 1 / 96.48533212331
_ATOMIC = "au a.u. a.u atomic atomic_unit atomic_units"


def _table(factors: dict[str, float]) -> dict[str, float]:
    return {name: factor for names, factor in factors.items() for name in names.split()}


_ENERGIES = _table(
    {
        "ev electronvolt electron_volt": 1.0,
        "mev": 1e-3,
        f"hartree hartrees ha eh {_ATOMIC}": _HARTREE,
        "rydberg ry": _HARTREE / 2,
        "kj/mol kj_mol kilojoule_per_mole kilojoule/mole": _KJ_PER_MOL,
        "kcal/mol kcal_mol kilocalorie_per_mole kilocalorie/mole": 4.184 * _KJ_PER_MOL,
    }
)
_LENGTHS = _table(
    {
        "angstrom angstroms ångström angstroem ang a aa å ase": 1.0,
        f"bohr bohrs a0 {_ATOMIC}": _BOHR,
        "nm nanometer nanometers nanometre": 10.0,
        "pm picometer picometre": 0.01,
    }
)
_FORCES = {f"{e}/{x}": energy / length for e, energy in _ENERGIES.items() for x, length in _LENGTHS.items()}
_FORCES |= _table({_ATOMIC: _HARTREE / _BOHR})
_QUANTITIES = {"length": _LENGTHS, "energy": _ENERGIES, "force": _FORCES}

_UNIT_KEY = re.compile(
    r"(?:(?P<length>length|distance|pos|positions?|coords?|r)|(?P<energy>(?:ref_)?energy|e)"
    r"|(?P<force>(?:ref_)?forces?|f))[-_]?units?|.*(?:ener|forc|cell|lattice).*units?|units?",
    re.IGNORECASE,
)


STORED = "stored"
_OWN = {"length": "Å", "energy": "eV", "force": "eV/Å"}
Declarations = tuple[tuple[str, str], ...]
"""(unit key, value) pairs."""
LabelUnit = tuple[str, str, str]
"""A quantity, the unit that its numbers have once they are read, and the stored one. Both are empty if
unknown."""
FIXED: Declarations = tuple((f"{quantity}_unit", unit) for quantity, unit in _OWN.items())
"""For a format that is always in Å and eV."""


@dataclass(frozen=True)
class Units:
    """What to multiply the stored numbers by."""

    length: float = 1.0
    energy: float = 1.0
    force: float = 1.0
    notes: tuple[str, ...] = ()
    stored: Declarations = ()
    """(quantity, unit), where it is known."""
    forces_in_doubt: bool = False

    def of_labels(self, *, energy: bool, forces: bool) -> list[LabelUnit]:
        """For a frame with these labels. Raises ValueError."""
        if forces and self.forces_in_doubt:
            raise ValueError(
                f"its {self.stored[0][0]} is in {self.stored[0][1]}, but the unit of its forces is not "
                "declared. Give it, as in --units force=hartree/bohr (units= in Python)"
            )
        stored = dict.fromkeys(_OWN, "") | dict(self.stored)
        return [
            (
                quantity,
                _OWN[quantity] if getattr(self, quantity) != 1.0 else stored[quantity],
                stored[quantity],
            )
            for quantity, present in (("length", True), ("energy", energy), ("force", forces))
            if present
        ]


def given_units(units: Any) -> Declarations | str | None:
    """The user's units, checked and in one spelling."""
    if not units or units == STORED:
        return units or None
    pairs = (
        sorted(dict(units).items())
        if isinstance(units, Iterable) and not isinstance(units, str)
        else [("", "")]
    )
    for quantity, unit in pairs:
        if quantity not in _QUANTITIES or _plain(str(unit)) not in _QUANTITIES[quantity]:
            raise DatasetError(
                f'units are "{STORED}", or a length, an energy and a force such as length=bohr '
                f"energy=hartree force=hartree/bohr, unlike {units!r}"
            )
    return tuple(pairs)


@lru_cache(maxsize=1024)
def is_unit_key(key: str) -> bool:
    return len(key) < 100 and _UNIT_KEY.fullmatch(key) is not None


def is_energy_unit(word: str) -> bool:
    return _plain(word) in _ENERGIES


@lru_cache(maxsize=256)
def declared_units(declarations: Declarations, given: Any, convert_labels: bool = True) -> Units:
    """A frame's declarations, with the user's `given` units for the rest. Raises ValueError."""
    assumed = dict(given) if isinstance(given, tuple) else {}
    applied, unapplied = _by_quantity(
        declarations, length_is_given=bool("length" in assumed or given == STORED)
    )
    if not convert_labels:
        unapplied |= {
            quantity: applied.pop(quantity) for quantity in ("energy", "force") if quantity in applied
        }
    for quantity, unit in assumed.items():
        if quantity not in applied and _name(quantity, unapplied.get(quantity, unit)) == _name(
            quantity, unit
        ):
            applied[quantity] = unit
            unapplied.pop(quantity, None)
    if "force" not in applied | unapplied and {"length", "energy"} <= applied.keys():
        applied["force"] = f"{applied['energy']}/{applied['length']}"
    if given == STORED:
        applied, unapplied = {}, unapplied | applied
    factors = {quantity: _QUANTITIES[quantity][_plain(unit)] for quantity, unit in applied.items()}
    converted = [quantity for quantity, factor in factors.items() if factor != 1.0]
    notes = [f"{each} values were converted to {_OWN[each]} from {applied[each]}" for each in converted]
    stored = {quantity: _name(quantity, unit) for quantity, unit in (applied | unapplied).items()}
    notes += [
        f"{each} values are in {stored[each]}, as stored" for each in unapplied if stored[each] != _OWN[each]
    ]
    return Units(
        **factors,
        notes=tuple(notes),
        stored=tuple(sorted(stored.items(), key=lambda pair: pair[0] not in converted)),
        forces_in_doubt=bool(converted) and convert_labels and "force" not in stored,
    )


def _by_quantity(
    declarations: Declarations, *, length_is_given: bool
) -> tuple[dict[str, str], dict[str, str]]:
    """The units that can be converted, and the others. A length must be: it is compared with the cutoff."""
    applied: dict[str, str] = {}
    unapplied: dict[str, str] = {}
    for key, value in declarations:
        match, unit = _UNIT_KEY.fullmatch(key), _plain(value)
        quantity = match and match.lastgroup
        if quantity and unit in _QUANTITIES[quantity]:
            if _name(quantity, applied.setdefault(quantity, value)) != _name(quantity, value):
                raise ValueError(f"{key}={value} contradicts another {quantity} unit of the frame")
        elif quantity == "length":
            raise ValueError(f"the length unit {value[:40]!r} is not known; angstrom, bohr, nm and pm are")
        elif quantity or (quantity := _hinted(key, unit)):
            unapplied[quantity] = value
    if (
        (doubt := unapplied.pop("length", None))
        and not length_is_given
        and _name("length", doubt) != _name("length", applied.get("length", "Å"))
    ):
        raise ValueError(
            f"it names the unit {doubt}, but not as that of both its positions and its cell. "
            f"Say which it is with --units length={doubt} or length=angstrom (units= in Python)"
        )
    return applied, {quantity: unit for quantity, unit in unapplied.items() if quantity not in applied}


def _hinted(key: str, unit: str) -> str | None:
    """What a key such as `units` or `dft_energy_unit` is about, going by its value."""
    likely = "energy" if "ener" in key.lower() else "force" if "forc" in key.lower() else None
    return next(
        (each for each, known in _QUANTITIES.items() if unit in known and likely in (each, None)), None
    )


def _name(quantity: str, unit: str) -> str:
    """One for all spellings of a unit."""
    table = _QUANTITIES[quantity]
    factor = table.get(_plain(unit))
    return (
        _OWN[quantity]
        if factor == 1.0
        else next((name for name in table if table[name] == factor), unit[:40])
    )


def _plain(unit: str) -> str:
    return re.sub(r"[ *.]+(\w+)(\^|\*\*)?-1$", r"/\1", unit.strip().lower()).replace(" ", "")
