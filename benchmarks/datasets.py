"""Write workloads to disk, in the formats that users have."""

from pathlib import Path

import ase
import ase.io
import numpy as np
from ase.calculators.singlepoint import SinglePointCalculator
from peer import each_frame

from rank0util.atoms import Frames


def as_atoms(frames: Frames) -> list[ase.Atoms]:
    structures, names = [], np.array(frames.type_names)
    forces = np.split(frames.forces, frames.offsets[1:-1])
    for index, (positions, types, cell, pbc) in enumerate(each_frame(frames)):
        atoms = ase.Atoms(names[types], positions, cell=cell, pbc=pbc)
        atoms.calc = SinglePointCalculator(atoms, energy=frames.energies[index], forces=forces[index])
        structures.append(atoms)
    return structures


def write_extxyz(path: Path, frames: Frames) -> Path:
    ase.io.write(path, as_atoms(frames), format="extxyz")
    return path


def write_deepmd(folder: Path, frames: Frames, systems: int = 1) -> Path:
    """Frames of one composition, divided evenly between `systems` DeePMD systems in float32."""
    arrays = {
        "coord": frames.positions,
        "box": frames.cells,
        "energy": frames.energies,
        "force": frames.forces,
    }
    types = "".join(f"{kind}\n" for kind in frames.types[: frames.offsets[1]])
    for index in range(systems):
        system = folder / f"{index:05}"
        (system / "set.000").mkdir(parents=True)
        (system / "type.raw").write_text(types)
        (system / "type_map.raw").write_text("\n".join(frames.type_names))
        for name, array in arrays.items():
            share = array.reshape(systems, len(frames) // systems, -1)[index]
            np.save(system / "set.000" / f"{name}.npy", share.astype(np.float32))
    return folder
