"""DeePMD systems as npy, raw, HDF5 and LMDB."""

import pickle

import h5py
import lmdb
import msgpack
import numpy as np
import pytest

from rank0util.atoms.readers import find_sources
from rank0util.base.errors import DatasetError
from tests.atoms.readers.samples import Bomb, expected, labelled_system, one_chunk, read, structures, write

IMAGES = structures(2)


@pytest.fixture
def system(tmp_path):
    return write(tmp_path, "npy", IMAGES)


def test_type_map_names_only_the_types_that_have_no_names(system):
    assert not find_sources([system])[0].needs_type_names
    assert read(system, type_map=["H", "O"]) == expected(IMAGES)
    (system / "type_map.raw").unlink()
    assert find_sources([system])[0].needs_type_names
    assert read(system)[0]["symbols"] == ["0", "1", "1", "2"]
    assert read(system, type_map=["O", "H", "Si", "C"]) == expected(IMAGES)
    with pytest.raises(DatasetError, match="type 2, but --type-map names only"):
        read(system, type_map=["O", "H"])


def test_real_atom_types_override_type_raw_and_may_pad(system):
    np.save(system / "set.000/real_atom_types.npy", [[2, 2, 0, -1], [1, -1, -1, 0]])
    assert [row["symbols"] for row in read(system)] == [["Si", "Si", "O", None], ["H", None, None, "O"]]


def test_a_set_may_lack_a_label(tmp_path):
    system = write(tmp_path, "npy", structures(4))
    (system / "set.000/energy.npy").unlink()
    assert one_chunk(system).frames.has_energy.tolist() == [False, False, True, True]


def test_two_label_files_are_an_error_until_one_is_chosen(system):
    np.save(system / "set.000/REF_energy.npy", [1.0, 2.0])
    with pytest.raises(DatasetError, match=r"npy/set.000: both 'energy' and 'REF_energy'.*--energy-key"):
        read(system)
    assert one_chunk(system, energy_key="REF_energy").frames.energies.tolist() == [1, 2]


@pytest.mark.parametrize(
    "text", ["0 1 1 2", "\ufeff0\r\n1\r\n\r\n1\r\n2\r\n", "# types\n0.0e+00\t1.0e+00 1 2.\n", "0\r1\r1\r2"]
)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le"])
def test_type_files_as_people_save_them(system, text, encoding):
    mark = "\ufeff" if encoding != "utf-8" and text[0] != "\ufeff" else ""
    (system / "type.raw").write_bytes((mark + text).encode(encoding))
    (system / "type_map.raw").write_bytes("\ufeffO\r\nH\tSi".encode(encoding))
    assert read(system) == expected(IMAGES)


@pytest.mark.parametrize(
    ("name", "shape"), [("coord", (2, 4, 3)), ("force", (8, 3)), ("force", (24,)), ("box", (2, 3, 3))]
)
@pytest.mark.parametrize(("dtype", "order"), [(">f8", "C"), ("f2", "F")])
def test_arrays_of_other_shapes_and_types(system, name, shape, dtype, order):
    path = system / f"set.000/{name}.npy"
    np.save(path, np.load(path).reshape(shape).astype(dtype, order))
    assert read(system) == expected(IMAGES)
    assert read(system, select=[range(1, 2)]) == expected(IMAGES[1:])


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("type.raw", "0 1 1", r"coord.npy has shape \(2, 12\).*3 atoms"),
        ("type.raw", "0 1", r"coord.npy has shape"),
        ("type_map.raw", "O, H, Si", "type_map.raw has the name 'O,'"),
        ("type.raw", "0\nH\n", "type.raw, line 2"),
        ("type.raw", "0 1 1 1.5", "whole numbers"),
        ("type.raw", "0 1 1 -2", "whole numbers"),
        ("type.raw", "0 1 1 " + "9" * 400, "whole numbers"),
        ("type.raw", "\n", "lists no atoms"),
        ("type_map.raw", "O H", "type 2, but its type map"),
        ("type_map.raw", "", "0 names"),
        ("set.000/box.npy", None, "no box.*nopbc"),
        ("set.000/energy.npy", np.zeros(3), r"energy.npy has shape \(3,\).*2 frames"),
        ("set.000/force.npy", np.zeros((12, 2)), "force.npy has shape"),
        ("set.000/force.npy", np.zeros((2, 3, 4)), "force.npy has shape"),
        ("set.000/coord.npy", np.zeros((2, 12), complex), "complex128"),
        ("set.000/coord.npy", "version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        ("set.000/real_atom_types.npy", np.full((2, 4), 3), "type 3"),
    ],
)
def test_a_malformed_system_is_refused(system, name, content, message):
    if content is None:
        (system / name).unlink()
    elif isinstance(content, str):
        (system / name).write_text(content)
    else:
        np.save(system / name, content)
    with pytest.raises(DatasetError, match=message):
        read(system)


def test_raw_files_as_people_save_them(tmp_path):
    system = write(tmp_path, "raw", IMAGES)
    for name in ("coord", "box", "energy", "force"):
        text = (system / f"{name}.raw").read_text().replace("e", "D").replace(" ", "\t").strip()
        (system / f"{name}.raw").write_bytes(("\ufeff# note\n" + text).replace("\n", "\r\n\r\n").encode())
    assert read(system) == expected(IMAGES)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("1\n", r"coord.raw, line 2.*energy.raw has only 1"),
        ("1\n2\n3\n", r"energy.raw, line 3.*coord.raw has only 2"),
        ("1\n\n2 3\n", "energy.raw, line 3: expected one frame"),
        ("1\n2,5\n", "energy.raw, line 2: '2,5' is not a number"),
    ],
)
def test_a_malformed_raw_file_is_refused_by_line(tmp_path, text, message):
    system = write(tmp_path, "raw", IMAGES)
    (system / "energy.raw").write_text(text)
    with pytest.raises(DatasetError, match=message):
        read(system)


def test_raw_files_of_unequal_length_are_refused_whichever_frames_are_chosen(tmp_path):
    system = write(tmp_path, "raw", IMAGES)
    (system / "energy.raw").write_text("1\n2\n3\n")
    with pytest.raises(DatasetError, match=r"energy.raw, line 3"):
        read(system, select=[range(1)])


@pytest.fixture
def hdf5(tmp_path):
    path = tmp_path / "all.hdf5"
    with h5py.File(path, "w") as file:
        labelled_system(IMAGES).to("deepmd/hdf5", file.create_group("train/a"))
        labelled_system(structures(1, "CO")).to("deepmd/hdf5", file.create_group("valid"))
    return path


def test_hdf5_groups(hdf5):
    assert read(hdf5) == expected(IMAGES + structures(1, "CO"))
    assert read(f"{hdf5}#/train") == read(f"{hdf5}#train/a/") == expected(IMAGES)
    assert read(hdf5, f"{hdf5}#/valid") == read(hdf5)
    with pytest.raises(DatasetError, match="includes the group /valid"):
        read(f"{hdf5}#/valid", hdf5)
    with pytest.raises(DatasetError, match=r"all.hdf5#/test does not exist"):
        read(f"{hdf5}#/test")


def test_hdf5_links_are_followed_once_and_an_open_file_can_be_read(hdf5):
    with h5py.File(hdf5, "a") as file:
        file["train/a/loop"] = file["/"]
        file["twin"] = h5py.SoftLink("/valid")
        file.flush()
        assert len(read(hdf5)) == 3


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda group, name: group.__setitem__(name, h5py.ExternalLink("other.h5", "/")), "link to other.h5"),
        (lambda group, name: group.create_dataset(name, (1, 6), "f8", external="other"), "other files"),
        (lambda group, name: group.create_dataset(name, (10**12, 6), "f8", chunks=(1, 6)), "never written"),
        (lambda group, name: group.create_dataset(name, data=[b"text"]), "right type"),
    ],
)
def test_hdf5_arrays_that_are_not_there_are_refused(hdf5, make, message):
    with h5py.File(hdf5, "a") as file:
        del file["valid/set.000/coord.npy"]
        make(file["valid/set.000"], "coord.npy")
    with pytest.raises(DatasetError, match=message):
        read(hdf5)


def test_hdf5_of_another_program_is_refused(tmp_path):
    with h5py.File(tmp_path / "ani.h5", "w") as file:
        file["molecule/coordinates"] = np.zeros((1, 2, 3))
    with pytest.raises(DatasetError, match=r"no atomic_numbers.*only coordinates"):
        read(tmp_path)


def open_lmdb(path):
    return lmdb.open(str(path), map_size=2**22)


def test_an_lmdb_that_the_process_has_open_can_be_read(tmp_path):
    path = write(tmp_path, "data.lmdb", IMAGES)
    with open_lmdb(path):
        assert read(path) == expected(IMAGES)


@pytest.mark.parametrize(
    ("key", "change", "message"),
    [
        (b"__metadata__", {"nframes": 10**15}, "claims 1,000,"),
        (b"__metadata__", {"nframes": 1}, "more frames than the 1"),
        (b"__metadata__", {"frame_idx_fmt": "0999999999d"}, "frame_idx_fmt"),
        (b"__metadata__", {"frame_idx_fmt": "06d"}, "frame 0.*missing"),
        (b"000000000001", {"coords": None}, "frame 1.*no coords"),
        (b"000000000001", {"forces": [1.0, 2.0]}, "frame 1.*forces has shape"),
        (b"000000000001", {"coords": {"type": "O", "shape": [12], "data": bytes(96)}}, "frame 1"),
    ],
)
def test_a_malformed_lmdb_is_refused(tmp_path, key, change, message):
    path = write(tmp_path, "data.lmdb", IMAGES)
    with open_lmdb(path) as environment, environment.begin(write=True) as transaction:
        transaction.put(key, msgpack.packb(msgpack.unpackb(transaction.get(key)) | change))
    with pytest.raises(DatasetError, match=message):
        read(path)


def test_an_lmdb_of_pickles_is_never_loaded(tmp_path):
    with open_lmdb(tmp_path / "ocp.lmdb") as environment, environment.begin(write=True) as transaction:
        transaction.put(b"0", pickle.dumps(Bomb(tmp_path / "loaded")))
    with pytest.raises(DatasetError, match="pickle"):
        read(tmp_path)
    assert not (tmp_path / "loaded").exists()
