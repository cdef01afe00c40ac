"""Datasets whose items are dicts or objects."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch

from rank0util.atoms import read_frames
from rank0util.base.errors import DatasetError
from tests.atoms.readers.samples import expected, listed, structures

IMAGES = structures(2) + structures(1, "CO", periodic=False)


def fields(atoms):
    return {
        "z": torch.tensor(atoms.numbers),
        "pos": torch.tensor(atoms.positions, dtype=torch.float32, requires_grad=True),
        "cell": torch.tensor(atoms.cell[:])[None],
        "y": torch.tensor([atoms.calc.results["energy"]]),
        "force": torch.tensor(atoms.calc.results["forces"]),
    }


class Endless(torch.utils.data.Dataset):
    def __len__(self):
        return len(IMAGES)

    def __getitem__(self, index):
        return fields(IMAGES[index % len(IMAGES)])


def test_a_torch_dataset_is_read_to_its_length():
    assert listed(read_frames(Endless())) == expected(IMAGES)
    assert listed(read_frames(torch.utils.data.Subset(Endless(), [2]))) == expected(IMAGES[2:])


def test_objects_and_a_single_item():
    assert listed(read_frames(SimpleNamespace(**fields(atoms)) for atoms in IMAGES)) == expected(IMAGES)
    assert listed(read_frames(fields(IMAGES[0]))) == expected(IMAGES[:1])


def test_y_is_the_energy_only_as_a_last_resort():
    item = fields(IMAGES[0])
    assert listed(read_frames([item | {"energy": 7}]))[0]["energy"] == 7
    assert listed(read_frames([item | {"y": torch.zeros(1, 19)}]))[0]["energy"] is None
    assert listed(read_frames([item | {"target": 3}], energy_key="target"))[0]["energy"] == 3


def test_padding_symbols_and_fixed_atoms():
    one = {"_atomic_numbers": [8, 0], "_positions": np.zeros((2, 3)), "fixed": [1.0, 0.0]}
    (frames,) = read_frames([one, {"symbols": ["H"], "positions": [[0, 0, 0]]}])
    assert [row["symbols"] for row in listed([frames])] == [["O", None], ["H"]]
    assert frames.fixed.tolist() == [True, False, False]


@pytest.mark.parametrize(
    ("item", "message"),
    [
        (fields(IMAGES[0]) | {"batch": torch.tensor([0, 0, 1, 1])}, "a batch of several"),
        ({"pos": np.zeros((1, 3)), "x": [0]}, "no atomic_numbers.*only pos, x"),
        ({"pos": np.zeros((2, 3)), "z": [1]}, "frame 0: positions has shape"),
    ],
)
def test_what_is_not_one_structure_is_refused(item, message):
    with pytest.raises(DatasetError, match=message):
        list(read_frames([item]))
