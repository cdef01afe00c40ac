"""Whether two `units` attributes are spellings of one unit. Nothing is converted."""

import re
from collections import Counter

from rank0util.base.errors import DatasetError

_SPELLINGS = {
    "K": "kelvin degk deg_k degree_k degrees_k degreek degreesk degrees_kelvin degree_kelvin °k",
    "degC": "celsius degc deg_c degree_c degrees_c degreec degreesc degree_celsius degrees_celsius °c ℃",
    "degF": "fahrenheit degf deg_f degree_f degrees_f °f",
    "m": "meter metre",
    "km": "kilometer kilometre",
    "mm": "millimeter millimetre",
    "s": "second sec",
    "h": "hour hr",
    "d": "day",
    "kg": "kilogram",
    "g": "gram",
    "Pa": "pascal pa",
    "hPa": "hectopascal hpa mb mbar millibar",
    "W": "watt",
    "J": "joule",
    "%": "percent",
    "degree": "deg ° degree_north degrees_north degree_n degrees_n degree_east degrees_east degrees_e",
    "1": "none unitless dimensionless fraction (0-1) 0-1 - ~",
}
_SYMBOLS = {word: symbol for symbol, words in _SPELLINGS.items() for word in (symbol, *words.split())}
_FACTOR = re.compile(r"(/?)([^\W\d]+|[°℃%]\w?|[\d.]+(?:e[-+]?\d+)?)(?:\^?([-+]?\d+))?")


def require_same_units(what: str, one: tuple[str | None, str], other: tuple[str | None, str]) -> None:
    """Each is a unit, if one is declared, and the file that has it."""
    if one[0] and other[0] and _factors(one[0]) != _factors(other[0]):
        raise DatasetError(
            f"{what} is in {one[0]!r} in {one[1]}, but in {other[0]!r} in {other[1]}. Convert one of "
            "them, or "
            "if they are the same unit, say --same-units (same_units=True in Python)"
        )


def _factors(unit: str) -> dict[str, int]:
    """Of "m s**-1", "m/s" and "meters per second" alike."""
    text = re.sub(
        r"\s*/\s*|\s+per\s+", "/", unit.strip().replace("**", "^").translate(str.maketrans("²³⁻¹", "23-1"))
    )
    if whole := _symbol(text.replace(" - ", "-").replace(" ", "_")):
        return {} if whole == "1" else {whole: 1}
    text = re.sub(r"/\(([^()]*)\)", lambda match: "/" + re.sub(r"[\s*.]+", "/", match[1]), text)
    powers: Counter[str] = Counter()
    for divides, name, power in _FACTOR.findall(re.sub(r"(?<=\D)\.|\.(?=\D)", " ", text)):
        powers[_symbol(name) or name] += int(power or 1) * (-1 if divides else 1)
    return {name: power for name, power in powers.items() if power and name != "1"}


def _symbol(name: str) -> str | None:
    """Letter case counts only in a symbol, which is short."""
    spellings = (name, name.lower(), name.lower().removesuffix("s")) if len(name) > 2 else (name,)
    return next(
        (_SYMBOLS[each] for each in spellings if each in _SYMBOLS),
        _SYMBOLS.get(name.lower()) if "°" in name else None,
    )
