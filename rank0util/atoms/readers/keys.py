"""Which keys of a frame hold its labels."""

import re
from collections.abc import Iterable, Mapping
from functools import lru_cache
from typing import NamedTuple

from rank0util.atoms.readers.options import ReadOptions
from rank0util.base.errors import DatasetError

NO_LABELS = ReadOptions(energy_key="", forces_key="")
"""For counting frames, where two possible label keys are no fault."""

_ENERGY_KEYS = ("energy", "ref_energy")
_FORCES_KEYS = ("forces", "force", "ref_forces")
_TENSOR_KEYS = {
    "stress": ("ref_stress", "stress", "virial_stress", "cauchy_stress", "stress_tensor"),
    "virial": ("ref_virials", "ref_virial", "virial", "virials"),
}
"""Best first. No option chooses among these, so two of them are no error."""

_LOOKS_LIKE = {
    "energy": re.compile(r"ener|^e$|^e_|_e$|^e(tot|pot|dft|ref)|^u0?$|^u_?298|toten|^epbe", re.IGNORECASE),
    "forces": re.compile(r"forc|frc|grad|^f$|^f_|_f$|^totfor$|^neg_dy$", re.IGNORECASE),
}
_ABOUT_A_LABEL = re.compile(r"units?$|weight|generat", re.IGNORECASE)


_WEIGHT = re.compile(
    r"(?:config_)?(?:(?P<energy>energy)|(?P<forces>forces?)|(?P<stress>stress)|(?P<virial>virials?))_weight",
    re.IGNORECASE,
)


@lru_cache(maxsize=1024)
def looks_like(label: str, key: str) -> bool:
    return bool(_LOOKS_LIKE[label].search(key)) and not _ABOUT_A_LABEL.search(key)


def is_gradient(key: str) -> bool:
    """Whether a forces key holds the energy's gradient, which is minus the forces."""
    return "grad" in key.lower() and "neg" not in key.lower()


def is_tensor_key(key: str) -> bool:
    return any(key.lower() in names for names in _TENSOR_KEYS.values())


def weight_keys(keys: Iterable[str]) -> dict[str, str]:
    """For each label, the key of its weight in the loss. A label of weight 0 is a placeholder."""
    matches = filter(None, map(_WEIGHT.fullmatch, keys))
    return {str(match.lastgroup): match[0] for match in matches}


class LabelKeys(NamedTuple):
    """The keys to read from a frame."""

    energy: str | None
    forces: str | None
    stress: str | None
    virial: str | None
    others: tuple[tuple[str, str], ...]
    """(label, key) for the other keys that look like an energy or like forces."""


class KeyChooser:
    """Picks the label keys for the frames of one file. It remembers them, since a file may use only one."""

    def __init__(
        self,
        options: ReadOptions,
        energy: tuple[str, ...] = (),
        forces: tuple[str, ...] = (),
        last_resort: Mapping[str, tuple[str, ...]] = {},
    ) -> None:
        """`energy` and `forces` are the format's own names, in lower case, beside the usual ones.

        `last_resort` has names for each label, best first, that serve in a frame with none of those.
        """
        self._last_resort = last_resort
        self._defaults = {"energy": _ENERGY_KEYS + energy, "forces": _FORCES_KEYS + forces}
        self._given = {"energy": options.energy_key, "forces": options.forces_key}
        self._used: dict[str, str] = {}

    def choose(self, per_frame: Iterable[str], per_atom: Iterable[str], where: str) -> LabelKeys:
        """Choose among the keys of a frame's own values, and of its atoms' values."""
        offered = {"energy": list(per_frame), "forces": list(per_atom)}
        found = {label: self._find(label, keys, where) for label, keys in offered.items()}
        others = tuple(
            (label, key)
            for label, keys in offered.items()
            for key in keys
            if key != found[label] and looks_like(label, key)
        )
        lower = {key.lower(): key for key in offered["energy"]}
        for label, names in _TENSOR_KEYS.items():
            found[label] = next((lower[name] for name in names if name in lower), None)
        return LabelKeys(**found, others=others)

    def _find(self, label: str, keys: list[str], where: str) -> str | None:
        given = self._given[label]
        if given is not None:
            return given if given in keys else None
        found = None
        for key in keys:
            if key.lower() in self._defaults[label]:
                used = self._used.setdefault(label, key)
                if used.lower() != key.lower() or found not in (None, key):
                    one, other = sorted([found or used, key], key=str.lower)
                    raise DatasetError(
                        f"{where}: both {one!r} and {other!r} could be the {label}. "
                        f"Choose one with --{label}-key ({label}_key= in Python)"
                    )
                found = key
        return found or next((key for key in self._last_resort.get(label, ()) if key in keys), None)
