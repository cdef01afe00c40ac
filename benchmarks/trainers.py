"""The launchers against the trainers' own commands. Each trainer runs in its own environment."""

import json
import os
from pathlib import Path

import ase.db
import ase.io
import numpy as np
import workloads
from ase.data import chemical_symbols
from datasets import write_deepmd, write_extxyz
from measure import Run, report, require_equal, run_process
from peer import each_frame

from rank0util.atoms import Frames

ROOT = Path(__file__).parents[1]
SYSTEMS, ELEMENTS, FRAMES = 500, 80, 20_000


def deepmd_start_up(folder: Path) -> None:
    print(f"DeePMD-kit's whole command for one step, on {SYSTEMS} systems of {ELEMENTS} elements")
    if not (python := _python("deepmd")):
        return
    names = chemical_symbols[1 : ELEMENTS + 1]
    _write_systems(folder / "data", names)
    descriptor = {"type": "se_atten_v2", "rcut": 6.0, "rcut_smth": 0.5, "sel": "auto", "attn_layer": 0}
    config = {
        "model": {"type_map": names, "descriptor": descriptor, "fitting_net": {"neuron": [64, 64]}},
        "learning_rate": {"type": "exp", "start_lr": 1e-3, "stop_lr": 1e-4, "decay_steps": 1},
        "loss": {"type": "ener"},
        "training": {"training_data": {"systems": "data", "batch_size": "auto"}, "numb_steps": 1, "seed": 1},
    }
    (folder / "input.json").write_text(json.dumps(config))
    ours, train = ["-m", "rank0util.integrations.deepmd"], ["--pt", "train", "input.json"]
    _run(folder, python, "-m", "rank0util", "precompute", "--", *ours, *train)
    runs, curves = [], []
    for command in (["-m", "deepmd"], ours):
        runs.append(_run(folder, python, *command, *train))
        curves.append((folder / "lcurve.out").read_text())
    require_equal("the first step's errors", curves)
    stock, cached = (run.seconds for run in runs)
    report("times as fast, cached", stock / cached, f"{cached:.1f} against {stock:.1f} s", least=5)


def statistics_pass(trainer: str, folder: Path) -> None:
    print(f"The statistics pass of {trainer} on {FRAMES:,} crystals, against its own, with an empty cache")
    if not (python := _python(trainer)):
        return
    structures = ase.io.read(write_extxyz(folder / "train.xyz", workloads.crystals(FRAMES)), ":")
    write_extxyz(folder / "valid.xyz", workloads.crystals(2))
    for name, frames in {"train": structures, "valid": structures[:2]}.items():
        with ase.db.connect(folder / f"{name}.aselmdb") as database:
            for atoms in frames:
                database.write(atoms)
    _run(folder, python, "-m", "rank0util", "stats", "valid.xyz", "--cutoff", 5)  # compiles the kernel
    for suffix in ("xyz", "aselmdb"):
        output = _run(folder, python, Path(__file__).with_name("trainer_pass.py"), trainer, suffix).output
        (stock, theirs), (ours, figures) = json.loads(output.splitlines()[-1])
        require_equal(suffix, [True, np.allclose(figures, theirs, rtol=1e-9, atol=0)])
        report(f"times as fast, {suffix}", stock / ours, f"{ours:.2f} against {stock:.1f} s", least=10)


def _python(trainer: str) -> Path | None:
    python = ROOT / f".venv-{trainer}" / "bin" / "python"
    if not python.exists():
        print(f"  skipped: there is no {python}")
    return python if python.exists() else None


def _run(folder: Path, *words: object) -> Run:
    environment = {**os.environ, "RANK0UTIL_CACHE_DIR": str(folder / "cache"), "PYTHONDONTWRITEBYTECODE": ""}
    return run_process("env", "-C", folder, *words, env=environment)


def _write_systems(folder: Path, names: list[str]) -> None:
    """Each is 10 frames of one vibrating crystal, with four of the elements."""
    rng = np.random.default_rng(0)
    for index, (positions, _, cell, _) in enumerate(each_frame(workloads.crystals(SYSTEMS))):
        atoms, count = len(positions), 10
        types = rng.choice(len(names), 4, replace=False)[np.arange(atoms) % 4]
        frames = Frames(
            (positions + rng.normal(0, 0.03, (count, atoms, 3))).reshape(-1, 3),
            np.tile(types, count),
            np.arange(count + 1) * atoms,
            np.tile(cell, (count, 1, 1)),
            None,
            names,
            energies=rng.normal(-3.0 * atoms - types.sum(), 0.1, count),
            forces=rng.normal(0, 0.8, (count * atoms, 3)),
        )
        write_deepmd(folder / f"{index:03}", frames)
