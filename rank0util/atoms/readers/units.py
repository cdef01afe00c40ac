"""Units that a frame declares in keys such as `energy-unit`, as factors to eV and Å (CODATA 2018)."""

import re
from dataclasses import dataclass
from functools import lru_cache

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
_QUANTITIES = {"length": (_LENGTHS, "Å"), "energy": (_ENERGIES, "eV"), "force": (_FORCES, "eV/Å")}

_UNIT_KEY = re.compile(
    r"(?:(?P<length>length|distance|pos|positions?|coords?|r)|(?P<energy>(?:ref_)?energy|e)"
    r"|(?P<force>(?:ref_)?forces?|f))[-_]?units?|.*(?:ener|forc|cell|lattice).*units?|units?",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class Units:
    """What to multiply the stored numbers by."""

    length: float = 1.0
    energy: float = 1.0
    force: float = 1.0
    notes: tuple[str, ...] = ()


@lru_cache(maxsize=1024)
def is_unit_key(key: str) -> bool:
    return len(key) < 100 and _UNIT_KEY.fullmatch(key) is not None


def is_length_key(key: str) -> bool:
    match = _UNIT_KEY.fullmatch(key)
    return match is not None and match.lastgroup == "length"


def length_factor(unit: str) -> float:
    """Raises ValueError for an unknown unit: unlike a label, a length must be compared with the cutoff."""
    factor = _LENGTHS.get(unit.strip().lower())
    if factor is None:
        raise ValueError(f"the length unit {unit[:40]!r} is not known; angstrom, bohr, nm and pm are")
    return factor


@lru_cache(maxsize=256)
def declared_units(declarations: tuple[tuple[str, str], ...]) -> Units:
    """The meaning of a frame's (unit key, value) pairs. Raises ValueError."""
    factors: dict[str, float] = {}
    notes = []
    for key, value in declarations:
        match = _UNIT_KEY.fullmatch(key)
        quantity = match and match.lastgroup
        unit = value.lower().replace(" ", "")
        if quantity == "length":
            length_factor(unit)
        if not quantity or unit not in _QUANTITIES[quantity][0]:
            notes.append(f"{key}={value} is declared, but not applied: the numbers are taken as stored")
            continue
        table, target = _QUANTITIES[quantity]
        if factors.setdefault(quantity, table[unit]) != table[unit]:
            raise ValueError(f"{key}={value} contradicts another {quantity} unit of the frame")
        if table[unit] != 1.0:
            notes.append(f"{key}={value}: {quantity} values were converted to {target}")
    if "force" not in factors and any(factor != 1.0 for factor in factors.values()):
        notes.append("no force unit is known, so any forces are taken as stored")
    return Units(**factors, notes=tuple(notes))
