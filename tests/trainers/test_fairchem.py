import pytest
import yaml

from tests.trainers.environments import ask
from tests.trainers.exported import exported


def test_it_trains_from_the_export_which_equals_what_its_script_computes(train_file, tmp_path):
    (tmp_path / "data").mkdir()
    train_file.rename(tmp_path / "data" / train_file.name)
    ours = yaml.safe_load(exported(tmp_path / "data", "fairchem", tmp_path / "stats.yaml").text)
    theirs = ask("fairchem", "fairchem_training.py", "data", "stats.yaml", cwd=tmp_path)
    assert ours["normalizer_rmsd"] == pytest.approx(theirs["normalizer_rmsd"], rel=1e-9)
    assert ours["elem_refs"] == pytest.approx(theirs["elem_refs"], rel=1e-9, abs=1e-8)
    # An atom's energy is in the hundreds, and so would be the loss under wrong references.
    assert [loss < 10 for loss in theirs["losses"]] == [True] * 3
