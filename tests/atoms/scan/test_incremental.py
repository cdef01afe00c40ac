"""What is scanned again, and what is not."""

import os
import shutil
import sys

import numpy as np
import pytest

from rank0util.atoms import dataset_stats
from rank0util.atoms.scan import call
from tests.atoms.samples import content, structures, write_system, write_xyz


@pytest.fixture
def scanned(monkeypatch):
    """The names of the sources that are read, as they are."""
    names, read_chunks = [], call.read_chunks

    def recording(sources, *rest):
        names.extend(os.path.basename(source.name) for source in sources)
        return read_chunks(sources, *rest)

    monkeypatch.setattr(call, "read_chunks", recording)
    return names


@pytest.fixture
def data(tmp_path):
    for name in "bcd":
        write_xyz(tmp_path / "data" / f"{name}.xyz", structures(6, seed=ord(name)))
    return tmp_path / "data"


def rescan(data, scanned):
    """What a cached run reads. Its report must be that of a run with no cache."""
    fresh = dataset_stats(data, [3.0, 4.0], cache=False)
    scanned.clear()
    assert content(dataset_stats(data, [3.0, 4.0])) == content(fresh)
    return scanned.copy()


def test_only_new_and_edited_files_are_scanned(data, scanned):
    assert rescan(data, scanned) == ["b.xyz", "c.xyz", "d.xyz"]
    assert rescan(data, scanned) == []
    write_xyz(data / "a.xyz", structures(3, seed=9))
    assert rescan(data, scanned) == ["a.xyz"]
    write_xyz(data / "c.xyz", structures(6, seed=10))
    assert rescan(data, scanned) == ["c.xyz"]
    (data / "b.xyz").unlink()
    (data / "d.xyz").rename(data / "0.xyz")
    assert rescan(data, scanned) == []
    assert dataset_stats(data / "a.xyz", [3.0, 4.0]).cached


def test_a_file_that_is_there_twice_counts_twice(data, scanned):
    rescan(data, scanned)
    shutil.copy(data / "b.xyz", data / "copy.xyz")
    assert rescan(data, scanned) == []
    assert dataset_stats(data, [3.0, 4.0]).frames == 24


def test_many_small_systems_share_entries(tmp_path, scanned, cache_dir):
    data = tmp_path / "data"
    for index in range(160):
        write_system(data / f"{index:03}", frames=1, seed=index)
    assert len(rescan(data, scanned)) == 160
    assert len(list(cache_dir.glob("*.r0"))) < 20
    write_system(data / "050b", seed=1000)
    again = rescan(data, scanned)
    assert "050b" in again and len(again) < 64
    shutil.rmtree(data / "013")
    again = rescan(data, scanned)
    assert len(again) < 64 and max(again, default="") < "100"


def test_an_edit_that_keeps_size_and_mtime_is_seen(tmp_path):
    system = write_system(tmp_path / "system")
    file = system / "set.000" / "energy.npy"
    before, status = dataset_stats(system, 4.0), file.stat()
    np.save(file, np.load(file) + 6)
    os.utime(file, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert dataset_stats(system, 4.0).energy.per_atom_mean == pytest.approx(before.energy.per_atom_mean + 1)
    (system / "nopbc").touch()
    assert dataset_stats(system, 4.0).neighbors[0].mean < before.neighbors[0].mean


def test_a_copy_elsewhere_is_a_hit_that_names_its_own_files(data, tmp_path):
    first = dataset_stats(data, 4.0, threads=1)
    copy = shutil.copytree(data, tmp_path / "elsewhere")
    second = dataset_stats(copy, 4, threads=2)
    assert (first.cached, second.cached) == (False, True)
    assert second.neighbors[0].closest.file == first.neighbors[0].closest.file.replace(str(data), str(copy))
    assert not dataset_stats(copy, 4.5).cached


def test_a_hit_opens_no_data_file(data):
    dataset_stats(data, 4.0)
    opened = []
    sys.addaudithook(
        lambda event, args: event == "open" and str(data) in str(args[0]) and opened.append(args)
    )
    assert dataset_stats(data, 4.0).cached
    assert opened == []
    dataset_stats(data, 5.0)
    assert opened


@pytest.mark.parametrize("stop", [KeyboardInterrupt, SystemExit])
def test_an_interrupted_run_resumes(data, scanned, monkeypatch, stop):
    read_chunks = call.read_chunks

    def stopping(sources, *rest):
        if sources[0].name.endswith("d.xyz"):
            raise stop
        return read_chunks(sources, *rest)

    with monkeypatch.context() as patch, pytest.raises(stop):
        patch.setattr(call, "read_chunks", stopping)
        dataset_stats(data, [3.0, 4.0])
    assert rescan(data, scanned) == ["d.xyz"]


def test_a_file_that_changes_during_the_scan_is_not_cached(data, scanned, monkeypatch, caplog):
    original, read_chunks = (data / "c.xyz").read_bytes(), call.read_chunks

    def meddling(sources, *rest):
        write_xyz(data / "c.xyz", structures(2))
        return read_chunks(sources, *rest)

    with monkeypatch.context() as patch:
        patch.setattr(call, "read_chunks", meddling)
        assert dataset_stats(data, [3.0, 4.0]).frames == 14
    assert "c.xyz changed" in caplog.text
    (data / "c.xyz").write_bytes(original)
    assert rescan(data, scanned) == ["c.xyz"]


def test_damaged_entries_are_scanned_again(data, scanned, cache_dir):
    rescan(data, scanned)
    for entry in cache_dir.glob("*.r0"):
        entry.write_bytes(entry.read_bytes()[:-9])
    assert rescan(data, scanned) == ["b.xyz", "c.xyz", "d.xyz"]
