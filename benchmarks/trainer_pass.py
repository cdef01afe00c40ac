"""TRAINER SUFFIX: time a trainer's own statistics pass on train.SUFFIX, and then the launcher's.

It runs in the trainer's environment, and prints each side's seconds and figures.
"""

import json
import os
import sys
import time
from collections.abc import Callable
from typing import NoReturn

CUTOFF, ELEMENTS = 5.0, range(1, 41)


def compare(*sides: Callable[[], list[float]]) -> NoReturn:
    results = []
    for side in sides:
        start = time.perf_counter()
        figures = [float(figure) for figure in side()]
        results.append((time.perf_counter() - start, figures))
    print(json.dumps(results), flush=True)
    os._exit(0)


def mace(suffix: str) -> None:
    """Both of its passes. Reading an xyz file into graphs comes before them, on both sides."""
    from mace import modules
    from mace.cli import run_train

    from rank0util.integrations.mace import main

    stock = modules.compute_avg_num_neighbors, modules.scaling_classes["rms_forces_scaling"]
    e0s = dict.fromkeys(ELEMENTS, -2.0)

    def both(heads: object, args: object, loader: object, device: object) -> NoReturn:
        def passes(neighbors: Callable, scaling: Callable) -> list[float]:
            mean, rms = scaling(loader, [list(e0s.values())])
            return [neighbors(loader), mean, rms[0]]

        ours = modules.compute_avg_num_neighbors, modules.scaling_classes["rms_forces_scaling"]
        compare(lambda: passes(*stock), lambda: passes(*ours))

    run_train.get_avg_num_neighbors = both
    keys = ["--energy_key=energy", "--forces_key=forces"] if suffix == "xyz" else []
    files = [f"--{name}_file={name}.{suffix}" for name in ("train", "valid")]
    model = [f"--r_max={CUTOFF}", f"--E0s={e0s}", f"--atomic_numbers={list(ELEMENTS)}"]
    main(["--name=model", "--batch_size=32", *files, *keys, *model])


def nequip(suffix: str) -> None:
    """`get_statistics`, which includes reading the file."""
    from ase.data import chemical_symbols
    from nequip.data.datamodule import ASEDataModule
    from nequip.utils.global_state import set_global_state

    from rank0util.integrations.nequip_stats import Statistics

    set_global_state()
    names = [chemical_symbols[number] for number in ELEMENTS]
    data = ASEDataModule(
        seed=1,
        train_file_path=f"train.{suffix}",
        val_file_path=f"valid.{suffix}",
        transforms=[
            {"_target_": "nequip.data.transforms.ChemicalSpeciesToAtomTypeMapper", "model_type_names": names},
            {"_target_": "nequip.data.transforms.NeighborListTransform", "r_max": CUTOFF},
        ],
        train_dataloader={"batch_size": 32},
        stats_manager={"_target_": "nequip.data.CommonDataStatisticsManager", "type_names": names},
    )

    def figures(found: dict) -> list[float]:
        means = [found.get(name) for name in ("num_neighbors_mean", "per_atom_energy_mean", "forces_rms")]
        return [*means, *found.get("per_type_forces_rms").values()]

    compare(
        lambda: figures(data.get_statistics()),
        lambda: figures(Statistics(data, ASEDataModule.get_statistics)),
    )


if __name__ == "__main__":
    {"mace": mace, "nequip": nequip}[sys.argv[1]](sys.argv[2])
