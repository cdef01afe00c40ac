"""ANSWER FOLDER EXPORT: fairchem's own figures for the files in FOLDER, and its use of the export's."""

import json
import sys
from pathlib import Path

import torch
from fairchem.core.datasets import AseDBDataset
from fairchem.core.datasets.atomic_data import atomicdata_list_to_batch
from fairchem.core.modules.normalization.element_references import ElementReferences
from fairchem.core.modules.normalization.normalizer import Normalizer
from fairchem.core.scripts.create_finetune_dataset import (
    compute_normalizer_and_linear_reference,
    launch_processing,
)
from omegaconf import OmegaConf

if __name__ == "__main__":
    launch_processing(sys.argv[2], Path("converted"), 1)
    rmsd, references = compute_normalizer_and_linear_reference("converted", 1)

    export = OmegaConf.load(sys.argv[3])
    dataset = AseDBDataset({"src": "converted"})
    frames = range(len(dataset))
    batch = atomicdata_list_to_batch([dataset[frame] for frame in frames])
    batch["atomic_numbers_full"], batch["batch_full"] = batch.atomic_numbers, batch.batch
    energies = torch.DoubleTensor([dataset.get_atoms(frame).get_potential_energy() for frame in frames])
    left = ElementReferences(torch.DoubleTensor(export.elem_refs)).apply_refs(batch, energies)
    targets = Normalizer(mean=0.0, rmsd=export.normalizer_rmsd).norm(left) / batch.natoms

    answer = {"normalizer_rmsd": rmsd, "elem_refs": references, "targets_per_atom": targets.tolist()}
    Path(sys.argv[1]).write_text(json.dumps(answer))
