"""Public files, compared with what ASE reads where ASE is right."""

import json

import ase.io
import numpy as np
import pytest

from rank0util.atoms import dataset_stats
from rank0util.base.errors import DatasetError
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


def check_subset(found, wanted):
    if isinstance(wanted, dict):
        for key, value in wanted.items():
            check_subset(found[key], value)
    elif isinstance(wanted, list):
        for pair in zip(found, wanted, strict=True):
            check_subset(*pair)
    else:
        assert found == (pytest.approx(wanted, rel=1e-6) if isinstance(wanted, float) else wanted)


def test_other_programs_files_give_their_own_readers_figures(real_data):
    rows = json.loads((real_data / "formats/expected.json").read_text())
    for row in (row for row in rows if row["command"] == "stats"):
        if row["path"].startswith("n2p2") and "runnerdata" not in ase.io.formats.ioformats:
            continue
        flags = {
            flag[2:].replace("-", "_"): value for flag, value in zip(*[iter(row["flags"])] * 2, strict=True)
        }
        cutoff = float(flags.pop("cutoff"))
        stats = dataset_stats(real_data / "formats" / row["path"], cutoff, cache=False, threads=1, **flags)
        check_subset(stats.to_dict(), row["expect"])


def test_an_mtp_file_is_refused_by_the_formats_name(real_data):
    with pytest.raises(DatasetError, match="an MTP"):
        read(real_data / "formats/mtp_molecule/training.cfg")
