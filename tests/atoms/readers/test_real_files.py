"""Public files, compared with what ASE reads where ASE is right."""

import ase.io
import numpy as np
import pytest

from rank0util.errors import DatasetError
from tests.atoms.readers.samples import expected, notes, one_chunk, read


@pytest.mark.parametrize(
    "name",
    [
        "gap_rss/DFT_evaluated_fitting.ALL.xyz",
        "gap_si/Si.np1.xyz",
        "mace_solvent/solvent_xtb_train_50.xyz",
        "metatrain/qm9_reduced_100.xyz",
        "nep_pbte/train.xyz",
        "slab_graphene/model.xyz",
        "traj_fairchem/sample_traj.traj",
    ],
)
def test_structures_equal_ases(real_data, name):
    path = real_data / "datasets" / name
    for ours, theirs in zip(read(path), expected(ase.io.read(path, ":")), strict=True):
        assert all(ours[key] == theirs[key] for key in ("symbols", "positions", "cell", "pbc"))


def test_the_two_ase_databases_agree(real_data):
    assert read(real_data / "datasets/db_mptrj") == read(real_data / "datasets/derived_aselmdb")


def test_a_missing_count_line_is_located(real_data):
    with pytest.raises(DatasetError, match=r"NEP-dataset.xyz, line 11: "):
        read(real_data / "datasets/nep_castep")


def test_hartree_is_converted(real_data):
    chunk = one_chunk(real_data / "datasets/dpdata_quip/energy_hartree.xyz")
    np.testing.assert_allclose(chunk.frames.energies, [-13.605693], rtol=1e-7)
    assert "hartree" in notes(chunk)
