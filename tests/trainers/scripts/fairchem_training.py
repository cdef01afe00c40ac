"""ANSWER FOLDER EXPORT: fairchem's own figures for the files in FOLDER, and a few steps from the export's."""

import json
import sys
from functools import partial
from pathlib import Path

import torch
from fairchem.core.common import distutils
from fairchem.core.components.common.dataloader_builder import get_dataloader
from fairchem.core.datasets.mt_concat_dataset import create_concat_dataset
from fairchem.core.datasets.samplers.max_atom_distributed_sampler import MaxAtomDistributedBatchSampler
from fairchem.core.models.base import HydraModel
from fairchem.core.modules import loss
from fairchem.core.modules.normalization.element_references import ElementReferences
from fairchem.core.modules.normalization.normalizer import Normalizer
from fairchem.core.scripts import create_finetune_dataset
from fairchem.core.units.mlip_unit import mlip_unit
from omegaconf import OmegaConf
from torchtnt.framework import train
from torchtnt.framework.callbacks import Lambda

DATASET, CONVERTED = "omat", "converted"


def tasks_from(export):
    def task(name, level, width, error, **options):
        output, normalizer = mlip_unit.OutputSpec([width], "float32"), Normalizer(0.0, export.normalizer_rmsd)
        return mlip_unit.Task(
            name, level, name, output, normalizer, [DATASET], loss.DDPMTLoss(error), **options
        )

    references = ElementReferences(torch.DoubleTensor(export.elem_refs))
    return [
        task("energy", "system", 1, loss.PerAtomMAELoss(), element_references=references),
        task("forces", "atom", 3, loss.L2NormLoss()),
    ]


def loader_for(tasks):
    source = {
        "format": "ase_db",
        "splits": {"train": {"src": CONVERTED}},
        "transforms": {"common_transform": {"dataset_name": DATASET}},
    }
    sampling = {"sampling": {"type": "temperature", "temperature": 1.0}}
    dataset = create_concat_dataset(OmegaConf.create({DATASET: source}), sampling)
    sampler = partial(MaxAtomDistributedBatchSampler, max_atoms=200, seed=0)
    return get_dataloader(dataset, sampler, mlip_unit.mt_collater_adapter(tasks), num_workers=0)


def small_model():
    module = "fairchem.core.models.uma.escn_md"
    sizes = dict.fromkeys(["sphere_channels", "hidden_channels", "edge_channels", "num_distance_basis"], 4)
    options = {"num_layers": 1, "cutoff": 3.5, "otf_graph": True, "direct_forces": False}
    return HydraModel(
        backbone={"model": f"{module}.eSCNMDBackbone", "use_dataset_embedding": False, **sizes, **options},
        heads={"efs": {"module": f"{module}.MLP_EFS_Head"}},
        pass_through_head_outputs=True,
    )


def losses_of_training(tasks, steps=3):
    torch.manual_seed(0)
    distutils.assign_device_for_local_rank(cpu=True, local_rank=0)
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    unit = mlip_unit.MLIPTrainEvalUnit(
        OmegaConf.create({"debug": True}),
        small_model(),
        partial(torch.optim.AdamW, lr=1e-3, weight_decay=0),
        lambda optimizer, n_iters_per_epoch: torch.optim.lr_scheduler.ConstantLR(optimizer),
        tasks,
    )
    losses = []
    record = Lambda(on_train_step_end=lambda state, unit: losses.append(float(unit.last_loss)))
    train(unit, loader_for(tasks), max_steps=steps, callbacks=[record])
    return losses


if __name__ == "__main__":
    create_finetune_dataset.launch_processing(sys.argv[2], Path(CONVERTED), 1)
    rmsd, references = create_finetune_dataset.compute_normalizer_and_linear_reference(CONVERTED, 1)
    losses = losses_of_training(tasks_from(OmegaConf.load(sys.argv[3])))
    Path(sys.argv[1]).write_text(
        json.dumps({"normalizer_rmsd": rmsd, "elem_refs": references, "losses": losses})
    )
