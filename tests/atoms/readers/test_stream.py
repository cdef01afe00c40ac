"""What holds for every format."""

import logging
import os
import shutil
import subprocess
import sys
from contextlib import suppress

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rank0util.atoms.readers import count_frames, find_sources, read_frames, source_name
from rank0util.atoms.readers.chunks import CHUNK_ATOMS
from rank0util.base.errors import DatasetError
from tests.atoms.readers.samples import (
    WRITERS,
    chunks,
    expected,
    labelled_system,
    listed,
    one_chunk,
    read,
    structures,
    write,
)

IMAGES = structures(7)
every_format = pytest.mark.parametrize("name", WRITERS)


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    folder = tmp_path_factory.mktemp("données à lire")
    return {name: write(folder, name, IMAGES) for name in WRITERS}


def copied(path, folder):
    return (shutil.copytree if path.is_dir() else shutil.copy)(path, folder / path.name)


@every_format
def test_reads_what_was_written(written, name):
    assert listed(read_frames(written[name])) == expected(IMAGES)
    assert [count_frames(source) for source in find_sources([written[name]])] == [len(IMAGES)]


@every_format
def test_molecules_are_not_periodic(tmp_path, name):
    images = structures(2, periodic=False)
    assert read(write(tmp_path, name, images)) == expected(images)


@every_format
@pytest.mark.parametrize("select", [range(1, 4), range(2, 2**62, 3), np.array([0, 3, 6, 99]), range(50, 60)])
def test_a_selection_gives_those_frames(written, name, select):
    wanted = [frame for frame in range(len(IMAGES)) if frame in select]
    found = chunks(written[name], select=[select])
    assert listed(chunk.frames for chunk in found) == expected([IMAGES[frame] for frame in wanted])
    assert [frame for chunk in found for frame in chunk.index] == wanted


@every_format
def test_a_given_key_that_is_absent_lists_the_likely_ones(written, name):
    chunk = one_chunk(written[name], energy_key="nothing", forces_key="nothing")
    assert chunk.frames.energies is None and chunk.frames.forces is None
    assert {label for _, label, _ in chunk.label_keys} == {"energy", "forces"}
    keys = {f"{label}_key": key for _, label, key in chunk.label_keys}
    assert read(written[name], **keys) == expected(IMAGES)


@every_format
def test_nothing_is_written_beside_the_data(written, tmp_path, name):
    copied(written[name], tmp_path)
    for lock in tmp_path.rglob("lock.mdb"):
        lock.unlink()

    def state():
        return {path: path.stat().st_mtime_ns for path in [tmp_path, *tmp_path.rglob("*")]}

    before = state()
    assert read(tmp_path) == expected(IMAGES)
    assert state() == before


@every_format
def test_the_layout_is_free_of_location(written, tmp_path, name):
    (here,), (there,) = find_sources([written[name]]), find_sources([copied(written[name], tmp_path)])
    assert here.layout == there.layout
    assert there.name == source_name(str(tmp_path / name), there.relative)


@every_format
@pytest.mark.parametrize("kept", [0, 0.01, 0.55])
def test_a_truncated_file_is_refused_by_name(written, tmp_path, name, kept):
    (source,) = find_sources([copied(written[name], tmp_path)])
    victim = next((file for file in source.files if "coord" in file), source.files[0])
    os.truncate(victim, int(os.path.getsize(victim) * kept))
    with pytest.raises(DatasetError, match=name):
        read(tmp_path / name)


@pytest.mark.parametrize(
    "name", sorted(set(WRITERS) - {"data.extxyz", "data.hdf5", "conformers.h5", "mace.h5"})
)
def test_damage_raises_nothing_but_dataset_error(written, tmp_path, name):
    (source,) = find_sources([copied(written[name], tmp_path)])

    @settings(max_examples=8 if "lmdb" in name else 60)
    @given(st.sampled_from(source.files), st.randoms(use_true_random=False))
    def check(path, random):
        with open(path, "r+b") as file:
            original = file.read()
            for _ in range(3):
                file.seek(random.randrange(len(original)))
                file.write(bytes([random.randrange(256)]))
            file.flush()
            try:
                with suppress(DatasetError):
                    assert all(len(row["symbols"]) == len(row["positions"]) for row in read(tmp_path / name))
            finally:
                file.seek(0)
                file.write(original)

    check()


def test_small_sources_are_joined_with_types_matched_by_name(tmp_path):
    first, second, third = structures(2, "OH"), structures(1, "HCO", periodic=False), structures(2, "SiH")
    for atoms in third:
        atoms.calc = None
    paths = [write(tmp_path, *args) for args in [("npy", first), ("raw", second), ("data.xyz", third)]]
    chunk = one_chunk(*paths)
    assert listed([chunk.frames]) == expected(first + second + third)
    assert chunk.source.tolist() == [0, 0, 1, 2, 2]
    assert chunk.index.tolist() == [0, 1, 0, 0, 1]
    assert chunk.type_maps == ((0, ("O", "H")), (1, ("H", "C", "O")))


def test_notes_are_logged_once(tmp_path, caplog):
    (tmp_path / "a.xyz").write_text("1\n\nH 0 0 0\n" * 3)
    with caplog.at_level(logging.INFO, "rank0util"):
        list(read_frames([str(tmp_path / "a.xyz")]))
    assert caplog.text.count("not periodic") == 1


def test_arguments_are_checked_at_the_call(tmp_path):
    with pytest.raises(DatasetError, match="does not exist"):
        read_frames(tmp_path / "absent")
    with pytest.raises(DatasetError, match="not both"):
        read_frames([tmp_path, IMAGES[0]])
    with pytest.raises(DatasetError, match="is a NoneType"):
        list(read_frames(None))
    with pytest.raises(DatasetError, match="list of names"):
        read_frames(tmp_path, type_map="OH")


def run_python(code, *args):
    result = subprocess.run([sys.executable, "-c", code, *args], capture_output=True, text=True, timeout=200)
    assert result.returncode == 0, result.stderr
    return result.stdout.splitlines()


def test_a_plain_install_reads_deepmd_xyz_and_npz_and_names_the_extra_for_the_rest(written):
    code = """
import sys
sys.modules.update(dict.fromkeys(["ase", "h5py", "lmdb", "msgpack", "pyarrow"]))
from rank0util.atoms.readers import read_frames
for path in sys.argv[1:]:
    try:
        print(sum(map(len, read_frames(path))))
    except ImportError as error:
        print(str(error).split()[-1])
"""
    needs_extra = ("hdf5", "h5", "db", "traj", "parquet")
    assert run_python(code, *written.values()) == [
        '"rank0util[formats]"' if name.endswith(needs_extra) else str(len(IMAGES)) for name in written
    ]


def write_large(path, frames, atoms=1000):
    if path.suffix == ".xyz":
        path.write_bytes((b"%d\n\n" % atoms + b"H 0.12345678 0.12345678 0.12345678\n" * atoms) * frames)
    elif path.suffix == ".npz":
        np.savez_compressed(path, R=np.ones((frames, atoms, 3)), z=np.ones(atoms, int))
    else:
        (path / "set.000").mkdir(parents=True)
        (path / "nopbc").touch()
        (path / "type.raw").write_text("0\n" * atoms)
        np.save(path / "set.000/coord.npy", np.ones((frames, 3 * atoms), order=path.suffix[1]))


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("suffix", [".xyz", ".npz", ".C", ".F"])
def test_memory_is_flat_in_the_number_of_frames(tmp_path, suffix):
    code = """
import re, sys
from rank0util.atoms.readers import read_frames
for path in sys.argv[1:]:
    sizes = [len(frames.types) for frames in read_frames(path)]
    print(sum(sizes), max(sizes), re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
"""
    paths = [tmp_path / f"small{suffix}", tmp_path / f"large{suffix}"]
    write_large(paths[0], 400)
    write_large(paths[1], 2400)
    small, large = (list(map(int, line.split())) for line in run_python(code, *paths))
    assert large[0] == 2_400_000
    assert CHUNK_ATOMS // 2 < large[1] <= CHUNK_ATOMS
    assert large[2] - small[2] < 16_000  # kB; the further coordinates alone take 48,000


@pytest.mark.parametrize("name", ["data.xyz", "data.traj", "data.db", "data.aselmdb"])
def test_a_stress_is_read_from_the_frames_that_have_one(tmp_path, name):
    images = structures(3)
    images[1].calc.results["stress"] = np.arange(6.0)
    frames = one_chunk(write(tmp_path, name, images)).frames
    assert frames.has_stress.tolist() == [False, True, False] and not frames.has_virial.any()
    assert frames.stress[1].tolist() == [[0, 5, 4], [5, 1, 3], [4, 3, 2]]


@pytest.mark.parametrize("form", ["npy", "raw", "hdf5", "lmdb"])
def test_deepmd_virials_are_read(tmp_path, form):
    system = labelled_system(IMAGES)
    system.data["virials"] = np.arange(63.0).reshape(7, 3, 3)
    system.to(f"deepmd/{form}", str(tmp_path / f"a.{form}"))
    assert one_chunk(tmp_path / f"a.{form}").frames.virial.tolist() == system.data["virials"].tolist()


def test_a_chunk_names_the_label_keys_and_their_rivals(tmp_path):
    (tmp_path / "a.xyz").write_text("1\nenergy=1 dft_energy=2 stress=high\nH 0 0 0\n")
    chunk = one_chunk(tmp_path / "a.xyz")
    assert (chunk.used_keys, chunk.rival_keys) == (((0, "energy", "energy"),), ((0, "energy", "dft_energy"),))
    assert chunk.label_keys == () and chunk.frames.stress is None
