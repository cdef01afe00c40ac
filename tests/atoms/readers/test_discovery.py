import gzip
import os
import shutil

import ase.io
import numpy as np
import pytest

from rank0util.atoms.readers import ReadOptions, find_sources
from rank0util.base.errors import DatasetError
from tests.atoms.readers.samples import expected, labelled_system, read, structures, write

IMAGES = structures(3)


def relatives(*paths):
    return [source.relative for source in find_sources(paths)]


def touch(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).touch()


def test_folders_are_listed_by_name_and_paths_as_given(tmp_path, caplog):
    touch(tmp_path, "one/b.XYZ", "one/a/z.traj", "one/c.lmdb/data.mdb", "one/c.lmdb/lock.mdb", "two/a.h5")
    touch(tmp_path, "one/README.md", "one/._b.xyz", "one/.git/x.xyz", "one/metadata.npz", "one/set.1/a.xyz")
    sources = find_sources([tmp_path / "two", tmp_path / "one"])
    assert [(source.argument, source.relative, source.format) for source in sources] == [
        (0, "a.h5", "hdf5"),
        (1, "a/z.traj", "ase-traj"),
        (1, "b.XYZ", "xyz"),
        (1, "c.lmdb/data.mdb", "lmdb"),
        (1, "set.1/a.xyz", "xyz"),
    ]
    assert not caplog.text


def test_a_system_lists_the_files_that_are_read_and_nopbc_changes_its_layout(tmp_path):
    system = write(tmp_path, "npy", IMAGES[:1])
    touch(system, "set.000/dipole.npy")
    (periodic,) = find_sources([system])
    names = " ".join(map(os.path.basename, periodic.files))
    assert names == "type.raw type_map.raw box.npy coord.npy energy.npy force.npy"
    touch(system, "nopbc")
    assert find_sources([system])[0].layout != periodic.layout


def test_a_system_with_raw_and_npy_is_read_once(tmp_path):
    labelled_system(IMAGES).to("deepmd/raw", tmp_path)
    labelled_system(IMAGES).to("deepmd/npy", tmp_path)
    assert read(tmp_path) == expected(IMAGES)


def test_repeated_paths_and_link_loops_are_read_once(tmp_path, caplog):
    touch(tmp_path, "a/x.xyz")
    (tmp_path / "a/up").symlink_to(tmp_path)
    (tmp_path / "a/y.xyz").symlink_to("x.xyz")
    assert relatives(tmp_path, tmp_path / "a", f"{tmp_path}/a/../a/x.xyz") == ["a/x.xyz"]
    assert "read once" in caplog.text


def test_what_is_no_data_is_passed_over(tmp_path):
    touch(tmp_path, "a.xyz", "a.xyz.bak", "md-frc-1.xyz", "input.json.old", "loss.png", "lcurve.out")
    touch(tmp_path, "model.ckpt-100.pt", "frozen_model.pth", "checkpoints/run_epoch-3.pt")
    np.save(tmp_path / "split.npy", np.arange(5))
    (tmp_path / "frames.txt").write_text("1\n2\n3\n4\n")
    (tmp_path / "LICENSE").write_text("Version 2\n\nIt has 3 parts.\n")
    os.mkfifo(tmp_path / "pipe")
    assert relatives(tmp_path) == ["a.xyz"]


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("R.npy", "an array"),
        ("more.pkl.gz", "a pickle"),
        ("model_data.pt", "a pickle"),
        ("OUTCAR.tar.gz", "an archive"),
        ("more.ZIP", "an archive"),
        ("b.xyz.bak", "seems to hold"),
        ("POSCAR.orig", "seems to hold"),
        ("more.txt", "seems to hold"),
        ("more.dat.gz", "seems to hold"),
    ],
)
def test_a_file_that_may_be_data_is_an_error_unless_it_is_excluded(tmp_path, name, cause):
    content = write(tmp_path, "data.xyz", IMAGES).read_bytes()
    (tmp_path / name).write_bytes(gzip.compress(content) if name.endswith(".gz") else content)
    if name == "R.npy":
        np.save(tmp_path / name, np.zeros((2, 4, 3)))
    with pytest.raises(DatasetError, match=f"{name} .*{cause}.*--exclude {name}"):
        relatives(tmp_path)
    assert [each.relative for each in find_sources([tmp_path], ReadOptions(exclude=name))] == ["data.xyz"]


@pytest.mark.parametrize(
    "name",
    ["a.xyz.gz", "a.xyz.2", "OUTCAR", "b.CIF", "input.data", "b.mol2", "npy/c.xyz", "run.xml", "b.json"],
)
def test_structures_are_not_left_out_unless_they_are_excluded(tmp_path, name):
    write(tmp_path, "npy", IMAGES)
    touch(tmp_path, "a.xyz", "input.json", "setup.cfg", "plot_OUTCAR.py", "a.xyz.idx")
    (tmp_path / name).write_text('{"sites": [{' if name == "b.json" else "<modeling>")
    with pytest.raises(DatasetError, match=f"--exclude {os.path.basename(name)}"):
        relatives(tmp_path)
    assert [each.relative for each in find_sources([tmp_path], ReadOptions(exclude=name))] == ["a.xyz", "npy"]


def test_a_compressed_copy_is_read_once(tmp_path):
    (tmp_path / "data.xyz.gz").write_bytes(gzip.compress(write(tmp_path, "data.xyz", IMAGES).read_bytes()))
    assert read(tmp_path) == expected(IMAGES)


def test_a_folder_of_one_kind_of_structure_file_is_read_and_a_mixture_is_refused(tmp_path):
    touch(tmp_path, "1/OUTCAR", "2/OUTCAR.gz")
    assert relatives(tmp_path) == ["1/OUTCAR", "2/OUTCAR.gz"]
    (tmp_path / "1/vasprun.xml").write_text("<modeling>")
    with pytest.raises(DatasetError, match=r"OUTCAR, vasprun.*Name the files"):
        find_sources([tmp_path])


@pytest.mark.parametrize(
    ("files", "given", "message"),
    [
        ([], "absent", "does not exist"),
        (["d/notes.txt"], "d", "holds no dataset"),
        (["d/set.000/coord.npy"], "d", "no type.raw"),
        (["d/coord.raw"], "d", "no type.raw"),
        (["d/type.raw", "d/set.000/box.npy"], "d", "no coord.npy"),
        (["d/type.raw", "d/set.000/coord.npy"], "d/set.000", "folder above"),
        (["d/type.raw", "d/set.000/coord.npy"], "d/set.000/coord.npy", "not a dataset by itself"),
        (["md-vel-1.xyz"], "md-vel-1.xyz", "CP2K"),
    ],
)
def test_mistakes_are_named(tmp_path, files, given, message):
    touch(tmp_path, *files)
    with pytest.raises(DatasetError, match=message):
        find_sources([tmp_path / given])


@pytest.mark.parametrize("name", ["a.xyz", "npy/type.raw", "npy/set.000/force.npy"])
@pytest.mark.parametrize("make", [os.mkfifo, lambda path: path.symlink_to("absent")])
def test_a_pipe_or_a_dead_link_is_refused(tmp_path, name, make):
    write(tmp_path, "npy", IMAGES)
    (tmp_path / name).unlink(missing_ok=True)
    make(tmp_path / name)
    for path in (tmp_path, tmp_path / name):
        with pytest.raises(DatasetError, match=r"not a regular file|does not exist"):
            find_sources([path])


@pytest.mark.parametrize(
    "name", ["data.xyz", "data.traj", "data.db", "data.aselmdb", "data.hdf5", "data.npz"]
)
@pytest.mark.parametrize("odd", ["postgres a@1#b?c%20", "mysql.dat.gz"])
def test_a_named_file_is_told_by_its_contents(tmp_path, monkeypatch, name, odd):
    data = write(tmp_path, name, IMAGES).read_bytes()
    (tmp_path / odd).write_bytes(gzip.compress(data) if odd.endswith(".gz") else data)
    monkeypatch.chdir(tmp_path)
    assert read(odd) == expected(IMAGES)


def test_ase_sees_only_the_neighbors_that_the_source_lists(tmp_path):
    """A POSCAR of VASP 4 has its species in the POTCAR."""
    ase.io.write(tmp_path / "POSCAR", structures(1, "Si2")[0], vasp5=False)
    lines = (tmp_path / "POSCAR").read_text().splitlines(keepends=True)
    (tmp_path / "POSCAR").write_text("".join(["untitled\n", *lines[1:]]))
    (tmp_path / "POTCAR").write_text("   TITEL  = PAW_PBE Ge 05Jan2001\n")
    (source,) = find_sources([tmp_path / "POSCAR"])
    assert source.files == (str(tmp_path / "POSCAR"), str(tmp_path / "POTCAR"))
    assert read(tmp_path / "POSCAR")[0]["symbols"] == ["Ge", "Ge"]
    shutil.move(tmp_path / "POTCAR", tmp_path / "elsewhere")
    with pytest.raises(DatasetError, match="POSCAR"):
        read(tmp_path / "POSCAR")
