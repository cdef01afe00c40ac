"""Each trainer's conventions. `tests/trainers` holds them against the trainers' own code."""

import json
import shlex
from collections.abc import Callable
from dataclasses import dataclass

from rank0util.atoms.exports.figures import Figures
from rank0util.scan.output import as_yaml

_FAIRCHEM_ELEMENTS = 100


@dataclass(frozen=True)
class Export:
    text: str
    """What the trainer reads."""
    instructions: str
    """How to pass it, and any warnings."""


def _deepmd(figures: Figures, path: str | None) -> Export:
    neighbors, type_map = figures.neighbors(), figures.report._type_map
    sel = [_auto_sel(neighbors.max_per_type.get(name, 0)) for name in type_map]
    model = {"type_map": type_map, "descriptor": {"rcut": neighbors.cutoff, "sel": sel}}
    if figures.report.energy is not None:
        reference = figures.fitted(figures.energy())
        model["preset_out_bias"] = {"energy": [reference.get(name) for name in type_map]}
    return Export(
        _json({"model": model}),
        f"Merge {_named(path)} into input.json, then run: dp --pt train input.json --skip-neighbor-stat\n"
        f"That flag loses min_nbor_dist ({neighbors.min_distance:f}), which dp compress needs. To keep it, "
        "run instead:\n"
        "  python -m rank0util.integrations.deepmd --pt train input.json\n"
        f"For a mixed-type descriptor (se_atten), sel is one number: {_auto_sel(neighbors.max_total)}\n",
    )


def _auto_sel(most: int) -> int:
    """What DeePMD-kit makes of `sel: "auto"`: a tenth more, as a multiple of 4."""
    return 4 * ((int(most * 1.1) + 3) // 4)


def _mace(figures: Figures, path: str | None) -> Export:
    neighbors, elements, energy = figures.neighbors(), figures.elements(), figures.energy()
    std = figures.scale(figures.forces().rms_nonisolated, "frame but the isolated atoms")
    if energy.isolated is None:
        e0s, mean = figures.fitted(energy), energy.residual_mean
        if absent := [name for name in elements if name not in e0s]:
            e0s |= dict.fromkeys(absent, 0.0)
            figures.warnings.append(
                f"no frame has {', '.join(absent)}, so the E0 is 0, as with --E0s=average. Errors on frames "
                "with such an element will be large"
            )
    elif lacking := [name for name in elements if name not in energy.isolated.reference]:
        raise figures.impossible(
            f"it takes every E0 from the IsolatedAtom frames, and none gives an energy for {lacking}. "
            "Add those frames, or remove them all"
        )
    elif energy.isolated.residual_mean is None:
        raise figures.impossible("no frame but the isolated atoms has an energy")
    else:
        e0s, mean = energy.isolated.reference, energy.isolated.residual_mean
        figures.warnings.append(
            "MACE prefers its own reading of the IsolatedAtom frames, and reads an energy whose key is plain "
            "`energy` as 0. If yours is, rename it to REF_energy"
        )
    statistics = {
        "atomic_energies": repr({number: e0s[name] for name, number in elements.items()}),
        "atomic_numbers": repr(list(elements.values())),
        "avg_num_neighbors": neighbors.mean_nonisolated,
        "mean": mean,
        "std": std,
        "r_max": neighbors.cutoff,
    }
    # Joined by "=", because argparse takes a separate -1e-05 for a flag.
    flags = {
        "statistics_file": path or "statistics.json",
        "r_max": neighbors.cutoff,
        "mean": mean,
        "std": std,
    }
    return Export(
        _json(statistics),
        f"{'Add' if path else 'Save the output as statistics.json, and add'} these to mace_run_train, for a "
        "model with ONE head. Given the file alone, it ignores r_max and computes mean and std again.\n"
        f"  {' '.join(f'--{flag}={shlex.quote(str(value))}' for flag, value in flags.items())}\n"
        "With several heads, leave out --mean and --std, since every head would get this --mean. Give each "
        "head its own statistics_file, and MACE computes each one's mean and std.\n"
        + _only(list(elements))
        + "The launcher takes all this from the run itself: python -m rank0util.integrations.mace ARG...\n",
    )


def _nequip(figures: Figures, path: str | None) -> Export:
    neighbors, energy, names = figures.neighbors(), figures.energy(), figures.report.types
    if refused := [name for name in names if not name.isalnum()]:
        raise figures.impossible(f"it allows only letters and digits in type names, unlike {refused}")
    model = {
        "type_names": names,
        "r_max": neighbors.cutoff,
        "avg_num_neighbors": neighbors.mean,
        "per_type_energy_shifts": energy.per_atom_mean,
        "per_type_energy_scales": figures.scale(figures.forces().rms),
    }
    instructions = (
        f"Put {_named(path)} under training_module.model in your config, with the same type names and cutoff "
        "in data.transforms.\nRemove data.stats_manager, or NequIP still makes its own pass.\n" + _only(names)
    )
    if len(names) > 1 and not energy.undetermined:
        instructions += (
            "The shift is the mean energy of an atom. Where compositions differ, the fit starts closer:\n"
            f"  per_type_energy_shifts: {as_yaml(energy.reference, inline=True)}"
        )
    return Export("# @package training_module.model\n" + as_yaml(model), instructions)


def _sevennet(figures: Figures, path: str | None) -> Export:
    neighbors = figures.neighbors()
    model = {
        "chemical_species": list(figures.elements()),
        "cutoff": neighbors.cutoff,
        "conv_denominator": neighbors.mean_nonisolated,
    }
    data = {"shift": figures.energy().per_atom_mean, "scale": figures.scale(figures.forces().rms)}
    return Export(
        as_yaml({"model": model, "data": data}),
        f"Merge {_named(path)} into the model and data sections of input.yaml, then run: sevenn train "
        "input.yaml\n" + _only(list(figures.elements())),
    )


def _fairchem(figures: Figures, path: str | None) -> Export:
    elements = figures.elements()
    if heavy := [name for name, number in elements.items() if number >= _FAIRCHEM_ELEMENTS]:
        raise figures.impossible(
            f"its table of elements ends at number {_FAIRCHEM_ELEMENTS - 1}, before {heavy}"
        )
    by_number = {elements[name]: energy for name, energy in figures.fitted(figures.energy()).items()}
    settings = {
        "normalizer_rmsd": figures.scale(figures.forces().rms_free, "atom that is free to move"),
        "elem_refs": [by_number.get(number, 0.0) for number in range(_FAIRCHEM_ELEMENTS)],
    }
    return Export(
        as_yaml(settings),
        f"Replace normalizer_rmsd and elem_refs in the data config of your fine-tuning run with those in "
        f"{_named(path)}.\n",
    )


def _only(types: list[str]) -> str:
    return (
        f"The model will know only {', '.join(types)}. If the validation or test data has other elements, "
        "the run fails: export again, with all of them after --type-map.\n"
    )


def _named(path: str | None) -> str:
    return "the output" if path is None else shlex.quote(path)


def _json(value: object) -> str:
    return json.dumps(value, indent=2, allow_nan=False) + "\n"


WRITERS: dict[str, Callable[[Figures, str | None], Export]] = {
    "deepmd": _deepmd,
    "mace": _mace,
    "nequip": _nequip,
    "sevennet": _sevennet,
    "fairchem": _fairchem,
}
